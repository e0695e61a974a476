"""Jobs on tables give the results of the same rows as JSON Lines."""

import json
import subprocess
import sys

import pytest

from tests.apps.commands import read_jsonl, run, write_jsonl

CSV = 'id,prompt\n1,"Blue, and cold"\n2,"Two\nlines"\n'
ROWS = [{"id": "1", "prompt": "Blue, and cold"}, {"id": "2", "prompt": "Two\nlines"}]


@pytest.fixture(scope="module")
def generate(model):
    return "generate", *model, "--max-tokens", 3, "--seed", 1


@pytest.fixture(scope="module")
def clean(generate, tmp_path_factory):
    return run(*generate, "--input", write_jsonl(tmp_path_factory.mktemp("clean") / "rows.jsonl", ROWS)).rows


def test_a_table_is_read_by_its_columns(generate, clean, tmp_path):
    (commas := tmp_path / "rows.csv").write_text(CSV)
    (tabs := tmp_path / "rows.tsv").write_text('id\tPrompt\n1\tBlue, and cold\n2\t"Two\nlines"\n')
    assert run(*generate, "--input", commas).rows == run(*generate, "--input", tabs).rows == clean
    assert run(*generate, "--input", "-", stdin=CSV.encode()).rows == clean


def test_a_flag_names_the_prompts_column_or_key(generate, clean):
    table = b'Question;prompt\nBlue, and cold;a\n"Two\nlines";b'
    lines = "\n".join(json.dumps({"question": row["prompt"], "prompt": "a"}) for row in ROWS).encode()
    for source in table, lines:
        rows = run(*generate, "--input", "-", "--prompt-column", "question", stdin=source).rows
        assert [(row["question"], row["logprobs"]) for row in rows] == [(r["prompt"], r["logprobs"]) for r in clean]
        assert rows[0]["prompt"] == "a"
    assert (
        'only "question": name the key with --prompt-column' in run(*generate, "-i", "-", stdin=b'{"question": 1}').err
    )


def test_score_reads_its_columns(model, engine):
    def score(table, *flags):
        return run("score", *model, "--input", "-", *flags, stdin=table.encode())

    totals = [engine.score("It is", choice).total for choice in (" 007", " NA")]
    assert score("Context,Continuation\nIt is, 007").rows[0]["total"] == totals[0]
    table = 'q,a,b,both\nIt is, 007, NA,"["" 007"", "" NA""]"'
    assert score(table, "--prompt-column=q", "--continuation-column=b").rows[0]["total"] == totals[1]
    for flags in ["--choices-column=a", "--choices-column=b"], ["--choices-column=both"]:
        assert [each["total"] for each in score(table, "--prompt-column=q", *flags).rows[0]["scores"]] == totals
    score(table, "--prompt-column=q").refused("--continuation-column or --choices-column")


def test_a_table_with_seeds_and_a_bad_row_resumes(generate, tmp_path):
    (source := tmp_path / "rows.csv").write_text("prompt,Seed,text\na,7,x\nb,c,d,e\nf,,y\ng,,z\n")
    command = *generate, "--input", source, "--output", (target := tmp_path / "results.jsonl")
    assert "line 3: the header has 3 cells" in run(*command).err
    whole = target.read_bytes()
    assert json.loads(whole.splitlines()[0]).items() >= {"seed": 7, "input_text": "x"}.items()
    target.write_bytes(whole[:-9])
    assert "3 of them from before" in run(*command, "--resume").err and target.read_bytes() == whole


@pytest.mark.parametrize("content", [CSV, "The sea\nis cold\n"])
def test_an_output_that_was_begun_on_raw_lines_resumes_as_text(generate, tmp_path, content):
    """Version 0.1.0 read a .csv in this way by default."""
    (source := tmp_path / "rows.csv").write_text(content)
    command = *generate, "--input", source, "--output", (target := tmp_path / "results.jsonl")
    assert run(*command, "--input-format", "text").status == 0
    whole = target.read_bytes()
    assert [json.loads(line)["prompt"] for line in whole.splitlines()] == content.splitlines()
    target.write_bytes(whole[:-9])
    run(*command, "--resume").refused("resumes with --input-format text")
    assert target.read_bytes() == whole[:-9]
    assert run(*command, "--resume", "--input-format", "text").status == 0 and target.read_bytes() == whole


def test_a_setting_among_a_rows_keys_gets_one_warning(generate):
    outcome = run(
        *generate, "--input", "-", stdin=b'{"prompt": "a", "seed": 1}\n' + b'{"prompt": "a", "max_tokens": 1}\n' * 2
    )
    [warning] = [line for line in outcome.err.splitlines() if "warning" in line]
    assert 'line 2: "max_tokens"' in warning and "sampling_params" in warning
    assert [len(row["token_ids"]) for row in outcome.rows] == [3, 3, 3]


def test_a_file_as_the_prompt_and_an_output_named_as_a_table_get_warnings(generate, clean, tmp_path):
    (source := tmp_path / "a.csv").write_text(CSV)
    assert "pass --input" in run(*generate, "--truncate-prompt-tokens", 9, source).err
    assert "gets plain JSON Lines" in run(*generate, "--input", source, "--output", tmp_path / "b.csv").err
    assert read_jsonl(tmp_path / "b.csv") == clean


def test_a_job_on_lines_imports_neither_pyarrow_nor_prompt_toolkit(generate):
    blocked = "import sys; sys.modules.update(pyarrow=None, prompt_toolkit=None)"
    command = [sys.executable, "-c", f"{blocked}; from lockstep.apps.cli import main; main()", *map(str, generate)]
    done = subprocess.run([*command, "--input", "-"], input=b"The sea", capture_output=True)
    assert done.returncode == 0 and json.loads(done.stdout)["prompt"] == "The sea", done.stderr
