"""What to measure."""

import math
from dataclasses import dataclass, field
from typing import Any

from lockstep.apps.bench.internals import COMPILE_MODES, PREFILL_CHUNK, WEIGHTS, check_choice

MODES = tuple(mode for mode in COMPILE_MODES if mode != "auto")  # "auto" is only a name for one of these.


@dataclass(frozen=True, kw_only=True)
class Plan:
    """Every combination of `weights`, `modes`, `batches` and `contexts` is measured."""

    weights: tuple[str, ...]
    modes: tuple[str, ...]
    batches: tuple[int, ...]
    contexts: tuple[int, ...]
    new_tokens: int
    rounds: int
    cold: bool  # Whether to compile with empty caches too.
    sampler: bool
    load: dict[str, Any] = field(hash=False, repr=False)  # The other arguments of `Engine.load`, with any token.

    def __post_init__(self) -> None:
        for weights in self.weights:
            check_choice("weights", weights, WEIGHTS)
        for mode in self.modes:
            check_choice("compile", mode, MODES)
        for name, value, least in (
            ("batch", min(self.batches), 1),
            ("context", min(self.contexts), 1),
            ("max-tokens", self.new_tokens, 2),
            ("rounds", self.rounds, 1),
            ("prefill-chunk", self._chunk, 1),
        ):
            if value < least:
                raise ValueError(f"{name} must be at least {least}, not {value}")

    def head_start(self, batch: int, context: int) -> int:
        """The most tokens that the first request of a batch can make before the last one is prefilled."""
        return (batch - 1) * (math.ceil(context / self._chunk) + 2)

    @property
    def _chunk(self) -> int:
        """If it is unset, this is the least that any device takes."""
        return PREFILL_CHUNK if self.load["prefill_chunk"] is None else self.load["prefill_chunk"]

    @property
    def access(self) -> dict[str, Any]:
        """The options that say which files the model's name stands for."""
        return {name: self.load.get(name) for name in ("revision", "token", "gguf_file")}

    @property
    def positions(self) -> int:
        """The longest sequence."""
        return max(self.contexts) + self.new_tokens + self.head_start(max(self.batches), max(self.contexts))
