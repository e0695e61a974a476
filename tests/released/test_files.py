"""The files that a release wrote are still of use. `pin.py` says how they were made."""

import json
import shutil
from statistics import fmean

import pytest

from lockstep import Engine
from tests.released.support import FIXTURES, QUICK, any_model, key_paths, label, load_flags, read_json, read_rows, run

# Bits are promised within one version only. Across versions, log-probabilities differ by less than this on average.
TOLERANCE = 0.01
# These values of a row depend on the bits, so a later version may give others.
COMPUTED = {"text", "token_ids", "logprobs", "top_logprobs", "finish_reason", "score", "completions"}
COMPUTED |= {"total", "is_greedy", "scores", "best"}

each_job = pytest.mark.parametrize("job", sorted(FIXTURES.glob("*/jobs/*")), ids=label)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("folder", sorted(FIXTURES.glob("*/models/*")), ids=label)
def test_a_saved_folder_opens_with_its_results(folder, backend):
    expected, differences = read_json(folder / "expected.json"), []
    with Engine.load(folder, backend=backend, **QUICK) as engine:
        assert engine.stats()["weights"] == expected["weights"]
        for old in expected["scores"]:
            new = engine.score(old["context"], old["continuation"])
            assert engine.encode(old["context"]) == old["context_ids"]
            assert new.token_ids == old["token_ids"]
            assert engine.decode(new.token_ids) == old["continuation"]
            differences += [abs(now - then) for now, then in zip(new.logprobs, old["logprobs"], strict=True)]
    assert fmean(differences) < TOLERANCE


@pytest.fixture
def copy(job, tmp_path):
    """The job's files, in another place than where they were written."""
    return shutil.copytree(job, tmp_path / "moved é")


def run_job(job, copy, output, *flags):
    settings = read_json(job / "job.json")
    files = "--input", copy / settings["input"], "--output", copy / output
    return run(*settings["arguments"], *load_flags(any_model(job.parents[1])), "--backend=cpu", *files, *flags)


def finish(job, copy, output, *flags):
    status, printed = run_job(job, copy, output, *flags)
    assert status == 0, printed
    return (copy / output).read_bytes().splitlines(keepends=True)


@each_job
@pytest.mark.parametrize("torn", [True, False], ids=["torn", "between-rows"])
def test_an_interrupted_output_resumes(job, copy, torn):
    *kept, rest = (copy / "output.jsonl").read_bytes().splitlines(keepends=True)
    assert kept and not rest.endswith(b"\n")
    if not torn:
        (copy / "output.jsonl").write_bytes(b"".join(kept))

    resumed = finish(job, copy, "output.jsonl", "--resume")
    assert resumed[: len(kept)] == kept
    assert resumed[len(kept) :] == finish(job, copy, "fresh.jsonl")[len(kept) :]
    for old, line in zip(read_rows(job / "whole.jsonl"), resumed, strict=True):
        new = json.loads(line)
        assert not key_paths(old) - key_paths(new)
        # The input's keys, the prompt's ids and the row's seed are those that the release would have written.
        assert all(new[key] == old[key] for key in old.keys() - COMPUTED), (old, new)


@each_job
def test_finished_rows_are_not_done_again(job, copy):
    """A row that was done again could come out the same, so these rows get a log-probability that no model gives."""
    original = (copy / "output.jsonl").read_bytes()
    marked = original.replace(b'"logprobs": [-', b'"logprobs": [-999')
    assert marked != original
    (copy / "output.jsonl").write_bytes(marked)
    kept = marked.splitlines(keepends=True)[:-1]
    assert finish(job, copy, "output.jsonl", "--resume")[: len(kept)] == kept


@each_job
def test_a_finished_output_is_left_as_it_is(job, copy):
    whole = (job / "whole.jsonl").read_bytes()
    (copy / "output.jsonl").write_bytes(whole)
    assert b"".join(finish(job, copy, "output.jsonl", "--resume")) == whole


@each_job
def test_an_output_does_not_resume_with_another_input(job, copy):
    source = copy / read_json(job / "job.json")["input"]
    source.write_bytes(source.read_bytes().replace(b"The sea", b"The sky", 1))
    assert run_job(job, copy, "output.jsonl", "--resume")[0] == 1
    assert (copy / "output.jsonl").read_bytes() == (job / "output.jsonl").read_bytes()
