"""transformers: eager, or with a static cache and a compiled decode step."""

from time import perf_counter

import torch
import transformers

from bench.material import folder


class Transformers:
    def __init__(self, model: str, threads: int, dtype: str, compiled: bool = False) -> None:
        torch.set_num_threads(threads)
        transformers.logging.set_verbosity_error()
        self.model = transformers.AutoModelForCausalLM.from_pretrained(folder(model), dtype=getattr(torch, dtype))
        self.model.generation_config = transformers.GenerationConfig(pad_token_id=0)  # No eos, no sampling defaults.
        self.options = {}
        if compiled:
            config = transformers.CompileConfig(mode="default", fullgraph=True)
            config._compile_all_devices = True  # Otherwise `generate` compiles only on a GPU.
            self.options = {"cache_implementation": "static", "compile_config": config}

    @staticmethod
    def instruction_set() -> str:
        return torch.backends.cpu.get_cpu_capability()

    @torch.inference_mode()
    def generate(self, prompts: list[list[int]], new: int) -> dict:
        times = []

        def note_time(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            times.append(perf_counter())
            return scores

        ids, start = torch.tensor(prompts), perf_counter()
        output = self.model.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=new, eos_token_id=None,
            logits_processor=[note_time], **self.options,
        )  # fmt: skip
        total = perf_counter() - start
        if self.options and new > 1 and not torch._dynamo.utils.counters["stats"]["unique_graphs"]:
            raise RuntimeError("transformers did not compile its step")
        return {"first": times[0] - start, "total": total, "tokens": output[:, ids.shape[1] :].tolist()}
