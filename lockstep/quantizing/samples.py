"""The text that a model is calibrated on, and the other text on which the result is measured."""

from dataclasses import replace
from random import Random
from typing import NamedTuple

import torch
from torch import Tensor

from lockstep.engine.api.params import SamplingParams
from lockstep.engine.engine import Engine
from lockstep.models.checkpoint.source import Checkpoint
from lockstep.support.progress import track
from lockstep.text.tokenizer import Tokenizer

LENGTH, SEQUENCES, HELD_OUT = 256, 32, 4  # The last counts the sequences that calibration does not see.
_AT_ONCE = 18  # So many sequences are written side by side.
_CHARACTERS_READ, _LEAST_TOKENS = 1 << 22, 512  # Only so much of a text is used, however long it is.


class Samples(NamedTuple):
    """Each is `[sequences, length]`."""

    calibration: Tensor
    held_out: Tensor


def write_samples(checkpoint: Checkpoint, weights: str, tokenizer: Tokenizer | None, length: int) -> Samples:
    """The model's own text at temperature 1, from fixed seeds. A random first token gives each sequence its subject."""
    options = {"weights": weights, "device": "cpu", "compile": "eager", "max_batch": _AT_ONCE, "max_seq_len": length}
    opening, random = tokenizer.encode_prompt("") if tokenizer else [], Random(0)
    with Engine.load(checkpoint, cache_dtype="bf16", **options) as engine:  # type: ignore[arg-type]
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
    opening, ids = tokenizer.encode_prompt(""), tokenizer.encode(text[:_CHARACTERS_READ], add_special_tokens=False)
    if len(ids) < _LEAST_TOKENS:
        raise ValueError(f"calibration_text has {len(ids)} tokens, and needs at least {_LEAST_TOKENS}")
    size = length - len(opening)
    count = min(SEQUENCES + HELD_OUT, len(ids) // size)
    starts = [len(ids) * number // count for number in range(count)]
    Random(0).shuffle(starts)
    sequences = torch.tensor([opening + ids[start : start + size] for start in starts])
    held_out = max(1, count * HELD_OUT // (SEQUENCES + HELD_OUT))
    return Samples(sequences[held_out:], sequences[:held_out])
