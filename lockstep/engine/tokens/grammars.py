"""Output that follows a JSON schema or a regex: llguidance says which tokens may come next."""

from collections.abc import Callable
from functools import lru_cache
from types import SimpleNamespace

from lockstep.engine.api.params import SamplingParams
from lockstep.engine.runtime import Runtime
from lockstep.engine.tokens.processors import Follower, Mask
from lockstep.kernels.ops.resample import mask_bytes
from lockstep.text.tokenizer import Tokenizer

try:
    from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper
except ImportError as error:
    raise ValueError("json_schema and regex need llguidance: install Lockstep's `constrained` extra") from error


class _Vocabulary(SimpleNamespace):
    def __call__(self, text: str) -> list[int]:
        return self.encode(text)


def _adapt_tokenizer(tokenizer: Tokenizer, vocab_size: int, eos: frozenset[int]) -> LLTokenizer:
    if not eos:
        raise ValueError("json_schema and regex need a model with an eos token, to end the output")
    is_text = [tokenizer.is_text(token) and token not in eos for token in range(vocab_size)]

    def encode(text: str) -> list[int]:
        """A grammar that spells out a special token, such as "</s>", means its characters."""
        tokens = tokenizer.encode_continuation(text)
        if all(map(tokenizer.is_text, tokens)):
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


def compile_grammar(runtime: Runtime, params: SamplingParams, prompt_length: int) -> Callable[[], Mask]:
    """Check the request's grammar. The function returned makes a mask for one sequence."""
    if runtime.grammar_tokenizer is None:
        own = runtime.require_tokenizer("constrained output")
        runtime.grammar_tokenizer = _adapt_tokenizer(own, runtime.vocab_size, runtime.special.eos)
    name = "json_schema" if params.regex is None else "regex"
    try:
        if params.regex is None:
            # Left free, a model can spend all its tokens on white space.
            spacing = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
            grammar = LLMatcher.grammar_from_json_schema(params.json_schema, defaults=spacing)  # type: ignore[arg-type]
        else:
            grammar = LLMatcher.grammar_from_regex(params.regex)
        matcher = LLMatcher(runtime.grammar_tokenizer, grammar, log_level=0)
        matcher.deep_copy().compute_bitmask()
        problem = matcher.get_error()
    except ValueError as error:
        problem = str(error)
    if problem:
        raise ValueError(f"{name} is not valid: {' '.join(problem.split())[:400]}")
    return lambda: _GrammarMask(matcher.deep_copy(), prompt_length, runtime.vocab_size)


class _GrammarMask(Follower):
    def __init__(self, matcher: LLMatcher, prompt_length: int, vocab_size: int) -> None:
        super().__init__(prompt_length)
        self._matcher, self._size = matcher, mask_bytes(vocab_size)

    def _add(self, tokens: list[int], indices: range) -> None:
        self._matcher.consume_tokens(tokens[indices.start : indices.stop])

    def _remove(self, tokens: list[int], indices: range) -> None:
        if indices:
            self._matcher.rollback(len(indices))

    def __call__(self, tokens: list[int]) -> bytes:
        self.follow(tokens)
        allowed = self._matcher.compute_bitmask()
        if self._matcher.is_error():
            raise ValueError(f"the output cannot follow its grammar: {self._matcher.get_error().splitlines()[0]}")
        return allowed[: self._size]
