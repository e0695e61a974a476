"""Holds the Triton kernels that one model uses to the reference, on a few tokens and with a cache of their own."""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lockstep.engine.checking.tape import Tape
from lockstep.engine.checking.twins import abridged
from lockstep.engine.runner.passes import Buffers, Pass
from lockstep.kernels.library import Backend
from lockstep.kernels.ops.attention import PAGE
from lockstep.kernels.ops.convolution import NONE, ZEROS
from lockstep.kernels.ops.resample import RowEdits, mask_bytes, resample, resample_inputs
from lockstep.kernels.ops.sample import Sampling, sample
from lockstep.models.decoder import Decoder
from lockstep.models.inputs import Size
from lockstep.models.state import CacheSize, CacheTensors, PagedState
from lockstep.support.errors import first_line
from lockstep.support.memory import allocate_cache
from lockstep.support.sizes import divide_up

_TOKENS = 8
_LENGTH = 516  # The tokens are the last of a sequence this long, so they lie in two pages and two spans of keys.
_MOST_LOGIT_ROWS = 128
# Rounding to 16 bits moves a product by less than 0.01. Attention is seen in an input, and it has more room because
# it takes the exponential of scores from rounded queries. Unrelated rows are 1.4 apart.
_OUTPUT_TOLERANCE, _INPUT_TOLERANCE = 0.04, 0.2
_SAMPLINGS = (Sampling(), Sampling(0.7, seed=1), Sampling(1.3, top_k=40, seed=2), Sampling(0.9, 0.8, 0.01, seed=3))


class Findings(NamedTuple):
    fault: str | None = None  # Why the kernels cannot be used.
    variance: str | None = None  # Where a token's bits depend on the size of its pass.


def check_kernels(model: Decoder, cache_dtype: torch.dtype, max_seq_len: int, most_tokens: int) -> Findings:
    """`most_tokens` is the size of the engine's largest pass. This raises only if the reference cannot run."""
    length, expected = min(_LENGTH, max_seq_len), Tape()
    count = min(_TOKENS, length)
    _Probe(abridged(model, "reference"), cache_dtype, length, count).run(expected, [count])
    try:
        probe, tapes = _Probe(abridged(model, "triton"), cache_dtype, length, count), {}
        for size in _pass_sizes(most_tokens):
            # A pass of one token reads what the pass before it has left in the cache.
            tapes[size] = probe.run(Tape(expected), [count - 1, 1] if size == 1 else [max(size, count)])
            if fault := _first_fault(tapes[size]):
                return Findings(fault)
        return Findings(_sampler_fault(len(model.vocabulary), model.device), _first_variance(tapes))
    except Exception as error:  # The errors of Triton's compiler and of the driver share no narrower class.
        return Findings(f"a Triton kernel failed with {type(error).__name__}: {first_line(error)}")


def _pass_sizes(most_tokens: int) -> list[int]:
    """One size in each band of the table of tiles that a pass can reach. Only the largest gives an expert many rows."""
    from lockstep.kernels.triton.tiles import TILES

    starts = {most + 1 for bands in TILES.values() for most in bands} | {most_tokens}
    return sorted({1, _TOKENS} | {start for start in starts if _TOKENS < start <= most_tokens})


class _Probe:
    """Runs the last `count` tokens of a sequence. The keys and values of those before them are zeros."""

    def __init__(self, model: Decoder, cache_dtype: torch.dtype, length: int, count: int) -> None:
        self._model, self._first = model, length - count
        self._ids = [model.vocabulary[(7919 * number + 1000) % len(model.vocabulary)] for number in range(count)]
        width, kinds = divide_up(length, PAGE), [state for state in model.states if isinstance(state, PagedState)]
        self._cache = CacheTensors(model.states, CacheSize(dict.fromkeys(kinds, 3), 1, 1, width), cache_dtype)
        allocate_cache(self._cache, model.device)

    def run(self, tape: Tape, sizes: Sequence[int]) -> Tape:
        """Feed the tokens in passes of these sizes. Filler comes before them in a pass that has room to spare."""
        self._clear()
        done = 0
        for size in filter(None, sizes):
            tokens = range(done, done := min(done + size, len(self._ids)))
            spare = size - len(tokens)
            work = Pass.filler(Size(spare, min(spare, _MOST_LOGIT_ROWS), 0))
            handovers = [0 if tokens.start else ZEROS, *[NONE] * (2 * len(tokens) - 2), 0]
            work.add_tokens(self._ids[tokens.start : tokens.stop], 0, self._first + tokens.start, handovers)
            work.add_rows(len(tokens), 0, Sampling(), self._first + done)
            (buffers := Buffers(work.size, self._model.device)).load(work)
            with tape.recording(self._model, tokens):
                self._model(buffers.tensors, self._cache.groups())
        return tape

    def _clear(self) -> None:
        for buffer in self._cache.buffers():
            buffer.zero_()
        for state, (*_, tables) in zip(self._cache.states, self._cache.groups(), strict=True):
            if isinstance(state, PagedState):  # Page 0 stands for all that hold none of the tokens.
                tables[0, self._first // PAGE :] = 2
                tables[0, -1] = 1


def _first_fault(tape: Tape) -> str | None:
    for point in tape.rows:
        if (distance := tape.distance(point)) > (_OUTPUT_TOLERANCE if point.tensor == "output" else _INPUT_TOLERANCE):
            return f"the Triton kernels get {point} wrong: its distance from the reference is {distance:.2g}"
    return None


def _first_variance(tapes: dict[int, Tape]) -> str | None:
    (smallest, first), *others = tapes.items()
    for size, tape in others:
        for point, rows in tape.rows.items():
            if not torch.equal(rows.nan_to_num(), first.rows[point].nan_to_num()):
                return f"{point} has other bits in a pass of {size} tokens than in one of {smallest}"
    return None


def _sampler_fault(vocab: int, device: torch.device) -> str | None:
    generator = torch.Generator().manual_seed(0)
    logits = 3 * torch.randn(len(_SAMPLINGS), vocab, generator=generator, dtype=torch.float32, device="cpu")
    (tokens, logprobs), expected = _draws(logits.to(device), "triton"), _draws(logits, "reference")
    if tokens.tolist() != expected[0].tolist():
        return "the Triton sampler draws other tokens than the reference"
    if not torch.allclose(logprobs.cpu(), expected[1], rtol=0, atol=0.01):
        return "the Triton sampler gives other log-probabilities than the reference"
    return None


def _draws(logits: Tensor, backend: Backend) -> tuple[Tensor, Tensor]:
    """The tokens and log-probabilities of plain draws, and then of draws after a bias and a mask on half the tokens."""
    count, vocab = logits.shape
    edit = RowEdits(b"\x55" * mask_bytes(vocab), array("q", [0]), array("f", [14, 1.1, -1]))
    inputs = resample_inputs(list(range(count)), [(each, 5) for each in _SAMPLINGS], [edit] * count, logits)
    draw = sample(logits, inputs[1], inputs[2], backend=backend)
    tokens, logprobs = resample(logits, draw.summary, *inputs, backend=backend)
    return torch.cat([draw.tokens, tokens]), torch.cat([draw.logprobs, logprobs])
