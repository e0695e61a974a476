"""The logic around CUDA graphs, on the CPU: buckets, static buffers and the step that is queued ahead."""

import pytest
import torch

from lockstep import Engine, SamplingParams
from lockstep.engine.runner import modes
from lockstep.engine.runner.cuda_graphs import CudaRecorder, GraphRunner, bucket_sizes
from lockstep.engine.runner.passes import Buffers, Pass, Runner
from lockstep.kernels.ops.convolution import NONE
from lockstep.kernels.ops.sample import Sampling
from lockstep.models.inputs import Size, StepInputs
from tests.engine.pricing import Bill

CPU = torch.device("cpu")


class FakeRecorder:
    """Like graphs in one pool, a replay overwrites its own outputs and spoils those of the others.

    It reads what it fetches only when waited for, which is as late as a copy could happen.
    """

    def __init__(self):
        self.outputs, self.events = [], []

    def capture(self, run):
        static = [tensor.clone() for tensor in run()]
        self.outputs += static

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
    """`engines(**options)` gives an engine that replays, its recorder, and a plain engine."""
    opened = []

    def get(family="llama", **options):
        options = {"compile": "eager", "device": "cpu", "threads": 1, "max_batch": 6} | options
        recorder = FakeRecorder()
        with monkeypatch.context() as patch:
            patch.setattr(
                modes,
                "Runner",
                lambda step, _: GraphRunner(step, Runner(step, CPU), recorder, step.cache.size.tables, 0, CPU),
            )
            opened.append(Engine.load(tiny(family).folder, **options))
        for batcher in opened[-1]._worker.scheduler.batchers.values():
            batcher.steps_ahead = True
        opened.append(Engine.load(tiny(family).folder, **options))
        return opened[-2], recorder, opened[-1]

    yield get
    for engine in opened:
        engine.close()


def params(max_tokens, seed=1, **settings):
    return SamplingParams(max_tokens=max_tokens, seed=seed, ignore_eos=True, **settings)


def echo(*tensors):
    """A step whose token is its input plus one."""
    inputs = StepInputs(*tensors)
    rows = inputs.logit_rows
    return inputs.ids[rows] + 1, inputs.settings.clone(), inputs.counters.float(), inputs.places[rows].float()


def decoding(ids, index, continues=True, seed=9, state_rows=0):
    work = Pass(next_handovers=[NONE, NONE] * len(ids) if continues else None)
    for table, token in enumerate(ids):
        work.add_tokens([token], table, index, [NONE, NONE])
        work.add_rows(1, state_rows, Sampling(seed=seed), index + 1)
    return work


@pytest.mark.parametrize(("max_batch", "sizes"), [(1, [1]), (2, [1, 2]), (6, [1, 2, 4, 6]), (8, [1, 2, 4, 8])])
def test_bucket_sizes(max_batch, sizes):
    assert bucket_sizes(max_batch) == sizes


def test_buffers_keep_their_addresses_and_every_value():
    buffers = Buffers(Size(3, 3, 0), CPU)
    addresses = [tensor.data_ptr() for tensor in buffers.tensors]
    buffers.load(decoding([1, 2, 3], 7))
    buffers.load(decoding([4], 5, seed=2**63 - 1).padded(Size(3, 3, 0)))
    ids, places, counters = buffers.tensors.ids, buffers.tensors.places, buffers.tensors.counters
    assert (ids.tolist(), places[:, 0].tolist(), counters[0, 1].item()) == ([4, 0, 0], [0, -1, -1], 2**63 - 1)
    assert [tensor.data_ptr() for tensor in buffers.tensors] == addresses
    assert not any(address % 16 for address in addresses)  # Inductor copies an input that is not aligned.


def test_the_next_step_is_queued_before_a_token_is_read_and_dropped_if_the_guess_was_wrong():
    recorder = FakeRecorder()
    run = GraphRunner(echo, lambda work: "fallback", recorder, 4, 0, CPU)
    first = run(decoding([10, 20, 30], 5))
    assert (first.tokens, recorder.events) == ([11, 21, 31], [4, 4, "wait"])
    for work, tokens, events in [
        (decoding([11, 21, 31], 6), [12, 22, 32], [4, "wait"]),
        (decoding([12, 99, 32], 7), [13, 100, 33], [4, 4, "wait"]),
        (decoding([13, 100], 8), [14, 101], [2, 2, "wait"]),
        (decoding([14, 101], 9, continues=False), [15, 102], ["wait"]),
    ]:
        recorder.events.clear()
        assert (run(work).tokens, recorder.events) == (tokens, events)
    assert first.logits.tolist() == [[table, 5, 6] for table in range(3)]
    assert run(decoding([1] * 5, 0)) == run(decoding([1], 0, state_rows=1)) == "fallback"


@pytest.mark.parametrize("family", ["llama", "gemma2", "lfm2", "qwen3_5_moe"])
def test_an_engine_decodes_one_step_ahead_with_one_replay_for_each_token(engines, family):
    engine, recorder, plain = engines(family)
    assert engine.generate(list(range(10)), params(20)) == plain.generate(list(range(10)), params(20))
    assert recorder.events == [1] + [1, "wait"] * 18 + ["wait"]


def test_a_step_is_queued_ahead_while_drafts_do_not_pay(engines, monkeypatch):
    Bill(monkeypatch, float, float)
    engine, recorder, plain = engines(draft="ngram")
    assert engine.generate([1, 2], params(30)) == plain.generate([1, 2], params(30))
    assert recorder.events[-31:] == [1, "wait"] * 15 + ["wait"]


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


def test_graphs_with_adapters_are_captured_when_first_needed(engines, tiny, lora):
    engine, recorder, plain = engines(backend="reference", max_batch=3)
    for each in engine, plain:
        each.load_adapter("a", lora(tiny()).folder)
    engine.generate([1], params(3))
    captured, each = len(recorder.outputs), [params(9), params(5, adapter="a"), params(3)]
    assert captured == 4 * len(bucket_sizes(3))
    actual, expected = (own.generate_batch([[1], [1], [2]], each) for own in (engine, plain))
    assert [out.token_ids for out in actual] == [out.token_ids for out in expected]
    assert actual[1].token_ids != actual[0].token_ids[:5] and len(recorder.outputs) > captured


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
