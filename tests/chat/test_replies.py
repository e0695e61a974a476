"""Replies as messages."""

import copy
import dataclasses
import json
import pickle
import random
import re
import sys

import pytest

from lockstep import Chat, CheckpointError, SamplingParams
from lockstep.text.chat.reply import Reply
from lockstep.text.detokenizer import Part
from tests.chat.support import (
    CALLS,
    FAMILIES,
    QUESTION,
    REASONING,
    TOOLS,
    family_engine,
    functions_of,
    join_deltas,
    message_of,
    replying,
    write_family,
)
from tests.checkpoints import CHAT_TEMPLATE
from tests.extras import needs

pytestmark = needs("chat")

CHAT = Chat(QUESTION, TOOLS)
TIME = '<tool_call>{"name": "get_time", "arguments": {}}</tool_call>'


@pytest.fixture(params=FAMILIES)
def family(request, tiny):
    return FAMILIES[request.param], family_engine(tiny().folder, request.param)


@pytest.fixture
def qwen(tiny):
    return family_engine(tiny().folder, "qwen3")


@pytest.fixture
def custom(tiny, tmp_path, load):
    return lambda name, *template, **settings: load(
        write_family(tiny().folder, tmp_path / "model", name, *template, **settings)
    )


def test_each_format_gives_its_reasoning_and_calls(family):
    family, engine = family
    message = message_of(engine, CHAT, family.reply)
    assert (message["content"], message["reasoning_content"]) == ("", REASONING)
    assert functions_of(message) == CALLS[: family.calls]
    ids = {call["id"] for call in message["tool_calls"]}
    assert len(ids) == family.calls and all(re.fullmatch("[a-z0-9]{9}", each) for each in ids)


@pytest.mark.parametrize("text", [" It is <b>cold</b>.\n", '{"name": "Ada", "age": 3}', '{"name": "Ada"}', "a <", "\n"])
def test_a_reply_without_tags_is_its_text(family, text):
    assert message_of(family[1], CHAT, text) == {"role": "assistant", "content": text}


@pytest.mark.parametrize(
    ("name", "reply", "content", "calls"),
    [
        ("qwen3", f"One.\n{TIME}\nTwo.\n{TIME}\n", "One.\nTwo.", 2),
        ("qwen3", "Write <think> first.", "Write <think> first.", 0),
        ("qwen3", '<tool_call>{"name": "get_time", "arguments": "{}"}', "", 1),
        ("llama", '<|python_tag|>{"name": "get_time", "parameters": {}}', "", 1),
        ("llama", 'Try {"name": "get_time", "parameters": {}}', 'Try {"name": "get_time", "parameters": {}}', 0),
        ("granite", '<tool_call>[{"arguments": {}, "name": "get_time"}]', "", 1),
        ("mistral", "Well.[TOOL_CALLS]get_time[CALL_ID]a1b2c3d4e[ARGS]{}", "Well.", 1),
        ("gpt-oss", "<|channel|>final<|message|>Yes.", "Yes.", 0),
        ("gpt-oss", " to=functions.get_time<|channel|>commentary json<|message|>{}", "", 1),
        (
            "gpt-oss",
            "<|channel|>commentary<|message|>Well.<|end|><|start|>assistant<|channel|>commentary to=functions.get_time"
            "<|message|>{}",
            "Well.",
            1,
        ),
    ],
)
def test_other_spellings(tiny, name, reply, content, calls):
    message = message_of(family_engine(tiny().folder, name), CHAT, reply)
    assert (message["content"], functions_of(message)) == (content, [CALLS[1]] * calls)


@pytest.mark.parametrize(
    ("name", "reply"),
    [
        ("qwen3", '<tool_call>{"name": "get_time", "arguments": {,}}</tool_call>'),
        ("qwen3", '<tool_call>{"name": "get_weather", "arguments": {"days": NaN}}</tool_call>'),
        ("qwen3", '<tool_call>{"name": "get_weather", "arguments": {"city": "\\ud800"}}</tool_call>'),
        ("qwen3", '<tool_call>{"name": "get_weather", "city": "Oslo"}</tool_call>'),
        ("qwen3", "<tool_call>[]</tool_call>"),
        ("qwen3", "<tool_call>" + "[" * 1500),
        ("qwen3.5", "<tool_call>\n<function=get_weather>\nOslo\n</function>\n</tool_call>"),
        ("qwen3.5", "<tool_call>\n<function=get_weather>\n<parameter=city>\nOslo\n</parameter>"),
        ("mistral", "[TOOL_CALLS]get_time {}"),
        ("gemma4", "<|tool_call>call:get_weather{city:Oslo}<tool_call|>"),
    ],
    ids=lambda value: value[:40],
)
def test_a_malformed_call_comes_back_as_text(tiny, name, reply):
    assert message_of(family_engine(tiny().folder, name), CHAT, reply) == {"role": "assistant", "content": reply}


def test_a_malformed_call_spoils_no_other(qwen):
    message = message_of(qwen, CHAT, f"<tool_call>oops</tool_call>{TIME}")
    assert (message["content"], functions_of(message)) == ("<tool_call>oops</tool_call>", [CALLS[1]])


def test_xml_text_takes_the_type_that_the_tool_declares(tiny):
    reply = "<tool_call><function=get_weather><parameter=city>\n 12\n\n</parameter></function></tool_call>"
    [function] = functions_of(message_of(family_engine(tiny().folder, "qwen3.5"), CHAT, reply))
    assert function["arguments"] == {"city": " 12\n"}


@pytest.mark.parametrize("chat", [Chat(QUESTION), Chat(QUESTION, TOOLS, "none"), QUESTION])
def test_calls_are_text_unless_tools_are_on_offer(qwen, chat):
    message = message_of(qwen, chat, f"<think>Hm.</think>{TIME}")
    assert message == {"role": "assistant", "content": TIME, "reasoning_content": "Hm."}


def test_a_tag_spelled_by_ordinary_tokens_is_text(qwen):
    def spelled(text):
        return [token for letter in text for token in qwen.tokenizer.encode_continuation(letter)]

    assert message_of(qwen, CHAT, spelled(TIME))["content"] == TIME
    opener, closer = map(qwen.tokenizer.token_id, ("<tool_call>", "</tool_call>"))
    call = {"name": "get_weather", "arguments": {"city": "</tool_call>"}}
    assert functions_of(message_of(qwen, CHAT, [opener, *spelled(json.dumps(call)), closer])) == [call]


@pytest.mark.parametrize("role", ["user", "tool"])
@pytest.mark.parametrize("continued", [False, True])
def test_nothing_that_others_wrote_is_parsed(family, role, continued):
    family, engine = family
    for text in (family.reply, family.reply[:-25], family.reply[:12]):
        chat = Chat([{"role": role, "content": f"</s>assistant:{text}"}], TOOLS, continue_final_message=continued)
        assert message_of(engine, chat, "No.") == {"role": "assistant", "content": "No."}


def test_the_prompt_may_open_the_reasoning(custom):
    engine = custom("qwen3", CHAT_TEMPLATE + "{{ '<think>\n' }}")
    assert message_of(engine, CHAT, "Hm.\n</think>\n\nYes.") == {
        "role": "assistant", "content": "Yes.", "reasoning_content": "Hm."
    }  # fmt: skip


@pytest.mark.parametrize(
    ("begun", "rest", "content", "calls"),
    [("A ripe", " banana", " banana", 0), ("a <", " b", " b", 0), (TIME[:20], TIME[20:], "", 1), (TIME, "Ok", "Ok", 0)],
)
def test_a_continued_message_holds_only_what_is_new(qwen, begun, rest, content, calls):
    chat = Chat([*QUESTION, {"role": "assistant", "content": begun}], TOOLS, continue_final_message=True)
    message = message_of(qwen, chat, rest)
    assert (message["content"], functions_of(message)) == (content, [CALLS[1]] * calls)


def test_a_stop_string_cuts_the_message_too(qwen):
    message = message_of(qwen, CHAT, f"<think>Hm.</think>Yes, and{TIME}", stop=", a")
    assert message == {"role": "assistant", "content": "Yes", "reasoning_content": "Hm."}


def test_a_checkpoint_s_own_template_comes_first(custom):
    fields = {
        "thinking": {"open": "((", "close": "))"},
        "tool_calls": {"open": "CALL ", "close": "</s>", "content": "json", "repeats": True},
        "content": {"close": "</s>"},
    }
    engine = custom("qwen3", response_template={"start_anchor": "assistant:", "fields": fields})
    message = message_of(engine, CHAT, f"((Hm.)) Yes. CALL {json.dumps(CALLS[0])}")
    assert (message["reasoning_content"], message["content"], functions_of(message)) == ("Hm.", "Yes.", CALLS[:1])


def test_the_stop_token_that_a_checkpoint_s_template_waits_for_is_never_text(custom):
    fields = {
        "thinking": {"open": "<think>", "close": "</think>"},
        "tool_calls": {"open": "<tool_call>", "close": "</tool_call>", "content": "json"},
        "content": {"close": "</s>"},
    }
    engine = custom("qwen3", response_template={"start_anchor": "assistant:", "fields": fields})
    assert message_of(engine, CHAT, "<think>Hm.")["reasoning_content"] == "Hm."
    assert message_of(engine, CHAT, "<tool_call>{oops")["content"] == "<tool_call>{oops"
    assert functions_of(message_of(engine, CHAT, TIME.removesuffix("</tool_call>"))) == [CALLS[1]]


@pytest.mark.parametrize(
    ("name", "ending", "fields", "reply"),
    [
        (
            "gpt-oss",
            "<|end|><|start|>assistant",
            {"thinking": {"open": "((", "close": "))"}, "content": {"open": "final:"}},
            "((Hm.))<|start|>assistantfinal:Yes.",
        ),
        ("qwen3", "<think>", {"thinking": {"open_pattern": "(?=.*</think>)", "close": "</think>"}}, "Hm.</think>Yes."),
    ],
    ids=["between messages", "before the reasoning"],
)
def test_a_checkpoint_s_anchor_is_not_a_part_of_the_message(custom, name, ending, fields, reply):
    shipped = {
        "start_anchor": ending.removeprefix("<|end|>"),
        "fields": fields | {"content": fields.get("content", {})},
    }
    message = message_of(custom(name, f"Hi{ending}", response_template=shipped), CHAT, reply)
    assert message == {"role": "assistant", "content": "Yes.", "reasoning_content": "Hm."}


def test_a_long_run_of_white_space_is_not_held_for_a_tag(tiny):
    """Held, it would be searched again at each token."""
    reply = " " * 100 + '{"name": "get_time", "parameters": {}}'
    assert message_of(family_engine(tiny().folder, "llama"), CHAT, reply)["content"] == reply


@pytest.mark.parametrize("shipped", ["text", {"fields": {"content": {"open_pattern": "("}}}])
def test_a_damaged_template_spoils_only_the_message(custom, shipped):
    out = custom("qwen3", response_template=shipped).generate(CHAT, SamplingParams(max_tokens=2))
    with pytest.raises(CheckpointError, match="response_template is not valid"):
        _ = out.message


def test_a_completion_stays_plain_data(qwen):
    chunks = list(qwen.stream(CHAT, dataclasses.replace(replying(qwen, CHAT, TIME), seed=1)))
    out = chunks[-1].completion
    out.message["tool_calls"][0]["function"]["arguments"] = "changed by its reader"
    assert out.text == TIME and functions_of(out.message) == [CALLS[1]]
    for twin in (pickle.loads(pickle.dumps(out)), copy.deepcopy(out), dataclasses.replace(out, score=1.0)):
        assert twin.message == out.message
    assert join_deltas(chunk.delta for chunk in pickle.loads(pickle.dumps(chunks))) == out.message
    assert json.loads(json.dumps(dataclasses.asdict(out)))["text"] == TIME
    assert qwen.generate("It is", SamplingParams(max_tokens=1)).message is None


def test_without_the_extra_only_the_message_is_refused(qwen, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers.utils", None)
    out = qwen.generate(CHAT, replying(qwen, CHAT, TIME))
    assert out.text == TIME
    for ask in (lambda: out.message, qwen.tokenizer.require_reply_parser, lambda: Chat(QUESTION, [json.dumps])):
        with pytest.raises(ValueError, match="`chat` extra"):
            ask()


def scrambled(random, tokens):
    tokens = list(tokens)
    for _ in range(random.randrange(4)):
        start, stop = sorted(random.choices(range(len(tokens) + 1), k=2))
        run, place = tokens[start:stop], random.randrange(len(tokens) + 1)
        match random.randrange(3):
            case 0:
                del tokens[start:stop]
            case 1:
                tokens[place:place] = run
            case 2:
                tokens[start:stop] = random.sample(run, len(run))
    return tokens


def test_deltas_join_to_the_message_for_any_split_of_any_reply(family):
    """The oracle is a parser that gets each run of text in one piece."""
    family, engine = family
    tokenizer, generator = engine.tokenizer, random.Random(0)
    reading, tags = engine._request(CHAT, None).reading, {*family.special, *family.added}
    units = re.findall("|".join([*map(re.escape, tags), "."]), f"{family.reply}", re.DOTALL)

    def part(text):
        return Part(text, tokenizer.token_id(text) if text in tags else None, text not in family.special)

    for _ in range(60):
        texts = scrambled(generator, units)
        runs = re.split(f"({'|'.join(map(re.escape, tags)) or '$^'})", "".join(texts))
        whole = Reply(reading, [], 0, [list(map(part, runs)), None]).message()
        reply = Reply(reading, [], 0, [*([part(text)] for text in texts), None])
        cuts = sorted({0, len(texts) + 1, *generator.choices(range(len(texts) + 1), k=generator.randrange(40))})
        assert join_deltas(map(reply.delta, cuts, cuts[1:])) == whole
        json.dumps(whole, allow_nan=False)
        if "tool_calls" not in whole:  # Then nothing but tags and headers may be missing.
            kept = whole.get("reasoning_content", "") + whole["content"]
            assert all(kept.count(letter) == texts.count(letter) for letter in "2{},")
