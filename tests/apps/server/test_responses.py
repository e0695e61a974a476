"""/v1/responses, against the `openai` package's types and against the chat that each request stands for."""

import itertools
import json
import re

import pytest

from tests.extras import needs, require

require("serve")
pytest.importorskip("openai", reason="needs the openai client")

import openai
import pydantic
from openai.types.responses import Response, ResponseStreamEvent

from tests.apps.server.assistant import FLAT_TOOL, QUESTION, THOUGHT, TOOL, call

REQUEST = {"model": "org/tiny", "input": QUESTION}
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


def stream(served, **fields):
    """The events of a reply, each checked against its type, its name and its number."""
    text = served.http.post("/v1/responses", json=REQUEST | fields | {"stream": True}).text
    named = [re.fullmatch("event: (.*)\ndata: (.*)", block).groups() for block in text.strip().split("\n\n")]
    events = [EVENT.validate_json(data) for _, data in named]
    assert [(event.sequence_number, event.type) for event in events] == list(enumerate(name for name, _ in named))
    return events


def without_ids(response):
    return [item.model_dump(exclude={"id", "call_id"}) for item in response.output]


def test_events_come_in_order_and_join_to_the_whole_response(assistant):
    assistant.script = f"<think>{THOUGHT}</think>Let me see.{call('Paris')}{call('Oslo')}"
    fields = {"tools": [FLAT_TOOL], "top_logprobs": 2, "metadata": {"team": "a"}}
    whole = Response.model_validate(assistant.http.post("/v1/responses", json=REQUEST | fields).json())
    events = stream(assistant, **fields)

    def item(*inner):
        return ["output_item.added", *inner, "output_item.done"]

    def passage(kind):
        return item("content_part.added", f"{kind}.delta", f"{kind}.done", "content_part.done")

    calls = item("function_call_arguments.delta", "function_call_arguments.done") * 2
    kinds = [kind.removeprefix("response.") for kind, _ in itertools.groupby(event.type for event in events)]
    assert kinds == ["created", "in_progress", *passage("reasoning_text"), *passage("output_text"), *calls, "completed"]

    final, texts = events[-1].response, [THOUGHT, "Let me see.", '{"city": "Paris"}', '{"city": "Oslo"}']
    assert without_ids(final) == without_ids(whole)
    assert [event.item for event in events if event.type == "response.output_item.done"] == final.output
    for index, (done, text) in enumerate(zip(final.output, texts, strict=True)):
        deltas = [event for event in events if event.type.endswith(".delta") and event.output_index == index]
        assert ("".join(event.delta for event in deltas), {event.item_id for event in deltas}) == (text, {done.id})
        assert text == (done.arguments if done.type == "function_call" else done.content[0].text)
    assert (whole.status, whole.metadata, whole.tools[0].name) == ("completed", {"team": "a"}, "get_temperature")
    assert len(whole.output[1].content[0].logprobs) == whole.usage.output_tokens
    assert 0 < whole.usage.output_tokens_details.reasoning_tokens <= len(THOUGHT)
    assert final.usage.input_tokens_details.cached_tokens == final.usage.input_tokens - 1


def test_a_response_is_the_chat_completion_of_the_same_seed(served):
    messages = [{"role": "system", "content": "Be cold."}, {"role": "user", "content": QUESTION}]
    settings = {"temperature": 0.7, "top_p": 0.9, "extra_body": {"seed": 4, "ignore_eos": True}}
    chat = served.client.chat.completions.create(model="org/tiny", messages=messages, max_tokens=9, **settings)
    response = served.client.responses.create(**REQUEST, instructions="Be cold.", max_output_tokens=9, **settings)
    assert (response.output_text, response.usage.total_tokens) == (
        chat.choices[0].message.content,
        chat.usage.total_tokens,
    )
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert stream(served, max_output_tokens=2, ignore_eos=True)[-1].type == "response.incomplete"


def test_items_become_the_messages_of_a_chat(assistant):
    def text(kind, words):
        return [{"type": kind, "text": words}]

    def called(city):
        return {"name": "get_temperature", "arguments": json.dumps({"city": city})}

    items = [
        {"role": "developer", "content": text("input_text", "Be kind.")},
        {"type": "message", "role": "user", "content": QUESTION},
        {"type": "reasoning", "id": "rs_0", "summary": [], "encrypted_content": "..."},
        {"type": "reasoning", "id": "rs_1", "summary": [], "content": text("reasoning_text", "Hm.")},
        {"type": "function_call", "call_id": "a", "status": "completed", **called("Paris")},
        {"role": "assistant", "id": "msg_1", "content": text("output_text", "Wait.")},
        {"type": "function_call", "call_id": "b", **called("Oslo")},
        {"type": "function_call_output", "call_id": "a", "output": "23"},
        {"type": "function_call_output", "call_id": "b", "output": text("input_text", "5")},
        {"role": "assistant", "content": "Mild."},
        {"role": "assistant", "content": "And cold."},
    ]
    calls = [{"id": "a", "function": called("Paris")}, {"id": "b", "function": called("Oslo")}]
    messages = [
        {"role": "system", "content": "Be brief.\n\nBe kind."},
        {"role": "user", "content": QUESTION},
        {"role": "assistant", "reasoning_content": "Hm.", "content": text("text", "Wait."), "tool_calls": calls},
        {"role": "tool", "tool_call_id": "a", "content": "23"},
        {"role": "tool", "tool_call_id": "b", "content": text("text", "5")},
        *items[-2:],
    ]
    client = assistant.client
    client.responses.create(input=items, instructions="Be brief.", tools=[FLAT_TOOL], max_output_tokens=1)
    client.chat.completions.create(model="org/tiny", messages=messages, tools=[TOOL], max_tokens=1)
    assert assistant.chats[-2] == assistant.chats[-1]


def test_an_empty_answer_is_a_message(assistant):
    assistant.script = ""
    assert [item.content[0].text for item in stream(assistant)[-1].response.output] == [""]


@needs("constrained")
def test_a_format_and_a_named_function(assistant):
    class Water(pydantic.BaseModel):
        cold: bool

    assistant.script = f'<think>{THOUGHT}</think>{{"cold": true}}'
    response = assistant.client.responses.parse(**REQUEST, text_format=Water, reasoning={"effort": "low"})
    assert (response.output[0].content[0].text, response.output_parsed) == (THOUGHT, Water(cold=True))
    assert assistant.client.responses.parse(**REQUEST, text_format=Water).output_parsed  # The grammar forbids <think>.

    choice = {"type": "function", "name": "Water"}
    fields = {"tools": [openai.pydantic_function_tool(Water)], "tool_choice": choice, "parallel_tool_calls": False}
    response = assistant.client.responses.parse(**REQUEST, **fields, reasoning={"effort": "none"})
    assert isinstance(response.output[-1].parsed_arguments, Water)
    assert response.tool_choice.name == "Water"


def test_a_failure_ends_the_stream(tiny, serve):
    import torch

    with serve(tiny().folder) as served:
        served.engine.update_weights({"model.norm.weight": torch.full((64,), 3e38)})  # The logits overflow.
        *_, error, failed = stream(served)
        assert (error.type, failed.response.status, failed.response.error.code) == ("error", "failed", "server_error")
        with pytest.raises(openai.APIError, match="NaN"):
            list(served.client.responses.create(**REQUEST, stream=True))


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "stores nothing"),
        ({"conversation": "conv_1"}, "conversation", "stores nothing"),
        ({"background": True}, "background", "stores nothing"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "input", "item_reference items"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input", "input_image content"),
        ({"input": [{"type": "function_call", "name": "f", "arguments": ""}]}, "input[0].call_id", "required"),
        ({"input": [3]}, "input[0]", "JSON object"),
        ({"input": []}, "input", "at least 1"),
        ({"input": "a" * 200}, "input", "max_seq_len"),
        ({"tools": [{"type": "web_search"}]}, "tools", "web_search tools"),
        ({"tools": [{"type": "function"}]}, "tools[0].name", "required"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format", "needs schema"),
        ({"truncation": "auto"}, "truncation", "does not support"),
        ({"max_tokens": 5}, "max_tokens", "unknown"),
    ],
)
def test_mistakes_are_named(served, fields, param, words):
    response = served.http.post("/v1/responses", json=REQUEST | fields)
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (400, param)
    assert words in error["message"]


def test_a_number_that_could_not_be_repeated_is_refused(served):
    assert served.http.post("/v1/responses", content='{"input": "a", "metadata": {"a": 1e999}}').status_code == 400


def test_labels_are_ignored(served):
    request = REQUEST | {"max_output_tokens": 4, "temperature": 0}
    labels = {"store": True, "service_tier": "flex", "include": ["reasoning.encrypted_content"], "background": False}
    labels |= {"text": {"verbosity": "low"}, "truncation": "disabled", "user": "ada", "prompt_cache_retention": "24h"}
    assert without_ids(served.client.responses.create(**request, **labels)) == without_ids(
        served.client.responses.create(**request)
    )
