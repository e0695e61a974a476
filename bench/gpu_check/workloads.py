"""Calls of each op on random operands, which any back end can make. The kernels are checked and tuned on these."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

import lockstep.kernels.triton  # noqa: F401
from bench.gpu_check.pages import scatter_pages
from lockstep.kernels.formats.int8_pages import levels_and_scales
from lockstep.kernels.formats.matrix import DENSE_FORMATS, Matrix
from lockstep.kernels.formats.quantized import SCHEMES
from lockstep.kernels.library import Backend
from lockstep.kernels.ops import attention as attention_ops
from lockstep.kernels.ops.adapters import NO_ADAPTER, Adapters, pack_term
from lockstep.kernels.ops.attention import CACHE_FORMATS, INDEX, PAGE, Heads, page_shape
from lockstep.kernels.ops.convolution import NONE, READ, WRITE, ZEROS, convolution
from lockstep.kernels.ops.delta_rule import DeltaHeads, delta_rule, snapshot_size
from lockstep.kernels.ops.experts import Routing, experts
from lockstep.kernels.ops.linear import linear
from lockstep.kernels.ops.lookup import embed
from lockstep.kernels.ops.norm import Norm, normalize
from lockstep.kernels.ops.resample import Edits, mask_bytes, resample
from lockstep.kernels.ops.sample import sample
from lockstep.support.sizes import round_up

Run = tuple[int, int, int]  # A sequence, its first index and its number of tokens. Sequence -1 is filler.
# Temperature, top-p, min-p and top-k: greedy, plain, each filter alone and all of them together.
_FILTERS = [(0, 1, 0, 0), (0.7, 1, 0, 0), (1.3, 1, 0, 40), (0.8, 0.9, 0, 0), (1.5, 1, 0.05, 0), (1.1, 0.8, 0.01, 50)]


class Work(NamedTuple):
    """`op(**by_row, **others, backend=...)`. The functions below make their operands on PyTorch's default device."""

    op: Callable[..., Tensor]
    by_row: dict[str, Tensor]  # Each of these has a row for each row of the result.
    others: dict[str, Any]

    def on(self, backend: Backend, device: torch.device) -> Callable[..., Tensor]:
        """The call, with operands of its own. It may be given a number of rows, and then takes only the first."""
        by_row, others = (_placed(arguments, backend, device) for arguments in (self.by_row, self.others))
        op = self.op
        return lambda rows=None: op(**{name: x[:rows] for name, x in by_row.items()}, **others, backend=backend)


class _Bank(NamedTuple):
    table: Tensor
    weights: Tensor

    def adapters(self, slots: Tensor, backend: Backend) -> Adapters:
        if backend == "reference":
            return Adapters(slots, self.table, self.weights, slots[:1], 19)
        addresses = self.table.clone()
        addresses[..., 0] += self.weights.data_ptr()
        return Adapters(slots, addresses, None, slots[:1], 19)


def _placed(value: Any, backend: Backend, device: torch.device) -> Any:
    if isinstance(value, Tensor):
        return value.to(device, copy=True)
    if isinstance(value, Matrix):
        matrix = Matrix(value.rows, value.columns, value.format, backend).to_empty(device=device)
        matrix.load_state_dict(value.state_dict())
        return matrix
    if isinstance(value, dict):
        return {name: _placed(each, backend, device) for name, each in value.items()}
    return value._make(_placed(each, backend, device) for each in value) if hasattr(value, "_make") else value


def product(rows: int, format: str, outputs: int, columns: int, parts: str = "") -> Work:
    """`parts` names what is folded in: norm, layer-norm, bias, gated, gelu, cap, times, residual or adapters."""
    named, x = parts.split(), torch.randn(rows, columns)
    by_row = {"x": x if parts else x.to(DENSE_FORMATS.get(format, x.dtype)).float()}  # Rounding then changes nothing.
    by_row |= {name: torch.randn(rows, outputs >> ("gated" in named)) for name in {"times", "residual"} & set(named)}
    others: dict[str, Any] = {"matrix": _matrix(format, outputs, columns), "gated": "gated" in named}
    others["activation"] = "gelu" if "gelu" in named else "silu" if "gated" in named else "none"
    if "norm" in named or "layer-norm" in named:
        others["norm"] = _norm(columns, has_bias="layer-norm" in named)
    if "bias" in named:
        others["bias"] = torch.randn(outputs)
    if "cap" in named:
        others |= {"softcap": 2.0, "scale": 0.7}
    if "adapters" in named:
        by_row["slots"], others["bank"] = _adapters(rows, outputs, columns)
    return Work(partial(_with_adapters, linear), by_row, others)


def embedding(rows: int, format: str, vocab: int, columns: int, adapted: bool = False) -> Work:
    by_row = {"ids": (vocab - 1 + 7 * torch.arange(rows)) % vocab}
    others: dict[str, Any] = {"matrix": _matrix(format, vocab, columns)}
    if adapted:
        by_row["slots"], others["bank"] = _adapters(rows, columns, vocab)
        by_row["residual"], others["scale"] = torch.randn(rows, columns), 3.0
    return Work(partial(_with_adapters, embed), by_row, others)


def _with_adapters(
    op: Callable[..., Tensor], backend: Backend, slots: Tensor | None = None, bank: _Bank | None = None, **others: Any
) -> Tensor:
    return op(**others, adapters=bank and bank.adapters(slots, backend))


def _adapters(rows: int, outputs: int, columns: int) -> tuple[Tensor, _Bank]:
    """One adapter pairs gates and values, the other leaves out the first outputs, and some rows have neither."""
    first, weights = pack_term(torch.rand(38), torch.randn(38, columns) / columns**0.5, torch.randn(outputs, 19) / 3, 0)
    second, more = pack_term(torch.rand(4), torch.randn(4, columns) / columns**0.5, torch.randn(outputs - 20, 4), 20)
    table = torch.tensor([[[first]], [[second._replace(offset=len(weights))]]])
    return torch.tensor([1, 0, NO_ADAPTER])[torch.arange(rows) % 3], _Bank(table, torch.cat([weights, more]))


def _matrix(format: str, rows: int, columns: int) -> Matrix:
    """Any bytes are valid codes and steps. The weights are of a size with which a product keeps that of its input."""
    matrix = Matrix(rows, columns, format, "reference").to_empty(device=torch.get_default_device())
    if format not in SCHEMES:
        matrix.data.normal_(std=columns**-0.5)
        return matrix
    for buffer in matrix.buffers():
        buffer.random_()
    if (scheme := SCHEMES[format]).scaling == "powers":
        middle = 126 - columns.bit_length() // 2
        matrix.scales.random_(middle - 2, middle + 2)
    else:
        matrix.scales.normal_(std=2 / max(scheme.levels) / (1 if matrix.steps is None else 64) / columns**0.5)
    return matrix


def _norm(size: int, has_bias: bool = False) -> Norm:
    return Norm(torch.rand(size) + 0.5, torch.randn(size) / 4 if has_bias else None, 1e-6)


def mixture(rows: int, format: str, count: int, chosen: int, dim: int, hidden: int, ornate: bool = False) -> Work:
    """An `ornate` one has every option: a shared expert, biases, sigmoid scores, preferences, scales and a clamp."""
    by_row = {"x": torch.randn(rows, dim), "logits": torch.randn(rows, count + ornate)}
    others = {"up": _matrix(format, count * 2 * hidden, dim), "down": _matrix(format, count * dim, hidden)}
    others |= {"routing": Routing(count, chosen), "norm": _norm(dim)}
    if ornate:
        by_row |= {"shared": torch.randn(rows, dim), "residual": torch.randn(rows, dim)}
        others["routing"] = Routing(count, chosen, True, False, torch.rand(count) / 4, torch.rand(count) + 0.5)
        others |= {"up_bias": torch.randn(count * 2 * hidden), "down_bias": torch.randn(count * dim)}
        others |= {"clamp": (1.5, 1.702), "scale": 0.7}
    return Work(lambda backend, **arguments: experts(**arguments), by_row, others)


def norm(rows: int, size: int, groups: int = 1, has_bias: bool = False) -> Work:
    """With several `groups`, the first `size` columns are left as they are."""
    start = size * (groups > 1)
    by_row = {name: torch.randn(rows, start + groups * size) for name in ("x", "residual")}
    others = {"norm": _norm(size, has_bias), "factor": torch.tensor([0.7]), "start": start, "groups": groups}
    return Work(normalize, by_row, others)


def rotation(rows: int, frequencies: int) -> Work:
    others = {"frequencies": torch.logspace(0, -6, frequencies), "scale": 1.2}
    return Work(attention_ops.rotation, {"positions": 431 * torch.arange(rows)}, others)


def query_scales(rows: int) -> Work:
    return Work(attention_ops.query_scales, {"positions": 431 * torch.arange(rows)}, {"period": 512, "growth": 0.1})


def attention(
    runs: Sequence[Run], dtype: str, queries: int, kv_heads: int, size: int, masked: bool = False, sinks: bool = False,
    **options: Any,
) -> Work:  # fmt: skip
    """The cache is NaN beyond each sequence's history, so an entry that is read too early or not written shows."""
    places = torch.tensor([(own, at, at + 1) for own, first, count in runs for at in range(first, first + count)])
    capacity, sequences = round_up(int(places[:, INDEX].max()) + 1, PAGE), max(run[0] for run in runs) + 1
    shape = 2, 2, sequences, kv_heads, capacity, page_shape(size, CACHE_FORMATS[dtype])[1]
    cache = torch.empty(shape, dtype=CACHE_FORMATS[dtype])
    if dtype == "int8":
        levels, scales = levels_and_scales(cache.random_(-127, 128).unflatten(-2, (-1, PAGE)))
        levels[..., size:] = 0
        scales.uniform_(0.005, 0.02)
    else:
        cache.fill_(torch.nan)
        for sequence, first, _ in runs:
            cache[:, 1, sequence, :, :first].normal_()
    (keys, values), tables = scatter_pages(cache)
    norms = {"query_norm": torch.rand(size) + 0.5, "key_norm": torch.rand(size) + 0.5, "eps": 1e-6}
    by_row = {"qkv": torch.randn(len(places), (queries + 2 * kv_heads) * size), "places": places}
    by_row["rotation"] = attention_ops.rotation(places[:, INDEX], torch.rand(size // 2), 1.0, backend="reference")
    if masked:
        by_row["mask"] = torch.rand(len(places), capacity) < 0.7
    heads = Heads(queries, size, size**-0.5, sinks=torch.randn(queries) if sinks else None, **norms, **options)
    others = {"keys": keys, "values": values, "tables": tables, "layer": 1, "heads": heads}
    return Work(attention_ops.attention, by_row, others)


def short_convolution(lengths: Sequence[int], channels: int) -> Work:
    others = {"weight": torch.randn(channels, 1, 3), "bias": torch.randn(channels)}
    return _recurrence(convolution, lengths, 3 * channels, (2, channels), others)


def delta_network(lengths: Sequence[int], key_heads: int, heads: int, size: int) -> Work:
    channels = (2 * key_heads + heads) * size
    weights = torch.randn(channels, 1, 4) / 2, torch.rand(heads), torch.rand(heads) - 4, torch.rand(size) + 0.5
    own = DeltaHeads(*weights, 1e-6, key_heads, size)
    return _recurrence(delta_rule, lengths, channels + heads * (size + 2), (snapshot_size(own),), {"heads": own})


def _recurrence(
    op: Callable[..., Tensor], lengths: Sequence[int], width: int, snapshot: tuple[int, ...], others: dict[str, Any]
) -> Work:
    """Two passes over sequences of these `lengths`. The second starts from the snapshots that the first has left."""
    ends, slots = torch.tensor(list(accumulate(lengths))), torch.arange(len(lengths))
    first, second = torch.full((2, sum(lengths), 2), NONE)
    first[ends - torch.tensor(lengths), READ], second[ends - torch.tensor(lengths), READ] = ZEROS, slots
    first[ends - 1, WRITE] = second[ends - 1, WRITE] = slots

    def both(first: Tensor, second: Tensor, **arguments: Any) -> Tensor:
        return torch.cat([op(handovers=handovers, layer=1, **arguments) for handovers in (first, second)], dim=1)

    by_row = {"x": torch.randn(sum(lengths), width), "first": first, "second": second}
    return Work(both, by_row, others | {"state": torch.full((2, len(lengths), *snapshot), torch.nan)})


def sampling(rows: int, vocab: int, dtype: str = "fp32", edited: bool = False) -> Work:
    """A row of the result has the token, and then its log-probabilities."""
    filters = [_FILTERS[(row + 3) % len(_FILTERS)] for row in range(rows)]
    by_row = {
        "logits": (3 * torch.randn(rows, vocab)).to(DENSE_FORMATS[dtype]),
        "settings": torch.tensor([row[:3] for row in filters], dtype=torch.float32),
        "counters": torch.tensor([(row[3], seed - 2**40, 2**31 + 5) for seed, row in enumerate(filters)]),
    }
    if not edited:
        return Work(_draw, by_row, {})
    # Each row's mask rules out half of the tokens, and its 40 likeliest get a bias, a penalty and an offset.
    allowed = torch.empty(rows, mask_bytes(vocab), dtype=torch.uint8).random_().view(torch.int32)
    ids, changes = by_row["logits"].topk(40).indices.flatten(), torch.rand(40 * rows, 3) + torch.tensor([-1, 1, -1])
    return Work(_draw, by_row, {"edits": Edits(allowed, 40 * torch.arange(rows + 1), ids, changes)})


def _draw(logits: Tensor, settings: Tensor, counters: Tensor, backend: Backend, edits: Edits | None = None) -> Tensor:
    tokens, logprobs, summary = sample(logits, settings, counters, backend=backend)
    if edits:
        rows = torch.arange(len(logits), device=logits.device)
        tokens, logprobs = resample(logits, summary, rows, settings, counters, edits, backend=backend)
    return torch.cat([tokens[:, None], logprobs], dim=1)
