import json
import tracemalloc

import pytest

from lockstep.apps.batch import text
from lockstep.apps.batch.input import InputFile
from lockstep.apps.batch.tasks import Generate

PROMPTS = ["The sea ", "  café 🦉", "a\u2028b\x0cc"]


def read_rows(path, format="auto"):
    return InputFile(path, Generate().columns, format).rows()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("as_json", [False, True])
def test_rows_are_the_same_however_the_file_was_saved(tmp_path, encoding, newline, as_json):
    lines = [json.dumps({"prompt": prompt}, ensure_ascii=False) for prompt in PROMPTS] if as_json else PROMPTS
    for content in ("\n".join(lines), "\n" + "\n \n".join(lines) + "\n\n"):
        (path := tmp_path / "un été").write_text(content, encoding, newline=newline)
        assert [(row.number, row.fields["prompt"]) for row in read_rows(path)] == list(enumerate(PROMPTS))


def test_a_damaged_or_long_line_does_not_hide_the_next(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "MAX_LINE_LENGTH", 8)
    (path := tmp_path / "rows.txt").write_bytes(b"12345678\ncaf\xe9\n" + b"x" * 30 + b"\n\xef\xbb\xbflast")
    first, damaged, long, last = read_rows(path)
    assert "UTF-8" in damaged.fault and "limit of 8" in long.fault
    assert (first.fields, last.fields, last.place) == ({"prompt": "12345678"}, {"prompt": "last"}, "line 4")


def test_the_format_can_be_named(tmp_path):
    (path := tmp_path / "rows.jsonl").write_text('{"a": 1}')
    assert next(read_rows(path, "text")).fields == {"prompt": '{"a": 1}'}


def test_four_times_the_lines_take_the_same_memory(tmp_path):
    def peak(lines):
        (path := tmp_path / "rows.jsonl").write_text('{"prompt": "The sea is cold"}\n' * lines)
        tracemalloc.start()
        try:
            assert sum(1 for _ in read_rows(path)) == lines
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(2500) * 2 > peak(10_000)
