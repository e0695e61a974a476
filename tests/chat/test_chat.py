"""`Chat` as a prompt: its checks, and the limits on a template."""

import pytest

from lockstep import ArgumentError, Chat, PromptTooLongError, SamplingParams
from lockstep.text.chat import sandbox
from lockstep.text.chat.template import ChatTemplate
from tests.chat.support import QUESTION, TOOLS, write_family
from tests.checkpoints import update_json
from tests.engine.support import joined, seeded
from tests.extras import needs


def nested(depth):
    value = []
    for _ in range(depth):
        value = [value]
    return value


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"messages": []}, "empty"),
        ({"messages": [{"role": "tool", "content": nested(2000)}]}, "nested more than 128"),
        ({"messages": [{"role": "user", "content": [{"type": "text"}]}]}, "text parts"),
        ({"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]}, "input_audio"),
        ({"tools": TOOLS[0]}, "must be a list"),
        ({"tools": [Chat]}, "must be a dict or a typed function"),
        ({"tools": ["get_time"]}, r"tools\[0\] must be a dict"),
        ({"tools": [{"type": "function", "function": {}}]}, "needs a name"),
        ({"tools": [{"name": "f", "parameters": "{}"}]}, "JSON schema"),
        ({"tools": TOOLS * 2}, "2 tools are named 'get_weather'"),
        ({"tools": TOOLS * 1000}, "the limit is 1024"),
        ({"tool_choice": "required"}, "no such function"),
        ({"tool_choice": {"type": "function", "function": {"name": "f"}}}, "no such function"),
        ({"tool_choice": "get_time"}, "auto, none, required"),
        ({"continue_final_message": "thinking"}, "no text in 'thinking'"),
        ({"chat_template_kwargs": {"messages": []}}, "cannot set messages"),
        ({"chat_template_kwargs": ["enable_thinking"]}, "must map"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_field_is_named(fields, named):
    with pytest.raises(ArgumentError, match=named) as caught:
        Chat(**{"messages": QUESTION} | fields)
    assert [caught.value.param] == list(fields)


def test_a_chat_is_a_prompt_wherever_messages_are(engine):
    messages = list(QUESTION)
    chat = Chat(messages)
    messages.append({"role": "user", "content": "This comes too late."})
    out = engine.generate(chat, seeded())
    assert out == engine.generate(QUESTION, seeded()) == joined(engine.stream(chat, seeded()))
    assert out.prompt_token_ids == engine.encode(chat) == engine.tokenizer.apply_chat_template(chat)
    assert engine.score(chat, out.token_ids).logprobs == out.logprobs
    assert engine.beam_search(chat, seeded(), beams=2) == engine.beam_search(QUESTION, seeded(), beams=2)


@needs("chat")
def test_a_typed_function_needs_no_docstring():
    class Clock:
        def hour(self, zone: str, twelve: bool = False):
            pass

    def untyped(zone):
        pass

    [tool] = Chat(QUESTION, [Clock().hour]).tools
    parameters = tool["function"]["parameters"]
    assert (tool["function"]["name"], parameters["required"]) == ("hour", ["zone"])
    assert {name: each["type"] for name, each in parameters["properties"].items()} == {
        "zone": "string", "twelve": "boolean"
    }  # fmt: skip
    with pytest.raises(ValueError, match=r"tools\[0\] cannot be described.*zone"):
        Chat(QUESTION, [untyped])


def test_tools_take_their_own_template_and_warn_if_there_is_no_place_for_them(tiny, tmp_path, load, engine):
    with pytest.warns(UserWarning, match="no place for tools"):
        engine.encode(Chat(QUESTION, TOOLS))
    folder = write_family(tiny().folder, tmp_path / "model", "qwen3")
    named = [{"name": "default", "template": "plain"}, {"name": "tool_use", "template": "{{ tools | length }}"}]
    update_json(folder / "tokenizer_config.json", chat_template=named)
    render = load(folder).tokenizer.render_chat
    assert (render(Chat(QUESTION)), render(Chat(QUESTION, TOOLS))) == ("plain", "2")


@pytest.mark.parametrize(
    ("template", "named"),
    [
        ("{% for a in range(100000) %}{% for b in range(100000) %}{% endfor %}{% endfor %}", "0.05 seconds"),
        ("{% for a in range(100000) %}{% for b in range(100000) if false %}{% endfor %}{% endfor %}", "seconds"),
        ("{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}", "seconds"),
        ("{{ 'a' * 10 ** 12 }}", "longer than its limit"),
        ("{{ 10 ** (10 ** 10) }}", "longer than its limit"),
        ("{% for a in range(100) %}{{ 'a' * 100 }}{% endfor %}", "longer than its limit of 1000"),
        ("{% set n = namespace(s='a') %}{% for a in range(99) %}{% set n.s = n.s ~ n.s %}{% endfor %}", "longer"),
        ("{% set s = 'a' %}" + "{% set s = s + s %}" * 12, "longer"),
        ("{% macro f(s) %}{{ f(s ~ s) if s | length < 5000 }}{% endmacro %}{{ f('a') }}", "longer"),
        ("{{ 'a'" + " | replace('a', 'aa')" * 12 + " | length }}", "longer"),
        ("{{ 'a'" + ".replace('a', 'aa')" * 12 + " | length }}", "longer"),
    ],
)
def test_a_template_has_limits(monkeypatch, template, named):
    monkeypatch.setattr(sandbox, "MAX_SECONDS", 0.05)
    monkeypatch.setattr(sandbox, "MAX_LENGTH", 1000)
    with pytest.raises(ValueError, match=named):
        ChatTemplate(template, {}).render(Chat(QUESTION))


def test_a_template_cannot_call_the_methods_of_an_object(tmp_path):
    chat = Chat(QUESTION, chat_template_kwargs={"file": tmp_path / "file"})
    with pytest.raises(ValueError, match="touch"):
        ChatTemplate("{{ file.touch() }}", {}).render(chat)
    assert not (tmp_path / "file").exists()


def test_a_huge_chat_costs_what_a_string_does(engine, monkeypatch):
    messages, lengths = [{"role": "user", "content": "green tea " * 100}] * 400, []
    expected = engine.tokenizer.encode_chat(messages[:1])[-20:]
    encode = engine.tokenizer.encode
    monkeypatch.setattr(
        engine.tokenizer, "encode", lambda text, **rest: lengths.append(len(text)) or encode(text, **rest)
    )
    assert engine.prompt_token_ids(messages, SamplingParams(truncate_prompt_tokens=20)) == expected
    with pytest.raises(PromptTooLongError):
        engine.generate(messages)
    assert lengths == [128 * 129]


@pytest.mark.parametrize(
    ("teaching", "written"),
    [
        ("<tool_call>", 'So.\n<tool_call>\n{"name": "f", "arguments": {"a": "é"}}\n</tool_call>'),
        ("<|tool_call|><think>", '<think>\nHm.\n</think>\nSo.\n<|tool_call|>[{"name": "f", "arguments": {"a": "é"}}]'),
    ],
)
def test_calls_that_a_template_leaves_out_are_restored_on_request(teaching, written):
    template = ChatTemplate(f"{{# {teaching} #}}{{{{ messages[-1].content }}}}", {})
    call = {"type": "function", "function": {"name": "f", "arguments": {"a": "é"}}}
    messages = [*QUESTION, {"role": "assistant", "content": "So.", "reasoning_content": "Hm.", "tool_calls": [call]}]
    assert template.render(Chat(messages, restore_calls=True)) == written
    with pytest.warns(UserWarning, match="restore_calls"):
        assert template.render(Chat(messages)) == "So."
