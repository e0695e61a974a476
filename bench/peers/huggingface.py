"""transformers: eager, or with a static cache and a compiled decode step."""

import sys
from importlib.metadata import version
from time import perf_counter

import torch

from bench.material import folder


class Transformers:
    def __init__(self, model: str, threads: int, dtype: str, compiled: bool = False) -> None:
        if old := version("transformers").startswith("4."):
            sys.modules["kernels"] = None  # Optional there, and version 5's is too new for it.
        import transformers

        torch.set_num_threads(threads)
        transformers.logging.set_verbosity_error()
        keyword = "torch_dtype" if old else "dtype"
        self.model = transformers.AutoModelForCausalLM.from_pretrained(
            folder(model), **{keyword: getattr(torch, dtype)}
        )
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
    def generate(
        self, prompts: list[list[int]], new: int, samples: int = 0, beams: int = 0, dola: str | None = None
    ) -> dict:
        options = dict(self.options, num_beams=beams or 1)
        if samples:
            options |= {"do_sample": True, "top_k": 0, "num_return_sequences": samples}
        if dola:
            options |= {"dola_layers": dola}
        times = []

        def note_time(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            times.append(perf_counter())
            return scores

        ids, start = torch.tensor(prompts), perf_counter()
        output = self.model.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=new, eos_token_id=None,
            logits_processor=[note_time], **options,
        )  # fmt: skip
        total = perf_counter() - start
        if self.options and new > 1 and not torch._dynamo.utils.counters["stats"]["unique_graphs"]:
            raise RuntimeError("transformers did not compile its step")
        return {"first": times[0] - start, "total": total, "tokens": output[:, ids.shape[1] :].tolist()}

    @torch.inference_mode()
    def choose(self, context: list[int], choices: list[list[int]]) -> dict:
        """One pass over the context, and one over all the choices, which are of one length, from its cache."""
        start, ids = perf_counter(), torch.tensor(choices)
        shared = self.model(torch.tensor([context]), logits_to_keep=1, use_cache=True)
        shared.past_key_values.batch_repeat_interleave(len(choices))
        later = self.model(ids[:, :-1], past_key_values=shared.past_key_values).logits
        logits = torch.cat([shared.logits.expand(len(choices), -1, -1), later], dim=1)
        scores = logits.float().log_softmax(2).gather(2, ids[:, :, None]).sum((1, 2)).tolist()
        return {"total": perf_counter() - start, "scores": scores}
