"""A weight matrix in the number format and memory layout that its back end reads."""

from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor, nn

from lockstep.kernels.ops import Backend, declare, round_up
from lockstep.kernels.quantized import BITS, GROUP, Quantized

DENSE_FORMATS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# Rows per panel. These are `kStrip` and `kPanel` in csrc/kernels.h.
_DENSE_PANEL, _QUANTIZED_PANEL = 48, 16
_CODEBOOK_WORDS = 6  # The size of `Codebook` there.


class Matrix(nn.Module):
    """`[rows, columns]` weights, one row per output. It starts on the meta device, without memory.

    The reference and Triton back ends keep rows whole: `data` is `[rows, columns]`, or the two tensors of
    `Quantized`. The CPU back end interleaves rows into panels, `[panels, words, panel, word]`, so that each
    vector lane sums one output from first column to last. A word is one number, or four bytes of codes.
    It can also `pack` bf16 panels into 12 bits a weight, and `codebooks` then says how to read each.
    """

    data: Tensor
    scales: Tensor | None
    codebooks: Tensor | None

    def __init__(self, rows: int, columns: int, format: str, backend: Backend) -> None:
        super().__init__()
        self.rows, self.columns, self.format, self.backend = rows, columns, format, backend
        self.spare_bytes = 0  # How much of `data` packing has emptied.
        self._panel = _QUANTIZED_PANEL if format in BITS else _DENSE_PANEL
        if format in BITS:
            groups = round_up(columns, GROUP) // GROUP
            self.register_buffer("data", self._empty(groups * GROUP * BITS[format] // 8, torch.uint8, word=4))
            self.register_buffer("scales", self._empty(groups, torch.float16))
        else:
            self.register_buffer("data", self._empty(columns, DENSE_FORMATS[format]))
            self.register_buffer("scales", None)
        codebooks = torch.empty(len(self.data), _CODEBOOK_WORDS, dtype=torch.int32, device="meta")
        self.register_buffer("codebooks", codebooks if (format, backend) == ("bf16", "cpu") else None)

    def _empty(self, width: int, dtype: torch.dtype, word: int = 1) -> Tensor:
        panels = round_up(self.rows, self._panel) // self._panel
        shape = (panels, width // word, self._panel, word) if self.backend == "cpu" else (self.rows, width)
        return torch.empty(shape, dtype=dtype, device="meta")

    def write(self, rows: range, values: Tensor | Quantized) -> None:
        """Overwrite `rows` in place. A quantised matrix takes `Quantized` values, and a packed one is unpacked."""
        self._unpack()
        if isinstance(values, Quantized):
            assert self.scales is not None
            self._write(self.data, rows, values.codes)
            self._write(self.scales, rows, values.scales)
        else:
            self._write(self.data, rows, values)

    def _write(self, target: Tensor, rows: range, values: Tensor) -> None:
        values = values.to(target.device, target.dtype)
        if self.backend != "cpu":
            target[rows.start : rows.stop : rows.step] = values
            return
        by_row = target.transpose(1, 2)
        index = torch.arange(rows.start, rows.stop, rows.step)
        by_row[index // self._panel, index % self._panel] = values.unflatten(1, by_row.shape[2:])

    def pack(self) -> None:
        """Make the weights quicker to read, in place and with nothing lost: see csrc/packing.h."""
        if self.codebooks is not None:
            self.spare_bytes = torch.ops.lockstep.cpu_pack.default(self.data, self.codebooks, True)

    def _unpack(self) -> None:
        if self.codebooks is not None:
            self.spare_bytes = torch.ops.lockstep.cpu_pack.default(self.data, self.codebooks, False)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        if fn(self.data.new_empty(0)).dtype != self.data.dtype:  # As in `model.float()`, which needs plain numbers.
            self._unpack()
            self.codebooks = None
        return super()._apply(fn, recurse)

    def extra_repr(self) -> str:
        return f"{self.rows} x {self.columns}, {self.format}"


@declare("cpu_pack(Tensor(a!) data, Tensor(b!) codebooks, bool packed) -> int")
def _pack_shape(data: Tensor, codebooks: Tensor, packed: bool) -> int:
    return 0
