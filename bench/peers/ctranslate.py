"""CTranslate2. Its decoding loop is native; Python sees the first token and the result."""

import json
import os
import re
import shutil
import subprocess
import sys
from time import perf_counter

import ctranslate2

from bench.material import converted, folder


class CTranslate2:
    def __init__(self, model: str, threads: int, weights: str) -> None:
        path = converted(model, f"ctranslate2-{weights}")
        if not path.exists():
            partial = path.with_suffix(".partial")
            shutil.rmtree(partial, ignore_errors=True)
            arguments = ["--model", folder(model), "--quantization", weights, "--output_dir", partial]
            converter = "from ctranslate2.converters.transformers import main; main()"
            subprocess.run([sys.executable, "-c", converter, *arguments], check=True)
            partial.rename(path)
        self.path = path
        self.vocabulary = json.loads((path / "vocabulary.json").read_text())
        self.generator = ctranslate2.Generator(str(path), compute_type=weights, intra_threads=threads)

    def instruction_set(self) -> str:
        """It is told only in the log, when a process loads its first model."""
        command = [sys.executable, "-c", "import sys, ctranslate2; ctranslate2.Generator(sys.argv[1])", self.path]
        log = subprocess.run(command, env=os.environ | {"CT2_VERBOSE": "1"}, capture_output=True, text=True).stderr
        return re.search(r"Selected ISA: (\w+)", log)[1]

    def generate(self, prompts: list[list[int]], new: int) -> dict:
        pieces, times = [[self.vocabulary[token] for token in prompt] for prompt in prompts], []
        # A callback takes the GIL at every token, so a batch, which is timed as a whole, goes without.
        callback = (lambda _: times.append(perf_counter()) or False) if len(prompts) == 1 else None
        start = perf_counter()
        results = self.generator.generate_batch(
            pieces, max_length=new, end_token=[], include_prompt_in_result=False, callback=callback
        )
        total, tokens = perf_counter() - start, [result.sequences_ids[0] for result in results]
        return {"first": times[0] - start if times else None, "total": total, "tokens": tokens}
