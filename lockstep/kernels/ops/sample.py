"""Fused softmax and sampling: the token is the argmax of logit / T - log q, with q exponential."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lockstep.kernels.library import Backend, call, declare
from lockstep.kernels.ops.noise import exponential_noise

# The columns of `Draw.logprobs`, and the first three of `Draw.summary`.
MODES = ("raw", "tempered", "processed")
PEAK, CUTOFF = 3, 4


class Sampling(NamedTuple):
    """One row's arguments for `sample`. The default is greedy."""

    temperature: float = 0.0
    top_p: float = 1.0
    min_p: float = 0.0
    top_k: int = 0
    seed: int = 0

    @property
    def settings(self) -> tuple[float, float, float]:
        return self.temperature, self.top_p, self.min_p

    def counters(self, position: int) -> tuple[int, int, int]:
        """`position` is the index that the sampled token will have in its sequence."""
        return self.top_k, self.seed, position

    @property
    def filters(self) -> bool:
        """Whether some tokens may be ruled out before one is drawn."""
        return self.temperature > 0 and (self.top_p < 1 or self.min_p > 0 or self.top_k > 0)


class Draw(NamedTuple):
    """A row with a NaN, with +inf or with nothing but -inf gives token 0 and NaN everywhere else."""

    tokens: Tensor  # int64 [rows]
    logprobs: Tensor  # float32 [rows, 3]: the token's, in each mode
    # float32 [rows, 5]: each mode's log of the sum of exp((logit - PEAK) / T); the largest logit; and a
    # CUTOFF such that the filters kept exactly the logits at or above it.
    summary: Tensor


def sample(
    logits: Tensor,
    settings: Tensor,
    counters: Tensor,
    q: Tensor | None = None,
    first_token: int = 0,
    *,
    backend: Backend,
) -> Draw:
    """Draw one token from each row of `logits` `[rows, vocab]`.

    `settings` is float32 `[rows, 3]`: temperature, top-p and min-p. `counters` is int64 `[rows, 3]`: top-k
    (0 is off), seed and position. Filters apply in transformers' order: top-k, top-p, min-p; logits that tie
    with a kept one are kept. Temperature 0 takes the first largest logit, and counts as T = 1 with no filter.
    Float32 `q` `[rows, vocab]` replaces the keyed noise, in which column 0 has the id `first_token`.
    """
    if backend == "reference":
        return _reference(logits.float(), settings, counters, q, first_token)
    if backend == "cpu" and logits.dtype in (torch.bfloat16, torch.float16):
        logits = logits.float()
    op = getattr(torch.ops.lockstep, f"{backend}_sample").default
    return Draw(*call(op, logits, settings, counters, q, first_token))


def sample_rows(logits: Tensor, rows: Sequence[tuple[Sampling, int]], backend: Backend) -> Draw:
    """`sample`, given each row's arguments and position as Python values."""
    settings = logits.new_tensor([sampling.settings for sampling, _ in rows])
    counters = logits.new_tensor([sampling.counters(position) for sampling, position in rows], dtype=torch.int64)
    return sample(logits, settings, counters, backend=backend)


def log_probabilities(logits: Tensor, summary: Tensor, temperature: float, mode: str) -> Tensor:
    """Log-probabilities of any `logits` `[rows, n]` of sampled rows, with the bits that `sample` gives its own."""
    shifted = logits - summary[:, PEAK, None]
    if mode != "raw" and temperature:
        shifted = shifted / shifted.new_tensor([temperature])  # A Python number may become a reciprocal.
    logprobs = shifted - summary[:, MODES.index(mode), None]
    return logprobs.masked_fill(logits < summary[:, CUTOFF, None], -torch.inf) if mode == "processed" else logprobs


def log_softmax(logits: Tensor, backend: Backend) -> Tensor:
    """For float32 `logits` `[rows, vocab]`, with the sampler's bits. PyTorch's own depend on the CPU."""
    return log_probabilities(logits, sample_rows(logits, [(Sampling(), 0)] * len(logits), backend).summary, 0, "raw")


def _reference(logits: Tensor, settings: Tensor, counters: Tensor, q: Tensor | None, first_token: int) -> Draw:
    temperature, top_p, min_p = settings[:, :, None].unbind(1)
    top_k, seeds, positions = counters[:, :, None].unbind(1)
    greedy, columns = temperature == 0, torch.arange(logits.shape[1], device=logits.device)
    temperature = temperature.masked_fill(greedy, 1)
    peak = logits.amax(dim=1, keepdim=True)

    ranked = logits.sort(dim=1, descending=True).values
    kth = ranked.gather(1, torch.where(top_k > 0, top_k, len(columns)).clamp(max=len(columns)) - 1)
    weights = ((ranked - peak) / temperature).exp().double() * (ranked >= kth)
    in_nucleus = (weights.cumsum(dim=1) - weights < top_p * weights.sum(dim=1, keepdim=True)) | (top_p >= 1)
    kept = greedy | (columns == 0) | ((ranked >= kth) & in_nucleus & (weights >= min_p))
    cutoff = ranked.masked_fill(~kept, torch.inf).amin(dim=1, keepdim=True)

    tempered = (logits - peak) / temperature
    modes = torch.stack([logits - peak, tempered, tempered.masked_fill(logits < cutoff, -torch.inf)], dim=1)
    if q is None:
        q = exponential_noise(seeds, positions, columns + first_token)
    noisy = (modes[:, 2] - q.log()).masked_fill(modes[:, 2] == -torch.inf, -torch.inf)
    tokens = torch.where(greedy, logits, noisy).argmax(dim=1)
    log_sums = modes.exp().sum(dim=2).log()  # The peak is 0 already. `logsumexp` would branch on the row count.
    logprobs = modes.gather(2, tokens[:, None, None].expand(-1, 3, 1)).squeeze(2) - log_sums
    invalid = ~peak.isfinite()
    return Draw(
        tokens.masked_fill(invalid[:, 0], 0),
        logprobs.masked_fill(invalid, torch.nan),
        torch.cat([log_sums, peak, cutoff], dim=1).masked_fill(invalid, torch.nan),
    )


ARGUMENTS = "(Tensor logits, Tensor settings, Tensor counters, Tensor? q, int first_token) -> (Tensor, Tensor, Tensor)"


@declare("cpu_sample" + ARGUMENTS)
def _sample_shapes(logits: Tensor, settings: Tensor, counters: Tensor, *_: object) -> tuple[Tensor, Tensor, Tensor]:
    rows = logits.shape[0]
    return counters.new_empty(rows), settings.new_empty(rows, 3), settings.new_empty(rows, 5)
