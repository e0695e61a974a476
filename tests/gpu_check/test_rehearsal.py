"""The GPU check from end to end on the CPU, and that its checks can fail."""

import json
import os
import re
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
import torch

from bench.gpu_check.setting import Rerunner, Setting
from bench.gpu_check.stages import STAGES
from tests.extras import MODULES, needs

pytest.importorskip("triton", reason="Triton is not installed")
from bench.gpu_check import kernels, laws, replay, workloads
from lockstep.kernels import triton as backend

ROOT = Path(__file__).parents[2]
CPU = Setting(torch.device("cpu"))
interpreted = pytest.mark.skipif(not backend.INTERPRETED, reason="this process runs its kernels on the GPU")


def gpu_check(*arguments, program="bench.gpu_check", **environment):
    command = [sys.executable, "-m", program, *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True)


def without(folder, *modules):
    """An environment in which `modules` are not installed."""
    (folder / "sitecustomize.py").write_text(f"import sys; sys.modules.update(dict.fromkeys({modules}))")
    return {"PYTHONPATH": str(folder), "HF_HUB_OFFLINE": "1"}


@pytest.fixture(scope="module")
def output(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rehearsal")
    environment = without(folder, *MODULES["constrained"], *MODULES["serve"], "ray", "lm_eval")
    program = "bench.gpu_check" if torch.cuda.is_available() else "tests.gpu_check.forking"  # CUDA cannot be forked.
    done = gpu_check("--device", "cpu", "--output", folder / "out", "--minutes", 20, program=program, **environment)
    assert done.returncode == 0, done.stdout + done.stderr
    return folder / "out"


@pytest.fixture(scope="module")
def report(output):
    return json.loads((output / "report.json").read_text())


@pytest.mark.parametrize("name", [stage.name for stage in STAGES])
def test_a_stage_passes_and_leaves_its_json_and_log(output, report, name):
    stage = report["stages"][name]
    assert json.loads((output / "stages" / f"{name}.json").read_text()) == stage
    if name.startswith("transformers") and version("transformers").startswith("4."):
        assert (stage["status"], stage["rows"]) == ("skipped", [])
    else:
        assert stage["status"] == "passed" and str(stage["rows"][-1]) in (output / "stages" / f"{name}.log").read_text()


@needs("plot")
def test_a_report_becomes_a_pages_figures_unless_it_is_a_rehearsal(output, report, tmp_path):
    from bench.render import BEGIN, END, GPU_PAGE, render_gpu

    assert BEGIN in GPU_PAGE.read_text()
    with pytest.raises(SystemExit, match="rehearsal"):
        render_gpu(output / "report.json")
    crash = {"status": "crashed", "reason": "exit status -11", "rows": []}
    measured = report | {"rehearsal": False, "device": "A card", "stages": report["stages"] | {"replay": crash}}
    (tmp_path / "report.json").write_text(json.dumps(measured))
    (page := tmp_path / "gpu.md").write_text(f"Before\n{BEGIN}\nstale\n{END}\nAfter\n")
    render_gpu(tmp_path / "report.json", page)
    text, decoding = page.read_text(), report["stages"]["decode-8B"]["rows"][0]
    assert "Measured on A card" in text and "| replay | crashed | exit status -11 |" in text and "stale" not in text
    assert f"| Lockstep | 8B | bf16 | decode, batch 1 | {decoding['tokens_per_second']:,.0f} |" in text
    assert "5 of 5 in `laws-hybrid`" in text and "| The five laws hold | 15 of 15 | not measured |" in text
    assert "| Lockstep, `invariant=False` | 8B | bf16 | prefill of 20 |" in text and "with penalties, batch 2" in text
    assert {row["verdict"] for row in report["targets"]} == {"not measured"}
    assert len(re.findall(r"^\| (?:Engine|torchtune's) \| [\w-]+ \| 0\.6B ", text, re.MULTILINE)) == 8


def test_it_needs_no_optional_package_and_no_command_line_library(tmp_path):
    environment = without(tmp_path, "transformers", "typer", "matplotlib")
    done = gpu_check(
        "--device", "cpu", "--output", tmp_path / "out", "--only", "transformers-8B", "modes-eager", **environment
    )
    assert done.returncode == 0, done.stderr
    stages = json.loads((tmp_path / "out" / "report.json").read_text())["stages"]
    assert {name: stage["status"] for name, stage in stages.items()} == {
        "transformers-8B": "skipped",
        "modes-eager": "passed",
    }


@pytest.mark.parametrize(
    ("flags", "cause"),
    [(["--only", "mode"], "no stage 'mode'"), (["--device", "cuda:99"], "cuda:99"), ([], "not empty")],
)
def test_mistakes_are_refused(tmp_path, flags, cause):
    (tmp_path / "report.json").write_text("kept")
    done = gpu_check("--device", "cpu", "--output", tmp_path, *flags)
    assert done.returncode == 2 and cause in done.stderr
    assert [file.read_text() for file in tmp_path.iterdir()] == ["kept"]


@interpreted
def test_the_first_stages_launch_every_kernel_and_notice_wrong_results(monkeypatch):
    """The kernels are noted but not run, and results that are slightly wrong take the place of theirs."""
    from triton.runtime.interpreter import InterpretedFunction

    launched, bind = set(), workloads.Work.on

    def spoil(work, backend, device):
        call, reference = bind(work, backend, device), bind(work, "reference", device)

        def spoiled(rows=None):
            call(rows)
            return reference(rows) * (1.03 + 0.01 * (rows == 1)) + 0.02

        return spoiled if backend == "triton" else call

    monkeypatch.setattr(InterpretedFunction, "run", lambda kernel, *_, **__: launched.add(kernel.fn.__name__))
    monkeypatch.setattr(workloads.Work, "on", spoil)
    stages = [stage for stage in STAGES if stage.name.startswith("kernels")]
    rows = [row for stage in stages for row in getattr(kernels, stage.work.split(".")[-1])(CPU, *stage.arguments)]
    assert [row for row in rows if row["passed"] or "cause" in row] == []
    sources = "".join(file.read_text() for file in Path(backend.__file__).parent.rglob("*.py"))
    assert launched == set(re.findall(r"wrap_triton\((\w+)\)", sources))


@interpreted
def test_a_graph_that_is_wrong_only_for_several_tokens_is_noticed(monkeypatch):
    def capture(self, run):
        def spoiled():
            tokens, logprobs, *others = run()
            return tokens, logprobs - 1e-6 * (len(tokens) > 1), *others

        return spoiled

    monkeypatch.setattr(Rerunner, "capture", capture)
    row = next(replay.check(CPU))
    assert not row["passed"] and 0 < row["error"] < 1e-5


@interpreted
def test_a_dependence_on_the_batch_fails_a_law(monkeypatch):
    from lockstep.models.layers import basic

    linear = basic.linear
    monkeypatch.setattr(basic, "linear", lambda x, *rest, **options: linear(x, *rest, **options) * (1 + len(x) / 1e6))
    first = next(stage := laws.check(CPU, "dense"))
    stage.close()
    assert (first["check"], first["passed"]) == ("bf16, batched = alone", False)
