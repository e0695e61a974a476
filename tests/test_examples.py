"""Runs the examples, as they are today and as each release had them."""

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
from tests.released.programs import ROOT, VERSIONS, each_version

pytestmark = pytest.mark.hub


@pytest.fixture
def example(source, tmp_path, monkeypatch):
    """The variables of an example that has run as a script, on the CPU."""
    monkeypatch.setattr(Engine, "load", partial(Engine.load, **QUIET))
    (script := tmp_path / "example.py").write_text(source, encoding="utf-8")
    monkeypatch.setattr("sys.argv", [str(script)])
    return SimpleNamespace(**runpy.run_path(str(script), run_name="__main__"))


def test_every_example_has_a_test():
    names = {Path(name).stem for name in VERSIONS if name.endswith(".py")}
    assert {name for name in names if f"test_{name}" not in globals()} == {"grpo"}  # test_trainers.py runs that one.


@each_version("rollouts.py")
def test_rollouts(example):
    model = in_transformers(GPT2)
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


@each_version("dola.py")
def test_dola(example):
    cases = json.loads((ROOT / "tests/fixtures/dola.json").read_text())["cases"]
    outs = example.outs
    for layers in ("low", "high"):
        [case] = (case for case in cases if (case["model"], case["dola_layers"]) == (SMOL, layers))
        assert outs[layers].token_ids == case["token_ids"]


@each_version("beams.py")
def test_beams(example):
    beams = example.beams
    assert len({beam.text for beam in beams}) == 4
    assert beams == sorted(beams, key=lambda beam: -beam.score)


@each_version("strategy.py")
def test_strategy(example):
    assert sum(example.branched.logprobs) >= sum(example.greedy.logprobs)  # The greedy text is one of the branches.


@each_version("prefix_reuse.py")
def test_prefix_reuse(example):
    first, second = example.reused
    assert first == 0 and second > 30


@each_version("speculation.py")
def test_speculation(example):
    assert example.outs[0] == example.outs[1]
    assert example.stats["accepted"] > 8


@needs("constrained")
@each_version("constrained.py")
def test_constrained(example):
    assert {name: type(value) for name, value in example.record.items()} == {"city": str, "coastal": bool}
    assert example.year == " 1969"


@each_version("autocomplete.py")
def test_autocomplete(capsys, example):
    """How many key presses get a token depends on the machine. test_bench.py checks the suggestions."""
    assert f" of {len(example.TYPED)} key presses got a token in time" in capsys.readouterr().out
