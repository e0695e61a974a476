"""Checks a request against the model, on the caller's thread, and turns its text into token ids."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lockstep.engine.api.params import GRAMMAR_FIELDS, SamplingParams
from lockstep.engine.cache.layout import CAUSAL, Layout
from lockstep.engine.runtime import Runtime
from lockstep.support.checks import integer, items, token_ids
from lockstep.support.errors import ArgumentError, blaming
from lockstep.text.chat.conversation import Chat, constrains_calls
from lockstep.text.chat.messages import is_record, text_of
from lockstep.text.chat.reading import Reading

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]] | Chat
Text = str | Sequence[int]

# No vocabulary averages anything like this, so longer text is refused without the cost of encoding it.
MAX_CHARACTERS_PER_TOKEN = 128


class Framing:
    """Turns a prompt's ids into the sequence that the model is fed. This one serves every causal model."""

    extra_tokens = 0  # The most tokens that it adds to a prompt that is not empty.

    def __call__(self, runtime: Runtime, prompt: Prompt, ids: list[int]) -> tuple[list[int], Layout]:
        if ids:
            return ids, CAUSAL
        if runtime.special.bos is None:
            raise ValueError("the prompt is empty, and this model has no BOS token to start from")
        return [runtime.special.bos], CAUSAL

    def encode_pair(self, runtime: Runtime, context: Prompt, continuation: Text) -> tuple[list[int], list[int]]:
        """Two strings are encoded as one text, so that the continuation's tokens are those that it has there."""
        if not (isinstance(context, str) and isinstance(continuation, str)):
            return encode_prompt(runtime, context), encode_continuation(runtime, continuation)
        _refuse_long_text(runtime, len(context) + len(continuation))
        before, after = runtime.require_tokenizer("scoring text").encode_pair(context, continuation)
        size = runtime.vocab_size
        return token_ids("the context", before, size), token_ids("the continuation", after, size)


@dataclass(frozen=True)
class Request:
    """A checked request to generate."""

    prompt: list[int]
    layout: Layout
    params: SamplingParams
    stop_ids: frozenset[int]
    limit: int  # The most new tokens. It is `max_tokens`, or fewer if `max_seq_len` comes first.
    constraint: str | None  # The name of the setting that asks for a grammar.
    chat: Chat | None
    reading: Reading | None  # It says how to parse the reply to a chat.


def check_request(runtime: Runtime, prompt: Prompt, params: SamplingParams | None, frame: Framing) -> Request:
    params = SamplingParams() if params is None else params
    if not isinstance(params, SamplingParams):
        raise TypeError(f"params must be SamplingParams, not {type(params).__name__}")
    runtime.adapters.find(params.adapter)
    named_ids = [("stop_token_ids", params.stop_token_ids), ("logit_bias", list(params.logit_bias or ()))]
    for name, ids in named_ids + [("stop_sequences", sequence) for sequence in params.stop_sequences]:
        with blaming(name):
            token_ids(name, ids, runtime.vocab_size)
    with blaming("top_logprobs"):
        integer("top_logprobs", params.top_logprobs, 0, runtime.vocab_size)
    if params.stop:
        with blaming("stop"):
            runtime.require_tokenizer("a stop string")
    constraint = next((name for name in GRAMMAR_FIELDS if getattr(params, name) is not None), None)
    chat, reading, keep = None, None, params.truncate_prompt_tokens
    with blaming("prompt"):
        if isinstance(prompt := _sorted_out(prompt), Chat):
            chat, constraint = prompt, constraint or ("tools" if constrains_calls(prompt) else None)
            text, tokenizer = _render(runtime, chat, keep), runtime.require_tokenizer("a chat prompt")
            reading = tokenizer.dialect_for(chat).reading(chat, text, constrained=bool(constraint))
            ids = _encode_text(runtime, text, keep, rendered=True)
        else:
            ids = encode_prompt(runtime, prompt, keep)
        tokens, layout = frame(runtime, prompt, ids)

    limit = params.max_tokens
    if limit is None:
        room = runtime.default_seq_len - len(tokens)
        limit = max(room if room > 0 else runtime.default_seq_len, params.min_tokens)
    if len(tokens) + min(limit, 1) > runtime.max_seq_len:
        problem = f"the prompt has {len(tokens)} tokens, which leaves no room for a new one within"
        raise runtime.too_long(problem, "shorten the prompt, or set truncate_prompt_tokens")
    # Once a grammar is complete it allows nothing but eos.
    ignores_eos = params.ignore_eos and constraint is None
    stop_ids = frozenset(params.stop_token_ids) | (frozenset() if ignores_eos else runtime.special.eos)
    limit = min(limit, runtime.max_seq_len - len(tokens))
    return Request(tokens, layout, params, stop_ids, limit, constraint, chat, reading)


def encode_prompt(runtime: Runtime, prompt: Prompt, keep: int | None = None) -> list[int]:
    """A string, ids or a chat as ids: all of them, or the last `keep`."""
    if isinstance(prompt := _sorted_out(prompt), Chat):
        return _encode_text(runtime, _render(runtime, prompt, keep), keep, rendered=True)
    if isinstance(prompt, str):
        return _encode_text(runtime, prompt, keep)
    return token_ids("the prompt", prompt[-keep:] if keep else prompt, runtime.vocab_size)


def encode_continuation(runtime: Runtime, continuation: Text) -> list[int]:
    if isinstance(continuation, str):
        _refuse_long_text(runtime, len(continuation))
        continuation = runtime.require_tokenizer("scoring text").encode_continuation(continuation)
    return token_ids("the continuation", continuation, runtime.vocab_size)


def _sorted_out(prompt: Prompt) -> str | Chat | tuple[int, ...]:
    """The prompt as a string, ids or a `Chat`. Plain messages are a chat whose whole output follows the grammar."""
    if isinstance(prompt, str | Chat):
        return prompt
    listed = items("a prompt that is not a string", prompt)
    if listed and isinstance(listed[0], str | list | tuple | Chat):
        raise TypeError(
            "a prompt is one string, one list of token ids or one chat, but this is a list of prompts: "
            "pass one of them, or call generate_batch"
        )
    if not (listed and is_record(listed[0])):
        return listed
    try:
        return Chat(listed, free_reasoning=False)
    except ArgumentError as error:
        error.param = "prompt"
        raise


def _render(runtime: Runtime, chat: Chat, keep: int | None) -> str:
    if not keep:
        _refuse_long_text(runtime, sum(len(message["role"]) + len(text_of(message)) for message in chat.messages))
    return runtime.require_tokenizer("a chat prompt").render_chat(chat)


def _encode_text(runtime: Runtime, text: str, keep: int | None, rendered: bool = False) -> list[int]:
    """A template has `rendered` all of a chat's special tokens itself."""
    if keep:
        text = text[-MAX_CHARACTERS_PER_TOKEN * (runtime.max_seq_len + 1) :]
    else:
        _refuse_long_text(runtime, len(text))
    tokenizer = runtime.require_tokenizer("a text prompt")
    ids = tokenizer.encode(text, add_special_tokens=False) if rendered else tokenizer.encode_prompt(text)
    return token_ids("the prompt", ids[-keep:] if keep else ids, runtime.vocab_size)


def _refuse_long_text(runtime: Runtime, characters: int) -> None:
    if characters > MAX_CHARACTERS_PER_TOKEN * runtime.max_seq_len:
        raise runtime.too_long(f"a text of {characters} characters cannot fit")
