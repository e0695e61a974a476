"""Tools, reasoning and the template's options in /v1/chat/completions, and /tokenize."""

import json

import pytest

from tests.extras import needs, require

require("serve")
pytest.importorskip("openai", reason="needs the openai client")

import openai
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from lockstep import InvalidValueError, SamplingParams, Tokenizer
from tests.apps.server.assistant import FUNCTION, QUESTION, THOUGHT, TOOL, call, serve_assistant
from tests.checkpoints import BOS_ID, EOS_ID

USER = {"role": "user", "content": QUESTION}
REQUEST = {"model": "org/tiny", "messages": [USER], "temperature": 0, "max_tokens": 300}
OTHER_TOOL = {"type": "function", "function": FUNCTION | {"name": "get_wind"}}
THINKS = f"<think>{THOUGHT}</think>Cold."


def ask(served, **fields):
    return served.client.chat.completions.create(**REQUEST, extra_body=fields).choices[0]


def test_parallel_calls_whole_and_streamed(assistant):
    assistant.script = f"<think>{THOUGHT}</think>Let me see.{call('Paris')}{call('Århus')}"
    request = REQUEST | {"tools": [TOOL], "n": 2}
    whole = assistant.client.chat.completions.create(**request)
    ChatCompletion.model_validate(whole.to_dict())
    with assistant.client.chat.completions.stream(**request) as events:
        chunks = [
            ChatCompletionChunk.model_validate(event.chunk.to_dict()) for event in events if event.type == "chunk"
        ]
        streamed = events.get_final_completion()
    assert len(chunks) > 8
    for choice in whole.choices + streamed.choices:
        message = choice.message
        assert (choice.finish_reason, message.reasoning_content) == ("tool_calls", THOUGHT)
        assert message.content == "Let me see."
        assert [each.function.arguments for each in message.tool_calls] == ['{"city": "Paris"}', '{"city": "Århus"}']
        assert len({each.id for each in message.tool_calls}) == 2


def test_a_call_alone_has_null_content_and_one_that_is_cut_short_is_text(assistant):
    assistant.script = call("Paris")
    assert ask(assistant, tools=[TOOL]).message.content is None
    cut = ask(assistant, tools=[TOOL], max_completion_tokens=20)
    assert (cut.finish_reason, cut.message.tool_calls) == ("length", None)
    assert cut.message.content.startswith("<tool_call>")


@pytest.mark.parametrize(
    ("fields", "content", "reasoning"),
    [
        ({}, THINKS, None),
        ({"tools": [], "reasoning_effort": "none", "parallel_tool_calls": False}, THINKS, None),
        ({"tools": [TOOL]}, "Cold.", THOUGHT),
        ({"reasoning_effort": "low"}, "Cold.", THOUGHT),
        ({"chat_template_kwargs": {"enable_thinking": True}}, "Cold.", THOUGHT),
        ({"include_reasoning": True}, "Cold.", THOUGHT),
        ({"include_reasoning": False}, "Cold.", None),
    ],
)
def test_a_reply_is_parsed_only_on_request(assistant, fields, content, reasoning):
    assistant.script = THINKS
    message = ask(assistant, **fields).message
    assert (message.content, getattr(message, "reasoning_content", None)) == (content, reasoning)
    chunks = assistant.client.chat.completions.create(**REQUEST, stream=True, extra_body=fields)
    deltas = [chunk.choices[0].delta.to_dict() for chunk in chunks]
    for key, text in {"content": content, "reasoning_content": reasoning or ""}.items():
        assert "".join(delta.get(key, "") for delta in deltas) == text


@needs("chat")
def test_the_flag_parses_every_reply(tiny, serve, tmp_path):
    with serve_assistant(serve, tiny, tmp_path, parse_replies=True) as served:
        served.script = THINKS
        assert ask(served).message.reasoning_content == THOUGHT
        assert served.client.responses.create(model="org/tiny", input=QUESTION).output_text == "Cold."
        ask(served, reasoning_effort="none")
        assert served.prompts[-1].endswith("<think></think>")


def test_without_the_parser_only_parsed_replies_are_refused(served, monkeypatch):
    def missing(_):
        raise ValueError("install the `chat` extra")

    monkeypatch.setattr(Tokenizer, "require_reply_parser", missing)
    assert ask(served, tools=[], reasoning_effort="none", max_tokens=2).finish_reason == "length"
    with pytest.raises(openai.BadRequestError, match="`chat` extra"):
        ask(served, include_reasoning=True, stream=True)


@needs("constrained")
@pytest.mark.parametrize(
    ("choice", "shown"),
    [
        ({"type": "function", "function": {"name": "get_wind"}}, 2),
        ({"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [OTHER_TOOL]}}, 1),
    ],
)
def test_tool_choice_overrules_the_model(assistant, choice, shown):
    parameters = {"type": "object", "properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]}
    wind = {"name": "get_wind", "parameters": parameters | {"additionalProperties": False}, "strict": True}
    assistant.script = call("Paris")
    tools = [TOOL, {"type": "function", "function": wind}]
    options = {"tool_choice": choice, "parallel_tool_calls": False, "reasoning_effort": "none"}
    [made] = ask(assistant, tools=tools, **options).message.tool_calls
    assert (made.function.name, json.loads(made.function.arguments)) == ("get_wind", {"city": "Oslo"})
    assert assistant.prompts[-1].count('"type": "function"') == shown


@needs("constrained")
def test_a_grammar_leaves_the_reasoning_free_only_if_the_reply_is_parsed(assistant):
    assistant.script, grammar = THINKS, {"choice": ["Cold.", "Warm."]}
    parsed = ask(assistant, structured_outputs=grammar, include_reasoning=True).message
    assert (parsed.reasoning_content, parsed.content) == (THOUGHT, "Cold.")
    assert ask(assistant, structured_outputs=grammar).message.content in grammar["choice"]


def test_what_the_template_is_given(assistant):
    def sent(arguments):
        return {"id": "a", "type": "function", "function": {"name": "f", "arguments": arguments}}

    held = {"parsed": {"a": 1}, "annotations": [{"type": "url_citation"}], "refusal": None, "audio": None}
    messages = [
        USER,
        {"role": "assistant", "content": None, "reasoning": "Hm.", "tool_calls": [sent('{"a": 1}') | {"index": 0}]},
        {"role": "tool", "tool_call_id": "a", "content": {"hour": 6}},
        {"role": "assistant", "content": "So.", "reasoning_content": "Ah.", "tool_calls": [sent("{a"), sent("")]}
        | held,
        {"role": "tool", "tool_call_id": "a", "content": [{"hour": 7}]},
        {"role": "assistant", "refusal": "No."},
    ]
    ask(assistant, messages=messages, max_tokens=1, reasoning_effort="high", chat_template_kwargs={"unit": "C"})
    chat = assistant.chats[-1]
    assert chat.chat_template_kwargs == {"reasoning_effort": "high", "enable_thinking": True, "unit": "C"}
    assert list(chat.messages) == [
        USER,
        {"role": "assistant", "content": "", "tool_calls": [sent({"a": 1})]}
        | dict.fromkeys(("reasoning", "reasoning_content", "thinking"), "Hm."),
        messages[2],
        {"role": "assistant", "content": "So.", "tool_calls": [sent("{a"), sent({})]}
        | {"reasoning": "Ah.", "reasoning_content": "Ah.", "thinking": "Ah."},
        messages[4],
        {"role": "assistant", "content": "No."},
    ]


def test_a_turn_whose_calls_the_template_leaves_out_is_put_back_as_text(assistant, tiny, serve, tmp_path):
    def prompt(served, thinks=True, **reasoning):
        called = {"id": "a", "function": {"name": "get_temperature", "arguments": '{"city": "Århus"}'}}
        turn = {"role": "assistant", "content": "So.", "tool_calls": [called], **reasoning}
        fields = {"messages": [USER, turn], "chat_template_kwargs": {"enable_thinking": thinks}}
        used = ask(served, **fields, max_tokens=1, return_token_ids=True).prompt_token_ids
        assert served.http.post("/tokenize", json=fields).json()["tokens"] == used
        return served.prompts[-1]

    assert prompt(assistant).count("Århus") == 1
    template = (
        "Call tools with <tool_call>.{% for message in messages %}|{{ '' if enable_thinking else '<think></think>' }}"
        "{{ message.content }}{% endfor %}"
    )
    with serve_assistant(serve, tiny, tmp_path, template) as served:
        turn = f"So.\n{call('Århus')}"
        assert prompt(served, reasoning="Hm.").endswith(f"|<think>\nHm.\n</think>\n{turn}")
        assert prompt(served).endswith(f"|<think>\n\n</think>\n{turn}")
        assert prompt(served, thinks=False, reasoning="Hm.").endswith(f"|<think></think>{turn}")


@pytest.mark.parametrize(
    "options",
    [
        {"tools": [TOOL]},
        {"add_generation_prompt": False},
        {"continue_final_message": True},
        {"chat_template_kwargs": {"enable_thinking": False}},
    ],
    ids=lambda options: next(iter(options)),
)
def test_a_chat_has_the_ids_of_transformers(assistant, options):
    from transformers import AutoTokenizer

    messages = [USER, {"role": "assistant", "content": "A ripe"}]
    theirs = {"add_generation_prompt": "continue_final_message" not in options} | options
    theirs |= theirs.pop("chat_template_kwargs", {})
    tokenizer = AutoTokenizer.from_pretrained(assistant.engine.stats()["model"])
    expected = tokenizer.apply_chat_template(messages, return_dict=True, **theirs)["input_ids"]
    assert (
        ask(assistant, messages=messages, max_tokens=1, return_token_ids=True, **options).prompt_token_ids == expected
    )
    assert assistant.http.post("/tokenize", json={"messages": messages} | options).json()["tokens"] == expected


def test_tokenize_and_detokenize(served):
    def post(route, **body):
        return served.http.post(route, json=body).json()

    reply = post("/tokenize", model="org/tiny", prompt="The sea", return_token_strs=True)
    ids = served.engine.encode("The sea")
    assert reply == {"count": 3, "max_model_len": 128, "tokens": ids, "token_strs": ["<s>", "The", " sea"]}
    assert post("/tokenize", prompt="The sea", add_special_tokens=False)["tokens"] == ids[1:]
    long = "The 🦉 sea " * 3000  # It is past `max_seq_len`, which is one reason to count tokens.
    assert post("/detokenize", tokens=post("/tokenize", prompt=long)["tokens"]) == {"prompt": f"<s>{long}"}
    for route, body, words in [
        ("/tokenize", {}, "either prompt or messages"),
        ("/tokenize", {"prompt": "a", "messages": [USER]}, "either prompt or messages"),
        ("/tokenize", {"prompt": "a", "model": "other"}, "no model 'other'"),
        ("/detokenize", {"tokens": [320]}, "from 0 to 319"),
        ("/detokenize", {"tokens": [-1]}, "from 0 to 319"),
    ]:
        assert words in post(route, **body)["error"]["message"]


def test_special_tokens_can_be_shown_and_can_stop(assistant):
    assistant.script = "a<s>b"
    assert ask(assistant).message.content == "ab"
    assert ask(assistant, skip_special_tokens=False).message.content == "a<s>b"
    assert ask(assistant, stop="<s>").message.content == "a"


def test_text_offsets_count_the_special_tokens_that_are_shown(served):
    body = {"prompt": "a", "max_tokens": 3, "logprobs": 0, "logit_bias": {BOS_ID: 100}, "skip_special_tokens": False}
    [choice] = served.http.post("/v1/completions", json=body).json()["choices"]
    assert (choice["text"], choice["logprobs"]["text_offset"]) == ("<s>" * 3, [0, 3, 6])


@needs("constrained")
def test_a_grammar_runs_or_is_the_clients_mistake(served):
    def complete(grammar, **fields):
        body = {"prompt": "a", "max_tokens": 100, "seed": 0, "structured_outputs": grammar} | fields
        return served.http.post("/v1/completions", json=body)

    assert complete({"grammar": 'root ::= "yes" | "no"'}).json()["choices"][0]["text"] in ("yes", "no")
    assert complete({"regex": "yes|no"}, min_tokens=6).json()["choices"][0]["text"] in ("yes", "no")
    assert complete({"regex": r"(\w{1,30}\s?){1,500}"}, logit_bias={EOS_ID: -100}).status_code in (200, 400)
    assert complete({"regex": "z{9}"}, no_repeat_ngram_size=1).status_code in (200, 400)


def test_an_argument_that_fails_while_running_is_a_400(served, monkeypatch):
    def fail(input_ids, scores):
        error = InvalidValueError("the grammar is too complex")
        error.param = "regex"
        raise error

    stream = served.engine.astream_samples
    monkeypatch.setattr(
        served.engine,
        "astream_samples",
        lambda prompt, _, n: stream(prompt, SamplingParams(logits_processors=[fail]), n),
    )
    response = served.http.post("/v1/completions", json={"prompt": "a", "structured_outputs": {"regex": "a+"}})
    assert (response.status_code, response.json()["error"]["param"]) == (400, "structured_outputs")
