"""Runs a task on an Arrow table. The result columns have fixed types, whichever rows fail."""

import hashlib
from collections.abc import Mapping
from typing import Any

import pyarrow as pa

from lockstep.apps.batch.pipeline import run_concurrently
from lockstep.apps.batch.records import echo
from lockstep.apps.batch.rows import Fields, Row
from lockstep.apps.batch.tasks import Generate, Task
from lockstep.apps.ray.worker import EngineWorker

_IDS = pa.list_(pa.int64())
_TOKENS = {
    "token_ids": _IDS,
    "logprobs": pa.list_(pa.float64()),
    "top_logprobs": pa.list_(pa.list_(pa.struct({"token_id": pa.int64(), "logprob": pa.float64()}))),
}
_COMPLETION = {"text": pa.string(), **_TOKENS, "finish_reason": pa.string(), "prompt_token_ids": _IDS}
_SCORE = {**_TOKENS, "total": pa.float64(), "is_greedy": pa.bool_()}
_CHOICES = {"best": pa.int64(), "scores": pa.list_(pa.struct(_SCORE))}


class TableWorker:
    def __init__(self, task: Task, options: Mapping[str, Any], row_number: str | None) -> None:
        self._worker, self._columns = EngineWorker(task, options), task.columns
        self._generates, self._row_number = isinstance(task, Generate), row_number

    def __call__(self, table: pa.Table) -> pa.Table:
        if self._row_number is not None and self._row_number not in table.column_names:
            raise ValueError(f"row_number is {self._row_number!r}, but the dataset has no such column")
        read = [name for name in table.column_names if name in (*self._columns.names, self._row_number)]
        rows = map(self._row, table.select(read).to_pylist() if read else [{}] * len(table))
        width = self._worker.stats()["max_batch"]
        results = [result for _, result in run_concurrently(rows, self._worker.start, width)]

        types = self._result_types(table) | {"error": pa.string()}
        table = table.rename_columns(list(echo(Row(0, "", dict.fromkeys(table.column_names)), types)))
        if self._generates and "seed" in table.column_names:
            table = table.drop_columns("seed")  # The results repeat it, and fill its gaps.
        for name, kind in types.items():
            table = table.append_column(name, pa.array([result.get(name) for result in results], kind))
        return table

    def _row(self, cells: Fields) -> Row:
        try:
            return Row(self._number(cells), "", self._columns.decode(cells))
        except ValueError as error:
            return Row(0, "", {}, str(error))

    def _number(self, cells: Fields) -> int:
        """Return the number that a row's seed comes from."""
        if self._row_number is None:
            content = repr((cells.get("prompt"), cells.get("messages"))).encode()
            return int.from_bytes(hashlib.sha256(content).digest())
        if type(number := cells[self._row_number]) is not int:
            raise ValueError(f"{self._row_number!r} must be a whole number, not {number!r}")
        return number

    def _result_types(self, table: pa.Table) -> dict[str, pa.DataType]:
        if self._generates:
            unsigned = "seed" in table.column_names and table["seed"].type == pa.uint64()
            return _COMPLETION | {"seed": pa.uint64() if unsigned else pa.int64()}
        if "choices" not in table.column_names:
            return _SCORE
        return _SCORE | _CHOICES if "continuation" in table.column_names else _CHOICES
