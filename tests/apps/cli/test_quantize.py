import signal
import subprocess
import sys

from tests.apps.commands import on, run

# Dies without a chance to clean up, with the folder half written.
KILLED_WHILE_WRITING = """
import os, shutil, signal
from lockstep.apps.cli import main
copy = shutil.copyfile
shutil.copyfile = lambda *paths: (copy(*paths), os.kill(os.getpid(), signal.SIGKILL))
main()
"""


def logprobs(*flags):
    return run("score", *flags, "--json", "The sea", " is cold").rows[0]["logprobs"]


def test_the_folder_gives_the_bits_of_quantising_at_load(tiny, model, tmp_path):
    command = "quantize", "--model", tiny().folder, "--output", (folder := tmp_path / "petit modèle")
    assert run(*command).status == 0
    assert logprobs(*on(folder)) == logprobs(*model, "--weights", "int8") != logprobs(*model)
    run(*command, "--weights", "int4").refused("--force")
    assert run(*command, "--weights", "int4", "--force").status == 0
    assert logprobs(*on(folder)) == logprobs(*model, "--weights", "int4")


def test_the_flags_of_the_other_commands(model, tmp_path):
    [result] = run("quantize", *model, "--output", tmp_path, "--json").rows
    size = sum(file.stat().st_size for file in tmp_path.iterdir())
    assert result == {"output": str(tmp_path), "weights": "int8", "bytes": size}


def test_calibrating_on_a_file_reports_the_divergence(tiny, tmp_path):
    (text := tmp_path / "text.txt").write_text("The sea is cold, and ripe apples fall.\r\n" * 60, encoding="utf-16")
    command = "quantize", "--model", tiny().folder, "--weights", "int4", "--json", "--calibration-text"
    [result] = run(*command, text, "--output", tmp_path / "small").rows
    assert 0 < result["kl"] < 1
    assert logprobs(*on(tmp_path / "small")) != logprobs(*on(tiny().folder), "--weights", "int4")
    run(*command, tmp_path / "absent.txt", "--output", tmp_path / "other").refused("absent.txt")


def test_the_source_is_never_overwritten(tiny):
    run("quantize", "--model", tiny().folder, "--output", tiny().folder, "--force").refused("never overwritten")


def test_a_kill_leaves_no_model_and_the_next_run_clears_up(tiny, tmp_path):
    command = ["quantize", "--model", str(tiny().folder), "--output", str(tmp_path / "small")]
    assert subprocess.run([sys.executable, "-c", KILLED_WHILE_WRITING, *command]).returncode == -signal.SIGKILL
    [left] = tmp_path.iterdir()
    assert left.name.startswith(".")
    assert run(*command).status == 0
    assert [path.name for path in tmp_path.iterdir()] == ["small"]
