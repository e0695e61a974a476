"""Updates from models as PyTorch, PEFT and TRL really wrap them."""

import runpy
from copy import deepcopy
from functools import partial

import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from lockstep import Engine
from tests.checkpoints import require_transformers_5
from tests.engine.support import PROMPT, QUIET, assert_greedy, assert_near, greedy, logprobs_of, seeded
from tests.engine.test_parallel import ROOT, results_of_two


def with_adapter(model, kind="LoraConfig", **options):
    """A copy of `model` under an adapter that has been trained, as far as its values tell."""
    require_transformers_5("is too old for peft")
    peft = pytest.importorskip("peft")
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        adapted = peft.get_peft_model(deepcopy(model), getattr(peft, kind)(**options))
        for parameter in adapted.parameters():
            if parameter.requires_grad:
                parameter.add_(torch.randn_like(parameter), alpha=0.05)
    return adapted.eval()


def follow(engine, weights, model):
    engine.update_weights(weights)
    with torch.no_grad():
        assert_greedy(model, engine.generate(PROMPT, greedy()))


@pytest.mark.parametrize("held", [lambda model: model, torch.nn.Module.state_dict, torch.nn.Module.named_parameters])
def test_wrappers_at_any_depth(engine, tiny, held):
    other = tiny(seed=1).model
    wrapped = deepcopy(other)
    layers = wrapped.model.layers
    layers[0] = torch.compile(checkpoint_wrapper(layers[0]), backend="eager")
    layers[1].mlp = torch.nn.ModuleDict({"_fsdp_wrapped_module": checkpoint_wrapper(layers[1].mlp)})
    wrapped = torch.nn.ModuleDict({"module": torch.compile(wrapped, backend="eager")})
    follow(engine, held(wrapped), other)


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"target_modules": "all-linear", "use_rslora": True, "alpha_pattern": {"up_proj": 3}}),
        ("llama", {"target_modules": ["embed_tokens", "v_proj"], "modules_to_save": ["lm_head", "norm"]}),
        ("llama", {"use_dora": True, "trainable_token_indices": [40, 41]}),
        ("llama", {"kind": "IA3Config"}),
        ("gpt2", {"target_modules": "all-linear", "lora_bias": True}),
        ("qwen3_moe", {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}),
    ],
)
def test_a_peft_model_is_merged_on_the_way_and_left_as_it_was(load, tiny, family, options):
    engine, adapted = load(tiny(family)), with_adapter(tiny(family).model, **options)
    before, base = deepcopy(adapted.state_dict()), engine.generate(PROMPT, greedy())
    with torch.autocast("cpu"):
        engine.update_weights(torch.nn.ModuleDict({"module": adapted}))
    torch.testing.assert_close(adapted.state_dict(), before, atol=0, rtol=0)
    follow(engine, {}, adapted)
    assert engine.generate(PROMPT, greedy()).logprobs != base.logprobs


def test_only_the_adapters_in_use_count_and_only_once(engine, model):
    options = {"target_modules": "all-linear", "modules_to_save": ["lm_head"]}
    adapted = with_adapter(model, **options)
    adapted.add_adapter("ref", type(adapted.peft_config["default"])(init_lora_weights=False, **options))
    follow(engine, adapted, adapted)
    adapted.merge_adapter()
    follow(engine, adapted, adapted)
    with adapted.disable_adapter():
        follow(engine, adapted, model)
    adapted.unmerge_adapter()
    adapted.set_adapter("ref")
    follow(engine, adapted, adapted)


def test_a_peft_models_tensors_by_name(engine, model):
    adapted = with_adapter(model, target_modules="all-linear", modules_to_save=["lm_head"])
    with pytest.raises(ValueError, match=r"lora_A.*Pass the PEFT model itself"):
        engine.update_weights(adapted.named_parameters())
    adapted.merge_adapter()
    follow(engine, (pair for pair in adapted.named_parameters() if "lora_" not in pair[0]), adapted)


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("options", [{"target_modules": ["lm_head"]}, {"modules_to_save": ["lm_head"]}])
def test_an_adapter_that_unties_the_output_layer_is_refused(load, tiny, options):
    tied = tiny(tie_word_embeddings=True)
    with pytest.raises(ValueError, match="keep them tied"):
        load(tied).update_weights(with_adapter(tied.model, **options))


def test_two_ranks_gather_and_refuse_together(tiny, tmp_path):
    adapted = with_adapter(tiny(seed=1).model, target_modules="all-linear")
    torch.save(adapted, tmp_path / "adapted.pt")
    ranks = results_of_two("sharded_trainer", tmp_path, tiny().folder, tmp_path / "adapted.pt")
    assert "NaN" in ranks[0]["refusals"][0] and "another rank" in ranks[1]["refusals"][0]
    for rank in ranks:
        assert "other tensors" in rank["refusals"][1]
        assert rank["refused"] == rank["before"]
        for name, model, version in ("base", tiny(seed=1).model, 1), ("adapted", adapted, 2):
            assert rank[name]["weights_version"] == version
            with torch.no_grad():
                assert_near(rank[name]["logprobs"], logprobs_of(model, PROMPT, rank[name]["token_ids"]))


def test_repeated_prompts_need_a_seed_each(engine):
    def distinct(*arguments, **options):
        return len({tuple(out.token_ids) for out in engine.generate_batch(*arguments, **options)})

    assert distinct([PROMPT] * 3, seeded(seed=1)) == 1
    assert distinct([PROMPT] * 3, [seeded(seed=seed) for seed in range(3)]) == 3
    assert distinct([PROMPT], seeded(seed=1), n=3) == 3


@pytest.mark.filterwarnings("ignore:.pin_memory")
def test_the_grpo_example_on_the_real_trl(tiny, tmp_path, monkeypatch):
    require_transformers_5("is too old for trl")
    pytest.importorskip("trl")
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(Engine, "load", partial(Engine.load, **QUIET))
    checkpoint, steps = tiny(dtype=torch.bfloat16), []
    example = runpy.run_path(str(ROOT / "examples/grpo.py"))["train"].__globals__
    rollout = example["rollout"]

    def checked_rollout(engine, prompts, trainer):
        result = rollout(engine, prompts, trainer)
        assert engine.stats()["weights_version"] == len(steps) + 1 == trainer.state.global_step + 1
        assert prompts == [prompts[0]] * 4 + [prompts[4]] * 4
        template = trainer.processing_class.apply_chat_template(prompts, add_generation_prompt=True, return_dict=True)
        assert result["prompt_ids"] == template["input_ids"]
        drift = 0
        for prompt, ids, logprobs in zip(*result.values(), strict=True):
            with torch.no_grad():
                assert_near(logprobs, logprobs_of(trainer.model, prompt, ids, 0.8))
            first = logprobs_of(checkpoint.model, prompt, ids, 0.8)
            drift = max(drift, *(abs(old - new) for old, new in zip(first, logprobs, strict=True)))
        steps.append((drift, result["completion_ids"]))
        return result

    # A random model seldom ends its reply, so brevity would give a group's samples equal rewards.
    example.update(rollout=checked_rollout, brevity=lambda completion_ids, **_: [ids[0] for ids in completion_ids])
    example["train"](str(checkpoint.folder), steps=3, output_dir=str(tmp_path))
    drifts, samples = zip(*steps, strict=True)
    assert drifts[0] < 1e-4 and min(drifts[1:]) > 1e-3
    assert len({tuple(ids) for step in samples for ids in step}) == 24
