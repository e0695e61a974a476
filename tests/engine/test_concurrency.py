import asyncio
import gc
import os
import random
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from lockstep import Engine
from tests.engine.support import PATIENCE, PROMPT, QUIET, Gate, assert_idle, greedy, joined, random_ids, seeded


def test_threads_with_random_cancellations(load):
    engine, alone = load(max_batch=4, prefill_chunk=16), load(max_batch=1)
    requests = [(random_ids(1 + 3 * index, index % 3), seeded(4 + index % 9, seed=index)) for index in range(24)]
    expected = [alone.generate(*request) for request in requests]

    def client(seed):
        rng = random.Random(seed)
        for index in rng.choices(range(24), k=4):
            whole, stream = expected[index], engine.stream(*requests[index])
            if rng.random() < 0.4:
                stream.cancel()
                part = joined(stream)
                assert part.logprobs == whole.logprobs[: len(part.token_ids)]
            elif rng.random() < 0.3:
                next(stream)
            else:
                assert joined(stream) == whole
                assert engine.score(whole.prompt_token_ids, whole.token_ids).logprobs == whole.logprobs

    with ThreadPoolExecutor(64) as pool:
        list(pool.map(client, range(64)))
    assert_idle(engine)


def test_more_streams_than_max_batch_read_in_turn_by_one_thread(load):
    engine, prompts = load(max_batch=2), [[token] for token in range(5)]
    rounds = list(zip(*(engine.stream(prompt, seeded()) for prompt in reversed(prompts)), strict=True))
    assert [chunk.completion for chunk in reversed(rounds[-1])] == engine.generate_batch(prompts, seeded())


def test_decoding_does_not_wait_for_a_reader(load):
    engine = load(max_batch=1)
    unread = engine.stream(PROMPT, seeded(100))
    assert engine.generate(PROMPT, seeded(100)) == joined(unread)


def test_a_long_prefill_yields_after_every_chunk(load):
    engine, gate, seen = load(prefill_chunk=10), Gate(), []

    def watch(ids, scores):
        seen.append(engine.stats()["prefill_tokens"])
        return scores

    running = engine.stream([1], greedy(6, logits_processors=[gate, watch]))
    with gate:
        joining = engine.stream(random_ids(100), greedy(1))
    assert (joined(running).finish_reason, joined(joining).finish_reason) == ("length", "length")
    assert seen == [1, 11, 21, 31, 41, 51]


@pytest.mark.parametrize("how", ["cancel", "cancel from a thread", "with", "drop"])
def test_a_cancellation_takes_effect_within_a_step(engine, how):
    gate = Gate(at=3)
    stream = engine.stream(PROMPT, seeded(100, logits_processors=[gate]))
    with gate:
        if how == "drop":
            del stream
        elif how == "with":
            with stream:
                pass
        elif how == "cancel":
            stream.cancel()
        else:
            with ThreadPoolExecutor() as pool:
                pool.submit(stream.cancel)
    assert_idle(engine)
    assert gate.calls == 3
    if how != "drop":
        out = joined(stream)
        assert (out.token_ids, out.finish_reason) == (engine.generate(PROMPT, seeded(3)).token_ids, "cancelled")


def test_timeouts_while_decoding_queued_and_prefilling(load):
    engine, gate = load(max_batch=2, prefill_chunk=4), Gate(at=2)
    pacer = engine.stream([1], greedy(3, logits_processors=[opening := Gate(), gate]))
    with opening:
        prefilling, queued = (engine.stream(random_ids(100), seeded(timeout=0.1)) for _ in range(2))
    with gate:
        time.sleep(0.11)
    for stream in (prefilling, queued):
        out = joined(stream)
        assert (out.token_ids, out.finish_reason) == ([], "timeout")
    assert joined(pacer).finish_reason == "length"
    assert engine.stats()["prefill_tokens"] <= 1 + 4

    def dawdle(ids, scores):
        time.sleep(0.11 * (ids.shape[1] == 4))
        return scores

    params = seeded(50, timeout=0.1, logits_processors=[dawdle])
    out = engine.generate([1, 2], params)
    assert out.finish_reason == "timeout" and len(out.token_ids) <= 3
    assert out.token_ids == engine.generate([1, 2], seeded(len(out.token_ids))).token_ids
    assert {beam.finish_reason for beam in engine.beam_search([1, 2], params, beams=2)} == {"timeout"}
    assert_idle(engine)


def raising(error):
    def callback(ids, scores):
        if ids.shape[1] > len(PROMPT) + 1:
            raise error
        return scores

    return callback


@pytest.mark.parametrize(
    ("fields", "error"),
    [
        ({"logits_processors": [raising(KeyError("mine"))]}, KeyError),
        ({"logits_processors": [raising(SystemExit())]}, RuntimeError),
        ({"logits_processors": [lambda ids, scores: None]}, TypeError),
        ({"logits_processors": [lambda ids, scores: scores * torch.nan]}, FloatingPointError),
        ({"logits_processors": [lambda ids, scores: scores - torch.inf]}, FloatingPointError),
        ({"stopping_criteria": [lambda ids, scores: 1 / 0]}, ZeroDivisionError),
    ],
)
def test_a_failing_request_leaves_its_batch_mates_alone(engine, fields, error):
    alone, failing = engine.generate(PROMPT, seeded()), seeded(**fields)
    first, failed, last = engine.generate_batch([PROMPT] * 3, [seeded(), failing, seeded()])
    assert first == last == alone
    assert failed.finish_reason == "error" and isinstance(failed.error, error)
    assert isinstance(joined(engine.stream(PROMPT, failing)).error, error)
    with pytest.raises(error):
        engine.generate(PROMPT, failing)
    assert_idle(engine)


def test_nan_logits_fail_only_their_request(engine, model):
    embedding = model.get_input_embeddings().weight.clone()
    expected = engine.generate(PROMPT, greedy(seed=0))
    engine._runtime.model.parts["embedding.weight"].target.write(
        range(320), embedding.index_fill(0, torch.tensor(7), torch.nan)
    )
    failed, mate = engine.generate_batch([[1, 7, 2], PROMPT], greedy(seed=0))
    assert isinstance(failed.error, FloatingPointError) and mate == expected
    with pytest.raises(FloatingPointError, match="NaN"):
        engine.score([7], [1])
    assert engine.generate_batch([PROMPT] * 8, greedy(seed=0)) == [expected] * 8


def test_a_callback_cannot_wait_for_its_own_engine(engine):
    with pytest.raises(RuntimeError, match="callback"):
        engine.generate(PROMPT, greedy(stopping_criteria=[lambda ids, scores: engine.generate(PROMPT)]))


def test_a_streamer_that_raises_ends_its_request(engine):
    class Streamer:
        ended = False

        def put(self, value):
            raise OSError("closed")

        def end(self):
            self.ended = True

    with pytest.raises(OSError, match="closed"):
        engine.generate(PROMPT, greedy(100), streamer=(streamer := Streamer()))
    assert streamer.ended
    assert_idle(engine)


def test_asyncio_tasks_share_an_engine(load):
    engine, prompts = load(max_batch=3), [[token] for token in range(8)]

    async def read(prompt):
        return joined([chunk async for chunk in engine.astream(prompt, seeded())])

    async def main():
        return await asyncio.gather(*map(read, prompts))

    assert asyncio.run(main()) == engine.generate_batch(prompts, seeded())


def test_the_loop_runs_while_the_engine_is_busy_and_a_cancelled_task_ends_its_request(engine):
    gate = Gate()

    async def main():
        stream = engine.astream(PROMPT, seeded(100, logits_processors=[gate]))
        with gate, pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(stream), 0.01)
        return [chunk async for chunk in stream]

    assert joined(asyncio.run(main())).finish_reason == "cancelled"
    assert gate.calls == 1
    assert_idle(engine)


@pytest.mark.parametrize("call", [Engine.generate, lambda *arguments: list(Engine.stream(*arguments))])
def test_ctrl_c_cancels_the_request(engine, call):
    gate, main = Gate(at=2), threading.main_thread().ident

    def interrupt(ids, scores):
        if gate.calls == 1:
            time.sleep(0.05)  # Lets the caller get as far as waiting.
            signal.pthread_kill(main, signal.SIGINT)
        return scores

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits SIG_IGN.
    try:
        with pytest.raises(KeyboardInterrupt):
            call(engine, PROMPT, seeded(100, logits_processors=[interrupt, gate]))
    finally:
        signal.signal(signal.SIGINT, previous)
    with gate:
        pass
    assert_idle(engine)
    assert gate.calls == 2


def test_close_cancels_what_runs_and_refuses_more(load):
    engine, gate = load(max_batch=1), Gate()
    running = engine.stream(PROMPT, greedy(100, logits_processors=[gate, lambda ids, scores: engine.close() or scores]))
    with gate:
        queued = engine.stream(PROMPT)
    assert [joined(stream).finish_reason for stream in (running, queued)] == ["cancelled"] * 2
    engine.close()
    for call in (
        lambda: engine.generate("a"),
        lambda: engine.stream("a"),
        lambda: engine.score("a", "b"),
        engine.stats,
    ):
        with pytest.raises(RuntimeError, match="closed"):
            call()


def test_a_dropped_engine_ends_its_thread_once_its_streams_are_gone(tiny):
    engine = Engine.load(tiny().folder, **QUIET)
    thread, stream = engine._worker._thread, engine.stream(PROMPT, greedy())
    del engine
    gc.collect()
    assert joined(stream).finish_reason == "length"
    del stream
    thread.join(PATIENCE)
    assert not thread.is_alive()


SCRIPT = """
import os, sys
from lockstep import Engine, SamplingParams

engine = Engine.load(sys.argv[1], compile="eager", threads=1, device="cpu")
streams = [engine.stream([1], SamplingParams(ignore_eos=True)) for _ in range(200)]
if not os.fork():
    for call in (lambda: engine.generate([1]), streams[-1].__next__):
        try:
            call()
        except RuntimeError as error:
            print(error)
    sys.exit()
print(os.wait()[1], next(streams[0]).finish_reason)
streams += [engine.stream([1], SamplingParams(ignore_eos=True)) for _ in range(200)]
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_fork_and_an_exit_with_requests_running(tiny):
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", SCRIPT, tiny().folder]
    result = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, check=True)
    assert result.stdout.count("does not survive a fork") == 2
    assert result.stdout.endswith("0 None\n")
    assert "Traceback" not in result.stderr


def test_an_interval_gathers_tokens_but_not_the_first_text_or_the_end(load):
    engine, go = load(max_batch=1), threading.Event()
    ahead = engine.stream(PROMPT, greedy(1, logits_processors=[lambda _, scores: go.wait(PATIENCE) and scores]))
    stream = engine.stream(PROMPT, seeded(30))
    stream.interval = 1e6
    go.set()
    chunks, whole = list(stream), engine.generate(PROMPT, seeded(30))
    assert joined(ahead).finish_reason == "length"
    assert not any(chunk.text for chunk in chunks[:-2]) and chunks[-2].text and len(chunks[-1].token_ids) > 1
    assert joined(chunks) == whole
    with pytest.raises(ValueError, match="interval"):
        stream.interval = -1
