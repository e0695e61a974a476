"""Every C++ op refuses what it could overrun or misread, before it touches memory."""

import re
from functools import partial

import pytest
import torch

from lockstep.kernels.cpu.build import SOURCES
from lockstep.kernels.formats.matrix import FORMATS
from lockstep.kernels.formats.rounding import ROUNDED_FORMATS
from lockstep.kernels.library import call
from lockstep.kernels.ops.adapters import Term

pytestmark = pytest.mark.usefixtures("kernels")
ops = torch.ops.lockstep


def adapted(inputs, /, **changes):
    """The last slot's last term has rank 3 and two panels, and it ends where the weights do."""
    table = torch.zeros(2, 3, 2, 7, dtype=torch.int64)
    table[1, 2, 1] = torch.tensor(Term(8, 0, inputs, 3, 2, 0, 2)._replace(**changes))
    weights = torch.randn(2 + 16 * (1 + inputs + 2 * 3)).view(torch.uint8)
    return {"slots": torch.tensor([1, -1, 0]), "table": table, "adapted": weights, "site": 2}


def good_call(case):
    """An op and arguments that it accepts, with every optional tensor given."""
    torch.manual_seed(0)
    random, ids = torch.randn, torch.tensor([0, 2, 1])
    dense = {"data": random(4, 1, 10, 48, 1), "scales": None, "extras": None, "format": 0}
    int8 = dense | {
        "data": torch.randint(256, (4, 2, 4, 16, 4)).byte(),
        "scales": random(1, 2, 1, 16, 1).half(),
        "format": FORMATS.index("int8"),
    }
    q5_k = {
        "data": torch.randint(256, (4, 2, 3, 16, 4)).byte(),
        "scales": random(1, 2, 2, 16, 1).half(),
        "extras": torch.randint(64, (1, 2, 4, 16, 1)).char(),
        "format": FORMATS.index("q5_k"),
    }
    mxfp4 = dense | {
        "data": torch.randint(256, (4, 2, 2, 16, 4)).byte(),
        "scales": torch.randint(120, 130, (1, 2, 2, 16, 1)).byte(),
        "format": FORMATS.index("mxfp4"),
    }
    data, codebooks = random(4, 1, 10, 48, 1).bfloat16(), torch.zeros(1, 6, dtype=torch.int32)
    assert ops.cpu_pack(data, codebooks, rows=20, columns=40, packed=True) > 0
    packed = dense | {"data": data, "extras": codebooks, "format": FORMATS.index("bf16")}
    unadapted = {"slots": None, "table": None, "adapted": None, "site": 0}
    linear = {
        "x": random(3, 40), "outputs": 20, "norm_weight": random(40), "norm_bias": random(40), "eps": 0.1,
        "bias": random(20), "activation": 4, "gated": True, "softcap": 0.0, "residual": random(3, 10),
        "scale": 0.5, "times": random(3, 10),
    } | unadapted  # fmt: skip
    embed = {"ids": ids, "rows": 20, "columns": 40, "scale": 1.0, "residual": random(3, 40)} | unadapted
    arguments = {
        "linear": linear | dense,
        "linear int8": linear | int8,
        "linear q5_k": linear | q5_k,
        "linear mxfp4": linear | mxfp4,
        "linear packed": linear | packed,
        "linear adapted": linear | dense | adapted(40),
        "embed adapted": embed | dense | adapted(20),
        "embed": embed | dense,
        "embed packed": embed | packed,
        "pack": {"data": data, "codebooks": codebooks, "rows": 20, "columns": 40, "packed": True},
        "interleave": {"target": int8["data"], "values": torch.ones(3, 64).byte(), "first_row": 1, "row_step": 15},
        "embed int8": embed | int8,
        "embed q5_k": embed | q5_k,
        "norm": {
            "x": random(3, 9), "weight": random(4), "bias": random(4), "eps": 0.1, "residual": random(3, 9),
            "factor": random(1), "start": 1, "groups": 2,
        },
        "columns": {"x": random(3, 9), "start": 2, "count": 7},
        "join": {"left": random(3, 9), "right": random(3, 2)},
        "query_scales": {"positions": ids, "period": 2, "growth": 0.1},
        "experts": {
            "x": random(3, 40), "norm_weight": random(40), "norm_bias": random(40), "eps": 0.1, "logits": random(3, 3),
            "experts": 2, "chosen": 1, "sigmoid": False, "normalized": True, "preferences": random(2),
            "expert_scales": random(2), "up": random(4, 2, 10, 48, 1), "up_scales": None, "up_extras": None,
            "up_format": 0, "up_rows": 96, "up_bias": random(96), "down": random(4, 2, 4, 48, 1), "down_scales": None,
            "down_extras": None, "down_format": 0, "down_rows": 96, "down_bias": random(96), "hidden": 16,
            "activation": 4, "limit": 0.0, "slope": 0.0, "shared": random(3, 40), "scale": 1.0,
            "residual": random(3, 40),
        },
        "delta_rule": {
            "x": random(3, 30), "weight": random(16, 1, 2), "log_rates": random(2), "step_bias": random(2),
            "norm_weight": random(5), "eps": 0.1, "key_heads": 1, "key_size": 3, "state": random(2, 4, 400), "layer": 1,
            "handovers": torch.tensor([[-2, -1], [-1, 0], [1, 3]]),
        },
        "select": {"x": random(3, 9), "rows": ids},
        "quantize": {"weights": random(3, 40), "format": FORMATS.index("int4"), "extreme_levels": random(8) * 30},
        "divergences": {"logprobs": random(3, 9)},
        "rotation": {"positions": ids, "frequencies": random(4), "scale": 1.0},
        "sample": {
            "logits": random(3, 9), "settings": torch.rand(3, 3), "counters": ids.repeat(3, 1), "q": torch.rand(3, 9),
            "first_token": 0,
        },
        "resample": {
            "logits": random(4, 33), "summary": random(4, 5), "rows": ids, "settings": torch.rand(3, 3),
            "counters": ids.repeat(3, 1), "allowed": torch.full((3, 2), -3, dtype=torch.int32),
            "starts": torch.tensor([0, 2, 2, 3]), "ids": torch.tensor([5, 32, 5]), "changes": random(3, 3),
        },
        "attention": {
            "qkv": random(3, 64), "keys": random(2, 2, 6, 16, 16), "values": random(2, 2, 6, 16, 16), "layer": 1,
            "tables": torch.arange(6, dtype=torch.int32).view(3, 2),
            "places": torch.tensor([[0, 0, 1], [1, 5, 6], [2, 31, 32]]), "rotation": random(3, 8),
            "mask": random(3, 32) > 0, "queries": 4, "size": 8, "scale": 1.0, "window": 0, "softcap": 0.0,
            "query_norm": random(8), "key_norm": random(8), "eps": 0.1, "sinks": random(4),
            "query_scales": random(3), "writes": True,
        },
        "convolution": {
            "x": random(3, 27), "weight": random(9, 1, 3), "bias": random(9), "state": random(2, 4, 2, 9), "layer": 1,
            "handovers": torch.tensor([[-2, -1], [-1, 0], [1, 3]]),
        },
    }  # fmt: skip
    return getattr(ops, f"cpu_{case.split()[0]}"), arguments[case]


CASES = [f"{op}{format}" for op in ("linear", "embed") for format in ("", " int8", " q5_k", " packed")]
CASES += ["pack", "norm", "select", "rotation", "sample", "attention", "convolution", "divergences", "quantize"]
CASES += ["linear mxfp4", "columns", "join", "query_scales", "experts", "delta_rule", "resample", "interleave"]
LONE = ("divergences", "columns", "query_scales")  # These have one tensor, which has no other to disagree with.
ANY_WIDTH = ("select", "rotation", "quantize", "join", "interleave")  # These take some tensor in any size.
IN_PLACE = {"data", "up", "down", "scales", "extras", "codebooks", "keys", "values", "tables", "state", "allowed"}
IN_PLACE |= {"target"}


def tensors_in(arguments):
    return [(name, value) for name, value in arguments.items() if isinstance(value, torch.Tensor)]


def assert_refused(op, arguments, change, error=ValueError):
    before = [(tensor.view(torch.uint8), tensor.view(torch.uint8).clone()) for _, tensor in tensors_in(arguments)]
    with pytest.raises(error):
        call(partial(op, **arguments | change))
        pytest.fail(f"accepted {change}")
    assert all(torch.equal(*pair) for pair in before)


def test_every_op_has_a_case():
    """`make sanitize` relies on this to reach them all."""
    names = re.findall(r'make_op<.*>\("cpu_(\w+)"\)', (SOURCES / "ops.cpp").read_text())
    assert set(names) == {case.split()[0] for case in CASES}


@pytest.mark.parametrize("case", CASES)
def test_wrong_types_and_ranks(case):
    op, arguments = good_call(case)
    op(**arguments)
    for name, tensor in tensors_in(arguments):
        for dtype in {torch.float64, torch.int32, torch.int8} - {tensor.dtype}:
            assert_refused(op, arguments, {name: tensor.to(dtype)}, TypeError)
        for reshaped in (tensor[None], tensor[0], tensor.flatten()[0]):
            assert_refused(op, arguments, {name: reshaped})


@pytest.mark.parametrize("case", [case for case in CASES if case not in LONE])
def test_wrong_devices_and_layouts(case):
    op, arguments = good_call(case)
    for name, tensor in tensors_in(arguments):
        assert_refused(op, arguments, {name: tensor.to_sparse()}, (ValueError, NotImplementedError))
        assert_refused(op, arguments, {name: tensor.to("meta")})


@pytest.mark.parametrize("case", [case for case in CASES if case not in (*ANY_WIDTH, *LONE)])
def test_any_tensor_that_is_one_short_in_any_dimension(case):
    op, arguments = good_call(case)
    for name, tensor in tensors_in(arguments):
        for dim, size in enumerate(tensor.shape):
            assert_refused(op, arguments, {name: tensor.narrow(dim, 0, size - 1).contiguous()})


@pytest.mark.parametrize("case", CASES)
def test_strided_inputs_are_read_rightly_and_strided_weights_and_caches_refused(case):
    op, arguments = good_call(case)
    expected = op(**arguments)
    for name, tensor in tensors_in(arguments):
        strided = {name: torch.stack([tensor, torch.zeros_like(tensor)], dim=-1)[..., 0]}
        if name in IN_PLACE:
            assert_refused(op, arguments, strided)
        else:
            torch.testing.assert_close(op(**arguments | strided), expected, atol=0, rtol=0)


def last_place(*place):
    return {"places": torch.tensor([[0, 0, 1], [1, 5, 6], place])}


def formats(*names):
    return [{"format": FORMATS.index(name)} for name in names]


HUGE = 2**62
OUT_OF_RANGE = {
    "linear": [{"outputs": n} for n in (0, -20, 19, 50, HUGE)]
    + [{"activation": -1}, {"activation": 6}, {"gated": False}, {"x": torch.ones(3, 0)}, {"norm_weight": None}],
    "embed": [{"ids": torch.tensor([0, 1, id])} for id in (-1, 20, 2**32, HUGE)]
    + [{"rows": 49}, {"rows": HUGE}, {"columns": 0}, {"columns": 41}],
    "embed int8": [{"rows": 33}, {"ids": torch.tensor([0, 1, 20])}, {"columns": 65, "residual": None}],
    "pack": [{"rows": 49}, {"rows": 0}, {"columns": 48}, {"columns": 39}, {"columns": 32}, {"columns": HUGE}],
    "interleave": [{"first_row": row} for row in (-1, 2, HUGE)]
    + [{"row_step": step} for step in (-1, 0, 16, HUGE)]
    + [{"values": torch.ones(shape).byte()} for shape in [(0, 64), (4, 64), (3, 63), (3, 65)]]
    + [{"target": torch.ones(shape).byte()} for shape in [(2, 2, 8, 16, 4), (4, 2, 2, 16, 8), (4, 2, 4, 0, 4)]],
    "norm": [{"x": torch.ones(3, 0), "weight": torch.ones(0), "bias": None, "residual": None}]
    + [{"start": start} for start in (-1, 2, HUGE)]
    + [{"groups": groups} for groups in (0, 3, HUGE)],
    "columns": [{"start": -1}, {"start": 3}, {"start": HUGE}, {"count": -1}, {"count": HUGE}],
    "query_scales": [{"period": 0}, {"period": -1}],
    "experts": [{"chosen": n} for n in (0, 3, HUGE)]
    + [{"experts": n} for n in (0, 3, HUGE)]
    + [{"hidden": n} for n in (0, 25, HUGE)]
    + [{"activation": 6}, {"shared": None}, {"norm_weight": None}, {"up_rows": 95, "up_bias": None}],
    "delta_rule": [{"handovers": torch.tensor([[-2, -1], [-1, 0], last])} for last in ([4, 3], [-3, 3], [1, -2])]
    + [{"key_heads": n} for n in (0, 2, 3, HUGE)]
    + [{"key_size": 4}, {"key_size": HUGE}, {"layer": -1}, {"layer": 2}],
    "quantize": [{"format": code} for code in (-1, len(FORMATS), HUGE)]
    + [{"format": code} for code, format in enumerate(FORMATS) if format not in ROUNDED_FORMATS]
    + [{"extreme_levels": torch.ones(count)} for count in (0, 7, 9)],
    "join": [{"right": torch.ones(rows, 2)} for rows in (0, 2, 4)],
    "divergences": [{"logprobs": torch.ones(0, 9)}],
    "select": [{"rows": torch.tensor([row])} for row in (-1, 3, HUGE)],
    "sample": [{"first_token": -1}, {"first_token": 2**32}, {"logits": torch.ones(3, 0), "q": None}],
    "resample": [{"rows": torch.tensor([0, 1, row])} for row in (-1, 4, HUGE)]
    + [{"ids": torch.tensor([5, 32, id])} for id in (-1, 33, HUGE)]
    + [{"starts": torch.tensor(starts)} for starts in ([-1, 2, 2, 3], [0, 9, 2, 3], [0, 2, 2, 4])],
    "attention": [last_place(3, 0, 1), last_place(HUGE, 0, 1), last_place(0, -1, 1), last_place(0, 32, 1)]
    + [last_place(0, 0, -1), last_place(0, 0, 33) | {"mask": None}, {"rotation": torch.ones(3, 10)}]
    + [{"layer": -1}, {"layer": 2}, {"window": -1}, {"writes": False}, {"size": 0}, {"size": 17}, {"size": HUGE}]
    + [{"queries": 0}, {"queries": HUGE}, {"queries": 3, "qkv": torch.ones(3, 56)}]
    + [dict.fromkeys(("keys", "values"), torch.ones(shape)) for shape in [(2, 2, 6, 32, 16), (2, 0, 6, 16, 16)]]
    + [{"tables": torch.tensor([[0, 1], [2, 3], pages]).int()} for pages in ([4, 6], [-1, 5], [2**31 - 1, 5])],
    "convolution": [
        {"handovers": torch.tensor([[-2, -1], [-1, 0], last])} for last in ([4, 3], [-3, 3], [1, 4], [1, -2])
    ]
    + [{"layer": -1}, {"layer": 2}, {"weight": torch.ones(9, 1, 0)}],
    "linear int8": [{"format": code} for code in (-1, len(FORMATS), HUGE)]
    + formats("fp32", "int6", "int4", "q8_0")
    + [{"scales": None}, {"extras": torch.ones(1, 2, 1, 16, 1, dtype=torch.int8)}],
    "linear q5_k": [*formats("q5_0", "q4_k", "q6_k", "q5_k_split"), {"scales": None}, {"extras": None}],
    "embed q5_k": [{"rows": 33}, {"columns": 65, "residual": None}, {"columns": 32, "residual": None}],
}


@pytest.mark.parametrize("case", OUT_OF_RANGE)
def test_indices_and_sizes_out_of_range(case):
    op, arguments = good_call(case)
    for change in OUT_OF_RANGE[case]:
        assert_refused(op, arguments, change)


@pytest.mark.parametrize(("case", "inputs", "panels"), [("linear adapted", 40, 2), ("embed adapted", 20, 3)])
def test_adapters_that_a_kernel_could_overrun(case, inputs, panels):
    op, arguments = good_call(case)
    op(**arguments)
    wrong = {
        "offset": (-4, 6, 12, HUGE), "format": (-1, 3), "rank": (-1, 4, HUGE), "step": (0, 3, HUGE),
        "first_panel": (-1, panels - 1, HUGE), "panels": (-1, 3, HUGE), "inputs": (inputs - 1, HUGE),
    }  # fmt: skip
    changes = [adapted(inputs, **{name: value}) for name, values in wrong.items() for value in values]
    changes += [{"slots": torch.tensor(slots)} for slots in ([0, 2, 0], [-2, 0, 0], [0, 0])]
    changes += [{"site": -1}, {"site": 3}, {"table": None}, {"table": arguments["table"][..., :6].clone()}]
    changes += [{"adapted": torch.zeros(9999).byte()[1:]}, {"adapted": arguments["adapted"][:-1]}, {"slots": None}]
    for change in changes:
        assert_refused(op, arguments, change)
    for name in "slots", "table", "adapted":
        assert_refused(op, arguments, {name: arguments[name].int()}, TypeError)


@pytest.mark.parametrize("case", ["linear packed", "embed packed", "pack"])
def test_packed_weights_at_an_odd_address(case):
    op, arguments = good_call(case)
    assert_refused(op, arguments, {"data": torch.zeros(40 * 48 + 1).bfloat16()[1:].view(4, 1, 10, 48, 1)})


@pytest.mark.parametrize("count", [0, -1, 1025])
def test_thread_counts_out_of_range(count):
    with pytest.raises(ValueError, match="threads must be"):
        call(ops.set_threads, count)
