"""Three clients, used as their manuals show, call a tool and use its result. The model is forced, or a real one."""

import asyncio
import json
import os
import socket
from contextlib import contextmanager
from functools import partial
from itertools import product

import pytest

from tests.extras import require

require("serve")
require("chat")
pytest.importorskip("openai", reason="needs the openai client")

from tests.apps.server.assistant import FLAT_TOOL, QUESTION, TOOL

MODEL = "org/tiny"  # The test server has this name whatever it loads.


@contextmanager
def only_server(served, monkeypatch):
    """The clients find it by the usual variables. No tracing or proxy is set, and any other address is a failure."""
    strays = []
    for name in list(os.environ):
        if name.upper().endswith("_PROXY") or name.startswith(("OPENAI_", "LANGSMITH_", "LANGCHAIN_", "OTEL_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("OPENAI_BASE_URL", served.url)
    monkeypatch.setenv("OPENAI_API_KEY", "none")

    def only_ours(function, address_of):
        def checked(*arguments, **keywords):
            if (address := tuple(address_of(arguments))) != served.address:
                strays.append(address)
                raise OSError(f"{address} is not the test's server")
            return function(*arguments, **keywords)

        return checked

    monkeypatch.setattr(socket, "getaddrinfo", only_ours(socket.getaddrinfo, lambda arguments: arguments[:2]))
    monkeypatch.setattr(socket.socket, "connect", only_ours(socket.socket.connect, lambda arguments: arguments[1]))
    yield
    assert not strays


def get_temperature(city: str) -> str:
    """The current temperature in a city."""
    return {"Paris": "23 degrees Celsius"}[city]


def check(answer, reasoning, thinks):
    print(f"reasoning: {reasoning!r}\nanswer: {answer!r}")
    assert "23" in answer and "think>" not in answer and "tool_call" not in answer
    assert bool(reasoning) == thinks


def openai_chat(server, thinks, stream):
    completions, messages = server.client.with_options(timeout=600).chat.completions, []
    request = {"model": MODEL, "messages": messages, "tools": [TOOL], "temperature": 0}
    request["extra_body"] = {"chat_template_kwargs": {"enable_thinking": thinks}}

    def ask(message):
        messages.append(message)
        if not stream:
            return completions.create(**request).choices[0]
        with completions.stream(**request) as events:
            return events.get_final_completion().choices[0]

    first = ask({"role": "user", "content": QUESTION})
    [call] = first.message.tool_calls
    messages.append(first.message)
    result = get_temperature(**json.loads(call.function.arguments))
    second = ask({"role": "tool", "tool_call_id": call.id, "content": result})
    assert (first.finish_reason, second.finish_reason) == ("tool_calls", "stop")
    check(second.message.content, getattr(first.message, "reasoning_content", None), thinks)


def openai_responses(server, thinks, stream):
    responses, items = server.client.with_options(timeout=600).responses, []
    request = {"model": MODEL, "input": items, "tools": [FLAT_TOOL], "temperature": 0}
    request["reasoning"] = {"effort": "medium" if thinks else "none"}

    def ask(item):
        items.append(item)
        if not stream:
            return responses.create(**request)
        with responses.stream(**request) as events:
            return events.get_final_response()

    first = ask({"role": "user", "content": QUESTION})
    [call] = [item for item in first.output if item.type == "function_call"]
    items += first.output
    result = get_temperature(**json.loads(call.arguments))
    second = ask({"type": "function_call_output", "call_id": call.call_id, "output": result})
    check(second.output_text, [item.content[0].text for item in first.output if item.type == "reasoning"], thinks)


def langchain(server, thinks, stream, responses=False):
    langchain_openai = pytest.importorskip("langchain_openai")
    from langchain_core.tools import tool

    thermometer, effort = tool(get_temperature), "medium" if thinks else "none"
    model = langchain_openai.ChatOpenAI(
        model=MODEL, temperature=0, reasoning_effort=effort, streaming=stream, use_responses_api=responses
    ).bind_tools([thermometer])
    first = model.invoke(messages := [("user", QUESTION)])
    [call] = first.tool_calls
    second = model.invoke([*messages, first, thermometer.invoke(call)])
    if responses:
        check(second.text, [block for block in first.content if block["type"] == "reasoning"], thinks)
    else:  # It drops `reasoning_content`, so there is no reasoning to see.
        check(second.text, None, thinks=False)


def pydantic_agent(server, thinks, stream, prefix="openai"):
    """With its default prefix, it uses /v1/responses."""
    require("constrained")  # Its tools are strict.
    pydantic_ai = pytest.importorskip("pydantic_ai")
    settings = {"temperature": 0} | ({} if thinks else {"openai_reasoning_effort": "none"})
    agent = pydantic_ai.Agent(f"{prefix}:{MODEL}", tools=[get_temperature], model_settings=settings)

    async def watch(_, events):
        async for _ in events:
            pass

    async def run():
        async with agent:
            return await agent.run(QUESTION, event_stream_handler=watch if stream else None)

    result = asyncio.run(run())
    parts = [part for message in result.all_messages() for part in message.parts]
    results = {part.content for part in parts if part.part_kind == "tool-return"}  # A real model may ask twice.
    assert results == {get_temperature("Paris")}
    check(result.output, [part for part in parts if part.part_kind == "thinking"], thinks)


CLIENTS = {
    "openai-chat": openai_chat,
    "openai-responses": openai_responses,
    "langchain": langchain,
    "langchain-responses": partial(langchain, responses=True),
    "pydantic-ai": pydantic_agent,
    "pydantic-ai-chat": partial(pydantic_agent, prefix="openai-chat"),
}
each_mode = pytest.mark.parametrize("thinks", [False, True], ids=["direct", "thinking"])


@each_mode
@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("client", CLIENTS)
def test_a_forced_model(assistant, monkeypatch, client, stream, thinks):
    with only_server(assistant, monkeypatch):
        CLIENTS[client](assistant, thinks, stream)


@pytest.fixture(scope="module")
def smollm3(serve):
    load = {"weights": "int8", "device": "cpu", "max_seq_len": 2048}
    with serve("HuggingFaceTB/SmolLM3-3B", max_batch=1, load=load) as served:
        yield served


@pytest.mark.large
@pytest.mark.hub
@pytest.mark.parametrize(
    ("client", "stream"),
    [*product(["openai-chat", "openai-responses"], [False, True]), ("langchain", False), ("pydantic-ai", False)],
)
@each_mode
def test_smollm3(smollm3, monkeypatch, client, stream, thinks):
    with only_server(smollm3, monkeypatch):
        CLIENTS[client](smollm3, thinks, stream)
