"""Naive oracles on transformers' models, and tools to steer an engine."""

import random
import threading

import torch

from lockstep import SamplingParams
from tests.checkpoints import TRANSFORMERS_4

GPT2, SMOL, SMOL_360 = (
    "openai-community/gpt2",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "HuggingFaceTB/SmolLM2-360M-Instruct",
)
QUIET = {"threads": 1, "device": "cpu"}
PROMPT = [298, 40, 41, 42, 43, 44, 45]
PATIENCE = 60  # Seconds. Only a hang takes this long.


def in_transformers(name, dtype=torch.float32):
    import transformers

    option = {"torch_dtype" if TRANSFORMERS_4 else "dtype": dtype}
    return transformers.AutoModelForCausalLM.from_pretrained(name, **option).requires_grad_(False)


def greedy(max_tokens=8, **fields):
    return SamplingParams(**{"max_tokens": max_tokens, "temperature": 0, "ignore_eos": True} | fields)


def seeded(max_tokens=8, **fields):
    return SamplingParams(**{"max_tokens": max_tokens, "seed": 11, "ignore_eos": True} | fields)


def random_ids(length, seed=0):
    return random.Random(seed).choices(range(290), k=length)


def logits_of(model, context, continuation):
    """The logits that predict each token of `continuation`, from one pass with no cache."""
    ids = torch.tensor([[*context, *continuation[:-1]]])
    return model(ids, logits_to_keep=len(continuation), use_cache=False).logits[0]


def pick(logprobs, tokens):
    return logprobs[range(len(tokens)), list(tokens)].tolist()


def logprobs_of(model, context, continuation, temperature=1.0):
    return pick((logits_of(model, context, continuation) / temperature).log_softmax(1), continuation)


def assert_greedy(model, out, tolerance=1e-4):
    """If each token is the best after those before it, the whole is what greedy decoding gives."""
    logprobs = logits_of(model, out.prompt_token_ids, out.token_ids).log_softmax(1)
    assert out.token_ids == logprobs.argmax(1).tolist()
    assert_near(out.logprobs, pick(logprobs, out.token_ids), tolerance)


def assert_near(actual, expected, tolerance=1e-4):
    torch.testing.assert_close(torch.as_tensor(actual), torch.as_tensor(expected), atol=tolerance, rtol=0)


def forcing(prompt, tokens, **fields):
    """Settings under which `prompt` is continued by `tokens`."""

    def force(input_ids, scores):
        scores[0, tokens[input_ids.shape[1] - len(prompt)]] += 1000
        return scores

    return SamplingParams(**{"max_tokens": len(tokens), "temperature": 0, "logits_processors": [force]} | fields)


def joined(stream):
    """The completion of a stream, once its chunks are seen to add up to it."""
    *others, last = chunks = list(stream)
    out = last.completion
    assert "".join(chunk.text for chunk in chunks) == out.text
    for name in ("token_ids", "logprobs", "top_logprobs"):
        assert [value for chunk in chunks for value in getattr(chunk, name)] == getattr(out, name)
    assert last.finish_reason == out.finish_reason
    assert not any(chunk.finish_reason for chunk in others)
    return out


class Gate:
    """A logits processor that holds the compute thread at its call number `at`, until a `with` block has ended."""

    def __init__(self, at=1):
        self.calls, self.at = 0, at
        self._reached, self._open = threading.Event(), threading.Event()

    def __call__(self, input_ids, scores):
        self.calls += 1
        if self.calls == self.at:
            self._reached.set()
            assert self._open.wait(PATIENCE)
        return scores

    def __enter__(self):
        assert self._reached.wait(PATIENCE)

    def __exit__(self, *_):
        self._open.set()


def assert_idle(engine):
    engine.reset_prefix_cache()  # Returns once the engine has dealt with every earlier cancellation.
    stats = engine.stats()
    assert (stats["running"], stats["queued"], stats["free_slots"]) == (0, 0, stats["max_batch"])
    assert stats["kv_cache_used_bytes"] == stats["kv_cache_prefix_bytes"] == 0


def watch_passes(engine):
    """A list that gets the `Size` of each pass that the model runs from now on."""
    batcher, sizes = next(iter(engine._worker.scheduler.batchers.values())), []
    run = batcher.run
    batcher.run = lambda work: sizes.append(work.size) or run(work)
    return sizes


def cache_state(engine):
    """The tensors that hold keys, values and recurrent state."""
    return [tensor for tensor in engine._runtime.cache.tensors.buffers() if tensor.is_floating_point()]
