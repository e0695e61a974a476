"""The gated delta rule, in three launches. Only the second goes from token to token, so it does as little as it can.

| Kernel | Work |
|---|---|
| `_convolve_heads` | Gives every token its queries, keys and values, and each value head its decay and strength. |
| `_remember` | Takes a few columns of a memory through a run of tokens, in registers. Columns are independent. |
| `_gate_heads` | Applies the gated norm, which needs all of a head's columns, and stores the convolution's histories. |

In a snapshot the memories are transposed, `[value heads, value size, key size]`, so a column lies in one piece.
"""

import triton
import triton.language as tl
from torch import Tensor

from lockstep.kernels.ops import delta_rule as contract
from lockstep.kernels.ops.convolution import check_state
from lockstep.kernels.triton.arithmetic import ordered_sum
from lockstep.kernels.triton.history import NONE, READ, WRITE, convolve, keep_histories
from lockstep.kernels.triton.ops import operator, power_of_two, wrap_triton
from lockstep.kernels.triton.tiles import tiles
from lockstep.support.sizes import divide_up

# A key is held as a tuple of parts with so many channels each. A sum over its channels first runs through the parts,
# which on a GPU stays within a thread, and then across the one part that is left. So this size fixes its order.
_PART = tl.constexpr(32)


@triton.jit
def _heads_of_tile(
    tokens: tl.tensor, KEY_HEADS: tl.constexpr, KEY_SIZE: tl.constexpr, HEADS: tl.constexpr, SIZE: tl.constexpr,
    ROWS: tl.constexpr, LANES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Each row is one head of one token. These are the token, the head, its channels and which of those exist.

    Value heads count from 0. Below them are the keys, from `-KEY_HEADS` on, and below those the queries.
    """
    rows, lanes = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, LANES)[None, :]
    token, head = rows // (2 * KEY_HEADS + HEADS), (rows % (2 * KEY_HEADS + HEADS)).to(tl.int32) - 2 * KEY_HEADS
    size = SIZE if SIZE == KEY_SIZE else tl.where(head < 0, KEY_SIZE, SIZE)
    return token, head, 2 * KEY_HEADS * KEY_SIZE + head * size + lanes, (token < tokens) & (lanes < size)


@triton.jit
def _inverse_root(x: tl.tensor, SCALE: tl.constexpr, EPS: tl.constexpr) -> tl.tensor:
    """`1 / sqrt(SCALE * sum(x * x) + EPS)` for each row of `x`, as a column."""
    return tl.rsqrt(tl.fma(ordered_sum(tl.fma(x, x, 0.0)), SCALE, EPS))


@triton.jit
def _silu(x: tl.tensor) -> tl.tensor:
    return x / (1 + tl.exp(-x))


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    """`log(1 + exp(x))`. The quotient makes up for what the sum loses of a small power."""
    power = tl.exp(x)
    total = 1 + power
    return tl.where(x > 20, x, tl.where(total == 1, power, tl.log(total) * (power / (total - 1))))


@triton.jit(do_not_specialize=["tokens", "first_snapshot"])
def _convolve_heads(
    x: tl.tensor, weight: tl.tensor, log_rates: tl.tensor, step_bias: tl.tensor, state: tl.tensor,
    handovers: tl.tensor, pending: tl.tensor, convolved: tl.tensor, rates: tl.tensor, tokens: tl.tensor,
    first_snapshot: tl.tensor, KEY_HEADS: tl.constexpr, KEY_SIZE: tl.constexpr, HEADS: tl.constexpr, SIZE: tl.constexpr,
    CHANNELS: tl.constexpr, SNAPSHOT: tl.constexpr, TAPS: tl.constexpr, LANES: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """Fills `convolved`, `[tokens, CHANNELS]`, and `rates`, `[tokens, HEADS, 2]`: a decay and a strength."""
    WIDTH: tl.constexpr = CHANNELS + HEADS * (SIZE + 2)
    token, head, channels, present = _heads_of_tile(tokens, KEY_HEADS, KEY_SIZE, HEADS, SIZE, ROWS, LANES)
    histories = state + (tl.cast(first_snapshot, tl.int64) + 1) * SNAPSHOT - (TAPS - 1) * CHANNELS
    total = convolve(
        x, None, weight, tl.full((ROWS, LANES), 0, tl.float32), histories, pending, handovers, token, tokens, channels,
        present, WIDTH, CHANNELS, TAPS, SNAPSHOT,
    )  # fmt: skip
    values = tl.where(present, _silu(total), 0.0)
    lengths = tl.where(head < -KEY_HEADS, KEY_SIZE**-0.5, 1.0)
    values *= tl.where(head < 0, lengths * _inverse_root(values, 1.0, 1e-6), 1.0)
    tl.store(convolved + token * CHANNELS + channels, values, present)

    is_value, steps = (token < tokens) & (head >= 0), x + (token + 1) * WIDTH - HEADS + head
    step = _softplus(tl.load(steps, is_value, 0.0) + tl.load(step_bias + head, is_value, 0.0))
    own = rates + 2 * (token * HEADS + head)
    tl.store(own, tl.exp(-tl.exp(tl.load(log_rates + head, is_value, 0.0)) * step), is_value)
    tl.store(own + 1, 1 / (1 + tl.exp(-tl.load(steps - HEADS, is_value, 0.0))), is_value)


@triton.jit
def _load_parts(starts: tl.tensor, wanted: tl.tensor, KEY_SIZE: tl.constexpr) -> tl.tuple:
    """The `KEY_SIZE` numbers at each of a column of addresses, or zeros where they are not `wanted`."""
    parts: tl.tuple = ()
    for first in tl.static_range(0, KEY_SIZE, _PART):
        lanes = first + tl.arange(0, _PART)[None, :]
        parts += (tl.load(starts + lanes, wanted & (lanes < KEY_SIZE), 0.0),)
    return parts


@triton.jit
def _store_parts(starts: tl.tensor, parts: tl.tuple, wanted: tl.tensor, KEY_SIZE: tl.constexpr) -> None:
    for part in tl.static_range(len(parts)):
        lanes = part * _PART + tl.arange(0, _PART)[None, :]
        tl.store(starts + lanes, parts[part], wanted & (lanes < KEY_SIZE))


@triton.jit
def _recall(key: tl.tuple, memory: tl.tuple) -> tuple[tl.tensor, tl.tensor]:
    """`key @ memory` for each row of the tile: as a column, and repeated in every lane of a part.

    Only the second may meet the memory, which the compiler would otherwise copy into every thread. The order is that
    of `ordered_sum`, which would take five times as many exchanges between threads.
    """
    part = tl.full(memory[0].shape, 0, tl.float32)
    for number in tl.static_range(len(memory)):
        part = tl.fma(key[number], memory[number], part)
    cube = part.reshape(part.shape[0], 2, 2, 2, 2, 2)  # It has an axis for each bit of a lane's number.
    total = cube
    for level in tl.static_range(5):
        total = tl.sum(total, 5 - level, keep_dims=True)
    return total.reshape(part.shape[0], 1), total.broadcast_to(cube.shape).reshape(part.shape)


@triton.jit
def _load_token(
    convolved: tl.tensor, rates: tl.tensor, token: tl.tensor, columns: tl.tensor,
    KEY_HEADS: tl.constexpr, KEY_SIZE: tl.constexpr, HEADS: tl.constexpr, SIZE: tl.constexpr, CHANNELS: tl.constexpr,
) -> tuple[tl.tuple, tl.tuple, tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """The query, key, value, decay and strength that one token has for some columns."""
    head, exists = columns // SIZE, columns < HEADS * SIZE
    row, own = convolved + token * CHANNELS, rates + 2 * (token * HEADS + head)
    queries = row + head // (HEADS // KEY_HEADS) * KEY_SIZE
    return (
        _load_parts(queries, exists, KEY_SIZE),
        _load_parts(queries + KEY_HEADS * KEY_SIZE, exists, KEY_SIZE),
        tl.load(row + 2 * KEY_HEADS * KEY_SIZE + columns, exists, 0.0),
        tl.load(own, exists, 0.0),
        tl.load(own + 1, exists, 0.0),
    )


@triton.jit(do_not_specialize=["tokens", "first_snapshot"])
def _remember(
    convolved: tl.tensor, rates: tl.tensor, state: tl.tensor, handovers: tl.tensor, recalled: tl.tensor,
    tokens: tl.tensor, first_snapshot: tl.tensor, KEY_HEADS: tl.constexpr, KEY_SIZE: tl.constexpr, HEADS: tl.constexpr,
    SIZE: tl.constexpr, CHANNELS: tl.constexpr, SNAPSHOT: tl.constexpr, ROWS: tl.constexpr, OUTPUTS: tl.constexpr,
) -> None:  # fmt: skip
    """Fills `recalled`, `[tokens, HEADS * SIZE]`. Each row of the tile is one column of a memory.

    The pass is cut where a run starts right behind a written snapshot, so that whatever is read and then overwritten
    stays with one program. A program serves the stretches that start among its `ROWS` tokens, however long they are.
    """
    SLABS: tl.constexpr = (HEADS * SIZE + OUTPUTS - 1) // OUTPUTS
    start, first_column = tl.program_id(0).to(tl.int64) // SLABS * ROWS, tl.program_id(0) % SLABS * OUTPUTS
    own = start + tl.arange(0, ROWS)
    is_cut = tl.load(handovers + 2 * own + READ, own < tokens, NONE) != NONE
    is_cut &= tl.load(handovers + 2 * (own - 1) + WRITE, (own > 0) & (own < tokens), NONE) != NONE
    token = tl.min(tl.where(is_cut | (own == 0), own, tokens))
    if token < tokens:
        columns = first_column + tl.arange(0, OUTPUTS)[:, None]
        exists = columns < HEADS * SIZE
        memories = state + tl.cast(first_snapshot, tl.int64) * SNAPSHOT + columns * KEY_SIZE
        read = tl.load(handovers + 2 * token + READ)
        memory = _load_parts(memories + read * SNAPSHOT, tl.where(read >= 0, exists, False), KEY_SIZE)
        inputs = _load_token(convolved, rates, token, columns, KEY_HEADS, KEY_SIZE, HEADS, SIZE, CHANNELS)
        goes_on = token < tokens
        while goes_on:
            query, key, value, decay, strength = inputs
            # The next token's inputs are on their way while this one is computed.
            following = tl.minimum(token + 1, tokens - 1)
            write, read = tl.load(handovers + 2 * token + WRITE), tl.load(handovers + 2 * following + READ)
            inputs = _load_token(convolved, rates, following, columns, KEY_HEADS, KEY_SIZE, HEADS, SIZE, CHANNELS)

            error = tl.fma(-decay, _recall(key, memory)[1], value) * strength
            updated: tl.tuple = ()
            for part in tl.static_range(len(memory)):
                updated += (tl.fma(key[part], error, decay * memory[part]),)
            memory = updated
            tl.store(recalled + token * (HEADS * SIZE) + columns, _recall(query, memory)[0], exists)

            if write != NONE:
                tl.debug_barrier()  # Another thread may have a copy of the same numbers, and must have read it by now.
                _store_parts(memories + write * SNAPSHOT, memory, exists, KEY_SIZE)
            token += 1
            goes_on = (token < tokens) & ((token < start + ROWS) | (read == NONE) | (write == NONE))
            if goes_on & (read != NONE):
                memory = _load_parts(memories + read * SNAPSHOT, tl.where(read >= 0, exists, False), KEY_SIZE)


@triton.jit(do_not_specialize=["tokens", "first_snapshot"])
def _gate_heads(
    x: tl.tensor, recalled: tl.tensor, norm_weight: tl.tensor, state: tl.tensor, handovers: tl.tensor,
    pending: tl.tensor, y: tl.tensor, tokens: tl.tensor, first_snapshot: tl.tensor, KEY_HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr, HEADS: tl.constexpr, SIZE: tl.constexpr, CHANNELS: tl.constexpr, SNAPSHOT: tl.constexpr,
    TAPS: tl.constexpr, LANES: tl.constexpr, EPS: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    WIDTH: tl.constexpr = CHANNELS + HEADS * (SIZE + 2)
    token, head, channels, present = _heads_of_tile(tokens, KEY_HEADS, KEY_SIZE, HEADS, SIZE, ROWS, LANES)
    lanes, is_value = tl.arange(0, LANES)[None, :], present & (head >= 0)
    columns = head * SIZE + lanes
    values = tl.load(recalled + token * (HEADS * SIZE) + columns, is_value, 0.0)
    gates = tl.load(x + token * WIDTH + CHANNELS + columns, is_value, 0.0)
    values = values * _inverse_root(values, 1.0 / SIZE, EPS) * tl.load(norm_weight + lanes, lanes < SIZE, 0.0)
    tl.store(y + token * (HEADS * SIZE) + columns, values * _silu(gates), is_value)

    histories = state + (tl.cast(first_snapshot, tl.int64) + 1) * SNAPSHOT - (TAPS - 1) * CHANNELS
    keep_histories(histories, pending, handovers, token, tokens, channels, present, CHANNELS, TAPS, SNAPSHOT)


@operator("triton_delta_rule", contract.ARGUMENTS, contract.empty_output, mutates=("state",))
def delta_rule(
    x: Tensor, weight: Tensor, log_rates: Tensor, step_bias: Tensor, norm_weight: Tensor, eps: float, key_heads: int,
    key_size: int, state: Tensor, layer: int, handovers: Tensor,
) -> Tensor:  # fmt: skip
    """See `kernels.ops.delta_rule`."""
    x, weight, log_rates, step_bias, norm_weight, handovers = (
        each.contiguous() for each in (x, weight, log_rates, step_bias, norm_weight, handovers)
    )
    tokens, channels, taps = x.shape[0], int(weight.shape[0]), int(weight.shape[2])
    key_heads, key_size, heads, size = int(key_heads), int(key_size), int(log_rates.shape[0]), int(norm_weight.shape[0])
    weights = weight, log_rates, step_bias, norm_weight
    snapshot = int(contract.snapshot_size(contract.DeltaHeads(*weights, eps, key_heads, key_size)))
    check_state(state, layer, (snapshot,))
    sizes = {"KEY_HEADS": key_heads, "KEY_SIZE": key_size, "HEADS": heads, "SIZE": size}
    sizes |= {"CHANNELS": channels, "SNAPSHOT": snapshot}
    by_heads, rows = (
        sizes | {"TAPS": taps, "LANES": power_of_two(max(key_size, size))},
        tokens * (2 * key_heads + heads),
    )
    pending, convolved = x.new_empty(tokens, taps - 1, channels), x.new_empty(tokens, channels)
    rates, recalled = x.new_empty(tokens, heads, 2), x.new_empty(tokens, heads * size)
    y, first = contract.empty_output(x, *weights), layer * state.shape[1]
    for tile, chosen in tiles("delta heads", tokens):
        wrap_triton(_convolve_heads)[(chosen * divide_up(rows, tile["ROWS"]),)](
            x, weight, log_rates, step_bias, state, handovers, pending, convolved, rates, tokens, first,
            **by_heads, **tile,
        )  # fmt: skip
    for tile, chosen in tiles("delta memories", tokens):
        grid = (chosen * divide_up(tokens, tile["ROWS"]) * divide_up(heads * size, tile["OUTPUTS"]),)
        wrap_triton(_remember)[grid](convolved, rates, state, handovers, recalled, tokens, first, **sizes, **tile)
    for tile, chosen in tiles("delta heads", tokens):
        wrap_triton(_gate_heads)[(chosen * divide_up(rows, tile["ROWS"]),)](
            x, recalled, norm_weight, state, handovers, pending, y, tokens, first, **by_heads, EPS=eps, **tile
        )
    return y
