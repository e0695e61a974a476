"""Shares a pass's attention out among programs. It runs on the device, since the host does not know the lengths.

A run is up to a tile's worth of tokens that follow each other both in the pass and in one sequence. Each run gets a
share of the programs in proportion to its keys, and at least one. So a lone token with a long context fills the GPU,
while in a large prefill one program walks all the spans of a run.

The plan is int32: the number of tasks, and then three numbers for each. They are the first token of its run, which of
the run's shares it is, and how many shares there are. Each task is done once for every key head.
"""

import triton
import triton.language as tl

from lockstep.kernels.ops import attention as contract
from lockstep.kernels.triton.arithmetic import loop_bound
from lockstep.kernels.triton.attention.spans import span_of

_TABLE, _INDEX, _END = map(tl.constexpr, (contract.TABLE, contract.INDEX, contract.END))
_PLANNED = tl.constexpr(128)  # So many tokens are planned at once.


@triton.jit
def starts_run(places: tl.tensor, token: tl.tensor, present: tl.tensor, longest: tl.tensor) -> tl.tensor:
    """Whether each token is the first of a run. Those that are not `present` count as such."""
    own, follows = places + 3 * token, present & (token % longest != 0)
    table, index = tl.load(own + _TABLE, follows, 0), tl.load(own + _INDEX, follows, 0)
    last_table, last_index = tl.load(own - 3 + _TABLE, follows, 0), tl.load(own - 3 + _INDEX, follows, 0)
    return ~(follows & (table == last_table) & ((table < 0) | (index == last_index + 1)))


@triton.jit
def seen_keys(
    places: tl.tensor, token: tl.tensor, present: tl.tensor, WINDOW: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The first key that each token sees, and the end of those that it sees."""
    own = places + 3 * token
    ends = tl.where(tl.load(own + _TABLE, present, -1) >= 0, tl.load(own + _END, present, 0), 0).to(tl.int32)
    begins = tl.full(ends.shape, 0, tl.int32)
    if WINDOW:
        begins = tl.maximum(tl.load(own + _INDEX, present, 0) - (WINDOW - 1), 0).to(tl.int32)
    return begins, ends


@triton.jit
def _runs(
    places: tl.tensor, token: tl.tensor, longest: tl.tensor, WINDOW: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Which tokens start a run, and the numbers of keys and of spans that those see."""
    is_first = (token >= 0) & starts_run(places, token, token >= 0, longest)
    begins, ends = seen_keys(places, token, token >= 0, WINDOW)
    keys = tl.where(is_first, tl.maximum(ends - begins, 0), 0)
    return (
        is_first,
        keys.to(tl.float32),
        span_of(begins + tl.maximum(keys - 1, 0), WINDOW) - span_of(begins, WINDOW) + 1,
    )


@triton.jit
def write_plan(
    plan: tl.tensor, places: tl.tensor, tokens: tl.tensor, longest: tl.tensor, programs: tl.tensor, slots: tl.tensor,
    WINDOW: tl.constexpr,
) -> None:  # fmt: skip
    """Write at most `programs` more tasks than there are runs. No run gets more shares than its spans or `slots`."""
    backwards = tokens - 1 - tl.arange(0, _PLANNED)  # A prompt's last tokens take longest, so they start first.
    all_keys = tl.full((_PLANNED,), 0, tl.float32)
    for done in range(0, loop_bound(tokens), _PLANNED):
        all_keys += _runs(places, backwards - done, longest, WINDOW)[1]
    per_key = (programs + 0.5) / tl.maximum(tl.sum(all_keys), 1.0)  # The half keeps a whole share from rounding down.
    tasks = tl.full((), 0, tl.int32)
    for done in range(0, loop_bound(tokens), _PLANNED):
        is_first, keys, spans = _runs(places, backwards - done, longest, WINDOW)
        shares = tl.minimum((keys * per_key).to(tl.int32), tl.minimum(spans, slots)).to(tl.int32)
        shares = tl.where(is_first, tl.maximum(shares, 1), 0)
        own = plan + 1 + 3 * (tasks + tl.cumsum(shares, 0) - shares)
        for share in range(loop_bound(tl.max(shares))):
            tl.store(own + 3 * share, backwards - done, share < shares)
            tl.store(own + 3 * share + 1, share, share < shares)
            tl.store(own + 3 * share + 2, shares, share < shares)
        tasks += tl.sum(shares)
    tl.store(plan, tasks)


@triton.jit
def read_task(plan: tl.tensor, task: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    own = plan + 1 + 3 * task
    return tl.load(own), tl.load(own + 1), tl.load(own + 2)
