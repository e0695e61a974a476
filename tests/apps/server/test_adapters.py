"""LoRA adapters as model names."""

import pytest

from tests.extras import require

require("serve")
pytest.importorskip("openai", reason="needs the openai client")

import httpx
import openai

from bench.soak import serving
from lockstep import SamplingParams
from tests.adapters import write_adapter

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The client says so of /v1/completions.

PROMPT, MESSAGES = [5, 6, 7, 8], [{"role": "user", "content": "The sea is"}]


@pytest.fixture(scope="module")
def folder(tiny, tmp_path_factory):
    write_adapter(tiny(), folder := tmp_path_factory.mktemp("adapter"))
    return folder


def test_a_model_name_chooses_the_adapter_on_every_route(served, folder):
    engine, client, answers = served.engine, served.client, []
    engine.load_adapter("org/sea", folder)
    assert [(model.id, model.parent) for model in client.models.list()] == [("org/tiny", None), ("org/sea", "org/tiny")]
    for model, adapter in [("org/sea", "org/sea"), ("org/tiny", None)]:
        answers.append(engine.generate(MESSAGES, SamplingParams(max_tokens=8, temperature=0, adapter=adapter)).text)
        chat = client.chat.completions.create(model=model, messages=MESSAGES, max_tokens=8, temperature=0)
        response = client.responses.create(model=model, input=MESSAGES, max_output_tokens=8, temperature=0)
        assert (chat.choices[0].message.content, response.output_text) == (answers[-1], answers[-1])
        assert chat.model == response.model == client.models.retrieve(model).id == model

        expected = engine.score(PROMPT[:1], PROMPT[1:], adapter=adapter).logprobs
        scoring = {"max_tokens": 0, "echo": True, "logprobs": 0, "extra_body": {"prompt_logprobs": 0}}
        [choice] = client.completions.create(model=model, prompt=PROMPT, **scoring).choices
        assert choice.logprobs.token_logprobs[1:] == expected
        assert [entry["logprob"] for row in choice.prompt_logprobs[1:] for entry in row.values()] == expected
    assert answers[0] != answers[1]

    engine.unload_adapter("org/sea")
    with pytest.raises(openai.NotFoundError):
        client.completions.create(model="org/sea", prompt=PROMPT)


def test_the_command_loads_adapters(tiny, folder):
    flags = ["--model", str(tiny().folder), "--served-model-name", "base", "--compile", "eager", "--device", "cpu"]
    with serving([*flags, "--lora-modules", f"a={folder}", "--lora-modules", f"b={folder}"]) as (_, url):
        models = httpx.get(f"{url}/v1/models", trust_env=False).json()["data"]
    assert [model["id"] for model in models] == ["base", "a", "b"]
