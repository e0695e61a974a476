"""mistral.rs. It reads the checkpoint's own folder, quantises it while loading, and takes prompts only as text."""

import os
from time import perf_counter

import mistralrs

from bench.material import folder, tokenizer


class MistralRs:
    def __init__(self, model: str, threads: int, weights: str, dtype: str = "Auto") -> None:
        os.environ.update(RAYON_NUM_THREADS=str(threads), CANDLE_NUM_THREADS=str(threads), HF_HUB_OFFLINE="1")
        which = mistralrs.Which.Plain(model_id=str(folder(model)), dtype=getattr(mistralrs.ModelDType, dtype))
        self.runner = mistralrs.Runner(which, in_situ_quant=weights, prefix_cache_n=0, token_source="none")
        self.tokenizer = tokenizer(model)

    @staticmethod
    def instruction_set() -> None:
        """It does not say."""

    def generate(self, prompts: list[list[int]], new: int) -> dict:
        """The reply has no `tokens`, since mistral.rs returns only text."""
        [text], start = self.tokenizer.decode_batch(prompts), perf_counter()
        request = mistralrs.CompletionRequest(text, "default", max_tokens=new, temperature=0, top_k=1, ignore_eos=True)
        usage = self.runner.send_completion_request(request).usage
        total = perf_counter() - start
        if usage.completion_tokens != new:
            raise RuntimeError(f"mistral.rs made {usage.completion_tokens} tokens, not {new}")
        return {"first": total - usage.total_completion_time_sec, "total": total}
