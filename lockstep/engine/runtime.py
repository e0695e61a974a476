"""What an engine's requests share."""

import math
from collections import Counter
from dataclasses import dataclass, field
from random import Random
from typing import Any

from lockstep.engine.adapters import LoadedAdapters
from lockstep.engine.cache.storage import Cache
from lockstep.engine.drafting.policy import Policy
from lockstep.kernels.library import Backend
from lockstep.models.checkpoint.special_ids import SpecialIds
from lockstep.models.decoder import Decoder
from lockstep.models.state import overflow_advice
from lockstep.support.errors import PromptTooLongError
from lockstep.text.tokenizer import Tokenizer


@dataclass(kw_only=True)
class Runtime:
    model: Decoder
    tokenizer: Tokenizer | None
    special: SpecialIds
    cache: Cache
    draft_cache: Cache | None  # Without a draft model, drafts come from n-gram lookup alone.
    draft_vocab_size: int  # The rows of the draft model's embedding, or 0 if there is none.
    policy: Policy | None  # It decides how much to draft. An engine that makes no drafts has none.
    max_batch: int
    chunk: int
    max_seq_len: int
    default_seq_len: int  # This is the length of whatever has no other, such as a perplexity's window.
    length_option: str | None  # The load option that would lift `max_seq_len`, unless that is the model's own limit.
    adapters: LoadedAdapters = field(default_factory=LoadedAdapters)
    weights_version: int = 0
    has_warned_of_rounding: bool = False  # Only the first update that loses bits draws a warning.
    counts: Counter[str] = field(default_factory=Counter)
    seeds: Random = field(default_factory=Random)  # A request that brings no seed gets one from here.
    grammar_tokenizers: dict[frozenset[int], Any] = field(default_factory=dict)  # See `tokens.grammars.masks`.

    @property
    def vocab_size(self) -> int:
        return self.model.config.vocab_size

    @property
    def caches(self) -> list[Cache]:
        return [self.cache, self.draft_cache] if self.draft_cache else [self.cache]

    @property
    def backend(self) -> Backend:
        return self.model.storage.backend

    def check_finite(self, logprob: float) -> None:
        """The sampler gives a log-probability of NaN for a row of logits that holds NaN or infinity."""
        if math.isnan(logprob):
            raise FloatingPointError(
                f"the model's logits hold NaN or infinity{overflow_advice(self.cache.tensors.dtype)}"
            )

    def require_tokenizer(self, purpose: str) -> Tokenizer:
        if self.tokenizer is None:
            raise ValueError(f"this checkpoint has no tokenizer, which {purpose} needs: use token ids")
        return self.tokenizer

    def too_long(self, problem: str, remedy: str = "shorten it") -> PromptTooLongError:
        """An error that ends `problem` with the limit, and names the option that lifts it if there is one."""
        if self.length_option is None:
            return PromptTooLongError(f"{problem} max_seq_len of {self.max_seq_len}, the model's own limit: {remedy}")
        advice = f"load the model with a larger {self.length_option}, or {remedy}"
        return PromptTooLongError(f"{problem} max_seq_len of {self.max_seq_len}: {advice}")
