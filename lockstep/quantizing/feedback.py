"""Rounding with error feedback, as in GPTQ (Frantar et al. 2022).

Inputs are correlated, so the error of rounding one column can be made up for by the columns that are still to come.
If the inputs' second moments are `L @ L.T` and the weights' errors are `E`, the outputs' error is the size of `E @ L`.
`L` is lower triangular, so column j of that product depends only on the errors from j on. Going from the last column
to the first, each is therefore aimed at the value that makes its own column of the product zero.
"""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from lockstep.kernels.formats.codes import pack_codes
from lockstep.kernels.formats.quantized import SCHEMES, Quantized
from lockstep.kernels.formats.rotation import ROTATION, rotate
from lockstep.kernels.formats.rounding import Levels, quantize
from lockstep.kernels.library import Backend
from lockstep.support.cores import set_torch_threads, usable_cores
from lockstep.support.sizes import divide_up

# A share of the mean second moment is added to each, which keeps the rounding from fitting the sample's accidents.
# The share is the first of these, plus the second times the number of columns for each token.
_DAMPING, _DAMPING_FOR_WIDTH = 0.02, 0.2
_LEAST_ROWS, _MOST_ROWS = 1024, 4096  # These bound the rows that one thread rounds together.
_BAND = 512  # The second moments are computed for this many columns at a time.


class Feedback:
    """Rounds any matrices that take inputs like `x` `[tokens, columns]`."""

    def __init__(self, x: Tensor, backend: Backend) -> None:
        self._backend = backend
        moments = _second_moments(x)
        self._order = moments.diagonal().argsort(stable=True)  # The largest inputs have their weights rounded first.
        moments = moments[self._order[:, None], self._order]
        damping = _DAMPING + _DAMPING_FOR_WIDTH * x.shape[1] / len(x)
        # The floor serves inputs that are all zero, which leaves plain rounding.
        moments.diagonal().add_((damping * moments.diagonal().mean()).clamp(min=1e-20))
        factor = torch.linalg.cholesky(moments)
        self._carry = factor.div_(factor.diagonal().clone())

    def quantize(self, weights: Tensor, format: str, name: str) -> Quantized:
        """Round `weights` `[rows, columns]`. The scales are those of plain rounding, and only the codes differ."""
        scales = quantize(weights, format, name, self._backend).scales
        # Each thread takes some rows. Sharing each of the many small operations would stall on a busy machine.
        rows = min(max(_LEAST_ROWS, divide_up(len(weights), usable_cores())), _MOST_ROWS)
        with ThreadPoolExecutor(usable_cores(), initializer=set_torch_threads, initargs=(1,)) as pool:
            codes = pool.map(partial(self._codes, format=format), weights.split(rows), scales.split(rows))
            return Quantized(torch.cat(list(codes)), scales)

    def _codes(self, weights: Tensor, scales: Tensor, format: str) -> Tensor:
        scheme, levels = SCHEMES[format], Levels(SCHEMES[format], weights.device)
        # From here on a column of the matrix is a row. `errors` holds a column's weights until it is rounded.
        errors = _rotated(weights).T[self._order]
        errors, groups = errors.contiguous(), (self._order // scheme.group).tolist()
        aims, scales = errors.clone(), scales.T.float().contiguous()

        def round_columns(start: int, stop: int) -> None:
            if stop - start == 1:
                scale = scales[groups[start]]
                errors[start].addcmul_(levels.nearest(aims[start].div_(scale)), scale, value=-1)
                return
            middle = (start + stop) // 2
            round_columns(middle, stop)
            aims[start:middle].addmm_(self._carry[middle:stop, start:middle].T, errors[middle:stop])
            round_columns(start, middle)

        round_columns(0, len(aims))
        codes = levels.codes(aims)[self._order.argsort()]
        return pack_codes(codes.T.contiguous(), scheme.bits)


def _rotated(values: Tensor) -> Tensor:
    """Pad and rotate `values`. One product is far quicker than `rotate`, whose exact bits are not needed here."""
    if padding := -values.shape[1] % ROTATION:
        values = functional.pad(values, (0, padding))
    return (
        values.float().unflatten(1, (-1, ROTATION))
        @ rotate(torch.eye(ROTATION, dtype=torch.float32, device=values.device))
    ).flatten(1)


def _second_moments(x: Tensor) -> Tensor:
    """The matrix `x.T @ x` of the rotated inputs. It is symmetric, so only half of it is computed."""
    x = _rotated(x)
    moments = x.new_empty(x.shape[1], x.shape[1])
    for start in range(0, len(moments), _BAND):
        band = x[:, start : start + _BAND].T @ x[:, start:]
        moments[start : start + _BAND, start:], moments[start:, start : start + _BAND] = band, band.T
    return moments
