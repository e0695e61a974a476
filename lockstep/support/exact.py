"""Powers and logarithms that are the same on every machine.

Those of `math`, of `**` and of PyTorch come from C libraries, and their last bit depends on the library and on the
CPU. These are computed in decimal, to more digits than a float holds. Each takes some tens of microseconds.
"""

from decimal import ROUND_HALF_EVEN, Context

_DECIMAL = Context(prec=25, rounding=ROUND_HALF_EVEN, Emin=-999, Emax=999, clamp=0, traps=[])


def power(base: float, exponent: float) -> float:
    return float(_DECIMAL.power(*map(_DECIMAL.create_decimal_from_float, (base, exponent))))


def log(x: float) -> float:
    return float(_DECIMAL.ln(_DECIMAL.create_decimal_from_float(x)))


def exp(x: float) -> float:
    """A result that is too large for a float is infinity."""
    return float(_DECIMAL.exp(_DECIMAL.create_decimal_from_float(x)))
