"""`experts` on every back end, against a loop over the tokens and their choices."""

import random
from dataclasses import dataclass, replace

import pytest
import torch
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from lockstep.kernels.formats.matrix import FORMATS, new_matrix, rows_in_stack
from lockstep.kernels.formats.quantized import SCHEMES
from lockstep.kernels.ops.experts import Routing, experts
from lockstep.kernels.ops.norm import Norm
from lockstep.support.memory import allocate_weights
from tests.kernels.naive_formats import scaled_groups
from tests.kernels.weights import random_weights, seeds

pytestmark = pytest.mark.usefixtures("kernels")
everywhere = pytest.mark.parametrize("backend", ["cpu", "reference", "triton"])


@dataclass(frozen=True)
class Case:
    format: str
    x: torch.Tensor
    logits: torch.Tensor
    routing: Routing
    weights: list  # For each of the two stacks, the `Weights` of each expert.
    biases: list
    shared: torch.Tensor | None
    options: dict

    def run(self, backend, tokens=slice(None)):
        (up, up_bias), (down, down_bias) = (
            self._stack(*pair, backend) for pair in zip(self.weights, self.biases, strict=True)
        )
        options = self.options | {"up_bias": up_bias, "down_bias": down_bias, "residual": self.x[tokens]}
        shared = None if self.shared is None else self.shared[tokens]
        arguments = self.x[tokens], self.logits[tokens], self.routing, up, down
        if backend == "triton":
            pytest.importorskip("lockstep.kernels.triton")
            if torch.cuda.is_available():
                moved = tree_map_only((torch.Tensor, torch.nn.Module), lambda x: x.cuda(), (arguments, shared, options))
                arguments, shared, options = moved
        return experts(*arguments, shared=shared, **options).cpu()

    def _stack(self, weights, bias, backend):
        count, rows, columns = len(weights), len(weights[0].values), weights[0].columns
        stride = rows_in_stack(rows, self.format, backend)
        allocate_weights(matrix := new_matrix(count * stride, columns, self.format, backend), torch.device("cpu"))
        for number, own in enumerate(weights):
            matrix.write(range(number * stride, number * stride + rows), own.stored)
        matrix.pack()
        return matrix, None if bias is None else functional.pad(bias, (0, stride - rows)).flatten()


def random_stacks(count, dim, hidden, format):
    return [[random_weights(*shape, format) for _ in range(count)] for shape in [(2 * hidden, dim), (dim, hidden)]]


def random_case(seed, format, tokens):
    torch.manual_seed(seed)
    rng = random.Random(seed)
    count, dim, hidden = rng.choice([1, 3, 8, 19]), rng.choice([8, 40, 56, 101, 290]), rng.choice([1, 24, 33, 64])

    def maybe(*shape):
        return rng.choice([None, torch.randn(shape)])

    flags = rng.random() < 0.5, rng.random() < 0.5
    routing, shared = (
        Routing(count, rng.randint(1, min(count, 5)), *flags, maybe(count), maybe(count)),
        maybe(tokens, dim),
    )
    weights = random_stacks(count, dim, hidden, format)
    options = {
        "norm": rng.choice([None, Norm(torch.rand(dim) + 0.5, None, 0.01)]),
        "activation": rng.choice(["silu", "relu"]),
        "clamp": rng.choice([(0.0, 0.0), (0.8, 1.702)]),
        "scale": rng.choice([1.0, 0.22]),
    }
    x, logits = torch.randn(tokens, dim), torch.randn(tokens, count + (shared is not None)) * 2
    return Case(format, x, logits, routing, weights, [maybe(count, 2 * hidden), maybe(count, dim)], shared, options)


def naive(case):
    """A token gets NaN if one of its activations is so near halfway between two levels that last bits decide."""
    routing, norm, (limit, slope) = case.routing, case.options["norm"], case.options["clamp"]

    def multiply(stack, expert, x):
        weights, bias = case.weights[stack][expert], case.biases[stack]
        if case.format in SCHEMES and (scaled_groups(x[None], case.format)[0] % 1 - 0.5).abs().min() < 1e-4:
            x = x * torch.nan
        return weights.product(x[None])[0].float() + (0 if bias is None else bias[expert])

    total = torch.zeros_like(case.x) if case.shared is None else case.logits[:, -1:].sigmoid() * case.shared
    for token, (x, logits) in enumerate(zip(case.x, case.logits[:, : routing.experts], strict=True)):
        x = x / (x.square().mean() + norm.eps).sqrt() * norm.weight if norm else x
        scores = logits.sigmoid() if routing.sigmoid else logits.softmax(0)
        ranks = scores if routing.preferences is None else scores + routing.preferences
        chosen = sorted(range(routing.experts), key=ranks.tolist().__getitem__, reverse=True)[: routing.chosen]
        for expert in chosen:
            gate, value = multiply(0, expert, x).view(-1, 2).T
            hidden = getattr(functional, case.options["activation"])(gate) * value
            if limit:
                gate = gate.clamp(max=limit)
                hidden = gate / (1 + (-slope * gate).exp()) * (1 + value.clamp(-limit, limit))
            weight = scores[expert] / (scores[chosen].sum() if routing.normalized else 1)
            total[token] += (
                weight * (1 if routing.scales is None else routing.scales[expert]) * multiply(1, expert, hidden)
            )
    return case.x + case.options["scale"] * total


@pytest.mark.parametrize("format", FORMATS)
def test_both_back_ends_agree_with_a_loop(format):
    compared = []
    for seed in seeds(16, format):
        case = random_case(seed, format, [1, 2, 7][seed % 3])
        expected = naive(case)
        clear = expected.isfinite().all(dim=1)
        compared += clear.tolist()
        for backend in "cpu", "reference":
            actual = case.run(backend)[clear]
            torch.testing.assert_close(actual, expected[clear], atol=2e-5, rtol=2e-5, msg=f"{backend}, seed {seed}")
    assert sum(compared) > len(compared) / 2


@pytest.mark.parametrize("format", ["fp32", "int4", "q4_k"])
def test_the_triton_back_end_agrees_with_a_loop(format):
    compared = 0
    for seed in range(len(format), len(format) + (6 if format == "fp32" else 2)):
        case = random_case(seed, format, [1, 3][seed % 2])
        expected = naive(case)
        clear = expected.isfinite().all(dim=1)
        compared += clear.sum()
        torch.testing.assert_close(case.run("triton")[clear], expected[clear], atol=2e-5, rtol=2e-5, msg=f"{seed}")
    assert compared


@pytest.mark.parametrize("format", ["bf16", "int8"])
def test_on_triton_bits_do_not_depend_on_other_tokens(format):
    case = replace(random_case(1, format, 40), routing=Routing(3, 2), logits=torch.randn(40, 3), shared=None)
    case = replace(case, weights=random_stacks(3, case.x.shape[1], 24, format), biases=[None, None])
    whole = case.run("triton")
    assert whole.isfinite().all()
    for tokens in slice(0), slice(39, 40), slice(20, 27):
        assert torch.equal(case.run("triton", tokens), whole[tokens]), tokens


@pytest.mark.parametrize("format", FORMATS)
def test_bits_do_not_depend_on_other_tokens_or_on_threads(format, threads):
    for seed in seeds(8, format):
        case = random_case(seed, format, 45)
        whole = case.run("cpu")
        with threads(3):
            for tokens in slice(None), slice(0), slice(1), slice(20, 23), slice(7, None):
                assert torch.equal(case.run("cpu", tokens), whole[tokens]), (seed, tokens)


@everywhere
def test_a_tie_goes_to_the_first_and_other_experts_have_no_effect(backend):
    case = replace(random_case(0, "fp32", 3), logits=torch.zeros(3, 8), routing=Routing(8, 2), shared=None)
    case = replace(case, weights=random_stacks(8, case.x.shape[1], 2, "fp32"), biases=[None, None])
    for up, down in list(zip(*case.weights, strict=True))[2:]:
        up.stored[:] = down.stored[:] = torch.nan
    torch.testing.assert_close(case.run(backend), naive(case))


@everywhere
def test_logits_that_are_not_numbers_spoil_only_their_token(backend):
    case = random_case(5, "int8", 3)
    clean = case.run(backend)
    case.logits[1] = torch.nan
    found = case.run(backend)
    assert found[1].isnan().all()
    torch.testing.assert_close(found[::2], clean[::2])
