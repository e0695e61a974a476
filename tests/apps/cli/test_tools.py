"""The flags and the row keys of a `Chat`."""

import json

import pytest

from lockstep import Chat, SamplingParams
from tests.apps.commands import on, read_jsonl, run, write_jsonl
from tests.chat.support import QUESTION, family_engine, write_family
from tests.checkpoints import CHAT_TEMPLATE, EOS_ID
from tests.extras import needs

TOOLS = [{"name": "get_time"}, {"name": "get_date"}]
TEMPLATE = "{{ tools | tojson }}{{ mood }}{{ messages | map(attribute='tool_call_id', default='') | join }}"
CALLING = "--tools", json.dumps(TOOLS), "--tool-choice", "get_time", "--logit-bias", "300=-100", "--seed", 0


@pytest.fixture(scope="module")
def folder(tiny, tmp_path_factory):
    return write_family(tiny().folder, tmp_path_factory.mktemp("tools") / "model", "qwen3", TEMPLATE + CHAT_TEMPLATE)


@pytest.fixture
def prompt_of(tiny):
    return lambda row: family_engine(tiny().folder, "qwen3").decode(row["prompt_token_ids"])


def test_template_variables_and_the_start_of_a_reply(folder, prompt_of):
    flags = "--chat-template-kwargs", '{"mood": "calm"}', "--reply-start", "A ripe"
    [row] = run("generate", *on(folder), *flags, "--json", "--max-tokens", 1, "Hi").rows
    assert prompt_of(row) == "nullcalm<s>user: Hi</s>assistant: A ripe" and "message" not in row


def test_a_row_brings_its_own_settings(folder, prompt_of, tmp_path):
    rows = [
        {"messages": QUESTION, "tools": json.dumps(TOOLS[:1]), "chat_template_kwargs": {"mood": "calm"}},
        {"messages": QUESTION, "continue_final_message": True},
        {"messages": QUESTION, "tool_choice": "required"},
        {"messages": QUESTION, "tools": "[" * 100_000},
    ]
    file = write_jsonl(tmp_path / "rows.jsonl", rows)
    first, second, third, fourth = run("generate", *on(folder), "-i", file, "--max-tokens", 1).rows
    assert prompt_of(first) == '[{"name": "get_time"}]calm<s>user: Is it cold?</s>assistant:'
    assert prompt_of(second) == "null<s>user: Is it cold?"
    assert "no such function" in third["error"] and '"tools" must be a list' in fourth["error"]


@needs("chat")
@needs("constrained")
def test_calls_are_printed_and_written(folder, tmp_path):
    assert run("generate", *on(folder), *CALLING, "Hi").rows == [{"name": "get_time", "arguments": {}}]
    file = write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "Hi", "message": "mine"}])
    for resume in ([], ["--resume"]):
        assert run("generate", *on(folder), *CALLING, "-i", file, "-o", tmp_path / "out", *resume).status == 0
    [row] = read_jsonl(tmp_path / "out")
    assert (row["input_message"], row["message"]["tool_calls"][0]["function"]["name"]) == ("mine", "get_time")


@needs("chat")
@needs("constrained")
def test_reasoning_goes_to_standard_error(folder, tiny):
    bias = {300: 100.0, 301: 4.0, EOS_ID: -1.0}
    params = SamplingParams(choice=["yes"], logit_bias=bias, seed=1)
    flags = [flag for token, value in bias.items() for flag in ("--logit-bias", f"{token}={value}")]
    done = run("generate", "--parse-replies", "--choice", "yes", "--seed", 1, *flags, "Is it cold?",
               *on(family_engine(tiny().folder, "qwen3").stats()["model"]))  # fmt: skip
    message = family_engine(tiny().folder, "qwen3").generate(Chat(QUESTION), params).message
    assert done.out == "yes\n" and done.err.startswith(message["reasoning_content"] + "\n")


@needs("chat")
@needs("constrained")
def test_in_a_chat_the_line_after_a_call_is_its_result(folder, prompt_of):
    done = run("chat", *on(folder), *CALLING, "--json", "--max-tokens", 60, stdin=b"When?\nsix\n")
    called, answered = done.rows
    assert "the next line is the result of get_time" in done.err
    prompt = prompt_of(answered)
    assert called["message"]["tool_calls"][0]["id"] in prompt and prompt.endswith("tool: six</s>assistant:")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--tools", "[oops"], "--tools is not valid JSON"),
        (["--tools", "absent.json"], "absent.json"),
        (["--tools", json.dumps(TOOLS), "--tool-choice", "other"], "no such function"),
        (["--chat-template-kwargs", "[]"], "must map"),
    ],
)
def test_a_bad_flag_is_refused_before_the_model_loads(flags, cause):
    run("generate", "--model", "./absent", *flags, "Hi").refused(cause)
