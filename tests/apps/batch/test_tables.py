"""Tables and other formats give the rows that JSON Lines would, or a message that names the cause."""

import bz2
import csv
import datetime
import decimal
import gzip
import io
import json
import lzma
import os
import pickle
import random
import struct
import tarfile
import tracemalloc
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pytest
from pyarrow import parquet

from lockstep.apps.batch import delimited, json_rows
from lockstep.apps.batch.input import InputFile
from lockstep.apps.batch.tasks import Evaluate, Generate

ROWS = [
    {"id": "007", "prompt": "Blue, and cold"},
    {"id": "NA", "prompt": "Two\n\nlines"},
    {"id": "1e5", "prompt": ' Say "é";\tor | '},
    {"id": "", "prompt": "null"},
]
GENERATE = Generate()


def as_csv(rows=ROWS, header=None, **dialect):
    writer = csv.writer(text := io.StringIO(), **{"lineterminator": "\n"} | dialect)
    writer.writerows([header or rows[0], *(row.values() for row in rows)])
    return text.getvalue()


def as_parquet(table):
    parquet.write_table(table, file := io.BytesIO(), row_group_size=3)
    return file.getvalue()


def as_arrow(new_writer, table):
    with new_writer(file := io.BytesIO(), table.schema) as writer:
        writer.write_table(table, max_chunksize=3)
    return file.getvalue()


def as_zip(member):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr(zipfile.ZipInfo(member), "prompt\nThe sea\n")
    return file.getvalue()


@pytest.fixture
def read(tmp_path):
    def read(name, content, task=GENERATE, format="auto"):
        (path := tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return list(InputFile(path, task.columns, format).rows())

    return read


def fields(rows):
    assert [(row.number, row.fault) for row in rows] == [(number, None) for number in range(len(rows))]
    return [row.fields for row in rows]


TABLE = pa.Table.from_pylist(ROWS)
FILES = {
    "commas.csv": as_csv().encode(),
    "tabs.tsv": as_csv(delimiter="\t").encode(),
    "commas.tsv": as_csv().encode(),
    "semicolons.CSV": as_csv(delimiter=";").replace("\n", "\r\n").encode("utf-8-sig"),
    "bars.csv": as_csv(delimiter="|", quoting=csv.QUOTE_ALL).rstrip().encode(),
    "from-excel.txt": as_csv(delimiter="\t").encode("utf-16"),
    "capitals.csv": as_csv(header=["id ", "PROMPT "]).encode(),
    "empty-rows.csv": ("\n" + as_csv().replace("NA,", '\n,\n"",""\n  \nNA,') + ",\n\n").encode(),
    "empty-columns.csv": as_csv([row | {"": ""} for row in ROWS]).encode(),
    "rows.csv.gz": gzip.compress(as_csv().encode(), mtime=0),
    "rows.jsonl.bz2": bz2.compress("\n".join(map(json.dumps, ROWS)).encode()),
    "rows.json.zst": pa.compress(json.dumps(ROWS).encode(), "zstd", asbytes=True),
    "array.json": json.dumps(ROWS, indent=1).encode(),
    "from-jq.json": "\n".join(json.dumps(row, indent=2) for row in ROWS).encode(),
    "rows.parquet": as_parquet(TABLE.rename_columns(["id", "Prompt"])),
    "rows.parquet.gz": gzip.compress(as_parquet(TABLE), mtime=0),
    "rows.feather": as_arrow(pa.ipc.new_file, TABLE),
    "stream.arrow": as_arrow(pa.ipc.new_stream, TABLE),
}


@pytest.mark.parametrize("name", FILES)
def test_every_format_gives_the_same_rows_from_a_file_and_from_a_pipe(read, tmp_path, name):
    assert fields(read(name, FILES[name])) == ROWS
    assert InputFile(tmp_path / name, GENERATE.columns).count() == len(ROWS)
    os.mkfifo(pipe := tmp_path / "pipe")
    with ThreadPoolExecutor(1) as pool:
        pool.submit(pipe.write_bytes, FILES[name])
        assert fields(list(InputFile(pipe, GENERATE.columns).rows())) == ROWS


@pytest.mark.parametrize("separator", delimited.SEPARATORS)
def test_any_cells_come_back_as_the_standard_library_wrote_them(read, separator):
    draw = random.Random(0)

    def cell():
        return "".join(draw.choices('a" ,;|\t\n\\é', k=draw.randrange(6)))

    rows = [{"before": cell(), "prompt": f"{cell()}x{cell()}", "after": cell()} for _ in range(200)]
    assert fields(read("rows.csv", as_csv(rows, delimiter=separator))) == rows


@pytest.mark.parametrize("title", ["My prompts\n", 'The 5" run,\n,\nMarch\n', "sep=,\n", "Prompt\n\n"])
def test_a_title_is_skipped_with_a_warning(read, title):
    with pytest.warns(UserWarning, match="the header is line .; skipped line 1"):
        assert fields(read("rows.csv", title + as_csv())) == ROWS


def test_joined_tables_do_not_run_their_second_header(read):
    with pytest.warns(UserWarning, match="line 8 repeats the header"):
        assert fields(read("rows.csv", as_csv() * 2)) == ROWS * 2


@pytest.mark.parametrize("name", ["rows.csv", "rows"])
def test_a_table_of_one_column_has_no_separator(read, name):
    rows = read(name, 'Prompt\nBlue, and cold\n\n"Two\nlines; ""or"" more"\n')
    assert fields(rows) == [{"prompt": "Blue, and cold"}, {"prompt": 'Two\nlines; "or" more'}]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b"2,Blue, and cold", "this row has 3"),
        (b"Total", "this row has 1"),
        (b'2,"Hi," she said', "closing quotation mark"),
        (b"2,caf\xe9", "UTF-8"),
    ],
)
def test_a_bad_row_names_its_line_and_does_not_hide_the_next(read, line, cause):
    _, bad, last = read("rows.csv", b'id,prompt\n1,"a\nb"\n' + line + b"\n3,c")
    assert (bad.place, last.place, last.fields) == ("line 4", "line 5", {"id": "3", "prompt": "c"})
    assert cause in bad.fault and list(bad.fields) == ["input"]


def test_a_space_is_kept_unless_the_header_shows_that_it_may_be_padding(read):
    assert fields(read("rows.csv", "context,continuation\n, Paris", Evaluate())) == [
        {"context": "", "continuation": " Paris"}
    ]
    assert "padding" in read("rows.csv", "context, continuation\nIt is, Paris", Evaluate())[0].fault


def test_the_cells_of_settings_hold_json_and_all_others_text(read):
    messages = [{"role": "user", "content": "Hi"}]
    cells = {"prompt": "", "Messages": json.dumps(messages), "seed": "7", "restore_calls": "TRUE"}
    cells |= {"tool_choice": "none", "sampling_params": "", "choices": "['a']"}
    good, bad = read("rows.csv", as_csv([cells, cells | {"seed": "x"}]))
    assert good.fields == {
        "prompt": None, "messages": messages, "seed": 7, "restore_calls": True,
        "tool_choice": "none", "sampling_params": None, "choices": "['a']",
    }  # fmt: skip
    assert """"seed" must hold a number or other JSON, not 'x'""" in bad.fault


def test_typed_columns_become_strict_json(read):
    columns = {
        "prompt": pa.array([[1, 2], None, [3]]),
        "day": [datetime.date(2024, 2, 1), None, None],
        "time": pa.array([1, None, None], pa.timestamp("ns")),
        "price": [decimal.Decimal("1.50"), None, None],
        "weight": [float("nan"), None, 0.5],
        "image": [b"\xff", None, None],
        "tags": pa.array([[("a", 1)], None, None], pa.map_(pa.string(), pa.int8())),
        "sampling_params": [{"max_tokens": 2}, None, {"top_k": 1}],
    }
    first, last = read("rows.parquet", as_parquet(pa.table(columns)))
    assert first.fields == {
        "prompt": [1, 2], "day": "2024-02-01", "time": "1970-01-01 00:00:00.000000001", "price": "1.50",
        "weight": None, "image": {"base64": "/w=="}, "tags": {"a": 1}, "sampling_params": {"max_tokens": 2},
    }  # fmt: skip
    assert (last.number, last.place, last.fields["weight"]) == (1, "row 3", 0.5)


def test_an_array_may_hold_strings_and_a_bad_item_is_one_bad_row(read):
    text, bad, row = read("rows.json", '[\n "a",\n {"prompt": NaN}, {"prompt": "b"}\n]')
    assert (text.fields, row.fields) == ({"prompt": "a"}, {"prompt": "b"})
    assert bad.place == "line 3, item 2" and "finite" in bad.fault


REFUSED = [
    ("rows.csv", "id,question\n1,Why?", 'no "prompt" or "messages", only "id", "question".*--prompt-column'),
    ("rows.csv", "The sea is\nIt is", "needs a header.*--input-format text"),
    ("rows.csv", "Prompt,PROMPT\na,b", "2 columns are named 'prompt'"),
    ("rows.csv", 'id,prompt\n1,"open\n2,b\n', "line 2: .* is never closed"),
    ("rows.csv", 'id,prompt\n1,"open\n2,b\n3,"c"\n', "line 2: .* more text on line 4"),
    ("rows.csv", "|id|prompt|\n|---|---|\n|1|a|", "Markdown"),
    ("rows.txt", "id\tquestion\n1\tWhy?", "line 1: .* looks like a table's header.*--prompt-column"),
    ("rows.txt", "My prompts\nid,prompt\n1,a", "line 2: .* looks like a table's header.*--input-format csv"),
    ("rows.txt", 'My prompts\n{"prompt": "a"}', "line 2: .*--input-format jsonl"),
    ("rows.yaml", "- The sea", "yaml files are not read"),
    ("rows.json", '[{"prompt": "a"},\n{"prompt": "b"', "line 2: not valid JSON"),
    ("rows.parquet", as_parquet(TABLE)[:-20], "cannot be read as Parquet"),
    ("rows.parquet", as_parquet(TABLE.select(["id"])), 'only "id".*--prompt-column'),
    ("rows.csv.gz", FILES["rows.csv.gz"][:-20], "cannot be read as gzip"),
]


@pytest.mark.parametrize(("name", "content", "cause"), REFUSED, ids=range(len(REFUSED)))
def test_a_file_that_would_be_misread_is_refused(read, name, content, cause):
    with pytest.raises(ValueError, match=cause):
        read(name, content)


def test_prompts_that_hold_separators_or_the_word_prompt_stay_lines(read):
    lines = ["Blue, and cold", "Be prompt; be brief", "context", "[INST] Hi", "1,2,3", '"Stop," he said']
    assert fields(read("rows.txt", "\n".join(lines))) == [{"prompt": line} for line in lines]


BINARY = {
    "Excel": as_zip("xl/workbook.xml"),
    "Word": as_zip("word/document.xml"),
    "ZIP": as_zip("rows.csv"),
    "tar": gzip.compress(tarfile.TarInfo("rows.csv").tobuf(), mtime=0),
    "xz": lzma.compress(b"The sea\n"),
    "PDF": b"%PDF-1.4\n1 0 obj\n",
    "pickle": pickle.dumps(["The sea\nis\ncold"]),
    "binary": random.Random(0).randbytes(3000),
    "binary file": struct.pack("<Q", 70_001) + b"{}".ljust(70_001) + b"\n?\n",  # This is like a safetensors file.
    "a binary": struct.pack("<200H", 1, *random.Random(0).choices(range(300), k=199)),  # These are token ids.
}


@pytest.mark.parametrize("format", ["auto", "text", "csv", "jsonl"])
@pytest.mark.parametrize("kind", BINARY)
def test_a_binary_file_never_runs_as_prompts(read, kind, format):
    with pytest.raises(ValueError, match=f" is .*{kind}"):
        read("rows.txt", BINARY[kind], format=format)


def test_parquet_is_not_read_as_text(read):
    with pytest.raises(ValueError, match="is Parquet, not text"):
        read("rows.parquet", FILES["rows.parquet"], format="text")


def test_the_limits_of_a_cell_and_of_a_document(read, monkeypatch):
    assert fields(read("rows.csv", f'prompt\n"{(long := "x," * 700_000)}"')) == [{"prompt": long}]
    monkeypatch.setattr(delimited, "MAX_LINE_LENGTH", 20)
    monkeypatch.setattr(json_rows, "MAX_DOCUMENT_LENGTH", 20)
    for name, content in ("rows.csv", 'prompt\n"' + "x\n" * 20 + '"'), ("rows.json", FILES["array.json"]):
        with pytest.raises(ValueError, match="limit of 20 characters"):
            read(name, content)


@pytest.mark.parametrize("start", ["id,prompt\n1,a\n", "a\n", '{"prompt": "a"}\n'])
def test_a_row_is_read_while_its_pipe_is_still_open(tmp_path, start):
    os.mkfifo(pipe := tmp_path / "pipe")
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(next, InputFile(pipe, GENERATE.columns).rows())
        with pipe.open("w") as writer:
            print(start, end="", file=writer, flush=True)
            assert first.result(timeout=60).fields["prompt"] == "a"


@pytest.mark.parametrize("name", ["rows.csv", "rows.parquet"])
def test_the_first_row_of_a_large_table_takes_little_memory(tmp_path, name):
    rows = [{"prompt": f"{number} {'x' * 2000}"} for number in range(10_000)]
    if name == "rows.csv":
        (tmp_path / name).write_text(as_csv(rows))
    else:
        parquet.write_table(pa.Table.from_pylist(rows), tmp_path / name, compression="none")
    reading, before = InputFile(tmp_path / name, GENERATE.columns).rows(), pa.total_allocated_bytes()
    tracemalloc.start()
    try:
        assert next(reading).fields == rows[0]
        used = tracemalloc.get_traced_memory()[1] + pa.total_allocated_bytes() - before
    finally:
        tracemalloc.stop()
    assert used < (tmp_path / name).stat().st_size / 2
