"""The collectives between the processes that share a model, on torch.distributed."""

import threading
import zlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from lockstep.kernels.library import declare, library
from lockstep.support.errors import first_line

_VALUES_PER_MESSAGE = 3
_thread = threading.local()


class RankError(RuntimeError):
    """The ranks can no longer compute together."""


class Ranks:
    """Tensors travel in the process group `compute`, and the hosts' messages in `control`.

    Every rank must make the same calls in the same order. After one has failed, all later ones raise.
    """

    def __init__(self, compute: Any, control: Any = None) -> None:
        self._groups = {"compute": compute, "control": control or compute}
        self.rank: int = compute.rank()
        self.size: int = compute.size()
        self._reason: str | None = None

    @staticmethod
    def current() -> "Ranks":
        return _thread.ranks

    def bind(self) -> None:
        """Serve this thread's operators. A compiled step names no group, so it can be built where there is none."""
        _thread.ranks = self

    def leave(self, reason: object) -> RankError:
        """Close the connections, which wakes every rank that waits for this one. The first reason is kept."""
        self._reason = self._reason or str(reason)
        self._groups.clear()
        return RankError(f"tensor parallelism has stopped on rank {self.rank}: {self._reason}")

    def sum(self, x: Tensor) -> Tensor:
        total = x.clone(memory_format=torch.contiguous_format)
        if total.numel():
            self._wait(lambda: self._groups["compute"].allreduce([total]))
        return total

    def stack(self, x: Tensor, group: str = "compute") -> Tensor:
        """Every rank's `x`, as `[ranks, ...]`."""
        stacked = x.new_empty(self.size, *x.shape)
        if stacked.numel():
            self._wait(lambda: self._groups[group].allgather([list(stacked)], [x.contiguous()]))
        return stacked

    def concatenate(self, x: Tensor, dim: int) -> Tensor:
        """Every rank's `x`, joined along `dim`, in which their sizes may differ."""
        x = x.movedim(dim, -1)
        [widths] = self.confer(("concatenate", x.shape[:-1]), x.shape[-1])
        padded = self.stack(functional.pad(x, (0, max(widths) - x.shape[-1])))
        return torch.cat([own[..., :width] for own, width in zip(padded, widths, strict=True)], -1).movedim(-1, dim)

    def confer(self, subject: object, *values: int) -> list[list[int]]:
        """For each of `values`, every rank's. It is an error if the ranks' `subject`s differ.

        All such messages have one size, so ranks that have drifted apart find out here, and do not hang.
        """
        message = [zlib.crc32(repr(subject).encode()), *values] + [0] * (_VALUES_PER_MESSAGE - len(values))
        subjects, *columns = self.stack(torch.tensor(message, device="cpu"), "control").T.tolist()
        if len(set(subjects)) > 1:
            raise self.leave("the ranks disagree; each must make the same calls, with the same arguments and order")
        return columns[: len(values)]

    def _wait(self, start: Callable[[], Any]) -> None:
        # No variable holds the group or its work: a traceback would keep the connections open.
        if self._reason is not None:
            raise self.leave(self._reason)
        try:
            start().wait()
        except RuntimeError as error:
            raise self.leave(f"another rank has failed or gone ({first_line(error)})") from None


def shared_cause(cause: str | None, what: str, ranks: Ranks | None) -> str | None:
    """Why `what` failed on this rank, or else that it failed on another. It is None if it went well on all."""
    if ranks is None:
        return cause
    [failed] = ranks.confer(what, int(cause is not None))
    return cause or (f"{what} failed on rank {failed.index(1)}" if any(failed) else None)


def sum_over_ranks(x: Tensor) -> Tensor:
    """`Ranks.sum` as an operator, which a compiled step can hold."""
    return torch.ops.lockstep.sum_over_ranks.default(x)


@declare("sum_over_ranks(Tensor x) -> Tensor")
def _sum_shape(x: Tensor) -> Tensor:
    return x.new_empty(x.shape)


library.impl("sum_over_ranks", lambda x: Ranks.current().sum(x), "CompositeExplicitAutograd")
