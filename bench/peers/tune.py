"""torchtune's `generate` with a static cache and a compiled `generate_next_token`. Llama checkpoints only."""

import json
from time import perf_counter
from typing import Any

import torch
from safetensors.torch import load_file
from torchtune import generation
from torchtune.models.convert_weights import hf_to_tune
from torchtune.models.llama2 import llama2

from bench.material import folder


class Torchtune:
    def __init__(self, model: str, threads: int, dtype: str, capacity: int) -> None:
        torch.set_num_threads(threads)
        config = json.loads((folder(model) / "config.json").read_text())
        heads, kv_heads, dim = config["num_attention_heads"], config["num_key_value_heads"], config["hidden_size"]
        self.model = llama2(
            config["vocab_size"], config["num_hidden_layers"], heads, kv_heads, dim, capacity,
            intermediate_dim=config["intermediate_size"], norm_eps=config["rms_norm_eps"],
            rope_base=config["rope_theta"],
        )  # fmt: skip
        stored = load_file(folder(model) / "model.safetensors")
        stored.setdefault("lm_head.weight", stored["model.embed_tokens.weight"])
        self.model.load_state_dict(hf_to_tune(stored, heads, kv_heads, dim))
        self.model.to(getattr(torch, dtype)).eval().requires_grad_(False)
        self.model.setup_caches(1, getattr(torch, dtype), decoder_max_seq_len=capacity)
        self.step = torch.compile(generation.generate_next_token, fullgraph=True)

    def instruction_set(self) -> str:
        return torch.backends.cpu.get_cpu_capability()

    def generate(self, prompts: list[list[int]], new: int) -> dict:
        times = []

        def step(*arguments: Any, **keywords: Any) -> Any:  # The prefill, and so the first token, comes before it.
            times.append(perf_counter())
            return self.step(*arguments, **keywords)

        self.model.reset_caches()
        ids, start = torch.tensor(prompts), perf_counter()
        tokens, _ = generation.generate(
            self.model, ids, max_generated_tokens=new, pad_id=-1, temperature=0, custom_generate_next_token=step
        )
        return {
            "first": times[0] - start,
            "total": perf_counter() - start,
            "tokens": tokens[:, ids.shape[1] :].tolist(),
        }
