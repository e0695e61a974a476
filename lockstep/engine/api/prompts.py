"""Turns what users pass as a prompt or a continuation into checked token ids."""

from collections.abc import Mapping, Sequence
from typing import Any

from lockstep.engine.runtime import Runtime
from lockstep.support.checks import items, token_ids

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]
Text = str | Sequence[int]

# No vocabulary averages anything like this, so longer text is refused without the cost of encoding it.
MAX_CHARACTERS_PER_TOKEN = 128


def encode_prompt(runtime: Runtime, prompt: Prompt, keep: int | None = None) -> list[int]:
    """A string, ids or chat messages as ids: all of them, or the last `keep`."""
    if isinstance(prompt, str):
        if keep:
            prompt = prompt[-MAX_CHARACTERS_PER_TOKEN * (runtime.capacity + 1) :]
        else:
            _refuse_long_text(runtime, len(prompt))
        ids = runtime.require_tokenizer("a text prompt").encode(prompt)
    elif (listed := items("a prompt that is not a string", prompt)) and isinstance(listed[0], Mapping):
        if not keep:
            _refuse_long_text(runtime, sum(len(str(message)) for message in listed))
        ids = runtime.require_tokenizer("a chat prompt").encode_chat(listed)
    else:
        ids = list(listed)
    return token_ids("the prompt", ids[-keep:] if keep else ids, runtime.vocab_size)


def encode_pair(runtime: Runtime, context: Prompt, continuation: Text) -> tuple[list[int], list[int]]:
    """Two strings are encoded as one text, so that the continuation's tokens are those that it has there."""
    if not (isinstance(context, str) and isinstance(continuation, str)):
        return encode_prompt(runtime, context), encode_continuation(runtime, continuation)
    _refuse_long_text(runtime, len(context) + len(continuation))
    before, after = runtime.require_tokenizer("scoring text").encode_pair(context, continuation)
    return token_ids("the context", before, runtime.vocab_size), token_ids(
        "the continuation", after, runtime.vocab_size
    )


def encode_continuation(runtime: Runtime, continuation: Text) -> list[int]:
    if isinstance(continuation, str):
        _refuse_long_text(runtime, len(continuation))
        continuation = runtime.require_tokenizer("scoring text").encode_continuation(continuation)
    return token_ids("the continuation", continuation, runtime.vocab_size)


def or_bos(runtime: Runtime, ids: list[int]) -> list[int]:
    if ids:
        return ids
    if runtime.special.bos is None:
        raise ValueError("the prompt is empty, and this model has no BOS token to start from")
    return [runtime.special.bos]


def _refuse_long_text(runtime: Runtime, characters: int) -> None:
    if characters > MAX_CHARACTERS_PER_TOKEN * runtime.capacity:
        raise ValueError(f"a text of {characters} characters cannot fit max_seq_len of {runtime.capacity} tokens")
