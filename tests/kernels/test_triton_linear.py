"""The fused product against its formula: on the GPU if there is one, otherwise interpreted."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_map_only

from lockstep.kernels.formats.matrix import DENSE_FORMATS
from lockstep.kernels.ops.adapters import NO_ADAPTER, Adapters, Term, pack_term
from lockstep.kernels.ops.linear import linear
from lockstep.kernels.ops.lookup import embed
from lockstep.kernels.ops.norm import Norm
from tests.kernels.test_linear import linear_formula, norm_formula, random_case, seeded
from tests.kernels.weights import Weights, random_weights

pytest.importorskip("triton", reason="Triton is not installed")
from lockstep.kernels.triton import INTERPRETED
from lockstep.kernels.triton.tiles import ANY, TILES

DEVICE = "cpu" if INTERPRETED else "cuda"
every_kind = pytest.mark.parametrize("format", ["fp32", "bf16", "fp16", "int4", "int8_32", "q5_k", "q6_k"])


def on_device(value):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(DEVICE), value)


def run(x, weights, invariant=True, **options):
    matrix = weights.matrix("triton").to(DEVICE)
    matrix.invariant = invariant
    return linear(x.to(DEVICE), matrix, **on_device(options)).cpu()


def as_rounded(x, format, norm=None):
    """What a product takes in. A last bit of the norm can move that by a whole step, so the kernel's own is used."""
    if norm:
        identity = torch.eye(x.shape[1])
        own = run(x, Weights("fp32", len(identity), identity, identity), norm=norm)
        assert_close(own, norm_formula(x, norm).float(), atol=1e-5, rtol=1e-5)
        x = own
    return x.to(DENSE_FORMATS.get(format, torch.float32)).float()


@pytest.mark.parametrize("format", ["bf16", "fp16"])
@pytest.mark.parametrize(
    ("rows", "outputs", "columns"), [(0, 8, 64), (1, 1, 1), (1, 530, 576), (16, 33, 100), (17, 7, 32), (130, 4100, 33)]
)
def test_odd_sizes(rows, outputs, columns, format):
    seeded(rows)
    x, weights = torch.randn(columns, rows).T, random_weights(outputs, columns, format)
    assert_close(run(x, weights), weights.product(as_rounded(x, format)).float(), atol=2e-5, rtol=1e-5)


@every_kind
def test_all_that_is_folded_in_agrees_with_the_formula(format):
    for seed in range(5):
        rng = seeded(seed + sum(format.encode()))
        x, weights, options = random_case(rng, format, rng.choice([1, 3, 18]))
        expected = linear_formula(as_rounded(x, format, options["norm"]), weights, **options | {"norm": None})
        assert_close(run(x, weights, **options), expected, atol=2e-5, rtol=2e-5, msg=f"seed {seed}")


@pytest.mark.parametrize("activation", ["gelu", "gelu_tanh", "relu", "silu", "sigmoid"])
def test_an_activation_with_factors_over_a_wide_range(activation):
    x = torch.cat([torch.linspace(-9, 9, 60), torch.tensor([-1e4, -90, 90, 1e4])]).view(4, 16)
    identity, options = Weights("fp32", 16, *[torch.eye(16)] * 2), {"activation": activation, "scale": 0.3}
    options |= {"times": x.flip(0).sin(), "residual": x.cos()}
    assert_close(run(x, identity, **options), linear(x, identity.matrix("reference"), **options))
    assert run(x * torch.nan, identity, **options).isnan().all()


def gated_case(format, rows, outputs=66, columns=300):
    seeded(0)
    norm = Norm(torch.randn(columns), torch.randn(columns), 1e-5)
    options = {"norm": norm, "bias": torch.randn(outputs), "activation": "silu", "gated": True}
    return torch.randn(rows, columns), random_weights(outputs, columns, format), options


@every_kind
def test_a_row_has_the_same_bits_in_every_band_and_in_other_tiles(format, monkeypatch):
    x, weights, options = gated_case(format, 130)
    whole = run(x, weights, **options)
    for rows in slice(129, 130), slice(3, 6), slice(60, 65), slice(20, 37):
        assert torch.equal(run(x[rows], weights, **options), whole[rows]), rows
    for entry in [entry for entry in TILES if entry.endswith("product")]:
        step = 2 if "quantized" in entry else 32
        monkeypatch.setitem(TILES, entry, {ANY: {"ROWS": 8, "OUTPUTS": 16, "STEP": step}})
    assert torch.equal(run(x[:7], weights, **options), whole[:7])


def test_the_vendors_product_rounds_its_result_unless_that_must_be_precise():
    x, weights, options = gated_case("bf16", 9)
    ours, vendors = run(x, weights, **options), run(x, weights, invariant=False, **options)
    assert not torch.equal(vendors, ours)
    assert_close(vendors, ours, atol=2**-6, rtol=2**-6)
    plain = run(x, weights, invariant=False)
    assert torch.equal(plain, plain.bfloat16().float())
    assert torch.equal(run(x, weights, invariant=False, precise=True, **options), ours)


def random_adapters(slots, inputs, outputs):
    """Slot 0 has two terms side by side, and slot 2 one whose outputs alternate. Also each slot's whole update."""
    table, kept, updates = torch.zeros(3, 2, 4, len(Term._fields), dtype=torch.int64), [], {}
    for slot, number, rank, step, first, count in (0, 0, 3, 1, 0, 20), (0, 1, 17, 1, 20, 9), (2, 0, 9, 2, 0, outputs):
        scales, a, b = torch.rand(rank * step), torch.randn(rank * step, inputs) / 16, torch.randn(count, rank) / 4
        term, data = pack_term(scales, a, b, first)
        kept.append(data.to(DEVICE))
        table[slot, 1, number] = torch.tensor(term._replace(offset=kept[-1].data_ptr()))
        update = updates.setdefault(slot, torch.zeros(outputs, inputs))
        for output in range(count):
            update[first + output] += b[output] @ (a * scales[:, None])[output % step :: step]
    by_row = torch.stack([updates.get(slot, torch.zeros(outputs, inputs)) for slot in slots])
    return Adapters(torch.tensor(slots), table, None, torch.ones(1), 17, site=1), by_row, kept


@pytest.mark.parametrize(("format", "invariant"), [("fp32", True), ("fp32", False), ("bf16", True), ("int4", True)])
def test_each_row_gets_its_own_adapter_and_the_others_keep_their_bits(format, invariant):
    x, weights, options = gated_case(format, 18)
    slots, norm = [2, NO_ADAPTER, 0] * 6, options["norm"]
    adapters, updates, _kept = random_adapters(slots, 300, 66)
    adapted, plain = (run(x, weights, invariant, norm=norm, adapters=own) for own in (adapters, None))
    expected = torch.einsum("roi,ri->ro", updates, norm_formula(x, norm).float())
    # Beside narrower weights, the two factors of an update are rounded to bf16.
    assert_close(adapted - plain, expected, atol=2e-5 if format == "fp32" else 2**-7 * expected.abs().max(), rtol=0)
    assert torch.equal(adapted[1::3], plain[1::3])
    for rows in [slice(2, 3), slice(3, 6)] if invariant else []:
        own = adapters._replace(slots=adapters.slots[rows])
        assert torch.equal(run(x[rows], weights, norm=norm, adapters=own), adapted[rows])


def test_an_embedding_with_adapters_a_scale_and_a_residual():
    seeded(0)
    weights, ids, residual = random_weights(9, 530, "bf16"), torch.tensor([8, 0, 3]), torch.randn(3, 530)
    adapters, updates, _kept = random_adapters([2, NO_ADAPTER, 0], 9, 530)
    actual = embed(weights.matrix("triton").to(DEVICE), *on_device((ids, 1.5, residual, adapters))).cpu()
    assert_close(actual, residual + 1.5 * (weights.stored[ids] + updates[range(3), :, ids]))
