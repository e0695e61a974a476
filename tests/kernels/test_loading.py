"""Which kernels are loaded, and when they are built. A script that only takes notes stands in for the compiler."""

import shutil

import pytest
import torch

from lockstep import BuildError, Engine
from lockstep.kernels.cpu import build, isas, loading

AVX2 = "avx2 fma3 f16c bmi bmi2"
AVX512 = f"{AVX2} avx512_f avx512_bw avx512_cd avx512_dq avx512_vl"


@pytest.fixture
def cpu(monkeypatch):
    def pretend(machine, features):
        monkeypatch.setattr(isas.platform, "machine", lambda: machine)
        monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: dict.fromkeys(features.split(), True))

    monkeypatch.delenv("LOCKSTEP_ISA", raising=False)
    return pretend


@pytest.mark.parametrize(
    ("machine", "features", "expected"),
    [
        ("x86_64", "avx", "generic"),
        ("x86_64", "avx2 f16c bmi bmi2", "generic"),
        ("x86_64", AVX2, "avx2"),
        ("x86_64", f"{AVX2} avx_vnni", "avx-vnni"),
        ("x86_64", AVX512, "avx2"),
        ("x86_64", f"{AVX512} avx512_vnni avx_vnni", "avx512"),
        ("aarch64", "neon atomics", "neon"),
        ("arm64", "neon atomics dot", "neon-dotprod"),
        ("riscv64", "", "generic"),
    ],
)
def test_the_fastest_set_that_the_cpu_has_is_chosen(cpu, machine, features, expected):
    cpu(machine, features)
    assert loading.allowed_isas()[0].name == expected


def test_pytorch_knows_every_feature_that_is_asked_about():
    """A name that it did not know would count as missing, and cost speed in silence."""
    needs = {name for isa in isas.isas_of_this_architecture() for name in isa.needs}
    assert needs <= torch.cpu.get_capabilities().keys()


@pytest.mark.parametrize(
    ("name", "message"),
    [("avx512", "this CPU has only avx2, generic"), ("neon", "this CPU has only"), ("sse", "LOCKSTEP_ISA must be")],
)
def test_a_set_that_the_cpu_lacks_is_an_error_even_for_auto(tiny, cpu, monkeypatch, name, message):
    folder = tiny().folder
    cpu("x86_64", AVX2)
    monkeypatch.setenv("LOCKSTEP_ISA", name)
    monkeypatch.setattr(loading, "_loaded", None)
    with pytest.raises(ValueError, match=message):
        Engine.load(folder, device="cpu")


@pytest.fixture
def load(tmp_path, monkeypatch):
    """`load()` gives the compiler's calls. What it writes is no library, so loading always fails in the end."""
    compiler, calls = tmp_path / "compiler", tmp_path / "calls"
    compiler.write_text('#!/bin/sh\necho "$@" >> "${0%/*}/calls"\nfor last; do :; done\necho built > "$last"\n')
    compiler.chmod(0o700)
    monkeypatch.setenv("CXX", str(compiler))
    monkeypatch.delenv("LOCKSTEP_CXXFLAGS", raising=False)
    monkeypatch.setattr(loading, "_loaded", None)
    sources = shutil.copytree(build.SOURCES, tmp_path / "csrc")
    for module in build, loading:
        monkeypatch.setattr(module, "SOURCES", sources)

    def run():
        calls.write_text("")
        with pytest.raises(BuildError, match="could not be loaded"):
            loading.load_kernels(tmp_path)
        return calls.read_text().split()

    return run


@pytest.mark.parametrize("change", ["vector.h", "torch/library.cpp", "torch/api.h", "CXX", "LOCKSTEP_CXXFLAGS"])
def test_a_checkout_builds_on_first_use_and_after_a_change(load, tmp_path, monkeypatch, change):
    assert load() and not load()
    if change == "CXX":
        monkeypatch.setenv(change, str(shutil.copy(tmp_path / "compiler", tmp_path / "other")))
    elif change == "LOCKSTEP_CXXFLAGS":
        monkeypatch.setenv(change, "-g")
    else:
        with open(tmp_path / "csrc" / change, "a") as source:
            source.write("\n")
    assert load() and not load()


def test_a_wheels_kernels_are_used_unless_there_are_flags_to_honour(load, tmp_path, monkeypatch):
    monkeypatch.setattr(loading, "shipped_library", lambda isa: tmp_path / "compiler")
    assert not load()
    monkeypatch.setenv("LOCKSTEP_CXXFLAGS", "-DOWN")
    assert "-DOWN" in load()


def test_the_next_set_serves_if_a_wheel_lacks_the_fastest(cpu, load, tmp_path, monkeypatch):
    cpu("x86_64", f"{AVX2} avx_vnni")
    monkeypatch.setattr(loading, "shipped_library", lambda isa: tmp_path / isa.name)
    for name in "avx512", "avx2", "generic":
        (tmp_path / name).touch()
    with pytest.raises(BuildError, match="/avx2: "):
        loading.load_kernels(tmp_path)
    monkeypatch.setenv("LOCKSTEP_ISA", "avx-vnni")
    assert "-mavxvnni" in load()


def test_a_target_among_the_flags_replaces_the_chosen_one(cpu, load, monkeypatch):
    cpu("x86_64", f"{AVX2} avx_vnni")
    monkeypatch.setenv("LOCKSTEP_CXXFLAGS", "-march=haswell")
    assert {flag for flag in load() if flag.startswith("-m")} == {"-march=haswell"}


@pytest.mark.parametrize("flag", ["-ffast-math", "-ffinite-math-only"])
def test_flags_that_would_change_the_bits_are_refused(tmp_path, flag):
    with pytest.raises(BuildError, match="would change the kernels' results"):
        build.build("it", [build.SOURCES / "convolution.cpp"], tmp_path / "built", [flag], [])
