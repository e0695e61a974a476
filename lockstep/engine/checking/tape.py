"""Compares two runs of a model one op at a time.

Rounding to int8 and the choice of experts turn a difference in the last bit into a large one within a few layers. So
the tensors that enter and leave each module are taken down in one run. Later runs take down their own, and then carry
on from those of the first. Every op thus has the same inputs in all runs.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lockstep.models.layers.basic import Embedding, Linear, Normalization, Rotary
from lockstep.models.layers.feed_forwards import Mixture

# Each is one op, or for a mixture ends in one. Attention and the recurrences are seen in the next module's input.
_WATCHED = (Embedding, Linear, Mixture, Normalization, Rotary)
_ARGUMENTS = {Mixture: ("x", "norm", "residual"), Linear: ("x", "norm", "residual"), Normalization: ("x", "residual")}


class Point(NamedTuple):
    module: str
    tensor: str  # This is "output", or the name of an argument.

    def __str__(self) -> str:
        return f"the {'output' if self.tensor == 'output' else 'input'} of {self.module}"


class Tape:
    """The rows of a few tokens at each point, in the order in which the model came to them."""

    def __init__(self, leader: "Tape | None" = None) -> None:
        self.rows: dict[Point, Tensor] = {}
        self._leader = leader

    @contextmanager
    def recording(self, model: nn.Module, tokens: range) -> Iterator[None]:
        """Add one pass, whose last rows are those of `tokens`."""
        with ExitStack() as hooks:
            for name, module in model.named_modules():
                if isinstance(module, _WATCHED):
                    before, after = partial(self._before, name, tokens), partial(self._after, name, tokens)
                    hooks.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
                    hooks.enter_context(module.register_forward_hook(after))
            yield

    def distance(self, point: Point) -> float:
        """How far the worst row is from the leader's, as a share of the size of the leader's rows.

        A residual does not count towards that size, since a large one would hide any fault. Rows that overflowed for
        the leader are left out.
        """
        assert self._leader is not None
        own, expected = self.rows[point].double(), self._leader.rows[point].double()
        residual = self._leader.rows.get(point._replace(tensor="residual")) if point.tensor == "output" else None
        sizes = expected.norm(dim=1)
        if residual is not None:
            sizes = (expected - residual).norm(dim=1) + 1e-4 * sizes  # The sum itself is rounded too.
        errors = (own - expected).norm(dim=1) / sizes.clamp(min=sizes.nanmedian()).clamp(min=1e-30)
        return errors.where(sizes.isfinite(), 0).nan_to_num(torch.inf, torch.inf).max().item()

    def _before(
        self, name: str, tokens: range, module: nn.Module, arguments: tuple[Any, ...], keywords: Mapping[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        names = next((names for kind, names in _ARGUMENTS.items() if isinstance(module, kind)), ())
        first = [self._visit(Point(name, own), tokens, value) for own, value in zip(names, arguments, strict=False)]
        named = {own: self._visit(Point(name, own), tokens, value) for own, value in keywords.items()}
        return (*first, *arguments[len(first) :]), named

    def _after(self, name: str, tokens: range, module: nn.Module, arguments: object, output: Tensor) -> Tensor:
        return self._visit(Point(name, "output"), tokens, output)

    def _visit(self, point: Point, tokens: range, value: Any) -> Any:
        if not isinstance(value, Tensor) or value.ndim != 2 or len(value) < len(tokens):
            return value
        earlier = [self.rows[point]] if point in self.rows else []
        self.rows[point] = torch.cat([*earlier, value[-len(tokens) :]])
        if self._leader is None:
            return value
        return torch.cat([value[: -len(tokens)], self._leader.rows[point][tokens.start : tokens.stop]])
