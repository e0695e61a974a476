"""A grammar makes even a random model write valid calls and answers. jsonschema is the judge."""

import json

import pytest

from lockstep import Chat, InvalidValueError, SamplingParams
from tests.chat.support import (
    CALLS,
    FAMILIES,
    QUESTION,
    REASONING,
    TOOLS,
    WEATHER,
    family_engine,
    functions_of,
    message_of,
    write_family,
)
from tests.checkpoints import CHAT_TEMPLATE, EOS_ID
from tests.engine.support import forcing
from tests.extras import needs

jsonschema = pytest.importorskip("jsonschema")
pytestmark = [needs("chat"), needs("constrained")]

SMALL = {"type": "integer", "minimum": -5, "maximum": 5}
RICH = {
    "type": "object",
    "properties": {
        "word": {"type": "string", "minLength": 1, "maxLength": 3},
        "code": {"type": "string", "pattern": "^[a-c]/[0-9]$"},
        "kind": {"type": "string", "enum": ["1", "two words", "two"]},
        "price": {"type": "string", "pattern": r"^[0-9]\$", "maxLength": 2},
        "wrapped": {"allOf": [{"$ref": "#/properties/kind"}], "description": "pydantic 1 writes this."},
        "level": {"enum": [1, 2]},
        "maybe": {"anyOf": [SMALL, {"type": "null"}]},
        "mixed": {"anyOf": [{"type": "string", "enum": ["all"]}, SMALL]},
        "list": {"type": "array", "items": {"type": "string", "enum": ["a"]}},
        "in-depth": {"$ref": "#/$defs/Inner"},
    },
    "required": ["kind", "in-depth"],
    "$defs": {
        "Inner": {
            "type": "object",
            "properties": {"on": {"type": "boolean"}, "size": SMALL},
            "required": ["size"],
            "additionalProperties": False,
        }
    },
}
OPTIONAL = {"type": "object", "properties": {"a": SMALL, "b": SMALL}}
SCHEMAS = {"rich": RICH, "rich_or_not": OPTIONAL, "bare": {"type": "object", "maxProperties": 0}}
BOUNDED = [{"name": "rich", "parameters": RICH}, {"name": "rich_or_not", "parameters": OPTIONAL}, {"name": "bare"}]
STRICT = [{"type": "function", "function": tool["function"] | {"strict": True}} for tool in TOOLS]


@pytest.fixture(params=FAMILIES)
def name(request):
    return request.param


@pytest.fixture
def model(name, tiny):
    return family_engine(tiny().folder, name)


def taking(schema, key="a"):
    return {"name": "f", "parameters": {"$id": "urn:f", "type": "object", "properties": {key: schema}}}


def samples(engine, chat, count=12, **fields):
    """Tags and eos are made likely, so that free text ends. A "<think>" spelled in letters would never be closed."""
    tokenizer = engine.tokenizer
    bias = dict.fromkeys([EOS_ID, tokenizer.token_id("{"), *range(300, tokenizer.vocab_size)], 4.0)
    bias[tokenizer.token_id("h")] = -20.0
    params = SamplingParams(seed=0, max_tokens=600, logit_bias=bias, **fields)
    outs = engine.generate_batch([chat], params, n=count)
    assert not any(out.error for out in outs)
    messages = [out.message for out in outs if out.finish_reason == "stop"]
    assert len(messages) >= 3
    return messages


@pytest.mark.parametrize("tools", [BOUNDED, BOUNDED[1:2]], ids=["any", "no argument required"])
def test_a_required_call_is_valid(model, tools):
    for message in samples(model, Chat(QUESTION, tools, "required")):
        assert message["tool_calls"] and not message["content"]
        for function in functions_of(message):
            jsonschema.validate(function["arguments"], SCHEMAS[function["name"]])


@pytest.mark.parametrize("name", ["qwen3"])
def test_a_schema_that_is_a_reference_allows_no_other_arguments(model):
    tool = {"name": "f", "parameters": {"$ref": "#/$defs/Node", "$defs": {"Node": OPTIONAL}}}
    for message in samples(model, Chat(QUESTION, [tool], "required")):
        assert all(function["arguments"].keys() <= {"a", "b"} for function in functions_of(message))


def test_a_named_call_is_the_only_one(model):
    for message in samples(model, Chat(QUESTION, BOUNDED, {"type": "function", "function": {"name": "rich"}})):
        [function] = functions_of(message)
        assert function["name"] == "rich"
        jsonschema.validate(function["arguments"], RICH)


@pytest.mark.parametrize(
    "chat", [Chat(QUESTION, TOOLS, "required"), Chat(QUESTION, STRICT)], ids=["required", "strict"]
)
def test_the_grammar_allows_what_the_family_writes(model, name, chat):
    reply = FAMILIES[name].reply.removesuffix("<|call|>").replace("] [", "][").replace("\\u00e9", "é")
    if name == "lfm2":
        reply = reply.replace(f"'{CALLS[0]['arguments']['city']}'", json.dumps(CALLS[0]["arguments"]["city"]))
        reply = reply.replace("{'metric': True}", '{"metric": true}').replace("\\u00e9", "é")
    if not model.tokenizer.dialect_for(chat).reasons:
        reply = reply.partition("</think>\n\n")[2]
    message = message_of(model, chat, reply)
    assert functions_of(message) == CALLS[: FAMILIES[name].calls]
    assert message.get("reasoning_content") == (REASONING if REASONING in reply else None)


@pytest.mark.parametrize(
    ("name", "schema", "written", "value"),
    [
        ("tags as text", {"type": "string"}, '"}}</tool_call>"', "}}</tool_call>"),
        ("qwen3.5", {"type": "array"}, '["</parameter>"]', ["</parameter>"]),
        ("qwen3.5", {"enum": ["\x7f"]}, "\x7f", "\x7f"),
        ("qwen3.5", {"$ref": "#"}, '{"a": {}}', {"a": {}}),
    ],
)
def test_an_awkward_value_is_written_and_read_back(model, name, schema, written, value):
    call = f'{{"name": "f", "arguments": {{"a": {written}}}}}'
    if name == "qwen3.5":
        call = f"<function=f>\n<parameter=a>\n{written}\n</parameter>\n</function>"
    message = message_of(model, Chat(QUESTION, [taking(schema)], "required"), f"<tool_call>\n{call}\n</tool_call>")
    assert functions_of(message) == [{"name": "f", "arguments": {"a": value}}]


@pytest.mark.parametrize("name", ["gemma4"])
def test_gemma_s_strings_hold_nothing_that_its_parser_refuses(model):
    chat = Chat(QUESTION, [taking({"type": "string"})], "required")
    tokens = model.tokenizer.encode_continuation('<|tool_call>call:f{a:<|"|>\x01')
    out = model.generate(chat, forcing(model.encode(chat), tokens))
    assert out.token_ids[:-1] == tokens[:-1] and out.token_ids[-1] != tokens[-1]


@pytest.mark.parametrize("name", ["gemma4"])
def test_a_tree_of_many_branches_makes_a_small_grammar(model):
    tree = {"name": "f", "parameters": {"properties": {key: {"$ref": "#"} for key in "abcdefgh"}}}
    message = message_of(model, Chat(QUESTION, [tree], "required"), "<|tool_call>call:f{b:{a:{}}}<tool_call|>")
    assert functions_of(message) == [{"name": "f", "arguments": {"b": {"a": {}}}}]


def test_gpt_oss_may_reason_although_its_prompt_ends_as_reasoning_does(tiny, tmp_path, load):
    engine = load(write_family(tiny().folder, tmp_path / "model", "gpt-oss", "Hi<|end|><|start|>assistant"))
    reply = FAMILIES["gpt-oss"].reply.removesuffix("<|call|>").replace("\\u00e9", "é")
    message = message_of(engine, Chat(QUESTION, TOOLS, "required"), reply)
    assert (message["reasoning_content"], functions_of(message)) == (REASONING, CALLS[:1])


def test_a_strict_tool_leaves_the_answer_free(model, name):
    heading = "<|channel|>final<|message|>" * (name == "gpt-oss")
    assert message_of(model, Chat(QUESTION, STRICT), f"{heading}Yes <b>{{1}}.")["content"] == "Yes <b>{1}."


@pytest.mark.parametrize("name", ["qwen3", "tags as text", "granite"])
@pytest.mark.parametrize("chat", [Chat(QUESTION, STRICT), Chat(QUESTION, TOOLS, parallel_tool_calls=False)])
def test_a_call_after_text_is_held_to_its_schema(model, name, chat):
    opener = "<tool_call>[" if name == "granite" else "<tool_call>\n"
    start = model.tokenizer.encode_continuation(
        f"Well.\n{opener}" + '{"name": "get_weather", "arguments": {"city": "a"'
    )
    length = len(model.encode(chat))

    def begin(ids, scores):
        if ids.shape[1] - length < len(start):
            scores[0, start[ids.shape[1] - length]] += 1000
        return scores

    for message in samples(model, chat, 4, logits_processors=[begin]):
        assert message["content"] == "Well."
        assert chat.parallel_tool_calls or len(message["tool_calls"]) == 1
        jsonschema.validate(functions_of(message)[0]["arguments"], WEATHER)


def test_a_schema_binds_the_answer_and_not_the_reasoning(model, name):
    schema = {"type": "object", "properties": {"name": SMALL}, "required": ["name"], "additionalProperties": False}
    for tools in (None, BOUNDED):
        messages = samples(model, Chat(QUESTION, tools), 24, json_schema=schema)
        answers = [message["content"] for message in messages if "tool_calls" not in message]
        assert answers and (tools or len(answers) == len(messages))
        for answer in answers:
            jsonschema.validate(json.loads(answer), schema)
    if name in ("qwen3", "mistral", "gemma4", "gpt-oss"):
        assert any("reasoning_content" in message for message in messages)


@pytest.mark.parametrize(("ending", "reasons"), [("<think>\n", True), ("<think>\n\n</think>\n", False)])
def test_the_prompt_may_have_opened_or_closed_the_reasoning(tiny, tmp_path, load, ending, reasons):
    engine = load(write_family(tiny().folder, tmp_path / "model", "qwen3", f"{CHAT_TEMPLATE}{{{{ {ending!r} }}}}"))
    messages = samples(engine, Chat(QUESTION), choice=["yes", "no"])
    assert {message["content"].strip() for message in messages} <= {"yes", "no"}
    assert any("reasoning_content" in message for message in messages) == reasons
    out = engine.generate(QUESTION, SamplingParams(choice=["yes"]))  # Plain messages have a whole-output grammar.
    assert out.text == out.message["content"] == "yes"


@pytest.mark.parametrize(
    ("name", "tool", "named"),
    [
        ("qwen3", {"name": "a b"}, "only letters"),
        ("qwen3", {"name": "f", "parameters": {"type": "array"}}, 'the type "object"'),
        ("qwen3", taking({"type": "colour"}), "tools is not valid"),
        ("qwen3.5", taking({"type": "colour"}), "tools is not valid"),
        ("qwen3.5", taking(SMALL, "a>b"), "cannot write the name 'a>b'"),
        ("lfm2", taking(SMALL, "a b"), "cannot write the name 'a b'"),
        ("lfm2", {"name": "2nd"}, "cannot write the name '2nd'"),
        ("lfm2", {"name": "f", "parameters": {"properties": {f"a{n}": {"$ref": "#"} for n in range(2000)}}}, "limit"),
    ],
)
def test_a_tool_that_no_grammar_can_write_is_refused(model, tool, named):
    with pytest.raises(InvalidValueError, match=named) as caught:
        model.generate(Chat(QUESTION, [tool], "required"))
    assert caught.value.param == "tools"
