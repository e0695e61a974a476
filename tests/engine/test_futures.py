"""`submit` and its kin, the tokenizer, typed errors, and a compute thread that fails."""

import asyncio
import gc
import pickle
import sys
from concurrent.futures import CancelledError, ThreadPoolExecutor, wait

import pytest
import transformers

from lockstep import (
    ArgumentError,
    BeamSearch,
    Engine,
    EngineClosedError,
    EngineFailedError,
    PromptTooLongError,
    SamplingParams,
)
from lockstep.engine.cache.sequence import Sequence
from tests.checkpoints import BOS_ID, EOS_ID
from tests.engine.support import PATIENCE, PROMPT, QUIET, Gate, assert_idle, greedy, joined, seeded


def test_futures_hold_what_the_blocking_calls_return(engine):
    assert [own.result() for own in engine.submit(PROMPT, seeded(), n=11)] == engine.generate_batch(
        [PROMPT], seeded(), 11
    )
    assert engine.submit_search(PROMPT, seeded(), BeamSearch(3)).result() == engine.beam_search(PROMPT, seeded(), 3)
    assert engine.submit_choices("The", [" sea", " tea"], 0.5).result() == engine.choose("The", [" sea", " tea"], 0.5)
    assert asyncio.run(engine.agenerate(PROMPT, seeded())) == engine.generate(PROMPT, seeded())
    with pytest.raises(ValueError, match="n must be"):
        engine.submit(PROMPT, n=0)


def test_streams_of_samples(engine):
    async def main():
        return [joined([chunk async for chunk in stream]) for stream in engine.astream_samples(PROMPT, seeded(), 3)]

    assert asyncio.run(main()) == engine.generate_batch([PROMPT], seeded(), 3)


def test_cancelling_a_future_ends_its_request_and_no_other(load):
    engine, gate = load(max_batch=2), Gate(at=3)
    first, running, queued, last = futures = engine.submit(PROMPT, seeded(50, logits_processors=[gate]), n=4)
    with gate:
        assert running.cancel() and queued.cancel()
    assert not wait(futures, PATIENCE).not_done
    assert 100 <= gate.calls <= 102
    expected = engine.generate_batch([PROMPT], seeded(50), 4)
    assert [first.result(), last.result()] == expected[::3]
    assert_idle(engine)


def test_cancelling_the_task_ends_the_request(engine):
    gate = Gate()

    async def main():
        task = asyncio.create_task(engine.agenerate(PROMPT, seeded(100, logits_processors=[gate])))
        await asyncio.sleep(0)
        with gate:
            task.cancel()
            await asyncio.wait([task])
        assert task.cancelled()

    asyncio.run(main())
    assert_idle(engine)
    assert gate.calls == 1


def test_a_failed_future_raises_and_only_an_unfinished_one_keeps_its_engine(tiny):
    engine, gate = Engine.load(tiny().folder, **QUIET), Gate()
    [failed] = engine.submit(PROMPT, greedy(stopping_criteria=[lambda ids, scores: 1 / 0]))
    assert isinstance(failed.exception(), ZeroDivisionError)
    [future], thread = engine.submit(PROMPT, greedy(logits_processors=[gate])), engine._worker._thread
    with gate:
        del engine, failed
        gc.collect()
    assert future.result().finish_reason == "length"
    for _ in range(10 * PATIENCE):
        gc.collect()
        thread.join(0.1)
        if not thread.is_alive():
            break
    assert not thread.is_alive() and future.done()


def test_a_callback_that_exits_harms_no_other_request(engine, caplog):
    gate = Gate()
    futures = engine.submit(PROMPT, seeded(logits_processors=[gate]), n=3)
    with gate:
        for future in futures:
            future.add_done_callback(sys.exit)
    assert [future.result(PATIENCE) for future in futures] == engine.generate_batch([PROMPT], seeded(), 3)
    assert caplog.text.count("a future's callback failed") == 3


def test_closing_fails_an_awaited_score_and_does_not_cancel_its_task(load):
    engine, gate = load(max_batch=1), Gate()
    engine.submit(PROMPT, greedy(stopping_criteria=[lambda *_: engine.close() or False], logits_processors=[gate]))
    with gate:
        queued = engine.submit_choices(PROMPT, [[1]])

    async def main():
        with pytest.raises(EngineClosedError, match="closed before the request ended"):
            await asyncio.wrap_future(queued)

    asyncio.run(main())
    assert isinstance(queued.exception(), CancelledError)


def test_the_tokenizer_agrees_with_transformers(engine, tiny, load):
    ours, theirs = engine.tokenizer, transformers.AutoTokenizer.from_pretrained(tiny().folder)
    messages = [{"role": "user", "content": "The sea"}]
    text = theirs.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    assert ours.apply_chat_template(messages, tokenize=False) == text
    assert ours.apply_chat_template(messages) == theirs.encode(text, add_special_tokens=False)
    assert ours.encode("The sea") == theirs.encode("The sea")
    assert ours.decode(ours.encode("The sea"), skip_special_tokens=True) == "The sea"
    assert (ours.bos_token_id, ours.eos_token_id, ours.all_special_ids) == (BOS_ID, EOS_ID, [BOS_ID, EOS_ID])
    assert ours.special_tokens_map == theirs.special_tokens_map
    assert engine.prompt_token_ids("The sea", SamplingParams(truncate_prompt_tokens=1)) == ours.encode("The sea")[-1:]
    assert load(tiny(tokenizer=False)).tokenizer is None


@pytest.mark.parametrize(
    ("prompt", "fields", "param", "kind"),
    [
        ([1] * 128, {}, "prompt", PromptTooLongError),
        ([320], {}, "prompt", ValueError),
        (5, {}, "prompt", TypeError),
        ([1], {"top_p": 0}, "top_p", ValueError),
        ([1], {"seed": "a"}, "seed", TypeError),
        ([1], {"logit_bias": {320: 1}}, "logit_bias", ValueError),
        ([1], {"min_tokens": 200}, "min_tokens", ValueError),
    ],
)
def test_an_error_names_its_argument_even_in_another_process(engine, prompt, fields, param, kind):
    with pytest.raises(kind) as caught:
        engine.submit(prompt, SamplingParams(**fields))
    copied = pickle.loads(pickle.dumps(caught.value))
    assert isinstance(copied, ArgumentError) and (copied.param, str(copied)) == (param, str(caught.value))


def test_a_closed_engine_has_an_error_of_its_own(engine):
    engine.close()
    with pytest.raises(EngineClosedError, match="closed"):
        engine.submit(PROMPT)


@pytest.mark.parametrize("broken", ["reserve", "advance", "release"])
def test_if_the_compute_thread_fails_every_caller_gets_the_error(load, monkeypatch, broken):
    engine, gate, fault = load(max_batch=2), Gate(), MemoryError("broken")

    def fail(*_, **__):
        raise fault

    stream = engine.stream(PROMPT, seeded(100, logits_processors=[gate]))
    with ThreadPoolExecutor() as pool:
        with gate:
            futures = [*engine.submit(PROMPT, seeded(3), n=3), engine.submit_choices([1], [[2]])]
            futures += [pool.submit(engine.generate, PROMPT), pool.submit(engine.update_weights, {})]
            monkeypatch.setattr(Sequence, broken, fail)
        errors = [future.exception(PATIENCE) for future in futures]
    errors.append(joined(stream).error)
    for call in (engine.stats, lambda: engine.generate(PROMPT)):
        with pytest.raises(EngineFailedError, match="compute thread has failed: MemoryError") as caught:
            call()
        errors.append(caught.value)
    assert all(isinstance(error, EngineFailedError) and error.__cause__ is fault for error in errors)
