"""A weight matrix: its number format, and the layout in memory that its back end reads."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from lockstep.kernels.formats.quantized import SCHEMES, Quantized
from lockstep.kernels.library import Backend, call, declare
from lockstep.support.sizes import divide_up, round_up

DENSE_FORMATS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
FORMATS = (*DENSE_FORMATS, *SCHEMES)  # They are in the order of `Format` in csrc/schemes.h.

# These are `kStrip`, `kPanel`, `kOctet`, `kPlanes` and the size of `Codebook` in csrc/kernels.h.
_STRIP, _PANEL, _OCTET, _PLANES, _CODEBOOK_WORDS = 48, 16, 8, 4, 6


class Matrix(nn.Module):
    """`[rows, columns]` weights, with one row for each output. It starts on the meta device, without memory.

    This layout, which the reference and Triton back ends read, keeps rows whole: `data` is `[rows, columns]`, or
    `data`, `scales` and `steps` are the tensors of `Quantized`.
    """

    data: Tensor
    scales: Tensor | None
    steps: Tensor | None

    def __init__(self, rows: int, columns: int, format: str, backend: Backend, invariant: bool = True) -> None:
        super().__init__()
        self.invariant = invariant  # If False, the Triton back end leaves a dense product to the vendor's library.
        self.rows, self.columns, self.format, self.backend = rows, columns, format, backend
        self.spare_bytes = 0  # How much of `data` is empty after `pack`.
        layout = SCHEMES[format].layout(columns) if format in SCHEMES else {"codes": (columns, DENSE_FORMATS[format])}
        self.register_buffer("data", self._empty(*layout["codes"]))
        for name in "scales", "steps":
            self.register_buffer(name, self._empty(*layout[name], is_scales=True) if name in layout else None)

    def operands(self) -> tuple[Tensor, Tensor | None, Tensor | None, int, int]:
        """The arguments by which an op is given this matrix: its data, scales, extras, format and rows."""
        return self.data, self.scales, self.steps, FORMATS.index(self.format), self.rows

    def write(self, rows: range, values: Tensor | Quantized) -> None:
        """Overwrite `rows` in place. A quantised matrix takes `Quantized` values, and a packed one is unpacked."""
        self.pack(False)
        for target, new in zip(self.buffers(), [values] if isinstance(values, Tensor) else values, strict=False):
            assert new is not None
            self._write(target, rows, new.to(target.device, target.dtype))

    def pack(self, packed: bool = True) -> None:
        """Make the weights quicker to read, in place and with nothing lost, if this layout has a way to."""

    def _empty(self, width: int, dtype: torch.dtype, is_scales: bool = False) -> Tensor:
        return torch.empty(self.rows, width, dtype=dtype, device="meta")

    def _write(self, target: Tensor, rows: range, values: Tensor) -> None:
        target[rows.start : rows.stop : rows.step] = values

    def extra_repr(self) -> str:
        return f"{self.rows} x {self.columns}, {self.format}"


class PanelMatrix(Matrix):
    """The CPU back end's layout: `[planes, panels, words / planes, rows of a panel, word]`.

    A word is one number, or four bytes of codes. A panel interleaves its rows, so that each vector lane sums one
    output from its first column to its last. A row's words are dealt in turn to four planes, which are read side by
    side. For example, the weight in row 50 and column 6 of a dense matrix is `data[6 % 4, 50 // 48, 6 // 4, 50 % 48]`.

    `pack` shrinks bf16 panels to 12 bits a weight, and `codebooks` then says how to read each: see csrc/packing.h.
    """

    codebooks: Tensor | None

    def __init__(self, rows: int, columns: int, format: str) -> None:
        super().__init__(rows, columns, format, "cpu")
        codebooks = torch.empty(divide_up(rows, _STRIP), _CODEBOOK_WORDS, dtype=torch.int32, device="meta")
        packs = format == "bf16" and columns % _OCTET == 0
        self.register_buffer("codebooks", codebooks if packs else None, persistent=False)

    def operands(self) -> tuple[Tensor, Tensor | None, Tensor | None, int, int]:
        extras = self.steps if self.codebooks is None else self.codebooks
        return self.data, self.scales, extras, FORMATS.index(self.format), self.rows

    def pack(self, packed: bool = True) -> None:
        if self.codebooks is not None and not self.data.is_meta:
            op = torch.ops.lockstep.cpu_pack.default
            self.spare_bytes = int(call(op, self.data, self.codebooks, self.rows, self.columns, packed))

    def _empty(self, width: int, dtype: torch.dtype, is_scales: bool = False) -> Tensor:
        panel = _panel_rows(self.format)
        planes, word = (1, 1) if is_scales else (_PLANES, 4 if self.format in SCHEMES else 1)
        words = width if is_scales else round_up(width, max(_OCTET, planes * word)) // word
        return torch.empty(
            planes, divide_up(self.rows, panel), words // planes, panel, word, dtype=dtype, device="meta"
        )

    def _write(self, target: Tensor, rows: range, values: Tensor) -> None:
        planes, _, rounds, _, word = target.shape
        if padding := planes * rounds * word - values.shape[1]:
            values = functional.pad(values, (0, padding))
        if len(values) != len(rows):
            raise ValueError(f"{len(values)} rows of values cannot fill {len(rows)} rows of a matrix")
        call(torch.ops.lockstep.cpu_interleave.default, target, values.contiguous(), rows.start, rows.step)

    # Packed bytes are no numbers, so whatever converts, saves or loads this module gets plain weights.

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        dtype = fn(self.data.new_empty(0)).dtype
        if dtype != self.data.dtype:
            self.pack(False)
            self._become(dtype)
        return super()._apply(fn, recurse)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.codebooks is not None and self.spare_bytes:
            plain = destination[prefix + "data"] = self.data.clone()
            call(torch.ops.lockstep.cpu_pack.default, plain, self.codebooks.clone(), self.rows, self.columns, False)

    def _load_from_state_dict(self, *arguments: Any, **keywords: Any) -> None:
        self.pack(False)
        own = self.data
        super()._load_from_state_dict(*arguments, **keywords)
        if self.data is not own:  # With `assign=True` it is the caller's tensor, which has to stay as it is.
            self._become(self.data.dtype)
        self.pack()

    def _become(self, dtype: torch.dtype) -> None:
        """Take note that `data` is about to be, or has been, replaced by a tensor of `dtype` that is never packed."""
        self.codebooks = None
        self.format = next((name for name, own in DENSE_FORMATS.items() if own == dtype), self.format)


def rows_in_stack(rows: int, format: str, backend: Backend) -> int:
    """How many rows a matrix takes in a stack of its like. On the CPU back end each has to start a panel."""
    return round_up(rows, _panel_rows(format)) if backend == "cpu" else rows


def _panel_rows(format: str) -> int:
    return _PANEL if format in SCHEMES else _STRIP


def new_matrix(rows: int, columns: int, format: str, backend: Backend, invariant: bool = True) -> Matrix:
    """A matrix without memory, in the layout that `backend` reads."""
    return PanelMatrix(rows, columns, format) if backend == "cpu" else Matrix(rows, columns, format, backend, invariant)


@declare("cpu_interleave(Tensor(a!) target, Tensor values, int first_row, int row_step) -> Tensor")
def _interleave_shape(target: Tensor, values: Tensor, *_: object) -> Tensor:
    return target.new_empty((), dtype=torch.int64)


@declare("cpu_pack(Tensor(a!) data, Tensor(b!) codebooks, int rows, int columns, bool packed) -> Tensor")
def _pack_shape(data: Tensor, codebooks: Tensor, *_: object) -> Tensor:
    return data.new_empty((), dtype=torch.int64)
