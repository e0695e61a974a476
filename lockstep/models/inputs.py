"""The inputs of a step. Their buffers, their padding and their compiled shapes all follow from this definition."""

from typing import Annotated, Generic, NamedTuple, TypeVar, get_type_hints

import torch

from lockstep.kernels.ops.adapters import NO_ADAPTER
from lockstep.kernels.ops.convolution import NONE, ZEROS
from lockstep.kernels.ops.sample import Sampling

_Values = TypeVar("_Values")


class Size(NamedTuple):
    """How many tokens a step computes, and for how many of them it gives logits, and hidden states."""

    tokens: int
    logit_rows: int
    state_rows: int
    adapted: int = 0  # It is 1 if some token has an adapter.


class Field(NamedTuple):
    rows: str  # This names the field of `Size` that counts the input's rows.
    filler: tuple[float, ...]  # This row changes nothing. If it has one value, the input is a vector.
    dtype: torch.dtype = torch.int64

    def shape(self, size: Size) -> tuple[int, ...]:
        rows = getattr(size, self.rows)
        return (rows,) if len(self.filler) == 1 else (rows, len(self.filler))


class StepInputs(NamedTuple, Generic[_Values]):
    """A flat run of tokens from any number of sequences. The host collects flat lists, and the step takes tensors.

    Prefill, decoding, scoring and checking a draft differ only in what these hold. A token's position and its index
    in the cache are separate, because left padding and blank filling make them differ.
    """

    ids: Annotated[_Values, Field("tokens", (0,))]
    positions: Annotated[_Values, Field("tokens", (0,))]
    second_positions: Annotated[_Values, Field("tokens", (0,))]  # Only a model with two position tables reads them.
    places: Annotated[_Values, Field("tokens", (-1, 0, 0))]  # See `kernels.ops.attention`.
    handovers: Annotated[_Values, Field("tokens", (ZEROS, NONE))]  # See `kernels.ops.convolution`.
    logit_rows: Annotated[_Values, Field("logit_rows", (0,))]  # The tokens that get logits, and a token sampled.
    state_rows: Annotated[_Values, Field("state_rows", (0,))]  # The tokens whose hidden states are returned.
    settings: Annotated[_Values, Field("logit_rows", Sampling().settings, torch.float32)]  # See `kernels.ops.sample`.
    counters: Annotated[_Values, Field("logit_rows", Sampling().counters(0))]
    adapters: Annotated[_Values, Field("tokens", (NO_ADAPTER,))]  # These are slots: see `kernels.ops.adapters`.
    logit_adapters: Annotated[_Values, Field("logit_rows", (NO_ADAPTER,))]
    adapted: Annotated[_Values, Field("adapted", (1,))]  # Only its length counts.


FIELDS: StepInputs[Field] = StepInputs._make(
    hint.__metadata__[0] for hint in get_type_hints(StepInputs, include_extras=True).values()
)
