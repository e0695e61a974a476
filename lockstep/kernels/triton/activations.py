"""The functions that follow a product, as pieces of kernels."""

import triton
import triton.language as tl


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return 1 / (1 + tl.exp(-x))


@triton.jit
def activate(x: tl.tensor, NAME: tl.constexpr) -> tl.tensor:
    """One of `ops.linear.ACTIVATIONS`."""
    if NAME == "gelu":
        x *= tl.fma(tl.erf(x * 0.7071067811865476), 0.5, 0.5)
    elif NAME == "gelu_tanh":  # Half of 1 + tanh(z) is the sigmoid of 2 z.
        x *= sigmoid(1.5957691216057308 * x * tl.fma(x * x, 0.044715, 1.0))
    elif NAME == "relu":
        x = tl.where(x < 0, 0.0, x)
    elif NAME == "silu":
        x *= sigmoid(x)
    elif NAME == "sigmoid":
        x = sigmoid(x)
    return x


@triton.jit
def activate_gated(products: tl.tensor, NAME: tl.constexpr, LIMIT: tl.constexpr, SLOPE: tl.constexpr) -> tl.tensor:
    """`ops.experts.activate`, for a tile whose columns are gates and values in turn."""
    gate, value = products.reshape(products.shape[0], products.shape[1] // 2, 2).split()
    if LIMIT == 0:
        y = activate(gate, NAME) * value
    else:
        gate = tl.where(gate > LIMIT, LIMIT, gate)
        value = tl.where(value > LIMIT, LIMIT, tl.where(value < -LIMIT, -LIMIT, value))
        y = gate * sigmoid(gate * SLOPE) * (value + 1)
    return y


@triton.jit
def soft_cap(x: tl.tensor, CAP: tl.constexpr) -> tl.tensor:
    """`CAP * tanh(x / CAP)`."""
    return tl.fma(sigmoid(x * (2 / CAP)), 2.0 * CAP, -1.0 * CAP)
