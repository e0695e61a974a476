"""Attention over the paged cache in two launches, for any mix of prefill and decoding.

`prepare` applies the norms and rope, writes the cache and plans the work. `attend` is flash attention on tiles whose
rows are the query heads of one key head, for a run of consecutive tokens of one sequence.

A token's bits depend on its own keys alone. `spans` cuts those at absolute positions, and `softmax` sums each span by
itself and folds the spans in order. One program may do all of that, or several may share the spans: see `plan`.
"""

from lockstep.kernels.triton.attention import launch, positions

__all__ = ["launch", "positions"]
