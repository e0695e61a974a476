"""Compiles a request's grammar, and gives the mask of the tokens that it allows at each step."""

import json
import warnings
from collections.abc import Callable
from functools import lru_cache
from types import SimpleNamespace

from lockstep.engine.api.params import SamplingParams
from lockstep.engine.api.requests import Request
from lockstep.engine.runtime import Runtime
from lockstep.engine.tokens.grammars.lark import Part, either, json_part, quoted
from lockstep.engine.tokens.grammars.replies import reply_grammar
from lockstep.engine.tokens.processors import Follower, Mask
from lockstep.kernels.ops.resample import mask_bytes
from lockstep.support.errors import blaming
from lockstep.text.chat.conversation import grammar_follows_format
from lockstep.text.tokenizer import Tokenizer

try:
    from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper, grammar_from
except ImportError as error:
    raise ValueError(
        "constrained output and guaranteed tool calls need llguidance: install Lockstep's `constrained` extra"
    ) from error


class _Vocabulary(SimpleNamespace):
    def __call__(self, text: str) -> list[int]:
        return self.encode(text)


def _adapt_tokenizer(tokenizer: Tokenizer, vocab_size: int, eos: frozenset[int], tags: frozenset[int]) -> LLTokenizer:
    """Like special tokens, `tags` are allowed only where a grammar names their ids."""
    if not eos:
        raise ValueError("constrained output needs a model with an eos token, to end it")
    is_text = [tokenizer.is_text(token) and token not in eos and token not in tags for token in range(vocab_size)]

    def encode(text: str) -> list[int]:
        """A grammar that spells out a special token, such as "</s>", means its characters."""
        tokens = tokenizer.encode_continuation(text)
        if all(map(tokenizer.is_text, tokens)) and tags.isdisjoint(tokens):
            return tokens
        return [token for character in text for token in tokenizer.encode_continuation(character)]

    remembered = lru_cache(maxsize=1024)(encode)  # llguidance asks at each token of forced text, such as a key.
    vocabulary = _Vocabulary(
        # llguidance takes a leading 0xFF for a special token, which no grammar matches.
        tokens=[tokenizer.token_bytes(token) if text else b"\xff<%d>" % token for token, text in enumerate(is_text)],
        eos_token_id=min(eos),
        bos_token_id=None,
        encode=lambda text: remembered(text) if len(text) < 100 else encode(text),
    )
    return LLTokenizer(TokenizerWrapper(vocabulary), eos_token=sorted(eos))


def compile_grammar(runtime: Runtime, request: Request) -> Callable[[], Mask]:
    """Check the request's grammar. The function returned makes a mask for one sequence."""
    tokenizer, chat, name = runtime.require_tokenizer("constrained output"), request.chat, request.constraint
    assert name is not None
    answer = _own_grammar(request.params)
    if chat and request.reading and grammar_follows_format(chat):
        dialect = tokenizer.dialect_for(chat)
        tags = frozenset(dialect.marker_ids.values())
        if answer and chat.tools:  # On its own, a fault in it is blamed on its own field.
            _matcher(runtime, [answer], tags, name)
            name = "tools"
        with blaming(name):
            parts = reply_grammar(chat, dialect, request.reading.opening, answer)
        matcher = _matcher(runtime, parts, tags, name)
    else:
        assert answer is not None
        matcher = _matcher(runtime, [answer], frozenset(), name)
    for warning in matcher.get_grammar_warnings():
        warnings.warn(f"a part of {name} is not enforced: {warning}", stacklevel=2)
    return lambda: _GrammarMask(matcher.deep_copy(), name, len(request.prompt), runtime.vocab_size)


def _own_grammar(params: SamplingParams) -> Part | None:
    if isinstance(params.json_schema, dict):
        return json_part(params.json_schema)
    if params.choice is not None:
        return {"lark_grammar": f"start: CHOICE\nCHOICE: {either(map(quoted, params.choice))}"}
    if params.regex is not None:
        return json.loads(LLMatcher.grammar_from_regex(params.regex))["grammars"][0]
    if params.grammar is None:
        return None
    try:
        return {"lark_grammar": grammar_from("grammar", params.grammar)}
    except Exception as error:  # Its reader of GBNF has errors of its own, and asserts.
        raise _invalid("grammar", str(error)) from None


def _matcher(runtime: Runtime, parts: list[Part], tags: frozenset[int], name: str) -> LLMatcher:
    if tags not in runtime.grammar_tokenizers:
        own = runtime.require_tokenizer("constrained output")
        runtime.grammar_tokenizers[tags] = _adapt_tokenizer(own, runtime.vocab_size, runtime.special.eos, tags)
    with blaming(name):
        try:
            matcher = LLMatcher(runtime.grammar_tokenizers[tags], json.dumps({"grammars": parts}), log_level=0)
            (trial := matcher.deep_copy()).compute_bitmask()
            problem = trial.get_error()
        except ValueError as error:
            problem = str(error)
        if problem:
            raise _invalid(name, problem)
    return matcher


def _invalid(name: str, problem: str) -> ValueError:
    return ValueError(f"{name} is not valid: {' '.join(problem.split())[:400]}")


class _GrammarMask(Follower):
    def __init__(self, matcher: LLMatcher, name: str, prompt_length: int, vocab_size: int) -> None:
        super().__init__(prompt_length)
        self._matcher, self._name, self._size = matcher, name, mask_bytes(vocab_size)

    def _add(self, tokens: list[int], indices: range) -> None:
        self._matcher.consume_tokens(tokens[indices.start : indices.stop])

    def _remove(self, tokens: list[int], indices: range) -> None:
        if indices:
            self._matcher.rollback(len(indices))

    def __call__(self, tokens: list[int]) -> bytes:
        self.follow(tokens)
        allowed = self._matcher.compute_bitmask()
        if self._matcher.is_error():
            with blaming(self._name):
                cause = self._matcher.get_error().splitlines()[0]
                advice = ". Simplify it: nested repetitions are costly" * ("too many" in cause.lower())
                raise ValueError(f"the output cannot follow {self._name}: {cause}{advice}")
        return allowed[: self._size]
