"""A running server still answers the requests that a release answered. `pin.py` says how they were recorded."""

import json

import pytest

from tests.released.support import (
    RELEASES,
    any_model,
    label,
    metrics,
    read_lines,
    read_rows,
    reply_keys,
    request,
    serving,
)

each_release = pytest.mark.parametrize("release", RELEASES, ids=label)

MESSAGES = [{"role": "user", "content": "Hi"}]
DEFAULTS = {
    "n": 1,
    "stream": False,
    "temperature": 1.0,
    "top_p": 1.0,
    "top_k": 0,
    "min_p": 0.0,
    "min_tokens": 0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "repetition_penalty": 1.0,
    "no_repeat_ngram_size": 0,
    "ignore_eos": False,
    "return_token_ids": False,
}


@pytest.fixture(scope="module")
def port():
    for module in ("fastapi", "prometheus_client", "uvicorn"):
        pytest.importorskip(module)
    with serving(any_model(RELEASES[0])) as port:
        yield port


def is_constrained(body):
    return "structured_outputs" in body or body.get("response_format", {}).get("type", "text") != "text"


def reply(port, route, body):
    status, text = request(port, route, body)
    assert status == 200, text
    return json.loads(text)


@each_release
@pytest.mark.parametrize("constrained", [False, True], ids=["plain", "constrained"])
def test_routes_take_their_fields_and_reply_with_their_keys(port, release, constrained):
    """Each route also refuses an unknown field, so a status of 200 shows that the others are known."""
    if constrained:
        pytest.importorskip("llguidance")
    exchanges = read_rows(release / "surface" / "requests.jsonl")
    chosen = [exchange for exchange in exchanges if is_constrained(exchange["body"] or {}) == constrained]
    assert chosen
    for exchange in chosen:
        status, text = request(port, exchange["route"], exchange["body"])
        assert status == exchange["status"], (exchange["route"], exchange["body"], text)
        assert not set(exchange["keys"].split()) - reply_keys(text), (exchange["route"], exchange["body"])


@each_release
def test_metrics_keep_their_names_types_and_labels(port, release):
    reply(port, "POST /v1/completions", {"prompt": "The sea", "max_tokens": 1})  # A label appears once it is used.
    assert not set(read_lines(release / "surface" / "metrics.txt")) - metrics(port)


@pytest.mark.parametrize(
    ("route", "prompt", "defaults"),
    [
        ("POST /v1/completions", {"prompt": "The sea"}, {"echo": False}),
        ("POST /v1/chat/completions", {"messages": MESSAGES}, {"logprobs": False}),
    ],
)
def test_a_field_that_is_left_out_has_its_released_default(port, route, prompt, defaults):
    body = prompt | {"seed": 1, "max_tokens": 64}
    assert reply(port, route, body)["choices"] == reply(port, route, body | DEFAULTS | defaults)["choices"]


def test_a_completion_has_16_tokens_and_a_chat_fills_the_cache_by_default(port):
    text = reply(port, "POST /v1/completions", {"prompt": "The sea", "ignore_eos": True})
    chat = reply(port, "POST /v1/chat/completions", {"messages": MESSAGES, "ignore_eos": True})
    assert text["usage"]["completion_tokens"] == 16
    assert chat["usage"]["total_tokens"] == reply(port, "GET /v1/models/org/tiny", None)["max_model_len"]


def test_the_key_from_the_environment_guards_all_but_health(port):
    assert request(port, "GET /v1/models", key=None)[0] == 401
    assert request(port, "GET /health", key=None)[0] == 200
