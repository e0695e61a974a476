"""Rounding with error feedback, and the folders that it gives."""

import copy
import random
import shutil

import pytest
import torch
from safetensors.torch import load_file

from lockstep import load_model, save_quantized
from lockstep.kernels.formats.quantized import OWN_SCHEMES, Quantized, dequantize, in_groups
from lockstep.kernels.formats.rounding import quantize
from lockstep.models.checkpoint.folder import open_folder
from lockstep.quantizing import samples, saving
from lockstep.quantizing.feedback import Feedback
from lockstep.quantizing.sweep import Sweep
from tests.checkpoints import FAMILIES, write_tiny_glm

WORDS = ["the", "sea", "is", "cold", "and", "blue", "but", "a", "ripe", "apple", "falls", "when", "light", "rain"]
TEXT = " ".join(random.Random(0).choices(WORDS, k=3000))


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def correlated(tokens, columns, seed=1):
    return normal(tokens, 12, seed=seed) @ normal(12, columns) + 0.3 * normal(tokens, columns, seed=seed + 1)


def divergence(checkpoint, model, tokens):
    exact = checkpoint.model(tokens).logits.log_softmax(2)
    return (exact.exp() * (exact - model(tokens).log_softmax(2))).sum(2).mean().item()


@pytest.fixture
def used(monkeypatch):
    """The tokens that were calibrated and measured on. Sequences are short, which keeps the tests quick."""
    seen = {}

    def watched(name, function):
        return lambda *arguments: seen.update({name: arguments[-1]}) or function(*arguments)

    monkeypatch.setattr(saving, "LENGTH", 32)
    monkeypatch.setattr(saving, "calibrate_parts", watched("calibration", saving.calibrate_parts))
    monkeypatch.setattr(saving, "mean_divergence", watched("held out", saving.mean_divergence))
    return seen


@pytest.mark.parametrize("format", OWN_SCHEMES)
def test_feedback_is_the_algorithm_of_the_gptq_paper(format):
    """The paper goes column by column, and takes a column out of the inverse of the moments once it is rounded."""
    scheme, x, weights = OWN_SCHEMES[format], correlated(400, 100), normal(60, 100, seed=5)
    ours = Feedback(x, "reference").quantize(weights, format, "w")
    inputs, left = (in_groups(each, scheme).flatten(1).double() for each in (x, weights))
    moments, levels = inputs.T @ inputs, torch.tensor(scheme.levels)
    inverse = (moments + (0.02 + 0.2 * 100 / 400) * moments.diagonal().mean() * torch.eye(128)).inverse()
    for column in moments.diagonal().argsort(descending=True).tolist():
        choices = ours.scales[:, column // scheme.group, None].double() * levels
        rounded = choices.gather(1, (choices - left[:, column, None]).abs().argmin(1, keepdim=True))
        left -= (left[:, column, None] - rounded) * inverse[column] / inverse[column, column]
        inverse = inverse - inverse[:, column, None] * inverse[column] / inverse[column, column]
    is_same = (in_groups(dequantize(ours, scheme, 128), scheme).flatten(1) - left).abs() < 1e-4
    assert is_same.all(dim=1).float().mean() > 0.9  # In float32 a near tie can go the other way, and change its row.


@pytest.mark.parametrize("format", OWN_SCHEMES)
@pytest.mark.parametrize("rows", [3, 2100])
def test_feedback_lessens_the_error_on_inputs_that_it_never_saw(format, rows):
    weights, other = normal(rows, 150, seed=5), correlated(200, 150, seed=7)
    both = Feedback(correlated(600, 150), "reference").quantize(weights, format, "w"), quantize(weights, format, "w")
    ours, plain = ((other @ (dequantize(each, OWN_SCHEMES[format], 150) - weights).T).norm() for each in both)
    assert ours < 0.4 * plain


@pytest.mark.parametrize("format", OWN_SCHEMES)
def test_inputs_of_zeros_leave_plain_rounding(format):
    weights = normal(9, 70).index_fill(0, torch.tensor(4), 0)
    both = Feedback(torch.zeros(5, 70), "reference").quantize(weights, format, "w"), quantize(weights, format, "w")
    assert torch.equal(*(dequantize(each, OWN_SCHEMES[format], 70) for each in both))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_sweep_has_the_bits_of_the_whole_model_and_keeps_no_block(tiny, family):
    tokens, sweep = torch.arange(5, 77).view(3, 24), Sweep(open_folder(tiny(family).folder), "int8")
    logits = sweep.model.head(sweep.run(tokens, "Running"), sweep.model.norm)
    assert torch.equal(logits, load_model(tiny(family).folder, weights="int8")(tokens).flatten(0, 1))
    assert not any(buffer.numel() for buffer in sweep.model.blocks.buffers())


@pytest.mark.parametrize("family", ["llama", "gpt2", "phi3", "granitemoe", "gpt_oss", "gemma4", "qwen3_5_moe", "lfm2"])
def test_a_calibrated_folder_is_nearer_to_transformers_and_says_how_near(tiny, tmp_path, used, family):
    checkpoint = tiny(family)
    reported = save_quantized(checkpoint.folder, tmp_path, weights="int4", calibrate=True, calibration_text=TEXT)
    calibrated, plain = load_model(tmp_path), load_model(checkpoint.folder, weights="int4")
    assert reported == pytest.approx(divergence(checkpoint, calibrated, used["held out"]), rel=0.01)
    assert reported < 0.8 * divergence(checkpoint, plain, used["held out"])


def test_the_model_writes_its_own_text_and_always_the_same(tiny, tmp_path, used):
    for name in "first", "second":
        save_quantized(tiny().folder, tmp_path / name, weights="int6", calibrate=True)
    first, second = (load_file(tmp_path / name / "model.safetensors") for name in ("first", "second"))
    torch.testing.assert_close(first, second, atol=0, rtol=0)
    tokens = torch.cat([used["calibration"], used["held out"]])
    assert tokens.shape == (36, 32) and len(tokens.unique(dim=0)) == 36
    logprobs = tiny().model(tokens).logits.log_softmax(2)[:, 1:-1]
    surprise, entropy = -logprobs.gather(2, tokens[:, 2:, None]).mean(), -(logprobs.exp() * logprobs).sum(2).mean()
    assert abs(surprise - entropy) < 0.1 and -logprobs.mean() > entropy + 0.2


def test_experts_that_see_few_tokens_or_none_gain_too(tiny, tmp_path, used):
    checkpoint = tiny("gpt_oss")
    skewed, seen = copy.deepcopy(checkpoint.model), []
    router = skewed.model.layers[0].mlp.router
    router.register_forward_hook(lambda _, inputs, outputs: seen.append((inputs[0].flatten(0, -2), outputs[-1])))
    skewed(torch.arange(5, 77)[None])
    spread = (seen.pop()[0] @ router.weight.T).std()
    router.bias[:2] -= torch.tensor([12, 3.5]) * spread
    skewed.save_pretrained(tmp_path / "skewed")
    options = {"weights": "int4", "tokenizer": checkpoint.folder}
    save_quantized(tmp_path / "skewed", tmp_path / "plain", **options)
    save_quantized(tmp_path / "skewed", tmp_path / "calibrated", calibrate=True, calibration_text=TEXT, **options)
    skewed(used["calibration"]), skewed(used["held out"])
    (_, chosen), (x, _) = seen
    counts = chosen.flatten().bincount()
    assert counts[0] == 0 and counts[1] < x.shape[1] < counts.max()
    for expert, weights in enumerate(skewed.model.layers[0].mlp.experts.gate_up_proj):
        errors = []
        for folder in "calibrated", "plain":
            saved = load_file(tmp_path / folder / "model.safetensors")
            parts = (saved[f"model.layers.0.mlp.experts.gate_up_proj.{kind}"][expert] for kind in ("codes", "scales"))
            rounded = dequantize(Quantized(*parts), OWN_SCHEMES["int4"], x.shape[1])
            errors.append((x @ (rounded.T - weights)).norm())
        assert errors[0] < errors[1]


def test_a_long_text_is_sampled_throughout_without_overlap():
    class Numbers:
        prefix = (-1,)

        def encode(self, text, add_special_tokens):
            return list(range(len(text)))

    for length in 512, 9_000, 100_000:
        text = samples.cut_samples("x" * length, Numbers(), 256)
        tokens = torch.cat(text)
        assert len(text.held_out) and len(text.calibration) >= len(text.held_out) and (tokens[:, 0] == -1).all()
        assert tokens[:, 1:].unique().numel() == tokens[:, 1:].numel() and tokens.max() > 0.95 * length


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"calibration_text": TEXT}, ValueError, "no effect unless calibrate"),
        ({"calibrate": True, "calibration_text": "The sea"}, ValueError, "needs at least 512"),
        ({"calibrate": True, "calibration_text": [TEXT]}, TypeError, "must be a string"),
        ({"calibrate": "yes"}, TypeError, "calibrate"),
    ],
)
def test_mistakes_are_named_and_leave_nothing(tiny, tmp_path, options, error, message):
    with pytest.raises(error, match=message):
        save_quantized(tiny().folder, tmp_path / "out", **options)
    assert not list(tmp_path.iterdir())


def test_the_callers_defaults_and_a_replaced_tokenizer_change_nothing(tiny, tmp_path, used):
    broken = shutil.copytree(tiny().folder, tmp_path / "broken")
    (broken / "tokenizer.json").write_text("{}")
    expected = save_quantized(tiny().folder, tmp_path / "first", calibrate=True)
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.device("meta"), torch.autocast("cpu"), torch.inference_mode():
            assert save_quantized(broken, tmp_path / "second", calibrate=True, tokenizer=tiny().folder) == expected
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_model_that_fills_blanks_is_refused(tmp_path):
    write_tiny_glm(tmp_path / "glm")
    with pytest.raises(ValueError, match="only a causal model"):
        save_quantized(tmp_path / "glm", tmp_path / "out", calibrate=True)
