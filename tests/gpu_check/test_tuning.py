"""The search for tiles, with a made-up kernel and clock, and the command that enters its results."""

import copy
import json
import runpy

import pytest
import torch

from bench.apply_tiles import TABLE, apply_tiles
from bench.gpu_check.setting import Setting

pytest.importorskip("triton", reason="Triton is not installed")
from triton.runtime.interpreter import InterpretedFunction

from bench.gpu_check import tuning
from bench.gpu_check.workloads import Work
from lockstep.kernels.triton import INTERPRETED
from lockstep.kernels.triton.tiles import ANY, TILES

CPU = Setting(torch.device("cpu"))


@pytest.mark.skipif(not INTERPRETED, reason="this process runs its kernels on the GPU")
def test_every_band_of_every_entry_has_workloads_that_take_its_tile(monkeypatch):
    monkeypatch.setattr(InterpretedFunction, "run", lambda *_, **__: None)

    def is_taken(entry, most, arch):
        monkeypatch.setattr("lockstep.kernels.triton.attention.launch.target_architecture", lambda: arch)
        band = tuning._Band(CPU, entry, most, makers[entry])
        return all(map(band._is_taken_by, band._calls()))

    makers = tuning.workloads_by_entry(CPU)
    assert set(makers) == set(TILES)
    left = [(entry, most) for entry, bands in TILES.items() for most in bands if not is_taken(entry, most, 90)]
    assert {entry for entry, _ in left} == {"attention, other GPUs"}
    assert all(is_taken(*band, 80) for band in left)


def test_the_search_climbs_to_the_quickest_tile_that_compiles_and_keeps_its_bits(monkeypatch):
    class Full(Setting):
        def size(self, real, tiny):
            return real

    def kernel(backend):
        tile = TILES["made up"][ANY]
        if tile["ROWS"] > 16:
            raise RuntimeError("out of shared memory")
        seconds.append(1 / tile["ROWS"] / tile["STEP"] * (1 + tile["num_warps"] / 1000))
        return torch.tensor(float(tile["STEP"] > 4))

    def cold_seconds(setting, replay):
        replay()
        return seconds[-1]

    seconds, table = [], {ANY: {"ROWS": 4, "STEP": 2, "num_warps": 4}}
    monkeypatch.setitem(TILES, "made up", copy.deepcopy(table))
    monkeypatch.setattr(tuning, "_cold_seconds", cold_seconds)
    band = tuning._Band(Full(CPU.device), "made up", ANY, [lambda rows: Work(kernel, {}, {})])
    for _ in range(3):
        turns = list(band.climb(float("inf")))
    row = band.row()
    assert (row["tile"], row["gain"]) == ({"ROWS": 16, "STEP": 4, "num_warps": 4}, pytest.approx(8))
    assert {each["cause"] for each in row["rejected"]} == {"RuntimeError: out of shared memory", "its bits differ"}
    assert turns[0] is tuning.ALONE and turns[1] is tuning.SHARED and TILES["made up"] == table


def test_every_tile_of_the_table_can_be_replaced_but_only_from_a_fresh_measurement(tmp_path, monkeypatch):
    def read(interpreted):
        monkeypatch.setattr("lockstep.kernels.triton.ops.INTERPRETED", interpreted)
        return runpy.run_path(table)["TILES"]

    def write_report(rehearsal):
        report.write_text(json.dumps({"rehearsal": rehearsal, "stages": {"tiles-1": {"rows": rows}}}))

    table, report = tmp_path / "tiles.py", tmp_path / "report.json"
    table.write_text(TABLE.read_text())
    before, interpreted = read(False), read(True)
    after = {
        entry: {most: tile | {"num_warps": 32, "NEW": 1} for most, tile in before[entry].items()} for entry in before
    }
    rows = [
        {"entry": entry, "most_rows": None if most == ANY else most, "before": before[entry][most], "tile": tile}
        for entry in after
        for most, tile in after[entry].items()
    ]
    write_report(rehearsal=True)
    with pytest.raises(SystemExit, match="rehearsal"):
        apply_tiles(report, table)
    write_report(rehearsal=False)
    assert apply_tiles(report, table) == len(rows) > 0 and read(False) == after
    assert read(True)["norm"][ANY]["VALUES"] == interpreted["norm"][ANY]["VALUES"]
    assert table.read_text().count("#") == TABLE.read_text().count("#")
    with pytest.raises(SystemExit, match="has changed since"):
        apply_tiles(report, table)
