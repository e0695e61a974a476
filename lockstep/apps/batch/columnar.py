"""Reads the rows of Parquet and Arrow files, a batch at a time. Feather is an Arrow file."""

import base64
import io
import json
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import IO, Any

import pyarrow as pa
from pyarrow import parquet

from lockstep.apps.batch.columns import Columns
from lockstep.apps.batch.rows import Entry, Fields

_BATCH_ROWS = 256
_BUFFER_BYTES = 1 << 20


def columnar_rows(file: io.BufferedReader, format: str, name: str, columns: Columns) -> Iterator[Entry]:
    number = 0
    try:
        with ExitStack() as stack:
            schema, batches = _open(file, format, stack)
            keys = columns.keys(schema.names, name)
            for batch in batches:
                for start in range(0, len(batch), _BATCH_ROWS):
                    for cells in zip(*map(_values, batch.slice(start, _BATCH_ROWS).columns), strict=True):
                        number += 1
                        if any(cell not in (None, "") for cell in cells):
                            fields = dict(zip(keys, cells, strict=True))
                            yield Entry(f"row {number}", "", partial(_parse, fields, columns))
    except (pa.ArrowException, OSError, UnicodeDecodeError, OverflowError, KeyError) as error:
        where = f"{name}, after row {number}," if number else name
        raise ValueError(f"{where} cannot be read as {format.title()}: {error}") from None


def _open(file: io.BufferedReader, format: str, stack: ExitStack) -> tuple[pa.Schema, Iterable[pa.RecordBatch]]:
    if format == "arrow" and not file.peek().startswith(b"ARROW1"):
        stream = pa.ipc.open_stream(file)
        return stream.schema, stream
    whole: IO[bytes] = file
    if not file.seekable():  # These files keep their index at the end, so a pipe has to be saved first.
        whole = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        shutil.copyfileobj(file, whole)
    if format == "arrow":
        reader = pa.ipc.open_file(whole)
        return reader.schema, map(reader.get_batch, range(reader.num_record_batches))
    table = parquet.ParquetFile(whole, buffer_size=_BUFFER_BYTES, pre_buffer=False)
    return table.schema_arrow, table.iter_batches(_BATCH_ROWS, use_threads=False)


def _values(column: pa.Array) -> list[Any]:
    if pa.types.is_timestamp(column.type) or pa.types.is_time(column.type):  # Python's types have no nanoseconds.
        column = column.cast(pa.string())
    return column.to_pylist(maps_as_pydicts="strict")


def _parse(cells: Fields, columns: Columns) -> Fields:
    """Give the values the form that they have in a result, which `--resume` compares them with."""
    try:
        text = json.dumps(cells, default=_spell)
    except TypeError as error:
        raise ValueError(f"a map cannot be written as JSON: {error}") from None
    return columns.decode(json.loads(text, parse_constant=lambda _: None))


def _spell(value: Any) -> Any:
    """Bytes become an object and not a string, so that they can never be taken for a prompt."""
    return {"base64": base64.b64encode(value).decode()} if isinstance(value, bytes) else str(value)
