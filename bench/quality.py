"""What quantising costs.

The mean KL divergence from transformers in float32, over every position of some English prose. The reference's
log-probabilities and llama.cpp's figures are kept on disk, so that a second run computes only Lockstep's.
"""

import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from bench.material import converted, folder, passages
from lockstep import Engine, SamplingParams, TransformerDecoder, load_model

WINDOW, WINDOWS = 512, 4
STRIDE = 8  # An engine gives the logits of one position for each request, so it is judged at every eighth.
CONVERSION_TOLERANCE = 1e-3  # Of F16's KL. A mistake in the GGUF file gives hundreds of times more.


class Quality(NamedTuple):
    kl: float
    bytes: int


class Judge:
    def __init__(self, model: str) -> None:
        self.model, self.windows = model, passages(model, WINDOW, WINDOWS)
        self.key = hashlib.sha256(str(self.windows).encode()).hexdigest()[:8]  # The text differs between Pythons.
        path = converted(model, f"logprobs-{self.key}.pt")
        if not path.exists():
            torch.save(self._reference(), path.with_suffix(".partial"))
            path.with_suffix(".partial").rename(path)
        self.exact = torch.load(path, mmap=True)
        self._measured: dict[tuple[Path, str], Quality] = {}

    def lockstep(self, source: Path, weights: str) -> Quality:
        if (source, weights) not in self._measured:
            self._measured[source, weights] = self._measure(load_model(source, weights=weights))
        return self._measured[source, weights]

    def _measure(self, decoder: TransformerDecoder) -> Quality:
        # Rope frequencies are not weights: they follow from the config, and llama.cpp's size leaves them out.
        size = sum(buffer.nbytes for name, buffer in decoder.named_buffers() if not name.endswith("frequencies"))
        # The cache that an engine gives quantised weights, and llama.cpp's too.
        decoder.setup_caches(1, torch.float16, decoder_max_seq_len=WINDOW)

        def logits(ids: list[int]) -> Tensor:
            decoder.reset_caches()
            return decoder(torch.tensor([ids]))[0]

        return Quality(self._mean_kl(logits), size)

    def engine(self, engine: Engine) -> float:
        """The mean KL of an engine that reuses prefixes, through its public API."""
        params = SamplingParams(max_tokens=1, temperature=0, return_logits=True)

        def logits(ids: list[int]) -> Tensor:
            return torch.cat([engine.generate(ids[:end], params).logits for end in range(STRIDE, WINDOW + 1, STRIDE)])

        return self._mean_kl(logits, stride=STRIDE)

    def llama_cpp(self, weights: str) -> Quality:
        import llama_cpp

        from bench.peers.llamacpp import LlamaCpp

        path = converted(self.model, f"quality-{weights}-{llama_cpp.__version__}-{self.key}.json")
        if not path.exists():
            peer = LlamaCpp(self.model, torch.get_num_threads(), weights)
            kl = self._mean_kl(lambda ids: torch.from_numpy(peer.logits(ids)), 1 if weights == "F16" else WINDOWS)
            path.write_text(json.dumps([kl, peer.weight_bytes()]))
        return Quality(*json.loads(path.read_text()))

    def check_conversion(self) -> float:
        if not (kl := self.llama_cpp("F16").kl) < CONVERSION_TOLERANCE:
            raise RuntimeError(f"llama.cpp's F16 of {self.model} is not the same model: KL {kl}")
        return kl

    @torch.inference_mode()
    def _reference(self) -> list[Tensor]:
        from transformers import AutoModelForCausalLM

        reference = AutoModelForCausalLM.from_pretrained(folder(self.model), dtype=torch.float32)
        return [reference(torch.tensor([ids])).logits[0].log_softmax(1) for ids in self.windows]

    def _mean_kl(self, logits: Callable[[list[int]], Tensor], windows: int = WINDOWS, stride: int = 1) -> float:
        pairs = zip(self.windows[:windows], (each[stride - 1 :: stride] for each in self.exact[:windows]), strict=True)
        sums = [(exact.exp() * (exact - logits(ids).log_softmax(1))).sum(1) for ids, exact in pairs]
        return torch.cat(sums).mean().item()
