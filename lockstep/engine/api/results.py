"""What an engine returns."""

from collections.abc import Callable, Sequence
from dataclasses import InitVar, dataclass, field
from typing import Any

from torch import Tensor

from lockstep.text.chat.reply import Reply

TopLogprobs = list[tuple[int, float]]


@dataclass(frozen=True, kw_only=True)
class Timings:
    """Times are in seconds, from the moment that the request was made."""

    time_to_first_token: float | None
    total: float
    tokens_per_second: float | None  # It counts from the first token on. It is None if there were fewer than two.


@dataclass(frozen=True, kw_only=True)
class Completion:
    """The new text and tokens of one request. The ids include the token that stopped it; the text does not."""

    text: str
    token_ids: list[int]
    logprobs: list[float]
    top_logprobs: list[TopLogprobs]  # It has a list for each token, or is empty if they were not asked for.
    finish_reason: str
    prompt_token_ids: list[int]
    seed: int
    weights_version: int
    timings: Timings = field(compare=False)
    num_cached_tokens: int = field(default=0, compare=False)  # So many of the prompt's were found in the cache.
    error: Exception | None = None
    score: float | None = None  # A strategy, such as beam search, gives it.
    logits: Tensor | None = field(default=None, compare=False)  # [new, vocab]
    scores: Tensor | None = field(default=None, compare=False)  # [new, vocab]: the logits after all processing
    hidden_states: Tensor | None = field(default=None, compare=False)  # [new, layers + 1, dim]
    attentions: Tensor | None = field(default=None, compare=False)  # [new, attention layers, heads, prompt + new - 1]
    _reply: InitVar[Reply | None] = None  # It is not a field, so that `asdict` and `==` see only data.

    def __post_init__(self, _reply: Reply | None) -> None:
        vars(self)["_reply"] = _reply

    @property
    def message(self) -> dict[str, Any] | None:
        """The reply to a chat as a message, with its reasoning and tool calls set apart. It needs the `chat` extra."""
        reply = vars(self).get("_reply")
        return reply and reply.message()


@dataclass(frozen=True)
class Chunk:
    """A piece of a stream. Joined, the chunks give the completion, which the last one also carries whole."""

    text: str
    token_ids: list[int]
    logprobs: list[float]
    top_logprobs: list[TopLogprobs]
    completion: Completion | None = None
    _delta: InitVar[Callable[[], dict[str, Any]] | None] = None

    def __post_init__(self, _delta: Callable[[], dict[str, Any]] | None) -> None:
        vars(self)["_delta"] = _delta

    @property
    def delta(self) -> dict[str, Any] | None:
        """What this chunk adds to the `content`, `reasoning_content` and `tool_calls` of the completion's message."""
        parse = vars(self).get("_delta")
        return parse and parse()

    @property
    def finish_reason(self) -> str | None:
        return None if self.completion is None else self.completion.finish_reason

    @property
    def error(self) -> Exception | None:
        return None if self.completion is None else self.completion.error


@dataclass(frozen=True, kw_only=True)
class Score:
    """How likely a continuation is."""

    token_ids: list[int]
    logprobs: list[float]
    total: float
    is_greedy: bool  # Whether every token was the most likely one.
    top_logprobs: list[TopLogprobs]
    _ranks: InitVar[Sequence[int]] = ()  # It is not a field, since the fields are the keys of stored batch outputs.

    def __post_init__(self, _ranks: Sequence[int]) -> None:
        vars(self)["_ranks"] = _ranks

    @property
    def ranks(self) -> list[int]:
        """Each token's place among all tokens, from 1 for the likeliest. They come with `top_logprobs`."""
        return list(vars(self).get("_ranks", ()))


@dataclass(frozen=True, kw_only=True)
class Perplexity:
    perplexity: float
    nll: float  # The mean negative log-likelihood of a token, in nats.
    tokens: int  # How many were scored.
