import fcntl
import resource
import subprocess
import sys

import pytest

from lockstep import Engine, SamplingParams
from lockstep.apps.cli.options import LoadFlags
from tests.apps.commands import QUICK, count_lines, read_jsonl, run, spawn, wait_until, write_jsonl

ROWS = [{"id": index, "prompt": "The sea" + " is" * (index % 3)} for index in range(12)]


@pytest.fixture
def source(tmp_path):
    return write_jsonl(tmp_path / "mes entrées.jsonl", ROWS)


@pytest.fixture
def target(tmp_path):
    return tmp_path / "mes résultats.jsonl"


@pytest.fixture
def command(model, source, target):
    return "generate", *model, "--max-tokens", 6, "--seed", 1, "--input", source, "--output", target


@pytest.fixture
def whole(command, target):
    """What an undisturbed job writes."""
    assert run(*command).status == 0
    return target.read_bytes()


def test_rows_are_in_order_and_as_when_alone(whole, target, engine):
    results = read_jsonl(target)
    assert len({result["seed"] for result in results}) == len(ROWS)
    for row, result in zip(ROWS, results, strict=True):
        alone = engine.generate(row["prompt"], SamplingParams(max_tokens=6, seed=result["seed"]))
        assert result.items() >= (row | {"text": alone.text, "logprobs": alone.logprobs}).items()


def test_a_system_without_fcntl(command, whole, target):
    program = "import sys, torch; sys.modules['fcntl'] = None; from lockstep.apps.cli import main; main()"
    target.unlink()
    subprocess.run([sys.executable, "-c", program, *map(str, command)], check=True)
    assert target.read_bytes() == whole


def test_a_seed_depends_only_on_the_flag_and_the_row_number(model, whole, target):
    def seeds(seed):
        flags = "--max-tokens", 1, "--max-batch", 2, "--seed", seed, "--input", "-"
        return [row["seed"] for row in run("generate", *model, *flags, stdin=b"\na\n\n \nb\nc").rows]

    assert seeds(1) == [result["seed"] for result in read_jsonl(target)[:3]]
    assert not set(seeds(2)) & set(seeds(1))


def test_a_row_can_bring_its_own_settings(command, source, target, engine):
    messages = [{"role": "user", "content": "Hi"}]
    own = {"sampling_params": {"max_tokens": 2, "logit_bias": {"7": 99}}}
    write_jsonl(source, [{"messages": messages, "seed": 5, "text": "mine\u2028"}, {"prompt": [1, 2]} | own])
    assert run(*command).status == 0
    chat, ids = read_jsonl(target)
    assert chat["logprobs"] == engine.generate(messages, SamplingParams(max_tokens=6, seed=5)).logprobs
    assert (chat["input_text"], ids["token_ids"]) == ("mine\u2028", [7, 7])
    assert run(*command, "--resume").status == 0


BAD_LINES = {
    '{"prompt": "cut': "not valid JSON",
    "[1]": "expected a JSON object",
    '{"id": 1}': 'no "prompt"',
    '{"prompt": 5}': '"prompt" must be',
    '{"messages": "Hi"}': '"messages" must be',
    '{"prompt": "a", "messages": []}': "not both",
    '{"prompt": "a", "prompt": "b"}': "twice",
    '{"prompt": "a", "weight": NaN}': "finite",
    '{"prompt": "a", "weight": 1e999}': "finite",
    '{"prompt": "a", "seed": "x"}': "seed",
    '{"prompt": "a", "sampling_params": {"heat": 1}}': "heat",
    '{"prompt": "\\ud800"}': "surrogate",
    f'{{"prompt": "{"x" * 500}"}}': "max_seq_len",
    f'{{"a": {"[" * 200}{"]" * 200}}}': "nested",
    "[" * 100_000: "nested",
}


def test_a_bad_line_gets_an_error_and_the_job_goes_on(command, source, target):
    write_jsonl(source, ["", *BAD_LINES, ROWS[0]])
    outcome = run(*command)
    *bad, good = read_jsonl(target)
    for line, (result, cause) in enumerate(zip(bad, BAD_LINES.values(), strict=True), 2):
        assert result["error"].startswith(f"line {line}: ") and cause in result["error"]
    assert outcome.status == 0 and f"{len(bad)} failed" in outcome.err and "text" in good
    assert f"{len(bad) + 1} of them from before" in run(*command, "--resume").err


def test_a_job_without_one_good_row_fails(command, source):
    write_jsonl(source, [{"question": "Why?"}])
    assert run(*command).status == 1


@pytest.mark.parametrize("cut", [0, 1, 40, 1000, -1, None])
def test_resume_after_a_cut_at_any_byte(command, whole, target, cut):
    target.write_bytes(whole[:cut])
    assert run(*command, "--resume").status == 0
    assert target.read_bytes() == whole


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ([*ROWS[:4], {"id": 4, "prompt": "Other"}, *ROWS[5:]], "line 5"),
        ([ROWS[0] | {"seed": 9}, *ROWS[1:]], "different input"),
        (ROWS[:3], "more rows"),
    ],
)
def test_resume_notices_a_different_input(command, whole, source, target, rows, cause):
    write_jsonl(source, rows)
    run(*command, "--resume").refused(cause)
    assert target.read_bytes() == whole


@pytest.mark.parametrize("content", [b"my notes", b"my notes\n", b'{"id": 0, "prompt": "The sea"}\n'])
def test_resume_leaves_other_files_alone(command, target, content):
    target.write_bytes(content)
    run(*command, "--resume").refused("not a result")
    assert target.read_bytes() == content


def test_only_a_sound_job_with_force_replaces_the_output(command, whole, target, tmp_path):
    run(*command).refused("--force")
    run(*command, "--force", "--regex", "(").refused("regex")
    run(*command, "--force", "--model", tmp_path / "none").refused("none")
    run(*command, "--force", "--input", tmp_path / "none").refused("No such file")
    run(*command, "--force", "--input", "-").refused("no rows")
    with target.open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert "another job" in run(*command, "--force").err
    assert target.read_bytes() == whole
    assert run(*command, "--force", "--max-tokens", 1).status == 0
    assert [len(result["token_ids"]) for result in read_jsonl(target)] == [1] * len(ROWS)


def test_an_input_is_never_overwritten(command, source, target):
    target.hardlink_to(source)
    run(*command, "--force").refused("never overwritten")
    with source.open() as piped:
        run(*command, "--force", "--input", "-", stdin=piped).refused("never overwritten")
    assert read_jsonl(source) == ROWS


def test_a_full_disk_loses_nothing(command, whole, target):
    limits, size = resource.getrlimit(resource.RLIMIT_FSIZE), len(whole) // 2
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        outcome = run(*command, "--force")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert outcome.status == 1 and "--resume" in outcome.err.splitlines()[-1]
    assert target.read_bytes() == whole[: whole.rindex(b"\n", 0, size) + 1]
    assert run(*command, "--resume").status == 0 and target.read_bytes() == whole


def test_a_killed_job_resumes(command, whole, source, target):
    target.unlink()
    with spawn(*command, "--input", "-", stdin=subprocess.PIPE) as process:
        try:
            process.stdin.write(b"".join(source.read_bytes().splitlines(keepends=True)[:9]))
            process.stdin.flush()
            wait_until(lambda: count_lines(target) >= 2, process)  # The pipe is still open.
        finally:
            process.kill()
    assert "from before" in run(*command, "--resume").err
    assert target.read_bytes() == whole


def test_the_order_of_calls_for_ranks_gives_the_same_file(tiny, command, source, target, monkeypatch):
    write_jsonl(source, [*ROWS, *BAD_LINES])
    run(*command)
    expected = target.read_bytes()
    target.unlink()
    monkeypatch.setattr(LoadFlags, "engine", lambda _: Engine.load(tiny().folder, **QUICK))
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "1")
    assert run(*command, "--tensor-parallel").status == 0 and not target.exists()
    monkeypatch.setenv("RANK", "0")
    assert run(*command, "--tensor-parallel").status == 0 and target.read_bytes() == expected
