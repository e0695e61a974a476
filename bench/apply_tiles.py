"""Enters the tiles that `bench.gpu_check` found to be quicker into the table of tiles."""

import argparse
import ast
import json
import sys
from pathlib import Path

from bench.gpu_check.figures import better_tiles
from bench.gpu_check.records import Row

TABLE = Path(__file__).parents[1] / "lockstep" / "kernels" / "triton" / "tiles.py"


def apply_tiles(source: Path, table: Path = TABLE) -> int:
    """The result counts the tiles that changed. Comments stay, and so do the sizes that only the interpreter takes."""
    report, text = json.loads(source.read_bytes()), table.read_text()
    if report["rehearsal"]:
        sys.exit(f"{source} is of a rehearsal on a CPU, whose timings say nothing about tiles")
    for row in (rows := better_tiles(report)):
        text = _with_tile(text, row)
    table.write_text(text)
    return len(rows)


def _with_tile(text: str, row: Row) -> str:
    table = next(node.value for node in ast.parse(text).body if ast.unparse(node).startswith("TILES:"))
    node = _items(_items(table).get(repr(row["entry"]))).get(str(row["most_rows"] or "ANY"))
    sizes = {ast.literal_eval(name): size for name, size in _items(node).items()}
    on_gpu = {name: ast.unparse(size.orelse if isinstance(size, ast.IfExp) else size) for name, size in sizes.items()}
    if on_gpu != {name: str(size) for name, size in row["before"].items()}:
        sys.exit(f"the entry {row['entry']!r} has changed since the report was made, so nothing was written")

    def spell(name: str) -> str:
        old = sizes.get(name)
        interpreted = f"{ast.unparse(old.body)} if {ast.unparse(old.test)} else " if isinstance(old, ast.IfExp) else ""
        return f'"{name}": {interpreted}{row["tile"][name]}'

    lines = text.splitlines(keepends=True)
    before, after = lines[node.lineno - 1][: node.col_offset], lines[node.end_lineno - 1][node.end_col_offset :]
    lines[node.lineno - 1 : node.end_lineno] = [f"{before}{{{', '.join(map(spell, row['tile']))}}}{after}"]
    return "".join(lines)


def _items(node: ast.Dict | None) -> dict[str, ast.expr]:
    """The values of a dict in the source, by the text of their keys."""
    return dict(zip(map(ast.unparse, node.keys), node.values, strict=True)) if node else {}


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.apply_tiles", description=__doc__)
    parser.add_argument("report", type=Path, help="the report.json that bench.gpu_check wrote")
    print(f"Tiles changed in {TABLE}: {apply_tiles(parser.parse_args().report)}")


if __name__ == "__main__":
    main()
