"""Random LoRA adapters for the tiny checkpoints, as PEFT writes them."""

import copy
import warnings
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

TABLES = ["embed_tokens", "lm_head", "down_proj"]
# It has every kind of term: ranks that fill no panel or several, a gate and a value that differ, and both tables.
UNEVEN = {
    "target_modules": [*TABLES, "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj"],
    "rank_pattern": {"up_proj": 19, "1.self_attn.v_proj": 33},
    "alpha_pattern": {r"^model\.layers\.0\..*gate_proj": 11},
}


@dataclass(frozen=True)
class TinyAdapter:
    folder: Path
    model: torch.nn.Module  # The base with this adapter, in PEFT.

    def merged(self):
        return copy.deepcopy(self.model).merge_and_unload()


def write_adapter(base, folder, *, seed=0, dtype=torch.float32, **config):
    """`base` is a `Tiny`. Neither factor is zero, and each module's update is about a third of its output."""
    peft = pytest.importorskip("peft")
    config = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear", "task_type": "CAUSAL_LM"} | config
    generator = torch.Generator().manual_seed(seed)
    with warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=[]):
        model = peft.get_peft_model(copy.deepcopy(base.model), peft.LoraConfig(**config)).eval().requires_grad_(False)
        for name, parameter in model.named_parameters():
            if ".lora_" in name and parameter.ndim == 2:
                size = 0.2 if "embedding" in name else (0.25 if "lora_B" in name else 1) / parameter.shape[1] ** 0.5
                parameter.copy_((torch.randn(parameter.shape, generator=generator) * size).to(dtype))
        model.peft_config["default"].base_model_name_or_path = str(base.folder)
        model.save_pretrained(folder)
    return TinyAdapter(folder, model)


def linear_modules(model):
    """What "all-linear" stands for, but without a mixture's experts, to which PEFT extends it."""
    return [name for name, module in model.named_modules() if type(module) is torch.nn.Linear and name != "lm_head"]
