"""What an engine's requests share."""

import math
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from random import Random
from typing import TYPE_CHECKING

import torch

from lockstep.engine.slots import Lane
from lockstep.kernels.formats.matrix import DENSE_FORMATS
from lockstep.kernels.library import Backend
from lockstep.models.cache import overflow_advice
from lockstep.models.decoder import TransformerDecoder
from lockstep.text.special_ids import SpecialIds
from lockstep.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLTokenizer


@dataclass
class Runtime:
    model: TransformerDecoder
    tokenizer: Tokenizer | None
    special: SpecialIds
    device: torch.device
    capacity: int
    slots: int
    chunk: int
    cache_dtype: str
    speculates: bool
    rank: int = 0
    ranks: int = 1  # How many processes share the model. `model` holds this one's heads.
    draft: Lane | None = None  # Without one, drafts come from n-gram lookup.
    weights_version: int = 0
    counts: Counter[str] = field(default_factory=Counter)
    seeds: Random = field(default_factory=Random)  # For requests that bring none.

    @property
    def vocab_size(self) -> int:
        return self.model._config.vocab_size

    @property
    def backend(self) -> Backend:
        return self.model._storage.backend

    def check_finite(self, logprob: float) -> None:
        """The sampler gives a log-probability of NaN for a row of logits that holds NaN or infinity."""
        if math.isnan(logprob):
            advice = overflow_advice(DENSE_FORMATS[self.cache_dtype])
            raise FloatingPointError(f"the model's logits hold NaN or infinity{advice}")

    def require_tokenizer(self, purpose: str) -> Tokenizer:
        if self.tokenizer is None:
            raise ValueError(f"this checkpoint has no tokenizer, which {purpose} needs: use token ids")
        return self.tokenizer

    @cached_property
    def grammar_tokenizer(self) -> "LLTokenizer":
        from lockstep.engine.tokens.grammars import adapt_tokenizer

        return adapt_tokenizer(self.require_tokenizer("constrained output"), self.vocab_size, self.special.eos)
