import math
import re
import sys
from dataclasses import asdict
from io import StringIO

import pytest
import torch

from lockstep import Engine
from lockstep.apps.cli.console import progress_bar
from tests.apps.commands import QUICK, on, run, write_jsonl

TEXT = "The sea is cold,\n\nand the tea is green. Café"


def reference_logprobs(tiny, ids):
    logprobs = tiny().model(torch.tensor([ids])).logits[0, :-1].log_softmax(-1)
    return logprobs[range(len(ids) - 1), ids[1:]].tolist()


def test_scores_are_those_of_transformers(tiny, model, engine):
    expected = reference_logprobs(tiny, engine.encode("The sea is cold"))[-2:]
    [row] = run("score", *model, "--json", "The sea", " is cold").rows
    assert row["logprobs"] == pytest.approx(expected, abs=1e-4)
    table = [line.split(maxsplit=1) for line in run("score", *model, "The sea", " is cold").out.splitlines()]
    assert [label for _, label in table] == ["' is'", "' cold'", "total"]
    assert [float(value) for value, _ in table] == pytest.approx([*expected, sum(expected)], abs=1e-3)


def test_choices(model, engine):
    choices = [" cold water", " green", " the computer"]
    totals = [engine.score("It is", choice, 0.5).total for choice in choices]
    [row] = run("score", *model, "--json", "--temperature", 0.5, "It is", *choices).rows
    assert [score["total"] for score in row["scores"]] == totals and totals[row["best"]] == max(totals)
    lines = run("score", *model, "--temperature", 0.5, "It is", *choices).out.splitlines()
    assert [line.endswith("best") for line in lines] == [total == max(totals) for total in totals]


def test_glm_choices(glm):
    [row] = run("score", *on(glm), "--json", "--task-mask", "The sea", " is", " and").rows
    with Engine.load(glm, **QUICK) as engine:
        assert row["scores"] == list(map(asdict, engine.choose("The sea", [" is", " and"], task_mask=True)))


def test_a_file_of_pairs_and_choices(model, engine, tmp_path):
    rows = [{"context": "It", "continuation": " is"}, {"prompt": "It", "choices": [" of", " is"]}, {"context": "It"}]
    source = write_jsonl(tmp_path / "rows.jsonl", [*rows, {"context": "It", "choices": "ab"}])
    pair, choices, *bad = run("score", *model, "--input", source).rows
    assert pair == rows[0] | asdict(engine.score("It", " is"))
    assert choices["scores"][1]["total"] == pair["total"]
    assert [row["error"][:7] for row in bad] == ["line 3:", "line 4:"]


@pytest.mark.parametrize(("encoding", "newline", "end"), [("utf-8", "\n", ""), ("utf-16", "\r\n", "\n")])
def test_perplexity_is_that_of_transformers(tiny, model, engine, tmp_path, encoding, newline, end):
    (file := tmp_path / "un été.txt").write_text(TEXT + end, encoding, newline=newline)
    logprobs = reference_logprobs(tiny, engine.encode(TEXT))
    [row] = run("perplexity", *model, "--json", file).rows
    assert row["tokens"] == len(logprobs)
    assert row["perplexity"] == pytest.approx(math.exp(-sum(logprobs) / len(logprobs)), rel=1e-4)


def test_perplexity_windows_from_a_pipe(model, engine):
    outcome = run("perplexity", *model, "--window", 8, "--stride", 3, "-", stdin=TEXT.encode())
    assert outcome.out.startswith(f"perplexity {engine.perplexity(TEXT, 8, 3).perplexity:.4f}, ")


def test_a_terminal_shows_progress(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", terminal := type("Terminal", (StringIO,), {"isatty": lambda _: True})())
    with progress_bar("Rows", lambda: 7) as update:
        update(3, None)
    assert re.search(r"Rows.*3/7", terminal.getvalue())


def test_refusals(model):
    run("score", *model, "It").refused("continuation")
    run("perplexity", *model).refused("text file")
    run("perplexity", *model, "-", stdin=b"ok\ncaf\xe9\n").refused("line 2: not valid UTF-8")
    run("perplexity", *model, "-").refused("no token to score")
