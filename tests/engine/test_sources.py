"""A transformers model in memory as the model, and a tokenizer that comes from elsewhere."""

import copy
import gc
import shutil
import weakref

import pytest
import tokenizers
import torch
import transformers

from lockstep import CheckpointError, Engine, load_model, save_quantized
from tests.checkpoints import BOS_ID, EOS_ID, FAMILIES, update_json
from tests.engine.support import PROMPT, QUIET, assert_near, greedy, in_transformers, logprobs_of, random_ids, seeded

CHAT = [{"role": "user", "content": "green tea"}]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_live_model_gives_the_bits_of_its_folder(load, tiny, family):
    checkpoint, tokens = tiny(family), random_ids(20)
    score = load(checkpoint.model).score(PROMPT, tokens)
    assert_near(score.logprobs, logprobs_of(checkpoint.model, PROMPT, tokens))
    assert score == load(checkpoint).score(PROMPT, tokens)


@pytest.mark.parametrize("tied", [False, True])
def test_the_live_dtype_holds_whatever_the_config_says(load, tiny, tied):
    checkpoint = tiny(tie_word_embeddings=tied, dtype=torch.bfloat16)
    live = in_transformers(checkpoint.folder)
    assert load(live).stats()["weights"] == "fp32"
    engine, saved = load(live.bfloat16()), load(checkpoint)
    assert engine.stats()["weights"] == "bf16"
    assert engine.stats()["weight_bytes"] == saved.stats()["weight_bytes"]
    assert engine.generate("The sea", seeded()) == saved.generate("The sea", seeded())


def test_a_tied_live_model_in_aot_mode(load, tiny):
    checkpoint = tiny("gemma2")  # test_step_modes.py builds its package too.
    assert checkpoint.model.lm_head.weight is checkpoint.model.model.embed_tokens.weight
    out = load(checkpoint.model, compile="aot").generate(PROMPT, seeded())
    assert out.token_ids == load(checkpoint).generate(PROMPT, seeded()).token_ids
    assert_near(out.logprobs, logprobs_of(checkpoint.model, PROMPT, out.token_ids))


def test_the_weights_are_copied_and_the_model_is_let_go(model):
    live = copy.deepcopy(model).requires_grad_().train()
    with Engine.load(live, draft=live, **QUIET) as engine:
        decoder, alive = load_model(live), weakref.ref(live)
        for parameter in live.parameters():
            parameter.data.zero_()
        del live
        gc.collect()
        assert alive() is None
        assert_near(engine.score(PROMPT, [5, 6]).logprobs, logprobs_of(model, PROMPT, [5, 6]))
    assert decoder(torch.tensor([PROMPT])).allclose(model(torch.tensor([PROMPT])).logits, atol=1e-4)


@pytest.mark.parametrize("wrap", [torch.compile, torch.nn.DataParallel])
def test_a_wrapped_model(model, wrap):
    with Engine.load(wrap(copy.deepcopy(model)), **QUIET) as engine:
        assert_near(engine.score(PROMPT, [5, 6]).logprobs, logprobs_of(model, PROMPT, [5, 6]))


def test_a_live_model_brings_its_generation_config_and_its_folders_tokenizer(load, tiny, tmp_path):
    assert load(tiny().model).tokenizer is None
    folder = shutil.copytree(tiny().folder, tmp_path / "model")
    live = in_transformers(folder)
    live.generation_config.eos_token_id = [7, 8]
    engine = load(live)
    assert engine.stats()["eos_token_ids"] == [7, 8, EOS_ID]
    assert engine.stats()["model"] == str(folder)
    assert engine.decode(engine.encode(CHAT)) == "<s>user: green tea</s>assistant:"
    shutil.rmtree(folder)
    with pytest.warns(UserWarning, match="without its tokenizer, because there is no folder"):
        assert load(live).tokenizer is None


@pytest.mark.parametrize("load_it", [Engine.load, load_model])
def test_what_is_no_whole_model_is_refused(model, load_it):
    for thing, named in [(model.state_dict(), "not OrderedDict"), (model.lm_head, "Linear is not a transformers")]:
        with pytest.raises(TypeError, match=named):
            load_it(thing)
    offloaded, adapted = copy.deepcopy(model), copy.deepcopy(model)
    offloaded.model.layers[1].to("meta")
    adapted.lm_head = torch.nn.ModuleDict({"base_layer": adapted.lm_head})
    for thing, named in [(offloaded, r"layers\.1\..* meta device, or offloaded"), (adapted, "merge_and_unload")]:
        with pytest.raises(CheckpointError, match=named):
            load_it(thing)


@pytest.fixture
def words(tiny):
    """The tiny tokenizer in transformers, with a token and a template that no checkpoint has."""
    live = transformers.AutoTokenizer.from_pretrained(tiny().folder)
    live.add_special_tokens({"eos_token": "<|end|>"})
    live.chat_template = "{{ messages[0].content }}{{ eos_token }}"
    return live


@pytest.mark.parametrize("as_folder", [False, True])
def test_another_tokenizer_replaces_the_models(load, tiny, words, tmp_path, as_folder):
    words.save_pretrained(tmp_path / "words")
    source = tmp_path / "words" if as_folder else words
    folder = shutil.copytree(tiny().folder, tmp_path / "model")
    (folder / "chat_template.jinja").write_text("the model's own")
    save_quantized(folder, tmp_path / "int8", tokenizer=source)
    for engine in (load(folder, tokenizer=source), load(tiny().model, tokenizer=source), load(tmp_path / "int8")):
        assert engine.encode("The sea<|end|>") == words.encode("The sea<|end|>")
        assert engine.encode(CHAT) == words.apply_chat_template(CHAT, return_dict=False)
        assert engine.stats()["eos_token_ids"] == [EOS_ID, words.eos_token_id]


def test_a_saved_tokenizer_keeps_its_own_rules_whatever_the_models_type_would_impose(load, tiny, tmp_path):
    save_quantized(tiny("qwen2").folder, tmp_path / "int8", tokenizer=tiny().folder)
    text = "Done.\n\nNext e\u0301"
    assert load(tmp_path / "int8").encode(text) == load().encode(text) != load(tiny("qwen2")).encode(text)


def test_a_tokenizer_of_the_tokenizers_library_is_left_as_it_was(load, tiny):
    live = tokenizers.Tokenizer.from_file(str(tiny().folder / "tokenizer.json"))
    expected = live.encode("The sea is cold").ids
    live.enable_truncation(2)
    engine = load(tiny(tokenizer=False), tokenizer=live)
    assert engine.generate("The sea is cold", greedy()).prompt_token_ids == expected
    assert live.encode("The sea is cold").ids == [BOS_ID, expected[1]]


def test_what_is_no_tokenizer_is_refused(load, tiny, model, tmp_path):
    update_json(tmp_path / "tokenizer_config.json")
    for source, named in [
        (model, "tokenizer must be .* not LlamaForCausalLM"),
        (tmp_path, "has no tokenizer: expected tokenizer.json"),
        (tmp_path / "absent", "there is no folder"),
        (tiny().folder / "tokenizer.json", "is a file: pass the folder"),
    ]:
        with pytest.raises((TypeError, CheckpointError), match=named):
            load(tokenizer=source)
