"""No request waits without bound on later ones, and no cost grows with `max_batch` or with a history's length.

Costs are counted in lines of Python that the compute thread runs, which a busy machine does not change.
"""

import sys
from itertools import count

import pytest

from lockstep.engine.scheduling.jobs import Call
from tests.engine.support import PROMPT, Gate, greedy, random_ids, seeded


def lines_run(engine, work):
    lines = count()

    def trace(frame, event, argument):
        next(lines)
        return trace

    engine._worker.run([Call(lambda: sys.settrace(trace), width=0)])
    work()
    engine._worker.run([Call(lambda: sys.settrace(None), width=0)])
    return next(lines)


def finishing_order(engine, submissions):
    """The submissions' numbers in the order in which they end. They all reach the scheduler between two passes."""
    gate, order = Gate(), []
    engine.submit([1], greedy(1, logits_processors=[gate]))
    with gate:
        futures = [submit() for submit in submissions]
        for number, future in enumerate(futures):
            future.add_done_callback(lambda _, number=number: order.append(number))
    engine.update_weights({})  # It waits for all of them.
    assert not any(future.exception() for future in futures)
    return order


@pytest.mark.parametrize("max_batch", [8, 512])
@pytest.mark.parametrize("later", ["prompts", "scores", "drafted"])
def test_a_long_prompt_is_not_overtaken_without_bound(load, tiny, max_batch, later):
    draft = "ngram" if later == "drafted" else None
    engine = load(tiny(max_position_embeddings=2048), max_batch=max_batch, draft=draft)
    submit = {
        "prompts": lambda seed: engine.submit(random_ids(200, seed), greedy(1))[0],
        "scores": lambda seed: engine.submit_choices(random_ids(20, seed), [random_ids(180)]),
        "drafted": lambda seed: engine.submit(random_ids(30, seed), greedy(40, logit_bias={5: 50}))[0],
    }[later]
    others = [lambda seed=seed: submit(seed) for seed in range(1, 101)]
    order = finishing_order(engine, [lambda: engine.submit(random_ids(2000), greedy(1))[0], *others])
    assert order.index(0) <= (2000 / 30 if later == "drafted" else 12)


def test_a_short_prompt_overtakes_a_long_one(load, tiny):
    engine = load(tiny(max_position_embeddings=2048))
    prompts = random_ids(2000), random_ids(1000, 1), PROMPT
    assert finishing_order(engine, [lambda own=own: engine.submit(own, greedy(1))[0] for own in prompts])[0] == 2


def test_a_request_that_needs_the_whole_pool_is_not_starved_by_small_ones(load):
    def place_among(requests):
        engine = load(kv_cache_memory_bytes=128 * 512, prefill_chunk=16)
        prompts = [random_ids(120 if number == 3 else 5, number) for number in range(requests)]
        return finishing_order(engine, [lambda own=own: engine.submit(own, greedy(8))[0] for own in prompts]).index(3)

    assert place_among(40) == place_among(200)


def test_the_oldest_prompt_takes_its_room_back_from_later_requests_that_are_decoding(load, tiny):
    checkpoint, prompts = tiny(max_position_embeddings=2048), [random_ids(60, seed) for seed in range(1, 4)]
    engine, futures = load(checkpoint, kv_cache_memory_bytes=2048 * 512, max_batch=2), []

    def submit(prompt, params):
        futures.extend(engine.submit(prompt, params))
        return futures[-1]

    others = [lambda own=own: submit(own, seeded(100)) for own in prompts]
    assert finishing_order(engine, [lambda: submit(random_ids(2000), greedy(1)), *others])[0] == 0
    assert engine.stats()["preempted"]
    assert [own.result() for own in futures[1:]] == [load(checkpoint).generate(own, seeded(100)) for own in prompts]


@pytest.mark.parametrize("pool", [None, 2048 * 512])
def test_admission_costs_the_same_at_any_max_batch(load, pool):
    prompts, costs = [random_ids(30, seed) for seed in range(600)], []
    for max_batch in (8, 1024):
        engine = load(max_batch=max_batch, kv_cache_memory_bytes=pool, prefill_chunk=64)
        costs.append(lines_run(engine, lambda engine=engine: engine.generate_batch(prompts, greedy(2))))
    assert costs[1] < 1.2 * costs[0]


def test_a_request_costs_the_same_however_many_prefixes_are_kept(load):
    engine = load(kv_cache_memory_bytes=1 << 24)
    early = lines_run(engine, lambda: engine.generate(random_ids(30, "early"), greedy(1)))
    engine.generate_batch([random_ids(30, seed) for seed in range(800)], greedy(1))
    assert lines_run(engine, lambda: engine.generate(random_ids(30, "late"), greedy(1))) < 1.2 * early


PENALTIES = {"repetition_penalty": 1.2, "frequency_penalty": 0.1, "no_repeat_ngram_size": 3}


@pytest.mark.parametrize(
    ("beams", "fields"), [(4, {"stop": "never comes"}), (4, PENALTIES), (0, PENALTIES)], ids=["stop", "beams", "plain"]
)
def test_the_cost_of_a_history_is_linear_in_its_length(load, tiny, beams, fields):
    engine = load(tiny(max_position_embeddings=512), compile="eager", enable_prefix_caching=False)

    def generate(length):
        params = greedy(length, **fields)
        out = engine.beam_search(PROMPT, params, beams)[0] if beams else engine.generate(PROMPT, params)
        assert len(out.token_ids) == length

    assert lines_run(engine, lambda: generate(400)) < 1.1 * 8 * lines_run(engine, lambda: generate(50))
