"""What a release offered is still offered. `pin.py` says how the fixtures were made, and how to add a release."""

import pkgutil
import shlex
import subprocess
import tomllib
from pathlib import Path
from typing import Annotated

import pytest
import typer

from lockstep import Engine, SamplingParams
from tests.released import surface
from tests.released.support import QUICK, RELEASES, any_model, label, load_flags, read_lines, run, spawn

each_release = pytest.mark.parametrize("release", RELEASES, ids=label)
# These defaults are now unset, which on a CPU means the value that they had.
NOW_CHOSEN_FOR_THE_DEVICE = {
    "prefill_chunk=256": "prefill_chunk=None",
    "--prefill-chunk VALUE = 256": "--prefill-chunk VALUE = None",
}


def assert_kept(release, part, current):
    released = read_lines(release / "surface" / f"{part}.txt")
    assert released
    for before, now in NOW_CHOSEN_FOR_THE_DEVICE.items():
        released = [line.replace(before, now) for line in released]
    found = surface.breaks(released, current)
    assert not found, "\n".join(found)


def test_the_first_release_is_pinned():
    assert "0.1.0" in map(label, RELEASES)


@each_release
def test_python_names_signatures_and_stats(release):
    assert_kept(release, "python", surface.describe_python(any_model(release), inherited=True))


@each_release
def test_an_unset_prefill_chunk_is_the_released_one_on_a_cpu(release):
    with Engine.load(any_model(release), **QUICK) as engine:
        assert engine.stats()["prefill_chunk"] == 256


@each_release
def test_ray_names(release):
    pytest.importorskip("ray")
    assert_kept(release, "ray", surface.describe_ray(inherited=True))


@each_release
def test_harness_names(release):
    pytest.importorskip("lm_eval")
    assert_kept(release, "harness", surface.describe_harness(inherited=True))


@each_release
def test_commands_and_flags_of_the_module_and_the_script(release):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    assert_kept(release, "cli", surface.describe_cli())
    assert_kept(release, "cli", surface.describe_cli(pkgutil.resolve_name(project["scripts"]["lockstep"])))


@each_release
def test_the_option_values_that_need_no_build_still_run(release, tiny):
    pytest.importorskip("transformers")
    accepted = [line.split()[::2] for line in read_lines(release / "surface" / "python.txt") if " accepts " in line]
    tried = [pair for pair in accepted if pair[0] in ("weights", "backend", "cache_dtype") and pair[1] != "triton"]
    assert tried
    for option, value in [*tried, ("draft", "ngram")]:
        with Engine.load(tiny().folder, **QUICK, **{option: value}) as engine:
            assert len(engine.generate([1], SamplingParams(max_tokens=2, ignore_eos=True)).token_ids) == 2


def test_the_traceback_variable_lets_an_error_through(tmp_path, monkeypatch):
    arguments = "perplexity", *load_flags(any_model(RELEASES[0])), tmp_path / "missing.txt"
    monkeypatch.delenv("LOCKSTEP_TRACEBACK", raising=False)
    assert run(*arguments)[0] == 1
    monkeypatch.setenv("LOCKSTEP_TRACEBACK", "1")
    with pytest.raises((OSError, ValueError), match=r"missing\.txt"):
        run(*arguments)


def test_the_build_variables_choose_the_compiler_its_flags_and_the_cache(tmp_path):
    compiler, calls, cache = tmp_path / "compiler", tmp_path / "calls", tmp_path / "cache"
    compiler.write_text(f'#!/bin/sh\necho "$@" >> {shlex.quote(str(calls))}\nexit 1\n')
    compiler.chmod(0o700)
    variables = {"CXX": str(compiler), "LOCKSTEP_CXXFLAGS": "-DRELEASED", "LOCKSTEP_CACHE_DIR": str(cache)}
    arguments = "generate", *load_flags(any_model(RELEASES[0])), "--backend=cpu", "The sea"
    with spawn(*arguments, variables=variables, stderr=subprocess.PIPE, text=True) as child:
        printed = child.communicate()[1]
    assert child.returncode == 1, printed
    assert "-DRELEASED" in calls.read_text().split()
    assert any(cache.iterdir())


SIGNATURE = "f(a, b=1, *, c=2, d=3, **options)"


@pytest.mark.parametrize(
    "current",
    [
        "f(a, b=1, new=0, *, c=2, d=3, **options)",
        "f(a, b=1, *, new=0, d=3, c=2, **renamed)",
        "f(a=0, b=1, c=2, *, d=3, **options)",
    ],
)
def test_a_signature_may_grow(current):
    assert surface.breaks([SIGNATURE], [current, "g(x)", "stats has new"]) == []


@pytest.mark.parametrize(
    ("current", "cause"),
    [
        ("g(a, b=1, *, c=2, d=3, **options)", "gone or changed"),
        ("async f(a, b=1, *, c=2, d=3, **options)", "gone or changed"),
        ("f(a, b=1, *, c=2, **options)", "d is gone"),
        ("f(a, renamed=1, *, c=2, d=3, **options)", "b is gone"),
        ("f(a, b=1, *, c=2, d=3)", "**kwargs is gone"),
        ("f(a, new=0, b=1, *, c=2, d=3, **options)", "b is no longer argument 2"),
        ("f(b=1, a=0, *, c=2, d=3, **options)", "a is no longer argument 1"),
        ("f(a, *, b=1, c=2, d=3, **options)", "b is no longer argument 2"),
        ("f(a, /, b=1, *, c=2, d=3, **options)", "a is no longer a keyword"),
        ("f(a, b=None, *, c=2, d=3, **options)", "the default of b was 1, and is None"),
        ("f(a, b=1, *, c, d=3, **options)", "the default of c was 2, and is gone"),
        ("f(a, b=1, *, c=2, d=3, new, **options)", "new is new and required"),
    ],
)
def test_a_broken_signature_is_found(current, cause):
    assert cause in "\n".join(surface.breaks([SIGNATURE], [current]))


def test_changes_to_a_real_class_are_found(monkeypatch):
    def describe():
        return list(surface.describe_class("Engine", Engine, inherited=True))

    before = describe()
    monkeypatch.setattr(Engine, "decode", lambda self, ids, skip_special_tokens=True: "")
    monkeypatch.setattr(Engine, "close", property())
    found = "\n".join(surface.breaks(before, describe()))
    assert "the default of skip_special_tokens was False" in found and "gone or changed: Engine.close()" in found


def test_changes_to_a_command_are_found():
    def describe(function):
        app = typer.Typer(add_completion=False)
        app.command()(function)
        return list(surface.describe_command("tool", typer.main.get_command(app)))

    size = Annotated[int, typer.Option("--size", "-s")]
    required = Annotated[int, typer.Option()]

    def released(first: str, second: str, size: size = 1): ...
    def grown(first: str, second: Annotated[str, typer.Argument()] = "", size: size = 1, new: int = 0): ...
    def reordered(second: str, first: str, size: size = 1): ...
    def without_short_form(first: str, second: str, size: int = 1): ...
    def without_flag(first: str, second: str): ...
    def with_other_default(first: str, second: str, size: size = 2): ...
    def with_required_flag(first: str, second: str, new: required, size: size = 1): ...

    assert surface.breaks(describe(released), describe(grown)) == []
    for broken in (reordered, without_short_form, without_flag, with_other_default, with_required_flag):
        assert surface.breaks(describe(released), describe(broken)), broken.__name__
