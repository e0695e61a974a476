"""Checkpoints as GGUF files. They take token ids, so they hold no tokenizer."""

import subprocess
import sys
from pathlib import Path

import llama_cpp

from bench.material import WEIGHTLESS, converted, folder


def gguf_file(model: str, weights: str) -> Path:
    """F16, or what llama.cpp's quantiser makes of it by default for a file type, such as Q8_0, Q4_K_M or IQ4_XS."""
    path = converted(model, f"{weights}.gguf")
    if path.exists():
        return path
    partial = path.with_suffix(".partial")
    if model in WEIGHTLESS:
        if weights != "Q4_0":
            raise ValueError(f"{model} has random weights only as Q4_0, not as {weights}")
        subprocess.run([sys.executable, "-m", "bench.peers.gguf_random", model, partial], check=True)
    elif weights == "F16":  # In another process, to keep torch and its OpenMP runtime out of llama.cpp's.
        subprocess.run([sys.executable, "-m", "bench.peers.gguf_writer", folder(model), partial], check=True)
    else:
        params = llama_cpp.llama_model_quantize_default_params()
        params.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{weights}")
        if llama_cpp.llama_model_quantize(bytes(gguf_file(model, "F16")), bytes(partial), params):
            raise RuntimeError(f"llama.cpp could not quantise {model} to {weights}")
    return partial.rename(path)
