"""Keys, limits, disconnects, failures and shutting down."""

import json
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.extras import require

require("serve")
pytest.importorskip("openai", reason="needs the openai client")

import httpx
import openai

import lockstep.apps
from lockstep import SamplingParams
from lockstep.apps.cli import main
from lockstep.apps.server import bind
from lockstep.apps.server.queries import ChatQuery
from lockstep.engine.cache.sequence import Sequence

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The client says so of /v1/completions.

REQUEST = {"model": "org/tiny", "prompt": "The sea is", "max_tokens": 5, "seed": 1}


@pytest.fixture(scope="module")
def strict(tiny, serve):
    with serve(tiny().folder, max_batch=1, max_queue=1, max_body_bytes=1000, api_key="s3cret") as served:
        yield served


def test_the_key_guards_all_but_health(strict):
    with pytest.raises(openai.AuthenticationError) as caught:
        strict.client.with_options(api_key="s3cre").completions.create(**REQUEST)
    assert caught.value.code == "invalid_api_key"
    for header in (b"", b"s3cret", b"Basic s3cret", "Bearer é".encode()):
        statuses = [
            strict.http.get(path, headers={"Authorization": header}).status_code
            for path in ("/v1/models", "/metrics", "/health")
        ]
        assert statuses == [401, 401, 200]


@pytest.mark.parametrize("chunked", [False, True])
def test_the_size_of_a_body(strict, chunked):
    for size, status in [(1000, 200), (1001, 413), (3_000_000, 413)]:
        body = json.dumps(REQUEST).encode().ljust(size)
        content = iter([body[:600], body[600:]]) if chunked else body
        assert strict.http.post("/v1/completions", content=content).status_code == status


def test_other_requests_go_on_while_large_bodies_are_parsed(served, monkeypatch):
    parse, parsing, resume = ChatQuery.parse, threading.Event(), threading.Event()

    def slow_parse(body):
        parsing.set()
        assert resume.wait(30)
        return parse(body)

    monkeypatch.setattr(ChatQuery, "parse", slow_parse)
    large = {"messages": [{"role": "user", "content": "a"}] * 1000, "truncate_prompt_tokens": 9, "max_tokens": 1}
    with ThreadPoolExecutor() as threads:
        waiting = [threads.submit(served.http.post, "/v1/chat/completions", json=large) for _ in range(2)]
        assert parsing.wait(30)
        replies = [served.http.get("/health"), served.http.post("/v1/completions", json=REQUEST)]
        resume.set()
        assert [reply.status_code for reply in replies + [each.result() for each in waiting]] == [200] * 4


def test_a_full_queue_refuses_and_recovers(strict):
    with ThreadPoolExecutor() as threads:
        with strict.paused():
            waiting = [threads.submit(strict.client.completions.create, **REQUEST) for _ in range(2)]
            strict.wait_for("admitted", 2)
            with pytest.raises(openai.RateLimitError) as caught:
                strict.client.completions.create(**REQUEST, stream=True)
        assert caught.value.response.headers["retry-after"] == "1"
        assert waiting[0].result().choices == waiting[1].result().choices
    assert strict.client.completions.create(**REQUEST).choices == waiting[0].result().choices
    assert strict.metric("requests_total", status="429") == 1


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_cancels(served, stream):
    body = json.dumps(REQUEST | {"prompt": [9] * 50, "stream": stream}).encode()
    computed = served.metric("prefill_tokens_total")
    with served.paused():
        with socket.create_connection(served.address) as connection:
            connection.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n" % len(body))
            connection.sendall(body)
            served.wait_for("admitted", 1)
        served.wait_for("admitted", 0)
    served.engine.reset_prefix_cache()  # It waits its turn, so whatever was submitted has begun.
    assert served.metric("prefill_tokens_total") == computed + 1  # The token that paused the engine.
    assert served.metric("free_slots") == 4


def test_a_client_gone_after_one_chunk_ends_its_request(tiny, serve):
    with serve(tiny(max_position_embeddings=2048).folder) as served:
        long = REQUEST | {"max_tokens": 2000, "extra_body": {"ignore_eos": True}}
        with served.client.completions.create(**long, stream=True) as stream:
            next(stream)
        served.wait_for("requests_total", 1, status="499")
        served.wait_for("free_slots", 4)
        assert 0 < served.metric("generated_tokens_total") < 2000


def test_a_failure_while_running_and_a_closed_engine(tiny, serve):
    with serve(tiny().folder) as served:
        served.engine.update_weights({"model.norm.weight": torch.full((64,), 3e38)})  # The logits overflow.
        with pytest.raises(openai.InternalServerError, match="NaN"):
            served.client.completions.create(**REQUEST)
        with pytest.raises(openai.APIError, match="NaN"):
            list(served.client.completions.create(**REQUEST, stream=True))
        assert served.metric("requests_total", status="500") == 2
        served.engine.close()
        assert served.http.get("/health").status_code == 503


def test_a_failed_compute_thread_fails_the_waiting_requests_and_the_health_check(tiny, serve, monkeypatch):
    with serve(tiny().folder) as served, ThreadPoolExecutor() as pool:
        with served.paused():
            waiting = pool.submit(served.http.post, "/v1/completions", json=REQUEST)
            served.wait_for("admitted", 1)
            monkeypatch.setattr(Sequence, "reserve", lambda *_: 1 / 0)
        replies = [waiting.result(), served.http.post("/v1/completions", json=REQUEST)]
        replies += map(served.http.get, ["/health", "/metrics"])
    assert replies[0].status_code in (500, 503)  # It may have reached the engine before the failure or after it.
    assert [reply.status_code for reply in replies[1:]] == [503] * 3
    assert all("compute thread has failed: ZeroDivisionError" in reply.text for reply in replies)


def test_a_client_that_leaves_while_its_prompt_waits_to_be_scored_costs_nothing(tiny, serve):
    with serve(tiny().folder) as served:
        with served.paused():
            with pytest.raises(httpx.ReadTimeout):
                served.http.post("/v1/completions", json=REQUEST | {"echo": True, "logprobs": 1}, timeout=0.5)
            served.wait_for("requests_total", 1, status="499")
        served.engine.update_weights({})  # It waits for every earlier request.
        assert served.metric("prefill_tokens_total") == 1  # This is the token of the request that paused the engine.


def test_shutting_down_drains(tiny, serve):
    with serve(tiny().folder) as served:
        expected = served.engine.generate(REQUEST["prompt"], SamplingParams(max_tokens=5, seed=1))
        with served.paused():
            stream = served.client.completions.create(**REQUEST, stream=True)
            served.server.should_exit = True
            with pytest.raises(ConnectionError):
                while True:
                    socket.create_connection(served.address).close()
        assert "".join(chunk.choices[0].text for chunk in stream) == expected.text


def test_requests_that_outlast_the_drain_are_told(tiny, serve):
    with serve(tiny().folder, drain_seconds=0) as served, served.paused():
        stream = served.client.completions.create(**REQUEST, stream=True)
        served.server.should_exit = True
        with pytest.raises(openai.APIError, match="shutting down"):
            list(stream)


def refusal(capsys, *flags):
    with pytest.raises(SystemExit) as caught:
        main(["serve", "--model", "/no/such/model", "--port", "0", *flags])
    [line] = capsys.readouterr().err.splitlines()
    assert caught.value.code == 1
    return line


def test_the_command_refuses_before_it_loads(capsys):
    assert "--tensor-parallel" in refusal(capsys, "--tensor-parallel")
    assert "API key" in refusal(capsys, "--api-key", "")
    assert "max_queue" in refusal(capsys, "--max-queue", "-1")
    assert "NAME=SOURCE" in refusal(capsys, "--lora-modules", "folder")
    assert "second model" in refusal(capsys, "--lora-modules", "a=b", "--lora-modules", "a=c")
    with bind(port=0) as taken:
        taken.listen()
        host, port = taken.getsockname()
        assert host == "127.0.0.1"
        assert f"cannot listen on 127.0.0.1 port {port}" in refusal(capsys, "--port", str(port))


def test_the_command_names_the_missing_extra(capsys, monkeypatch):
    for name in [name for name in sys.modules if name.startswith("lockstep.apps.server")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.delattr(lockstep.apps, "server")
    monkeypatch.setitem(sys.modules, "fastapi", None)
    assert "pip install '.[serve]'" in refusal(capsys)
