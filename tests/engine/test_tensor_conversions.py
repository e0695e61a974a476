"""What torchtune's users do to a model and a prompt out of habit."""

import copy
import warnings

import pytest
import torch
from torch._subclasses import FakeTensorMode

from lockstep import generate, load_model
from tests.engine.support import assert_near

TOKENS = torch.tensor([[0, 5, 9, 7]])


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize(("family", "dtype"), [("llama", torch.bfloat16), ("mixtral", torch.float16)])
def test_a_new_dtype_rounds_the_weight_matrices(tiny, backend, family, dtype):
    rounded = copy.deepcopy(tiny(family).model)
    for weight in rounded.parameters():
        if weight.ndim > 1:
            weight.data = weight.data.to(dtype).float()
    model = load_model(tiny(family).folder, backend=backend)
    model.setup_caches(1, torch.float32)
    assert_near(model.to(dtype)(TOKENS), rounded(TOKENS).logits.detach(), 2e-5)
    assert next(model.parameters()).dtype == dtype


def test_quantised_weights_stay_as_they_are_and_float64_is_refused(tiny):
    model = load_model(tiny().folder, weights="int8")
    expected = model(TOKENS)
    with pytest.raises(TypeError, match="float32, bfloat16 or float16"):
        model.double()
    assert torch.equal(model.bfloat16().float().cpu()(TOKENS), expected)


def test_moving_the_cpu_layout_to_a_gpu_says_what_to_call(tiny):
    model = load_model(tiny().folder, backend="cpu")
    with FakeTensorMode(), pytest.raises(ValueError, match=r'load_model\(..., device="cuda'):
        model.to("cuda:0")


def test_the_default_pad_id_warns_when_it_hides_a_token(tiny):
    model, options = load_model(tiny().folder), {"max_generated_tokens": 1}
    with pytest.warns(UserWarning, match="pad_id") as caught:
        _, by_default = generate(model, TOKENS, **options)
    assert caught[0].filename == __file__
    with warnings.catch_warnings(action="error"):
        assert torch.equal(generate(model, TOKENS, pad_id=0, **options)[1], by_default)
        assert torch.equal(generate(model, TOKENS[:, 1:], **options)[1], by_default)
        assert_near(
            generate(model, TOKENS, pad_id=-1, **options)[1], tiny().model(TOKENS).logits[:, -1:].detach(), 2e-5
        )
