"""What the `openai` client gets, against the engine in the same process and against transformers."""

import json
import re
from typing import Literal
from unittest.mock import Mock

import pytest
import torch

from tests.extras import needs, require

require("serve")
pytest.importorskip("openai", reason="needs the openai client")

import openai
import pydantic
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from lockstep import SamplingParams
from tests.checkpoints import BOS_ID, EOS_ID

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The client says so of /v1/completions.

MODEL = "org/tiny"
MESSAGES = [{"role": "system", "content": "Be cold."}, {"role": "user", "content": "The sea is"}]


def strict_json(text):
    return json.loads(text, parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))


def test_models(served):
    assert [model.id for model in served.client.models.list()] == [MODEL]
    assert served.client.models.retrieve(MODEL).max_model_len == 128
    with pytest.raises(openai.NotFoundError) as caught:
        served.client.completions.create(model="other", prompt="a")
    assert (caught.value.code, caught.value.param) == ("model_not_found", "model")


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0},
        {"temperature": 0.8, "top_p": 0.7, "presence_penalty": 1.5, "frequency_penalty": -0.5},
        {"top_k": 5, "min_p": 0.1, "repetition_penalty": 1.4, "no_repeat_ngram_size": 1},
        {"logit_bias": {EOS_ID: 100}, "min_tokens": 3},
        {"logit_bias": {EOS_ID: 100}, "ignore_eos": True},
        {"logit_bias": {40: 4}, "stop_token_ids": [40], "truncate_prompt_tokens": 2},
        {"stop": ["e", "a"]},
    ],
)
def test_completions_are_those_of_generate_batch(served, settings):
    prompts, settings = ["The sea is", "It"], settings | {"seed": 7, "max_tokens": 10}
    expected = served.engine.generate_batch(prompts, SamplingParams(**settings), n=3)
    request = {"model": MODEL, "prompt": prompts, "n": 3, "logprobs": 0}
    request["extra_body"] = settings | {"return_token_ids": True}

    reply = served.client.completions.create(**request)
    Completion.model_validate(reply.to_dict())
    assert [choice.index for choice in reply.choices] == list(range(6))
    assert [(c.text, c.token_ids, c.logprobs.token_logprobs, c.finish_reason) for c in reply.choices] == [
        (out.text, out.token_ids, out.logprobs, out.finish_reason) for out in expected
    ]
    assert reply.usage.prompt_tokens == sum(len(out.prompt_token_ids) for out in expected[::3])
    assert reply.usage.completion_tokens == sum(len(out.token_ids) for out in expected)

    *chunks, last = served.client.completions.create(**request, stream=True, stream_options={"include_usage": True})
    assert last.choices == []
    assert dict(last.usage, prompt_tokens_details=None) == dict(reply.usage, prompt_tokens_details=None)
    for whole in reply.choices:
        pieces = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == whole.index]
        assert "".join(piece.text for piece in pieces) == whole.text
        assert [piece.finish_reason for piece in pieces] == [None] * (len(pieces) - 1) + [whole.finish_reason]
        for key, values in whole.logprobs:
            assert [value for piece in pieces for value in getattr(piece.logprobs, key)] == values


def test_samples_without_a_seed_differ_and_a_prompt_may_be_ids(served):
    reply = served.client.completions.create(model=MODEL, prompt=[5, 6], n=4, extra_body={"ignore_eos": True})
    assert len({choice.text for choice in reply.choices}) == 4
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (2, 4 * 16)


def test_top_p_of_zero_is_greedy(served):
    reply = served.client.completions.create(model=MODEL, prompt="It", top_p=0)
    assert reply.choices[0].text == served.engine.generate("It", SamplingParams(max_tokens=16, temperature=0)).text


def test_echo_has_the_logprobs_of_transformers_in_strict_json(served, tiny):
    prompt = "The 🦉 sea</s> is"
    body = {"prompt": prompt, "echo": True, "logprobs": 3, "top_k": 1, "max_tokens": 4, "return_token_ids": True}
    [choice] = strict_json(served.http.post("/v1/completions", json=body).text)["choices"]
    ids, logprobs = choice["prompt_token_ids"] + choice["token_ids"], choice["logprobs"]
    expected = tiny().model(torch.tensor([ids])).logits[0, :-1].log_softmax(-1)

    assert choice["text"].startswith(prompt)
    assert (logprobs["token_logprobs"][0], logprobs["top_logprobs"][0]) == (None, None)
    assert logprobs["token_logprobs"][1:] == pytest.approx(expected[range(len(ids) - 1), ids[1:]].tolist(), abs=1e-4)
    best = [max(top.values()) for top in logprobs["top_logprobs"][1:]]
    assert best == pytest.approx(expected.max(-1).values.tolist(), abs=1e-4)
    owl = [f"bytes:\\x{byte:02x}" for byte in "🦉".encode()]
    assert logprobs["tokens"][:10] == ["<s>", "The", " ", *owl, " sea", "</s>", " is"]
    assert logprobs["text_offset"][:11] == [0, 0, 3, 4, 4, 4, 4, 5, 9, 13, 16]

    chunks = list(served.client.completions.create(model=MODEL, prompt=prompt, stream=True, extra_body=body))
    assert "".join(chunk.choices[0].text for chunk in chunks) == choice["text"]
    for key, values in logprobs.items():
        assert [value for chunk in chunks for value in getattr(chunk.choices[0].logprobs, key)] == values


@pytest.mark.parametrize(("prompt", "text", "count"), [("It is", "It is", 3), ("", "", 1), ([BOS_ID], "<s>", 1)])
def test_echo_with_no_new_tokens_only_scores(served, prompt, text, count):
    [choice] = served.client.completions.create(model=MODEL, prompt=prompt, echo=True, logprobs=1, max_tokens=0).choices
    assert (choice.text, len(choice.logprobs.token_logprobs), choice.finish_reason) == (text, count, "length")


@pytest.mark.parametrize("alternatives", [0, 2])
@pytest.mark.parametrize("prompt", [{"prompt": "The sea is cold"}, {"messages": MESSAGES}], ids=["text", "chat"])
def test_prompt_logprobs_are_those_of_transformers(served, tiny, prompt, alternatives):
    body = prompt | {"prompt_logprobs": alternatives, "max_tokens": 1, "return_token_ids": True}
    reply = served.http.post("/v1/completions" if "prompt" in prompt else "/v1/chat/completions", json=body).json()
    ids = reply["choices"][0]["prompt_token_ids"]
    first, *rows = (reply["choices"][0] if "prompt" in prompt else reply)["prompt_logprobs"]
    assert first is None
    for row, token, scores in zip(rows, ids[1:], tiny().model(torch.tensor([ids])).logits[0, :-1], strict=True):
        order = scores.argsort(descending=True).tolist()
        assert {int(key): (entry["logprob"], entry["rank"]) for key, entry in row.items()} == {
            each: (pytest.approx(scores.log_softmax(0)[each].item(), abs=1e-4), order.index(each) + 1)
            for each in [token, *order[:alternatives]]
        }
        assert row[str(token)]["decoded_token"] == served.engine.decode([token])


def test_cached_tokens_are_those_that_an_earlier_request_left(served):
    def cached(prompt, **fields):
        reply = served.client.completions.create(model=MODEL, prompt=prompt, max_tokens=1, **fields)
        return reply.usage.prompt_tokens_details.cached_tokens

    served.engine.reset_prefix_cache()
    known = list(range(40))
    assert [cached(known, n=3), cached(known), cached([[*known[:33], 99, 98], [50, 51]], n=2)] == [0, 39, 33]


def test_chat_whole_and_streamed(served):
    expected = served.engine.generate_batch([MESSAGES], SamplingParams(max_tokens=9, seed=3, top_logprobs=2), n=2)
    parts = [{"type": "text", "text": "The sea"}, {"type": "text", "text": " is"}]
    messages = [{"role": "developer", "content": "Be cold."}, {"role": "user", "content": parts}]
    request = {"model": MODEL, "messages": messages, "max_completion_tokens": 9, "seed": 3, "n": 2}
    request |= {"logprobs": True, "top_logprobs": 2}

    reply = served.client.chat.completions.create(**request)
    ChatCompletion.model_validate(reply.to_dict())
    chunks = list(served.client.chat.completions.create(**request, stream=True))
    assert {ChatCompletionChunk.model_validate(chunk.to_dict()).id for chunk in chunks} == {chunks[0].id}
    for choice, out in zip(reply.choices, expected, strict=True):
        assert (choice.message.content, choice.finish_reason) == (out.text, out.finish_reason)
        entries = choice.logprobs.content
        assert [entry.logprob for entry in entries] == out.logprobs
        assert [bytes(entry.bytes) for entry in entries] == list(map(served.engine.token_bytes, out.token_ids))
        assert [[top.logprob for top in entry.top_logprobs] for entry in entries] == [
            [logprob for _, logprob in top] for top in out.top_logprobs
        ]
        first, *pieces = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert first.delta.role == "assistant"
        assert "".join(piece.delta.content for piece in pieces) == out.text
        assert [entry for piece in pieces for entry in piece.logprobs.content] == entries


def test_a_reply_can_be_sent_back_and_chat_runs_until_the_cache_is_full(served):
    message = served.client.chat.completions.create(model=MODEL, messages=MESSAGES, max_tokens=2).choices[0].message
    messages = [*MESSAGES, message.model_dump(), MESSAGES[1]]
    reply = served.client.chat.completions.create(model=MODEL, messages=messages, extra_body={"ignore_eos": True})
    assert (reply.usage.total_tokens, reply.choices[0].finish_reason) == (128, "length")


def test_a_reply_without_a_limit_ends_at_the_default_length(tiny, serve):
    with serve(tiny(max_position_embeddings=8192).folder) as served:
        messages = [{"role": "user", "content": "x" * 2000}]
        reply = served.client.chat.completions.create(model=MODEL, messages=messages, extra_body={"ignore_eos": True})
        assert (reply.usage.total_tokens, served.client.models.retrieve(MODEL).max_model_len) == (2048, 8192)


@needs("constrained")
def test_samples_share_one_encoding_and_one_compiled_grammar(served, monkeypatch):
    from lockstep.engine.tokens.grammars import masks

    compiling = Mock(wraps=masks.compile_grammar)
    encoding = Mock(wraps=served.engine.tokenizer.encode_prompt)
    monkeypatch.setattr(masks, "compile_grammar", compiling)
    monkeypatch.setattr(served.engine.tokenizer, "encode_prompt", encoding)
    schema = {"structured_outputs": {"json": {"type": "boolean"}}}
    reply = served.client.completions.create(model=MODEL, prompt="Is the sea cold?", n=16, extra_body=schema)
    assert [type(json.loads(choice.text)) for choice in reply.choices] == [bool] * 16
    assert compiling.call_count == [call.args[0] for call in encoding.call_args_list].count("Is the sea cold?") == 1


@needs("constrained")
def test_constrained_output(served):
    class Water(pydantic.BaseModel):
        kind: Literal["sea", "tea"]
        cold: bool

    request = {"model": MODEL, "messages": MESSAGES, "seed": 1}
    parsed = served.client.chat.completions.parse(**request, response_format=Water)
    assert isinstance(parsed.choices[0].message.parsed, Water)
    closing = {served.engine.encode("}")[-1]: 100}
    reply = served.client.chat.completions.create(
        **request, response_format={"type": "json_object"}, logit_bias=closing
    )
    assert json.loads(reply.choices[0].message.content) == {}
    reply = served.client.chat.completions.create(**request, extra_body={"structured_outputs": {"regex": "[a-c]{5}"}})
    assert re.fullmatch("[a-c]{5}", reply.choices[0].message.content)


IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]
ALLOWED = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [{"type": "function", "name": "f"}]}}
BOTH_ENDINGS = {"continue_final_message": True, "add_generation_prompt": True}


@pytest.mark.parametrize(
    ("body", "param", "words"),
    [
        ({"messages": MESSAGES, "tools": [{"type": "function"}]}, "tools[0].function", "required"),
        ({"messages": MESSAGES, "tools": [{"type": "custom", "custom": {}}]}, "tools", "does not support custom"),
        ({"messages": MESSAGES, "tool_choice": "required"}, "tool_choice", "tool"),
        ({"messages": MESSAGES, "tool_choice": "any"}, "tool_choice", "must be"),
        ({"messages": MESSAGES, "tool_choice": ALLOWED}, "tool_choice", "not among the tools"),
        ({"messages": MESSAGES, "functions": [{"name": "f"}]}, "functions", "does not support"),
        ({"messages": MESSAGES, "reasoning_effort": "lots"}, "reasoning_effort", "'high'"),
        ({"messages": MESSAGES} | BOTH_ENDINGS, "continue_final_message", "both"),
        ({"messages": [{"role": "user", "content": "a", "nmae": "b"}]}, "nmae", "unknown"),
        ({"messages": [{"role": "user", "content": {"a": 1}}]}, "messages[0].content", "must be a string"),
        ({"messages": IMAGE}, "messages", "does not support image_url"),
        ({"messages": [{"role": "user"}]}, "messages[0].content", "required"),
        ({"messages": []}, "messages", "at least 1"),
        ({"messages": MESSAGES, "top_logprobs": 2}, "top_logprobs", "needs logprobs"),
        ({"messages": MESSAGES, "response_format": {"type": "json_schema"}}, "response_format", "needs json_schema"),
        ({}, "prompt", "required"),
        ({"prompt": []}, "prompt", "must be a string"),
        ({"prompt": [1, "a"]}, "prompt", "must be a string"),
        ({"prompt": ["a", [320]], "stream": True}, "prompt", "320"),
        ({"prompt": [1] * 128}, "prompt", "max_seq_len of 128"),
        ({"prompt": "a", "suffix": "b"}, "suffix", "does not support"),
        ({"prompt": "a", "best_of": 2}, "best_of", "does not support"),
        ({"prompt": "a", "temprature": 1}, "temprature", "unknown"),
        ({"prompt": "a", "temperature": -1}, "temperature", "greater"),
        ({"prompt": "a", "max_tokens": "3"}, "max_tokens", "integer"),
        ({"prompt": "a", "n": 0}, "n", "greater"),
        ({"prompt": ["a"] * 3, "n": 128}, "n", "the limit is 260"),
        ({"prompt": "a", "min_tokens": 17}, "min_tokens", "more than max_tokens"),
        ({"prompt": "a", "stop": [""]}, "stop", "characters"),
        ({"prompt": "a", "seed": 2**64}, "seed", "must be"),
        ({"prompt": "a", "logit_bias": {"x": 1}}, "logit_bias", "token ids"),
        ({"prompt": "a", "logit_bias": {"999": 1}}, "logit_bias", "999"),
        ({"prompt": "a", "prompt_logprobs": 1, "stream": True}, "prompt_logprobs", "stream"),
        ({"prompt": "a", "stream_options": {}}, "stream_options", "needs stream"),
        pytest.param(
            {"prompt": "a", "structured_outputs": {"regex": "("}},
            "structured_outputs",
            "regex is not valid",
            marks=needs("constrained"),
        ),
    ],
)
def test_mistakes_are_named(served, body, param, words):
    response = served.http.post("/v1/chat/completions" if "messages" in body else "/v1/completions", json=body)
    error = response.json()["error"]
    assert (response.status_code, error["type"], error["param"]) == (400, "invalid_request_error", param)
    assert words in error["message"]


@pytest.mark.parametrize(
    "body",
    [b"", b"{", b"[]", b"\xff", b'{"prompt": "\\ud800"}', b'{"prompt": "a", "min_p": NaN}', b"[" * 100_000],
    ids=range(7),
)
def test_a_body_that_is_no_json_object(served, body):
    response = served.http.post("/v1/completions", content=body)
    assert (response.status_code, "JSON" in response.json()["error"]["message"]) == (400, True)


def test_other_routes_fail_in_the_same_form(served):
    for path, status in [("/v1/embeddings", 404), ("/v1/completions", 405)]:
        response = served.http.get(path)
        assert (response.status_code, path in response.json()["error"]["message"]) == (status, True)


def test_nulls_and_values_that_ask_for_nothing_are_accepted(served):
    request = {"model": MODEL, "messages": MESSAGES, "max_tokens": 4, "seed": 0}
    idle = {"tools": [], "tool_choice": "none", "user": "u", "n": None, "stop": None, "audio": None}
    idle |= {"store": True, "service_tier": "flex", "verbosity": "low", "prompt_cache_retention": "24h"}
    create = served.client.chat.completions.create
    assert create(**request, **idle).choices == create(**request).choices
