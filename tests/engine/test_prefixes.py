import pytest

from tests.engine.support import Gate, greedy, joined, random_ids, seeded

STEM = random_ids(50)


def cost(engine, prompt):
    """How many tokens of `prompt` are computed, and how many reused."""
    before = engine.stats()
    engine.generate(prompt, greedy(1))
    return tuple(engine.stats()[name] - before[name] for name in ("prefill_tokens", "reused_tokens"))


def test_the_longest_known_prefix_is_reused(engine):
    assert cost(engine, STEM) == (50, 0)
    assert cost(engine, random_ids(20, 1)) == (20, 0)
    assert cost(engine, [*STEM[:10], 1, 2]) == (2, 10)
    assert cost(engine, [*STEM, 1, 2, 3]) == (3, 50)
    assert cost(engine, STEM) == (1, 49)
    engine.reset_prefix_cache()
    assert cost(engine, STEM) == (50, 0)


def test_a_reply_is_part_of_the_next_turns_prefix(engine):
    reply = engine.generate(STEM, seeded()).token_ids
    assert cost(engine, [*STEM, *reply, 1]) == (2, 57)  # The last token of the reply was never fed.


def test_reuse_after_a_cancellation(engine):
    gate = Gate(at=3)
    stream = engine.stream(STEM, seeded(50, logits_processors=[gate]))
    with gate:
        stream.cancel()
    assert cost(engine, STEM + joined(stream).token_ids) == (1, 52)


def test_a_prefill_cancelled_half_way_is_kept(load):
    engine, opening, third = load(prefill_chunk=10), Gate(), Gate(at=4)
    pacer = engine.stream([1], greedy(4, logits_processors=[opening, third]))
    with opening:
        stream = engine.stream(STEM)
    with third:
        stream.cancel()
    assert (joined(stream).token_ids, joined(pacer).finish_reason) == ([], "length")
    assert cost(engine, STEM) == (20, 30)


def test_a_batch_computes_a_shared_prefix_once(engine):
    engine.generate_batch([[*STEM, token] for token in range(4)], greedy(2))
    assert engine.stats()["prefill_tokens"] == 54


def test_reuse_can_be_turned_off(load):
    engine = load(enable_prefix_caching=False)
    assert [cost(engine, STEM), cost(engine, STEM)] == [(50, 0)] * 2


@pytest.mark.parametrize("max_batch", [1, 8])
def test_choices_compute_their_context_once(load, max_batch):
    engine = load(max_batch=max_batch, enable_prefix_caching=False)
    engine.choose(STEM, [[1, 2, 3], [4, 5], [6], [7, 8, 9, 10]])
    assert engine.stats()["prefill_tokens"] == 50 + 2 + 1 + 3


def test_a_completion_counts_the_tokens_that_it_found_in_the_cache(load):
    engine, prompt = load(), random_ids(40)
    outs = [engine.generate(each, greedy(2)) for each in (prompt, prompt, [*prompt[:20], prompt[20] ^ 1, 5])]
    outs.append(engine.beam_search(prompt, beams=2, max_tokens=2)[1])
    assert [out.num_cached_tokens for out in outs] == [0, 39, 20, 39]
