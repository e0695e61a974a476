"""The logic around CUDA graphs, on the CPU: buckets, static buffers and the step that is queued ahead."""

import random
from concurrent.futures import CancelledError
from itertools import pairwise
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from lockstep import Engine, SamplingParams
from lockstep.engine.drafting import costs
from lockstep.engine.methods import speculation
from lockstep.engine.runner import modes, rows
from lockstep.engine.runner.cuda_graphs import CudaRecorder, GraphRunner, bucket_sizes
from lockstep.engine.runner.passes import Buffers, Carried, Pass
from lockstep.kernels.ops.convolution import NONE
from lockstep.kernels.ops.sample import Sampling
from lockstep.models.inputs import Size, StepInputs
from tests.checkpoints import write_tiny_glm
from tests.engine.pricing import Bill
from tests.engine.support import Gate, assert_idle
from tests.engine.test_blanks import FIXTURE, mode_of
from tests.extras import needs

CPU = torch.device("cpu")


class FakeRecorder:
    """Like graphs in one pool, a replay overwrites its own outputs and spoils those of the others.

    It reads what it fetches only when waited for, which is as late as a copy could happen. Its `events` are the waits,
    and the logit rows of each graph that it replays.
    """

    def __init__(self):
        self.outputs, self.events, self.captures = [], [], 0

    def capture(self, run):
        static = [tensor.clone() for tensor in run()]
        self.outputs += static
        self.captures += 1

        def replay():
            self.events.append(len(static[0]))
            for tensor in self.outputs:
                tensor.fill_(-7)
            for tensor, fresh in zip(static, run(), strict=True):
                tensor.copy_(fresh)
            return static

        return replay

    def fetch(self, tensors):
        return lambda: self.events.append("wait") or tensors


@pytest.fixture
def engines(tiny, monkeypatch):
    """`engines(**options)` gives an engine that replays, its recorder, and a plain engine.

    The recorder's `passes` has the number of guessed tokens in each pass, and that of its other tokens.
    """
    opened = []

    def get(family="llama", folder=None, **options):
        folder = folder or tiny(family).folder
        options = {"compile": "eager", "device": "cpu", "threads": 1, "max_batch": 6, "prefill_chunk": 24} | options
        recorder = FakeRecorder()
        recorder.passes = []

        def runner(step, _):
            graphs = GraphRunner(step, None, recorder, options["max_batch"], options["prefill_chunk"], CPU)

            def run(work):
                guessed = work.carried.leading if work.carried else 0
                recorder.passes.append((guessed, work.size.tokens - guessed))
                return graphs(work)

            return run

        with monkeypatch.context() as patch:
            patch.setattr(modes, "Runner", runner)
            opened.append(Engine.load(folder, **options))
        opened.append(Engine.load(folder, **options))
        return opened[-2], recorder, opened[-1]

    yield get
    for engine in opened:
        engine.close()


def params(max_tokens, seed=1, **settings):
    return SamplingParams(max_tokens=max_tokens, seed=seed, ignore_eos=True, **settings)


def unchanged(ids, scores):
    return scores


def echo(*tensors):
    """A step whose token is its input plus one. Its logits are its places, and its hidden states its ids."""
    inputs = StepInputs(*tensors)
    own, hidden = inputs.logit_rows, inputs.ids[inputs.state_rows, None].float()
    return inputs.ids[own] + 1, inputs.settings.clone(), inputs.counters.float(), inputs.places[own].float(), hidden


def decoding(ids, index, seed=9):
    work = Pass()
    for table, token in enumerate(ids):
        work.add_tokens([token], table, index, [NONE, NONE])
        work.add_rows(1, 0, Sampling(seed=seed), index + 1)
    return work


def prefill(tokens, logit_rows, state_rows=0):
    work = Pass()
    work.add_tokens(list(range(tokens)), 0, 0, [NONE, NONE] * tokens)
    work.add_rows(logit_rows, state_rows, Sampling(), tokens)
    return work


def test_buckets_are_few_and_pad_a_long_pass_by_less_than_a_quarter():
    assert (bucket_sizes(1), bucket_sizes(8), bucket_sizes(11, 0, 6, 12)) == ([1], [1, 2, 4, 8], [1, 2, 4, 6, 8, 11])
    sizes = bucket_sizes(2048 + 32, 32, 2048)
    assert len(sizes) == 24 and sizes[-2:] == [2048, 2080]
    assert all(larger / (smaller + 1) < (1.25 if smaller >= 256 else 2) for smaller, larger in pairwise(sizes))


def test_buffers_keep_their_addresses_and_every_value():
    buffers = Buffers(Size(3, 3, 0), CPU)
    addresses = [tensor.data_ptr() for tensor in buffers.tensors]
    buffers.load(decoding([1, 2, 3], 7))
    buffers.load(decoding([4], 5, seed=2**63 - 1).padded(Size(3, 3, 0)))
    ids, places, counters = buffers.tensors.ids, buffers.tensors.places, buffers.tensors.counters
    assert (ids.tolist(), places[:, 0].tolist(), counters[0, 1].item()) == ([4, 0, 0], [0, -1, -1], 2**63 - 1)
    assert [tensor.data_ptr() for tensor in buffers.tensors] == addresses
    assert not any(address % 16 for address in addresses)  # Inductor copies an input that is not aligned.


def test_a_pass_gets_few_logit_rows_unless_it_needs_many():
    recorder = FakeRecorder()
    run = GraphRunner(echo, lambda work: "fallback", recorder, 4, 2048, CPU)
    at_load, outputs = recorder.captures, []
    for tokens, logit_rows, state_rows, graph_rows, captures in [
        (3, 3, 0, 4, 0), (40, 40, 0, 64, 0), (2048, 0, 0, 64, 0), (2052, 5, 0, 64, 0), (700, 64, 0, 64, 0),
        (700, 65, 0, 256, 1), (690, 256, 0, 256, 1), (70, 1, 2, 64, 2), (2100, 1, 0, 64, 3),
    ]:  # fmt: skip
        outputs.append((run(prefill(tokens, logit_rows, state_rows)), range(tokens - logit_rows, tokens)))
        assert (recorder.events[-1], recorder.captures - at_load) == (graph_rows, captures)
    for out, indices in outputs:  # No later replay has spoilt them.
        assert out.tokens == out.logits[:, 2].tolist() == [index + 1 for index in indices]
    assert outputs[-2][0].hidden.tolist() == [[[68]], [[69]]]
    assert run(prefill(700, 257)) == run(prefill(2305, 1)) == "fallback"


def test_the_large_graphs_hold_one_set_of_logits_between_them():
    held = []
    GraphRunner(echo, None, SimpleNamespace(capture=lambda run: held.append(run()[3])), 32, 2048, CPU)
    storages = {logits.untyped_storage().data_ptr(): logits.untyped_storage().nbytes() for logits in held}
    assert len(held) == 24 and sum(storages.values()) == (64 + 16 + 8 + 4 + 2 + 1) * held[0][0].nbytes


@pytest.mark.parametrize("places", [[0, 1], [2, 0]])
def test_a_pass_takes_tokens_from_the_device_before_the_host_has_waited(places):
    recorder = FakeRecorder()
    run = GraphRunner(echo, None, recorder, 4, 0, CPU)
    first, work = run(decoding([10, 20, 30], 5)), decoding([*places, 70], 6)
    work.carried = Carried(first.on_device(places)[0], 2)
    second = run(work)
    assert recorder.events == [4, 4]
    assert first.tokens == [11, 21, 31] and second.tokens == [first.tokens[place] + 1 for place in places] + [71]


def test_a_queued_pass_is_timed_from_when_the_device_could_start_it(monkeypatch):
    clock, noted, learner = SimpleNamespace(now=0), [], costs.PassCosts()
    monkeypatch.setattr(costs, "time", SimpleNamespace(perf_counter_ns=lambda: clock.now * 10**9))
    learner.note = lambda *given: noted.append(given)
    run = learner.timing(GraphRunner(echo, None, FakeRecorder(), 4, 0, CPU), None)
    first, clock.now = run(decoding([1], 0)), 1
    second, clock.now = run(decoding([1, 2], 0)), 10
    assert first.tokens and first.logprobs
    third, clock.now = run(decoding([1, 2, 3], 0)), 22
    assert second.tokens
    fourth, clock.now = run(decoding([1, 2, 3, 4], 0)), 50
    assert fourth.tokens and third.tokens
    assert noted == [(1, 10), (2, 12), (4, 28)]


@pytest.mark.parametrize("family", ["llama", "gemma2", "lfm2", "qwen3_5_moe"])
def test_an_engine_decodes_one_step_ahead_with_one_replay_for_each_token(engines, family):
    engine, recorder, plain = engines(family)
    assert engine.generate(list(range(10)), params(20)) == plain.generate(list(range(10)), params(20))
    assert recorder.events == [16] + [1, "wait"] * 19 + ["wait"]
    assert recorder.passes == [(0, 10)] + [(1, 0)] * 19


def test_each_chunk_of_prefill_is_queued_before_the_last_is_waited_for(engines):
    engine, recorder, plain = engines(prefill_chunk=8)
    assert engine.generate(list(range(20)), params(2)) == plain.generate(list(range(20)), params(2))
    assert recorder.events == [8, 8, "wait", 4, "wait", 1, "wait", "wait"]


@pytest.mark.parametrize(
    "settings",
    [
        {"repetition_penalty": 1.5, "frequency_penalty": -2.0, "presence_penalty": -2.0},
        {"logit_bias": {5: 6.0}, "no_repeat_ngram_size": 1, "top_logprobs": 2},
        {"min_tokens": 9, "stop_token_ids": list(range(100))},
        pytest.param({"regex": "[a-z ]{90}"}, marks=needs("constrained")),
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_edited_rows_step_ahead_and_are_drawn_in_one_call_for_each_pass(engines, monkeypatch, settings):
    engine, recorder, plain = engines()
    each, prompts = [params(9, seed=2), params(9, **settings), params(9, seed=3, **settings)], [[1], [2], [3]]
    expected, sizes, resample = plain.generate_batch(prompts, each), [], rows.resample
    assert expected[1].token_ids != plain.generate([2], params(9)).token_ids

    def counting(*given, **named):
        sizes.append(len(given[2]))
        return resample(*given, **named)

    monkeypatch.setattr(rows, "resample", counting)
    assert engine.generate_batch(prompts, each) == expected
    assert recorder.passes == [(0, 3)] + [(3, 0)] * 8 and sizes == [2] * 9
    assert recorder.events == [4] + [4, "wait", "wait"] * 8 + ["wait", "wait"]


@pytest.mark.parametrize(
    "settings",
    [
        {"logits_processors": [unchanged]},
        {"return_attentions": True},
        {"dola_layers": "low", "repetition_penalty": 1.2},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_a_row_that_needs_the_host_is_in_every_pass_and_leaves_the_others_their_guesses(engines, settings):
    engine, recorder, plain = engines()
    each, prompts = [params(9), params(9, **settings), params(9, presence_penalty=1.0)], [[1], [2], [3]]
    assert engine.generate_batch(prompts, each) == plain.generate_batch(prompts, each)
    assert recorder.passes == [(0, 3)] + [(2, 1)] * 8


@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
def test_the_other_rows_are_kept_when_a_request_stops_and_another_joins(engines, family):
    engine, recorder, plain = engines(family, max_batch=3)
    stops = plain.generate([2], params(3)).token_ids[2:]
    each = [params(8), params(8, stop_token_ids=stops), params(8), params(3)]
    prompts = [[1], [2], [3], [4, 5, 6, 7, 8]]
    assert engine.generate_batch(prompts, each) == plain.generate_batch(prompts, each)
    # The one token that is computed in vain is the guess after the stop.
    assert recorder.passes == [(0, 3), (3, 0), (3, 0), (3, 0), (2, 5), (3, 0), (3, 0), (2, 0)]


def test_a_failed_pass_or_draw_ends_only_the_requests_that_were_not_guessed(engines, monkeypatch):
    engine, _, plain = engines(max_batch=2)
    [batcher] = engine._worker.scheduler.batchers.values()
    run, each = batcher.run, [params(9), params(2), params(4), params(4, presence_penalty=1.0)]
    batcher.run = lambda work: 1 / 0 if 77 in work.inputs.ids else run(work)
    monkeypatch.setattr(rows, "resample", lambda *_, **__: {}["draw"])
    long, _, failed_pass, failed_draw = engine.generate_batch([[1], [2], [77], [3]], each)
    assert isinstance(failed_pass.error, ZeroDivisionError) and isinstance(failed_draw.error, KeyError)
    assert long == plain.generate([1], params(9))
    assert_idle(engine)


def test_a_step_is_queued_ahead_while_drafts_do_not_pay(engines, monkeypatch):
    Bill(monkeypatch, float, float)
    engine, recorder, plain = engines(draft="ngram")
    assert engine.generate([1, 2], params(30)) == plain.generate([1, 2], params(30))
    assert recorder.passes[-15:] == [(1, 0)] * 15


def test_drafts_have_graphs(engines, monkeypatch, tiny):
    Bill(monkeypatch, lambda rows: 100 + rows, lambda rows: 1)
    engine, recorder, plain = engines(draft=tiny().folder, max_batch=1)
    captures = recorder.captures
    assert engine.generate([1, 2], params(40)) == plain.generate([1, 2], params(40))
    assert engine.stats()["accepted"] > 20 and recorder.captures == captures


@pytest.mark.parametrize("source", ["model", "ngram"])
@pytest.mark.parametrize(
    "settings",
    [
        {"repetition_penalty": 1.1, "frequency_penalty": -2.0, "logit_bias": {40: 6.0, 41: 6.0}},
        {"min_tokens": 18, "stop_token_ids": [40], "logit_bias": {40: 30.0, 41: 20.0}},
        pytest.param({"regex": "(ab{1,3}){6}"}, marks=needs("constrained")),
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_the_edited_rows_of_drafts_are_drawn_with_their_pass(engines, monkeypatch, tiny, settings, source):
    Bill(monkeypatch, lambda rows: 100 + rows, lambda rows: 1)
    engine, _, plain = engines(draft=tiny().folder if source == "model" else source)
    each, prompts = [params(24, seed, **settings) for seed in range(3)], [[1], [2], [3]]
    expected = plain.generate_batch(prompts, each)
    monkeypatch.setattr(speculation, "_DRAW_ROW_BY_ROW", ())
    monkeypatch.delattr(rows.Logits, "redraw")  # This is the way of a row that is drawn by itself.
    assert engine.generate_batch(prompts, each) == expected
    assert engine.stats()["accepted"] > 3 and not any(out.error for out in expected)


def test_a_grammar_that_fails_on_a_draft_does_not_fail_the_request(engines, monkeypatch, tiny):
    Bill(monkeypatch, lambda rows: 100 + rows, lambda rows: 1)
    engine, _, plain = engines(draft=tiny().folder)
    monkeypatch.setattr(speculation.TokenSampler, "redraws_along", failing := mock.Mock(side_effect=ValueError))
    expected = plain.generate([1], params(20, logit_bias={40: 6.0}))
    monkeypatch.setattr(speculation, "_DRAW_ROW_BY_ROW", ())
    assert engine.generate([1], params(20, logit_bias={40: 6.0})) == expected and failing.called


@pytest.mark.parametrize("model", FIXTURE["models"])
def test_blanks_are_filled_one_step_ahead(engines, tmp_path, model):
    write_tiny_glm(tmp_path, **FIXTURE["models"][model])
    engine, recorder, plain = engines(folder=tmp_path)
    for case in (case for case in FIXTURE["cases"] if case["model"] == model):
        arguments = case["context"], params(5)
        assert engine.fill(*arguments, **mode_of(case)) == plain.fill(*arguments, **mode_of(case))
        assert recorder.passes[-4:] == [(1, 0)] * 4


@pytest.mark.parametrize("draft", [None, "ngram"])
@pytest.mark.parametrize("family", ["llama", "lfm2", "qwen3_5"])
def test_changing_batches_and_stops_give_the_plain_completions(engines, family, draft):
    engine, recorder, plain = engines(family, max_seq_len=32, prefill_chunk=4, draft=draft)
    stops = plain.generate([1], params(8)).token_ids[4:5]
    each = [
        params(20, stop_token_ids=stops), params(3), params(40, top_k=5), params(9, temperature=0),
        params(12, repetition_penalty=3.0, logit_bias={5: 4.0}), params(7, return_logits=True, top_logprobs=2),
        params(1), params(5, return_hidden_states=True), params(15, seed=4), params(40, top_p=0.5),
    ]  # fmt: skip
    prompts = [[1] + [2, 3] * n for n in range(10)]
    actual, expected = engine.generate_batch(prompts, each), plain.generate_batch(prompts, each)
    assert actual == expected
    assert torch.equal(actual[5].logits, expected[5].logits)
    assert {1, 2, 4, 6} <= set(recorder.events)


def random_params(rng):
    choices = [
        {"top_p": 0.8}, {"top_k": 4}, {"temperature": 0}, {"repetition_penalty": 1.7}, {"logit_bias": {7: 3.0}},
        {"frequency_penalty": 0.4}, {"min_tokens": 3}, {"stop_token_ids": list(range(30))}, {"top_logprobs": 2},
        {"stop_token_ids": list(range(100, 150))}, {"logits_processors": [unchanged]}, {"return_scores": True},
        {"return_hidden_states": True},
    ]  # fmt: skip
    settings = {name: value for own in rng.sample(choices, rng.randint(0, 2)) for name, value in own.items()}
    return params(rng.randint(3, 24), rng.getrandbits(32), **settings)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
def test_requests_that_join_end_and_are_cancelled_at_random_get_the_plain_completions(engines, family, seed):
    rng = random.Random(seed)
    engine, recorder, plain = engines(family, max_batch=5, prefill_chunk=8, max_seq_len=64)
    stems = [rng.choices(range(290), k=30) for _ in range(2)]
    requests = [(rng.choice(stems)[: rng.randint(1, 30)], random_params(rng)) for _ in range(24)]
    [(cache, batcher)] = engine._worker.scheduler.batchers.items()
    for pool in cache.pages.values() if seed else ():  # This leaves too few pages for a full batch.
        pool.size = pool.allowance = 7
    futures, run, doomed = [], batcher.run, rng.sample(range(24), 8)

    def cancelling(work):
        running = [futures[number] for number in doomed if not futures[number].done()]
        if running and work.carried and rng.random() < 0.15:
            rng.choice(running[:2]).cancel()
        return run(work)

    gate, doomed = Gate(), sorted(doomed)
    engine.submit([1], params(1, logits_processors=[gate]))
    with gate:  # Every request is queued before the next pass, so the schedule follows from the seed alone.
        futures += [engine.submit(*request)[0] for request in requests]
        batcher.run = cancelling
    for future, request in zip(futures, requests, strict=True):
        try:
            assert future.result() == plain.generate(*request)
        except CancelledError:
            assert futures.index(future) in doomed
    assert any(future.cancelled() for future in futures) and bool(engine.stats()["preempted"]) == bool(seed)
    assert sum(bool(guessed and others) for guessed, others in recorder.passes) > 20
    assert_idle(engine)


def test_graphs_with_adapters_are_captured_when_first_needed(engines, tiny, lora):
    engine, recorder, plain = engines(backend="reference", max_batch=3)
    for each in engine, plain:
        each.load_adapter("a", lora(tiny()).folder)
    engine.generate([1], params(3))
    captured, each = recorder.captures, [params(9), params(5, adapter="a"), params(3)]
    assert captured == len(bucket_sizes(27, 3, 24))
    actual, expected = (own.generate_batch([[1], [1], [2]], each) for own in (engine, plain))
    assert [out.token_ids for out in actual] == [out.token_ids for out in expected]
    assert actual[1].token_ids != actual[0].token_ids[:5] and recorder.captures > captured


def test_a_guess_left_by_an_ended_request_reaches_no_later_one(engines):
    engine, _, plain = engines(max_batch=2)
    with engine.stream([1, 2], params(100)) as stream:
        next(stream)
        stream.cancel()
        beside = engine.generate([1, 2, 3], params(10))
    assert beside == plain.generate([1, 2, 3], params(10))
    out = engine.generate([4], params(5))
    for prompt in ([4, *out.token_ids], [4, *out.token_ids[:-1], 9], [5, *out.token_ids]):
        assert engine.generate(prompt, params(4)) == plain.generate(prompt, params(4))
    assert engine.beam_search([4], params(8), beams=2) == plain.beam_search([4], params(8), beams=2)


def test_a_guess_is_dropped_when_its_page_table_goes_to_another_sequence(engines):
    engine, _, plain = engines(max_batch=2)
    first = [1, 2, 3, 4, 5, 6]
    answer = plain.generate(first, params(2)).token_ids
    second = [1, 2, 3, 4, 5, 9, *answer]  # Its last token is the one guessed after `first`, at the same index.
    engine.generate([*second, *range(20, 40)], params(1))
    engine.generate(first, params(9, stop_token_ids=answer[1:]))
    assert engine.generate(second, params(3)) == plain.generate(second, params(3))


@pytest.mark.cuda
def test_real_graphs_replay_with_new_inputs():
    run = GraphRunner(echo, None, CudaRecorder(), 4, 0, torch.device("cuda"))
    outputs = [run(decoding([10 + step] * rows, step)) for step, rows in enumerate([3, 3, 3, 1, 1, 4])]
    assert [out.tokens[-1] for out in outputs] == [11, 12, 13, 14, 15, 16]
    assert [out.logits[0, 1].item() for out in outputs] == [0, 1, 2, 3, 4, 5]
    first, work = run(prefill(40, 40)), decoding([39, 2], 0)
    work.carried = Carried(first.on_device([39, 2])[0], 2)
    assert run(work).tokens == [41, 4] and first.logits[:, 1].tolist() == list(range(40))
