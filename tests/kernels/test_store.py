"""The cache of compiled code, with a build that only writes a few bytes."""

import errno
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from lockstep.support import store
from lockstep.support.errors import BuildError
from lockstep.support.store import Artifact, cache_folder, fingerprint

# Stops half-way through its build, until it reads a line.
OTHER_PROCESS = """
import sys
from pathlib import Path
from lockstep.support.store import Artifact

def build(path):
    path.write_text("half")
    print(flush=True)
    input()
    path.write_text("theirs")

Artifact(Path(sys.argv[1]), "thing", ".so").find_or_build(build)
"""


def build(path):
    path.write_text("ours")


def files_in(folder):
    return [path for path in folder.iterdir() if path.suffix != ".lock"]


@pytest.fixture
def artifact(tmp_path):
    return Artifact(tmp_path, "thing", ".so")


def test_a_file_is_built_once(artifact):
    assert artifact.find() is None
    assert artifact.find_or_build(build) == artifact.find_or_build(pytest.fail) == artifact.find()


@pytest.mark.parametrize(("killed", "content"), [(False, "theirs"), (True, "ours")])
def test_a_second_start_waits_for_the_first_and_takes_over_if_that_is_killed(artifact, tmp_path, killed, content):
    command = [sys.executable, "-c", OTHER_PROCESS, tmp_path]
    with (
        ThreadPoolExecutor(1) as pool,
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other,
    ):
        assert other.stdout.readline()
        second = pool.submit(artifact.find_or_build, build)
        assert not wait([second], timeout=0.2).done
        assert artifact.find() is None
        other.kill() if killed else other.communicate(b"\n")
    assert second.result().read_text() == content
    assert files_in(tmp_path) == [second.result()]


@pytest.mark.parametrize("damage", ["", "our", "ourz"])
def test_a_damaged_file_is_rebuilt(artifact, tmp_path, damage):
    artifact.find_or_build(build).write_text(damage)
    assert artifact.find() is None
    assert artifact.find_or_build(build).read_text() == "ours"
    assert len(files_in(tmp_path)) == 1


def test_a_full_disk_is_a_build_error_and_leaves_nothing(artifact, tmp_path):
    def fill(path):
        path.write_text("half")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with pytest.raises(BuildError, match="No space left"):
        artifact.find_or_build(fill)
    assert files_in(tmp_path) == []


def test_another_cpu_pytorch_source_or_flag_gives_another_name(tmp_path, monkeypatch):
    source = tmp_path / "kernel.cpp"
    source.write_text("one")
    names = [fingerprint([source], "-O2"), fingerprint([source], "-O3")]
    assert fingerprint([source], "-O2") == names[0]
    source.write_text("two")
    names.append(fingerprint([source], "-O2"))
    monkeypatch.setattr(store.torch, "__version__", "9.9")
    names.append(fingerprint([source], "-O2"))
    monkeypatch.setattr(store, "_describe_cpu", store._describe_cpu.__wrapped__)
    for cpuinfo in ("flags : avx2", "flags : avx2 avx512f", "Features : asimd", "Features : asimd asimddp"):
        monkeypatch.setattr(store.Path, "read_text", lambda path, text=cpuinfo: text)
        names.append(fingerprint([source], "-O2"))
    assert len(set(names)) == len(names)


def test_the_folder_is_private_and_follows_the_argument_then_the_environment(tmp_path, monkeypatch):
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.delenv("LOCKSTEP_CACHE_DIR", raising=False)
    for variable, below in [("HOME", ".cache/lockstep"), ("XDG_CACHE_HOME", "lockstep"), ("LOCKSTEP_CACHE_DIR", "")]:
        monkeypatch.setenv(variable, str(tmp_path / variable))
        assert cache_folder() == tmp_path / variable / below / "compiled"
    assert cache_folder(tmp_path / "é x") == tmp_path / "é x" / "compiled"
    assert cache_folder().stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize("fault", ["no home", "read-only", "group", "everyone", "another owner"])
def test_an_unusable_or_shared_folder_gives_way_to_a_private_temporary_one(tmp_path, monkeypatch, fault):
    folder = tmp_path / "compiled"
    if fault == "no home":
        folder.touch()
    else:
        folder.mkdir()
        folder.chmod({"read-only": 0o500, "group": 0o770, "everyone": 0o1777}.get(fault, 0o700))
    if fault == "read-only" and os.getuid() == 0:  # Modes do not bind root.
        monkeypatch.setattr(os, "access", lambda *_: False)
    if fault == "another owner":
        monkeypatch.setattr(os, "getuid", lambda: folder.stat().st_uid + 1)
    with pytest.warns(UserWarning, match="using a temporary folder"):
        used = cache_folder(tmp_path)
    assert not used.is_relative_to(tmp_path)
    assert used.stat().st_mode & 0o777 == 0o700
