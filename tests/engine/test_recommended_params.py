import shutil

import pytest
import torch
import transformers

from lockstep import CheckpointError, InvalidValueError, SamplingParams
from tests.checkpoints import update_json
from tests.engine.support import PROMPT, seeded


@pytest.fixture
def published(tiny, tmp_path):
    """`published(**settings)` is the tiny Llama's folder, with these in its generation_config.json."""
    folder = shutil.copytree(tiny().folder, tmp_path / "model")
    return lambda **settings: update_json(folder / "generation_config.json", **settings) or folder


def test_the_files_settings_come_only_when_asked_for(load, published):
    settings = {"temperature": 0.6, "top_k": 20, "top_p": 0.95, "min_p": 0.1, "repetition_penalty": 1.05}
    engine = load(published(do_sample=True, max_new_tokens=77, stop_strings=["END"], **settings))
    assert engine.recommended_params() == SamplingParams(max_tokens=77, stop="END", **settings)
    changes = {"top_k": 0, "max_tokens": None, "seed": 1}
    assert engine.recommended_params(**changes) == SamplingParams(stop="END", **settings | changes)
    assert engine.generate(PROMPT, seeded()) == load().generate(PROMPT, seeded())


def test_a_greedy_recommendation_gives_the_tokens_of_transformers(load, published, model):
    folder = published(
        do_sample=False, repetition_penalty=1.7, no_repeat_ngram_size=1, min_new_tokens=9, max_new_tokens=9
    )
    config, engine = transformers.GenerationConfig.from_pretrained(folder), load(folder)
    expected = model.generate(torch.tensor([PROMPT]), generation_config=config)[0, len(PROMPT) :]
    assert engine.generate(PROMPT, engine.recommended_params()).token_ids == expected.tolist()
    assert engine.recommended_params(temperature=0.5).temperature == 0.5


def test_a_live_model_recommends_what_its_folder_does(load, published):
    folder = published(do_sample=True, temperature=0.3)
    engine = load(transformers.AutoModelForCausalLM.from_pretrained(folder))
    assert engine.recommended_params() == load(folder).recommended_params() == SamplingParams(temperature=0.3)


def test_a_model_that_recommends_nothing_gives_the_defaults(engine):
    assert engine.recommended_params() == SamplingParams()


def test_a_wrong_value_is_blamed_on_whoever_gave_it(load, published):
    engine = load(published(max_new_tokens="many"))
    with pytest.raises(CheckpointError, match=r"generation_config\.json: max_new_tokens .*'many'"):
        engine.recommended_params()
    assert engine.recommended_params(max_tokens=3).max_tokens == 3
    with pytest.raises(InvalidValueError, match="top_p"):
        engine.recommended_params(max_tokens=3, top_p=2)
