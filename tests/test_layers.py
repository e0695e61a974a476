"""Imports go one way, and importing or loading costs little and changes nothing."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import lockstep
from lockstep.engine.runner.package import traced_sources

ROOT = Path(lockstep.__file__).parent
# Each folder's parts, from the bottom up. A part may import itself and those before it.
LAYERS = {
    "": "support kernels text models engine torchtune quantizing apps",
    "kernels": "old_torch library formats ops cpu triton backends",
    "models": "config inputs state sharding layers decoder families checkpoint transfers inventory adapters updates"
    " loading recipes saved_formats storage random_weights",
    "quantizing": "feedback sweep calibration samples divergence folders weight_file saving",
    "engine": "cache runner checking adapters drafting runtime scheduling api tokens methods parallel calls sources"
    " startup updating stats engine",
}
# The apps that may use internal names: `lockstep bench` times single ops and builds models with random weights.
INSIDERS = {"apps/bench/internals.py"}


def imports(folder):
    """Each file under `folder` with each dotted name that it imports, lazily or not."""
    files = sorted((ROOT / folder).rglob("*.py"))
    assert files
    for file in files:
        name = file.relative_to(ROOT).as_posix()
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                yield from ((name, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{name} has a relative import"
                yield from ((name, f"{node.module}.{alias.name}") for alias in node.names)


def own_imports(folder):
    """With just the first name below `lockstep`."""
    return {(file, name.split(".")[1]) for file, name in imports(folder) if name.startswith("lockstep.")}


@pytest.mark.parametrize("folder", LAYERS)
def test_a_layer_imports_only_itself_and_those_below(folder):
    order, package = LAYERS[folder].split(), f"lockstep.{folder}".rstrip(".")
    found = {path.stem for path in (ROOT / folder).iterdir() if path.suffix == ".py" or (path / "__init__.py").exists()}
    assert found - {"__init__", "__main__"} == set(order)
    upward = []
    for file, name in imports(folder):
        own = Path(Path(file).relative_to(folder).parts[0]).stem
        if own in order and own != "apps" and name.startswith(f"{package}."):
            imported = name.removeprefix(f"{package}.").partition(".")[0]
            if imported not in order[: order.index(own) + 1]:
                upward.append((file, name))
    assert upward == []


def test_the_key_of_a_compiled_step_covers_every_file_that_the_step_imports():
    """A file that it left out could change, and a stale package would then be served in silence."""
    hashed = {path.relative_to(ROOT).as_posix() for path in traced_sources()}
    graph, reached = list(imports("")), ["engine/runner/step.py"]
    for file in reached:
        modules = {name.removeprefix("lockstep.").rpartition(".")[0] for own, name in graph if own == file}
        paths = (f"{module.replace('.', '/')}.py" for module in modules)
        reached += [path for path in paths if (ROOT / path).exists() and path not in reached]
    assert "models/layers/recurrent.py" in reached
    assert set(reached) - hashed <= {"support/errors.py"}


def test_apps_use_only_public_names():
    public = {*lockstep.__all__, "__version__", "apps"}
    assert {file for file, name in own_imports("apps") if name not in public} == INSIDERS


def test_nothing_imports_transformers_or_the_tests():
    """Only `text/chat/extra.py` reaches transformers, by name and when a call needs the extra."""
    assert [pair for pair in imports("") if pair[1].split(".")[0] in ("transformers", "tests", "bench")] == []


PROGRAM = """
import logging, os, random, signal, sys, threading, warnings
import numpy, torch

def state():
    return {
        "default type": (torch.get_default_dtype(), torch.empty(0).device),
        "modes": (torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.get_float32_matmul_precision()),
        "denormals": (torch.tensor(1e-40) * 1).item(),
        "thread count": (torch.get_num_threads(), torch.get_num_interop_threads()),
        "generators": (torch.get_rng_state().tolist(), random.getstate(), numpy.random.get_state()[1].tolist()),
        "environment": dict(os.environ),
        "logging": (logging.root.level, list(logging.root.handlers), list(warnings.filters)),
        "signals": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        "threads": threading.enumerate(),
    }

def check(when):
    changed = [name for name, value in state().items() if value != before[name]]
    heavy = ("transformers", "torch._dynamo", "torch._inductor", "triton", "fastapi", "matplotlib")
    loaded = [name for name in heavy if sys.modules.get(name)]
    assert not changed and not loaded, f"{when} changed {changed} and imported {loaded}"

if sys.argv[2] == "without":
    sys.modules["triton"] = None  # As if it were not installed.
before = state()
import lockstep
check("importing")
with lockstep.Engine.load(sys.argv[1], compile="eager", device="cpu", threads=3, weights="int8") as engine:
    assert engine.generate("The sea", lockstep.SamplingParams(max_tokens=3, ignore_eos=True)).finish_reason == "length"
check("generating")
if sys.argv[2] == "without":
    try:
        lockstep.Engine.load(sys.argv[1], backend="triton", device="cpu")
    except lockstep.BuildError as error:
        print(error)
"""


@pytest.mark.parametrize(("triton", "output"), [("with", ""), ("without", "Triton is not installed\n")])
def test_importing_and_generating_load_nothing_heavy_and_change_no_process_wide_state(tiny, triton, output):
    done = subprocess.run([sys.executable, "-c", PROGRAM, tiny().folder, triton], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, output), done.stderr
