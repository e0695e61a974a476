"""The text that a model is calibrated on, and the other text on which the result is measured."""

from dataclasses import replace
from pathlib import Path
from random import Random
from typing import NamedTuple

import torch
from torch import Tensor

from lockstep.engine.api.options import LoadOptions
from lockstep.engine.api.params import SamplingParams
from lockstep.engine.engine import Engine
from lockstep.engine.startup import start
from lockstep.models.checkpoint.source import Checkpoint
from lockstep.support.progress import track
from lockstep.text.tokenizer import Tokenizer, load_tokenizer

LENGTH, SEQUENCES, HELD_OUT = 256, 32, 4  # The last counts the sequences that calibration does not see.
_LEAST_LENGTH = 16
_AT_ONCE = 18  # The engine writes this many sequences side by side.
_CHARACTERS_READ, _LEAST_TOKENS = 1 << 22, 512  # A longer text is cut, and a shorter one is refused.


class Samples(NamedTuple):
    """Both are token ids of the shape `[sequences, length]`."""

    calibration: Tensor
    held_out: Tensor


def choose_samples(checkpoint: Checkpoint, folder: Path, weights: str, text: str | None, length: int) -> Samples:
    """Sequences of `length` tokens from `text`, or else from the model. `folder` has the tokenizer, if there is one."""
    tokenizer = load_tokenizer(folder, checkpoint.config)
    if length < _LEAST_LENGTH:
        raise ValueError(f"calibration needs {_LEAST_LENGTH} positions, and {checkpoint.name} has only {length}")
    if text is not None:
        return cut_samples(text, tokenizer, length)
    options = LoadOptions(
        checkpoint, tokenizer=folder if tokenizer else None, weights=weights, cache_dtype="bf16",  # type: ignore[arg-type]
        device="cpu", compile="eager", max_batch=_AT_ONCE, max_seq_len=length,
    )  # fmt: skip
    with Engine(start(options)) as engine:
        return write_samples(engine, length)


def write_samples(engine: Engine, length: int) -> Samples:
    """The model's own text at temperature 1, from fixed seeds. A random first token gives each sequence its subject."""
    tokenizer, random = engine.tokenizer, Random(0)
    opening = tokenizer.prefix if tokenizer else ()
    rows = engine.stats()["vocab_size"]
    vocabulary = min(rows, tokenizer.vocab_size) if tokenizer else rows
    prompts = [[*opening, random.randrange(vocabulary)] for _ in range(SEQUENCES + HELD_OUT)]
    params = SamplingParams(max_tokens=length - len(prompts[0]), temperature=1, ignore_eos=True)
    futures = [engine.submit(prompt, replace(params, seed=seed))[0] for seed, prompt in enumerate(prompts)]
    written = track((future.result().token_ids for future in futures), len(futures), "Writing text to calibrate on")
    sequences = torch.tensor([prompt + ids for prompt, ids in zip(prompts, written, strict=True)])
    return Samples(sequences[:SEQUENCES], sequences[SEQUENCES:])


def cut_samples(text: str, tokenizer: Tokenizer | None, length: int) -> Samples:
    """Passages from all over `text`, which do not overlap. Each begins as a prompt would."""
    if tokenizer is None:
        raise ValueError("calibration_text needs a tokenizer, and this model has none")
    opening, ids = list(tokenizer.prefix), tokenizer.encode(text[:_CHARACTERS_READ], add_special_tokens=False)
    if len(ids) < _LEAST_TOKENS:
        raise ValueError(f"calibration_text has {len(ids)} tokens, and needs at least {_LEAST_TOKENS}")
    size = length - len(opening)
    count = min(SEQUENCES + HELD_OUT, len(ids) // size)
    starts = [len(ids) * number // count for number in range(count)]
    Random(0).shuffle(starts)
    sequences = torch.tensor([opening + ids[first : first + size] for first in starts])
    held_out = max(1, count * HELD_OUT // (SEQUENCES + HELD_OUT))
    return Samples(sequences[held_out:], sequences[:held_out])
