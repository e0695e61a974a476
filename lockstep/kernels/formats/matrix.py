"""A weight matrix in the number format and memory layout that its back end reads."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from lockstep.kernels.formats.quantized import BITS, GROUP, Quantized
from lockstep.kernels.library import Backend, declare
from lockstep.support.sizes import round_up

DENSE_FORMATS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# These are `kStrip`, `kPanel`, `kBlock`, `kPlanes` and the size of `Codebook` in csrc/kernels.h.
_DENSE_PANEL, _QUANTIZED_PANEL, _BLOCK, _PLANES, _CODEBOOK_WORDS = 48, 16, 8, 4, 6


class Matrix(nn.Module):
    """`[rows, columns]` weights, one row per output. It starts on the meta device, without memory.

    The reference and Triton back ends keep rows whole: `data` is `[rows, columns]`, or the two tensors of
    `Quantized`. The CPU back end interleaves rows into panels, so that each vector lane sums one output from first
    column to last, and deals a row's words in turn to planes, which are read side by side. That makes
    `[planes, panels, words / planes, panel, word]`, where a word is one number or four bytes of codes.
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
        self._panels = round_up(rows, self._panel) // self._panel
        if format in BITS:
            groups = round_up(columns, GROUP) // GROUP
            self.register_buffer("data", self._empty(groups * GROUP * BITS[format] // 8, torch.uint8, word=4))
            self.register_buffer("scales", self._empty(groups, torch.float16, planes=1))
        else:
            width = round_up(columns, _BLOCK) if backend == "cpu" else columns
            self.register_buffer("data", self._empty(width, DENSE_FORMATS[format]))
            self.register_buffer("scales", None)
        codebooks = torch.empty(self._panels, _CODEBOOK_WORDS, dtype=torch.int32, device="meta")
        packs = (format, backend) == ("bf16", "cpu") and columns % _BLOCK == 0
        self.register_buffer("codebooks", codebooks if packs else None, persistent=False)

    def _empty(self, width: int, dtype: torch.dtype, word: int = 1, planes: int = _PLANES) -> Tensor:
        interleaved = planes, self._panels, width // word // planes, self._panel, word
        return torch.empty(interleaved if self.backend == "cpu" else (self.rows, width), dtype=dtype, device="meta")

    def write(self, rows: range, values: Tensor | Quantized) -> None:
        """Overwrite `rows` in place. A quantised matrix takes `Quantized` values, and a packed one is unpacked."""
        self.pack(False)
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
        by_row = target.permute(1, 3, 2, 0, 4)
        if padding := by_row.shape[2:].numel() - values.shape[1]:
            values = functional.pad(values, (0, padding))
        index = torch.arange(rows.start, rows.stop, rows.step)
        by_row[index // self._panel, index % self._panel] = values.unflatten(1, by_row.shape[2:])

    def pack(self, packed: bool = True) -> None:
        """Make the weights quicker to read, in place and with nothing lost: see csrc/packing.h."""
        if self.codebooks is not None and not self.data.is_meta:
            op = torch.ops.lockstep.cpu_pack.default
            self.spare_bytes = op(self.data, self.codebooks, self.rows, self.columns, packed)

    # Packed bytes are no numbers, so whatever converts, saves or loads this module gets plain weights.

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        if fn(self.data.new_empty(0)).dtype != self.data.dtype:
            self.pack(False)
            self.codebooks = None
        return super()._apply(fn, recurse)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.codebooks is not None and self.spare_bytes:
            plain = destination[prefix + "data"] = self.data.clone()
            torch.ops.lockstep.cpu_pack.default(plain, self.codebooks.clone(), self.rows, self.columns, False)

    def _load_from_state_dict(self, *arguments: Any, **keywords: Any) -> None:
        self.pack(False)
        own = self.data
        super()._load_from_state_dict(*arguments, **keywords)
        if self.data is not own:  # With `assign=True` it is the caller's tensor, which has to stay as it is.
            self.codebooks = None
        self.pack()

    def extra_repr(self) -> str:
        return f"{self.rows} x {self.columns}, {self.format}"


@declare("cpu_pack(Tensor(a!) data, Tensor(b!) codebooks, int rows, int columns, bool packed) -> int")
def _pack_shape(data: Tensor, codebooks: Tensor, *_: object) -> int:
    return 0
