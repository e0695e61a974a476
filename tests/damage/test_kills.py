"""`lockstep quantize` gets a real signal at each stage of its work, and must leave nothing that is corrupt."""

import os
import shutil
import signal
from itertools import count
from pathlib import Path

import pytest

from lockstep import save_quantized
from lockstep.quantizing.folders import whole_folder
from tests.damage.children import CHILDREN
from tests.damage.kills import STAGES, quantize_until

SIGNALS = [signal.SIGKILL, signal.SIGTERM, signal.SIGINT]


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def run(model, target, flags, stage=None, number=signal.SIGKILL):
    """Run the command in a process of its own, and say whether the signal ended it."""
    child = CHILDREN.Process(target=quantize_until, args=(model, target, flags, stage, number))
    child.start()
    child.join(300)
    child.kill()  # This ends a child that hangs, which then fails the test below.
    assert child.exitcode in (0, 130 if number == signal.SIGINT else -number)
    return child.exitcode != 0


@pytest.fixture(scope="module")
def model(tiny):
    return tiny(max_position_embeddings=16, num_hidden_layers=1).folder  # Calibration's sequences are then short.


@pytest.fixture(scope="module")
def calibrated(model, tmp_path_factory):
    """It is written in this process, since the forked ones share the seeds of their hash tables."""
    target = tmp_path_factory.mktemp("unbroken")
    save_quantized(model, target, calibrate=True)
    return contents(target)


@pytest.fixture
def target(model, tmp_path):
    """A folder that was saved earlier, with other weights."""
    save_quantized(model, tmp_path / "out", weights="int4")
    return tmp_path / "out"


@pytest.mark.parametrize("number", SIGNALS, ids=lambda number: number.name)
def test_a_calibration_is_killed_at_each_stage_and_then_gives_the_bytes_of_an_unbroken_one(
    model, calibrated, target, number
):
    """The last run is stopped only when its folder is in place."""
    old, flags = contents(target), ["--calibrate", "--force"]
    for stage in STAGES:
        assert run(model, target, flags, stage, number)
        assert contents(target) == (calibrated if stage == "measuring" else old), stage
        # Only a process that could not tidy up leaves its workshop, and the next one deletes that.
        leaves_one = number != signal.SIGINT and stage != "measuring"
        assert len(list(target.parent.iterdir())) == 1 + leaves_one, stage


@pytest.mark.parametrize(
    ("number", "exists"),
    [
        (signal.SIGKILL, True),
        *(pytest.param(number, False, marks=pytest.mark.large) for number in SIGNALS),
        pytest.param(signal.SIGINT, True, marks=pytest.mark.large),
    ],
)
def test_a_kill_before_any_change_to_the_disk_leaves_the_old_folder_or_the_new(model, target, tmp_path, number, exists):
    save_quantized(model, tmp_path / "unbroken")
    old, new, seen = contents(target) if exists else {}, contents(tmp_path / "unbroken"), []
    for change in count():
        place = tmp_path / str(change) / "out"
        if exists:
            shutil.copytree(target, place)
        if not run(model, place, ["--force"], change, number):
            break
        # The next run has to put things right even if it then fails, as this one does with too short a text.
        with pytest.raises(ValueError, match="needs at least"):
            save_quantized(model, place, overwrite=True, calibrate=True, calibration_text="The sea")
        assert os.listdir(place.parent) == (["out"] if contents(place) else []), change
        seen.append([old, new].index(contents(place)))
    assert seen == sorted(seen) and set(seen) == {0, 1}


def test_the_workshop_of_a_live_run_is_left_alone(model, target):
    with whole_folder(target, overwrite=True) as folder:
        (folder / "config.json").write_text("{}")
        assert not run(model, target, ["--force"])
    assert contents(target) == {Path("config.json"): b"{}"}


def test_what_an_earlier_release_left_is_deleted_even_if_its_process_id_is_in_use(model, target):
    shutil.copytree(target, target.with_name(f".out.partial-{os.getppid()}") / "new")
    save_quantized(model, target, overwrite=True)
    assert list(target.parent.iterdir()) == [target]
