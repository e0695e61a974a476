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
        """One pass for each choice, with logits only where they are needed."""
        start, scores = perf_counter(), []
        for choice in choices:
            ids = torch.tensor([context + choice[:-1]])
            logits = self.model(ids, logits_to_keep=len(choice), use_cache=False).logits[0]
            scores.append(logits.float().log_softmax(1)[range(len(choice)), choice].sum().item())
        return {"total": perf_counter() - start, "scores": scores}
