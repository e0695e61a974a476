import json
import runpy
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from lockstep import Engine
from tests.engine.support import GPT2, QUIET, SMOL, assert_near, in_transformers, logprobs_of
from tests.extras import needs

pytestmark = pytest.mark.hub

ROOT = Path(__file__).parents[1]


@pytest.fixture
def run(monkeypatch):
    """`run(name)` gives the variables of an example that has run on the CPU."""
    monkeypatch.setattr(Engine, "load", partial(Engine.load, **QUIET))
    return lambda name: SimpleNamespace(**runpy.run_path(str(ROOT / "examples" / f"{name}.py")))


def test_rollouts(run):
    example, model = run("rollouts"), in_transformers(GPT2)
    assert torch.equal(example.sampled, example.forced)
    for row, logprobs in zip(example.tokens.tolist(), example.sampled, strict=True):
        assert_near(logprobs, logprobs_of(model, row[2:3], row[3:], 0.7), 1e-3)
    expected = model(example.tokens[:, 2:], output_hidden_states=True).hidden_states
    torch.testing.assert_close(
        torch.stack(example.hidden_states)[:, :, 2:], torch.stack(expected), atol=1e-3, rtol=1e-4
    )
    for out, score in zip(example.rollouts, example.scores, strict=True):
        assert len(out.token_ids) == 5 and out.logprobs == score.logprobs
        assert_near(out.logprobs, logprobs_of(model, out.prompt_token_ids, out.token_ids, 0.7), 1e-3)


def test_dola(run):
    cases = json.loads((ROOT / "tests/fixtures/dola.json").read_text())["cases"]
    outs = run("dola").outs
    for layers in ("low", "high"):
        [case] = (case for case in cases if (case["model"], case["dola_layers"]) == (SMOL, layers))
        assert outs[layers].token_ids == case["token_ids"]


def test_beams(run):
    beams = run("beams").beams
    assert len({beam.text for beam in beams}) == 4
    assert beams == sorted(beams, key=lambda beam: -beam.score)


def test_strategy(run):
    example = run("strategy")
    assert sum(example.branched.logprobs) >= sum(example.greedy.logprobs)  # The greedy text is one of the branches.


def test_prefix_reuse(run):
    first, second = run("prefix_reuse").reused
    assert first == 0 and second > 30


def test_speculation(run):
    example = run("speculation")
    assert example.outs[0] == example.outs[1]
    assert example.stats["accepted"] > 8


@needs("constrained")
def test_constrained(run):
    example = run("constrained")
    assert {name: type(value) for name, value in example.record.items()} == {"city": str, "coastal": bool}
    assert example.year == " 1969"
