"""What a chat's template is given on the server, and what a slow one costs the other requests."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.extras import require

require("serve")
pytest.importorskip("openai", reason="needs the openai client")

from lockstep.text.chat import sandbox

CHAT = {"messages": [{"role": "user", "content": "What time is it?"}], "max_tokens": 1}
TEXT = {"prompt": "The sea is", "max_tokens": 1}
ENDLESS = "{% for a in range(100000) %}{% for b in range(100000) %}{% endfor %}{% endfor %}"


@pytest.fixture
def endless(tiny, tmp_path, monkeypatch):
    """A checkpoint whose template runs until its time is up."""
    monkeypatch.setattr(sandbox, "MAX_SECONDS", 0.1)
    folder = shutil.copytree(tiny().folder, tmp_path / "model")
    (folder / "chat_template.jinja").write_text(ENDLESS)
    return folder


def hold_templates(monkeypatch):
    """The first event is set when a template is about to run. It then waits for the second."""
    run, reached, resume = sandbox.run, threading.Event(), threading.Event()

    def held(*arguments):
        reached.set()
        assert resume.wait(30)
        return run(*arguments)

    monkeypatch.setattr(sandbox, "run", held)
    return reached, resume


def test_a_tools_result_as_data_has_the_ids_of_transformers(served, tiny):
    from transformers import AutoTokenizer

    messages = [*CHAT["messages"], {"role": "tool", "tool_call_id": "a", "content": {"hour": 6}}]
    tokenizer = AutoTokenizer.from_pretrained(tiny().folder)
    expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True)["input_ids"]
    reply = served.http.post("/v1/chat/completions", json=CHAT | {"messages": messages, "return_token_ids": True})
    assert reply.json()["choices"][0]["prompt_token_ids"] == served.engine.encode(messages) == expected


def test_an_endless_template_is_a_400_and_gives_its_place_back(serve, endless):
    with serve(endless, max_batch=1, max_queue=0) as served:
        reply = served.http.post("/v1/chat/completions", json=CHAT)
        assert reply.status_code == 400 and "0.1 seconds" in reply.json()["error"]["message"]
        served.wait_for("admitted", 0)
        assert served.http.post("/v1/completions", json=TEXT).status_code == 200


def test_an_endless_template_does_not_keep_the_server_from_ending(serve, endless, monkeypatch):
    reached, resume = hold_templates(monkeypatch)
    with ThreadPoolExecutor() as threads, serve(endless) as served:  # Leaving it waits for the server's thread.
        waiting = threads.submit(served.http.post, "/v1/chat/completions", json=CHAT)
        assert reached.wait(30)
        served.server.should_exit = True  # SIGTERM does this.
        resume.set()
        assert waiting.result().status_code == 400


@pytest.mark.parametrize("route", ["/v1/chat/completions", "/tokenize"])
def test_other_requests_go_on_while_a_chat_is_rendered(served, monkeypatch, route):
    reached, resume = hold_templates(monkeypatch)
    body = {"messages": CHAT["messages"]} if route == "/tokenize" else CHAT
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(served.http.post, route, json=body)
        assert reached.wait(30)
        replies = [served.http.get("/health"), served.http.post("/v1/completions", json=TEXT)]
        was_waiting = not waiting.done()
        resume.set()
        assert was_waiting and [reply.status_code for reply in (*replies, waiting.result())] == [200] * 3
