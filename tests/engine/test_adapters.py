"""LoRA adapters against PEFT, and their lives in an engine. test_laws.py has them under the five laws."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle

import pytest
import torch

from bench.peers.gguf_writer import Conversion, as_type
from lockstep import InvalidTypeError, InvalidValueError, SamplingParams, load_model, save_quantized
from lockstep.models.layers.basic import JoinedLinear
from lockstep.support.errors import CheckpointError
from tests.adapters import TABLES, UNEVEN, linear_modules
from tests.apps.commands import run
from tests.checkpoints import FAMILIES, update_json, write_tokenizer
from tests.engine.support import (
    PATIENCE,
    PROMPT,
    Gate,
    assert_greedy,
    assert_idle,
    assert_near,
    greedy,
    logprobs_of,
    random_ids,
    seeded,
)
from tests.engine.test_backends import TRITON

TEXT = random_ids(21)


def assert_like_peft(engine, adapter, name="a"):
    expected = logprobs_of(adapter.model, PROMPT, TEXT)
    assert_near(engine.score(PROMPT, TEXT, adapter=name).logprobs, expected, 1e-3)
    with adapter.model.disable_adapter(), pytest.raises(AssertionError):
        assert_near(logprobs_of(adapter.model, PROMPT, TEXT), expected, 0.1)


def with_adapters(engine, **adapters):
    for name, adapter in adapters.items():
        engine.load_adapter(name, adapter.folder)
    return engine


@pytest.mark.parametrize("family", FAMILIES)
def test_every_linear_module_of_every_family(load, tiny, lora, family):
    base = tiny(family)
    is_mixture = any(".experts" in name for name, _ in base.model.named_modules())
    adapter = lora(base, **{"target_modules": linear_modules(base.model)} if is_mixture else {})
    engine = with_adapters(load(base), a=adapter)
    assert_like_peft(engine, adapter)
    assert_greedy(adapter.model, engine.generate(PROMPT, greedy(4, adapter="a")), 1e-3)


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("llama", UNEVEN),
        ("llama", UNEVEN | {"use_rslora": True}),
        ("llama", {"r": 64, "lora_alpha": 64, "dtype": torch.bfloat16}),
        ("llama", {"dtype": torch.float16, "init_lora_weights": "gaussian", "lora_dropout": 0.5}),
        ("llama", {"target_modules": ["q_proj", "up_proj"], "layers_to_transform": 0}),
        ("llama", {"target_modules": ".*(gate|v)_proj", "exclude_modules": ["0.self_attn.v_proj"]}),
        ("gemma2", {"target_modules": TABLES}),  # Its embedding is scaled and tied, and its logits are capped.
        ("gemma2", {"target_modules": ["lm_head"]}),
        ("gemma2", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
        ("gemma4", {"target_modules": ["embed_tokens_per_layer", "embed_tokens"]}),
        ("gpt2", {"target_modules": ["wte", "wpe", "c_attn"], "fan_in_fan_out": True}),
    ],
    ids=str,
)
def test_the_options_of_peft(load, tiny, lora, family, config):
    adapter = lora(tiny(family), **config)
    assert_like_peft(with_adapters(load(tiny(family)), a=adapter), adapter)


def test_an_adapter_of_the_highest_rank_on_everything_fits_its_slot(load, tiny, lora):
    base = tiny(hidden_size=256, intermediate_size=1024)
    adapters = [lora(base, r=65, seed=seed, target_modules=linear_modules(base.model) + TABLES) for seed in (0, 1)]
    engine = with_adapters(load(base, max_lora_rank=65, max_loras=2), a=adapters[0], b=adapters[1])
    for name, adapter in zip("ab", adapters, strict=True):
        assert_near(engine.score(PROMPT, TEXT, adapter=name).logprobs, logprobs_of(adapter.model, PROMPT, TEXT), 1e-3)


@pytest.mark.parametrize(
    "options",
    [
        {"compile": "eager"},
        {"compile": "aot"},
        {"compile": "default"},
        {"backend": "reference"},
        pytest.param({"backend": "reference", "compile": "aot"}, marks=pytest.mark.large),
        pytest.param({"backend": "reference", "compile": "default"}, marks=pytest.mark.large),
        TRITON,
    ],
    ids=lambda options: " ".join(options.get(name, "") for name in ("backend", "compile")),
)
def test_every_kind_of_step_takes_adapters_without_compiling_again(load, tiny, lora, options):
    if options is TRITON:
        pytest.importorskip("triton")
    engine, first, second = load(**options | {"max_batch": 3, "max_loras": 2}), lora(tiny(), **UNEVEN), lora(tiny())
    plain, compilations = engine.generate([4, 5], greedy(2, seed=0)), engine.stats()["compilations"]
    with_adapters(engine, a=first, b=second)
    outs = engine.generate_batch([[4, 5]] * 3, [greedy(2, seed=0, adapter=name) for name in ("b", None, "a")])
    for model, out in zip((second.model, tiny().model, first.model), outs, strict=True):
        assert_greedy(model, out, 1e-3)
    assert engine.stats()["compilations"] == compilations
    if "backend" not in options:
        assert outs[1] == plain
        assert outs[2] == with_adapters(load(), a=first).generate([4, 5], greedy(2, seed=0, adapter="a"))


def as_gguf(base, path, *types):
    kinds = cycle(types)
    return Conversion(base.folder).write(path, lambda *tensor: as_type(next(kinds))(*tensor))


@pytest.mark.parametrize("weights", ["int8", "int4", "gguf"])
def test_over_quantised_weights_an_adapter_is_as_near_to_peft_as_the_base_is(load, tiny, lora, tmp_path, weights):
    adapter, text = lora(tiny(), **UNEVEN), random_ids(100)
    if weights == "gguf":
        engine = load(as_gguf(tiny(), tmp_path / "a.gguf", "Q8_0", "Q5_0", "F16"), tokenizer=tiny().folder)
    else:
        engine = load(weights=weights)
    engine.load_adapter("a", adapter.folder)

    def error(model, name):
        found = torch.tensor(engine.score(PROMPT, text, adapter=name).logprobs)
        return (found - torch.tensor(logprobs_of(model, PROMPT, text))).abs().mean()

    assert error(adapter.model, "a") < 1.3 * error(tiny().model, None) < error(adapter.model, None)


def test_over_a_gguf_file_whose_rows_are_permuted_and_whose_products_are_in_pieces(load, tiny, lora, tmp_path):
    base = tiny(dtype=torch.bfloat16)
    engine = load(as_gguf(base, tmp_path / "a.gguf", "F32", "BF16"), tokenizer=base.folder, lora=lora(base).folder)
    assert sum(isinstance(module, JoinedLinear) for module in engine._runtime.model.modules()) == 4
    assert_like_peft(engine, lora(base), None)


def test_every_call_takes_an_adapter_and_agrees_with_a_model_that_has_it_merged(load, tiny, lora):
    adapter = lora(tiny(), **UNEVEN)
    engine, merged = with_adapters(load(draft="ngram"), a=adapter), load(adapter.merged())

    def results(engine, **name):
        inspected = engine.generate(PROMPT, greedy(3, return_attentions=True, return_hidden_states=True, **name))
        dola = greedy(dola_layers=[0, 1], repetition_penalty=1.2, logprobs_mode="processed", **name)
        outs = [
            *engine.generate_batch([PROMPT], seeded(**name), n=3),
            *engine.beam_search(PROMPT, greedy(**name), 3),
            engine.generate(PROMPT, dola),
            engine.score(PROMPT, TEXT, dola_layers=[0, 1], **name),
            *engine.score_batch([(PROMPT, TEXT), (TEXT, PROMPT)], **name),
            *engine.choose(PROMPT, [TEXT, [3, 4]], **name),
            *engine.submit_choices(PROMPT, [TEXT], **name).result(),
        ]
        numbers = [engine.perplexity(TEXT, window=8, **name).nll, *(value for out in outs for value in out.logprobs)]
        tensors = [inspected.attentions[-1].flatten(), inspected.hidden_states[-1].flatten()]
        return [out.token_ids for out in outs], torch.cat([torch.tensor(numbers), *tensors])

    (ids, numbers), (expected_ids, expected) = results(engine, adapter="a"), results(merged)
    assert ids == expected_ids
    assert_near(numbers, expected, 1e-3)


def test_an_adapter_outlasts_an_update_of_the_weights(load, tiny, lora):
    adapter, other = lora(tiny()), tiny(seed=1)
    engine = with_adapters(load(), a=adapter)
    engine.generate(TEXT, seeded(adapter="a"))
    engine.update_weights(other.model.state_dict())
    assert (
        engine.score(TEXT, PROMPT, adapter="a").logprobs
        == load(other, lora=adapter.folder).score(TEXT, PROMPT).logprobs
    )


@pytest.mark.parametrize("family", ["llama", "lfm2"])
def test_no_prefix_crosses_adapters_or_their_versions(load, tiny, lora, family):
    first, second = (lora(tiny(family), seed=seed) for seed in (0, 1))
    engine, prompt = with_adapters(load(tiny(family)), a=first, b=first), random_ids(40)

    def reuses(name):
        before = engine.stats()["reused_tokens"]
        engine.generate(prompt, greedy(1, adapter=name))
        return engine.stats()["reused_tokens"] > before

    assert list(map(reuses, [None, "a", "b"] * 2)) == [False] * 3 + [True] * 3
    engine.load_adapter("a", second.folder)
    engine.unload_adapter("b")
    engine.load_adapter("c", second.folder)  # It takes the slot that has come free.
    assert list(map(reuses, [None, "a", "c"])) == [True, False, False]
    assert engine.stats()["adapters"] == ["a", "c"]


def test_replacing_and_unloading_wait_for_earlier_requests_and_a_new_name_does_not(load, tiny, lora):
    old, new = (lora(tiny(), seed=seed) for seed in (0, 1))
    engine, gate = with_adapters(load(max_batch=2), a=old), Gate(at=3)
    before, after = (load(lora=each.folder).generate(PROMPT, seeded(60)) for each in (old, new))
    commands = engine._worker._commands

    def queued(function, *arguments):
        """Start a call on another thread, and wait until the held compute thread has been sent it."""
        count, future = commands.qsize(), pool.submit(function, *arguments)
        while commands.qsize() == count and not future.done():
            pass
        return future

    seen = []
    watching = seeded(60, adapter="a", logits_processors=[gate, lambda _, x: seen.append(engine.stats()) or x])
    [running] = engine.submit(PROMPT, watching)
    with ThreadPoolExecutor() as pool, gate:
        changes = [queued(engine.load_adapter, name, new.folder) for name in "ba"]
        [later] = engine.submit(PROMPT, seeded(60, adapter="a"))
        changes.append(queued(engine.unload_adapter, "a"))
        [too_late] = engine.submit(PROMPT, seeded(60, adapter="a"))
    assert [change.result() for change in changes] == [None] * 3
    assert (running.result(), later.result()) == (before, after)
    assert seen[-1]["adapters"] == ["a", "b"]
    assert isinstance(error := too_late.exception(PATIENCE), InvalidValueError) and error.param == "adapter"
    assert_idle(engine)


def test_a_name_that_is_not_loaded_is_blamed(engine):
    calls = [
        lambda: engine.generate(PROMPT, greedy(adapter="x")),
        lambda: engine.generate_batch([PROMPT], greedy(0, adapter="x")),
        lambda: engine.score(PROMPT, [], adapter="x"),
        lambda: engine.submit_choices(PROMPT, [TEXT], adapter="x"),
        lambda: engine.perplexity(TEXT, adapter="x"),
        lambda: engine.unload_adapter("x"),
    ]
    for call in calls:
        with pytest.raises(InvalidValueError, match="no adapter 'x': none is loaded") as raised:
            call()
        assert raised.value.param == "adapter"
    for call in lambda: SamplingParams(adapter=1), lambda: engine.score(PROMPT, TEXT, adapter=[]):
        with pytest.raises(InvalidTypeError, match="name of an adapter"):
            call()
    with pytest.raises(TypeError, match="name of an adapter"):
        engine.unload_adapter(None)


def test_the_limits_name_their_options_and_a_refusal_changes_nothing(load, tiny, lora):
    small, large = lora(tiny()), lora(tiny(), r=5)
    engine = with_adapters(load(max_loras=1, max_lora_rank=4), a=small)
    with pytest.raises(ValueError, match=r"room for 1 adapters: unload one, or .* max_loras"):
        engine.load_adapter("b", small.folder)
    with pytest.raises(CheckpointError, match="has rank 5, but max_lora_rank is 4"):
        engine.load_adapter("a", large.folder)
    with pytest.raises(CheckpointError, match=r"embed_tokens\.base_layer\.weight is not this model's"):
        engine.load_adapter("a", lora(tiny(seed=1), target_modules=["embed_tokens"]).folder)
    assert engine.stats()["adapters"] == ["a"]
    assert_like_peft(engine, small)
    for call in lambda: load(max_loras=0).load_adapter("a", small.folder), lambda: load(small, max_loras=0):
        with pytest.raises(ValueError, match="larger max_loras"):
            call()


def test_an_adapter_as_the_model_brings_its_base_and_its_tokenizer(load, tiny, lora, tmp_path):
    adapter, other = lora(tiny()), lora(tiny(), seed=1)
    engine = with_adapters(load(adapter), other=other)
    assert_like_peft(engine, adapter, None)
    assert_like_peft(engine, other, "other")
    assert (engine.stats()["model"], engine.stats()["adapters"]) == (str(adapter.folder), ["default", "other"])
    engine.unload_adapter("default")
    assert engine.generate("The sea", seeded()) == load().generate("The sea", seeded())

    folder = shutil.copytree(adapter.folder, tmp_path / "adapter")
    write_tokenizer(folder)
    update_json(folder / "tokenizer_config.json", chat_template="tea")
    assert engine.decode(load(folder).encode([{"role": "user", "content": "Hi"}])) == "tea"
    with pytest.raises(ValueError, match="is itself an adapter"):
        load(folder, lora=other.folder)
    for base in None, str(tmp_path / "gone"), str(folder):
        update_json(folder / "adapter_config.json", base_model_name_or_path=base)
        with pytest.raises(CheckpointError, match="Pass its base as the model"):
            load(folder)


def test_what_needs_a_whole_model_refuses_an_adapter(load, tiny, lora, tmp_path):
    folder = lora(tiny()).folder
    for call in load_model, lambda _: save_quantized(folder, tmp_path / "out"), lambda _: load(draft=folder):
        with pytest.raises(CheckpointError, match="needs a whole model"):
            call(folder)


def test_an_adapter_beside_base_weights_is_a_warning(load, tiny, lora, tmp_path):
    adapter = lora(tiny())
    folder = shutil.copytree(adapter.folder, shutil.copytree(tiny().folder, tmp_path / "both"), dirs_exist_ok=True)
    with pytest.warns(UserWarning, match="has a LoRA adapter beside its weights"):
        engine = load(folder)
    assert engine.generate(PROMPT, seeded()) == load().generate(PROMPT, seeded())
    engine.load_adapter("a", folder)
    assert_like_peft(engine, adapter)
    with pytest.warns(UserWarning, match="beside its weights"):
        save_quantized(folder, tmp_path / "saved")
    assert not list((tmp_path / "saved").glob("adapter*"))


def test_the_command_line_takes_an_adapter_as_the_model_or_beside_it(load, tiny, lora):
    folder, flags = lora(tiny()).folder, ["--temperature", "0", "--max-tokens", "12", "The sea"]
    expected, plain = (load(each).generate("The sea", greedy(12, ignore_eos=False)).text for each in (folder, None))
    for model in [folder], [tiny().folder, "--lora", folder, "--max-loras", "1", "--max-lora-rank", "4"]:
        assert run("generate", "--model", *model, *flags).out.strip() == expected.strip() != plain.strip()
