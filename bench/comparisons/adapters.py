"""A batch whose requests have LoRA adapters, beside the same batch without them."""

import json
import tempfile
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import save_file

from bench.contest import SPEED, Contest, comparison
from bench.material import HEADLINE
from bench.sides import Side
from bench.turns import Figure, take_turns
from lockstep.models.families import read_architecture
from lockstep.models.random_weights import stored_shapes

BATCH, ADAPTERS, RANK, PROMPT, NEW = 8, 4, 16, 8, 32
KEPT = 0.85


def write_adapter(config: dict, folder: Path, seed: int) -> Path:
    """Random factors for every linear module of the blocks. They are float32, as PEFT saves them by default."""
    generator, tensors = torch.Generator().manual_seed(seed), {}
    for stored, shape in stored_shapes(read_architecture(config)).items():
        if len(shape) == 2 and stored.parts[0].startswith("blocks.") and not stored.stack:
            module, (outputs, inputs) = (
                stored.names[0].removesuffix(".weight"),
                shape[:: -1 if stored.transposed else 1],
            )
            for factor, own in ("A", (RANK, inputs)), ("B", (outputs, RANK)):
                tensors[f"base_model.model.{module}.lora_{factor}.weight"] = torch.randn(own, generator=generator) / 100
    folder.mkdir()
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": RANK, "lora_alpha": RANK}))
    save_file(tensors, folder / "adapter_model.safetensors")
    return folder


@comparison("135M", HEADLINE)
def adapters(contest: Contest) -> Iterator[Figure]:
    """A batch of 8 with four all-linear adapters of rank 16, beside the same batch with none, in int8 and exact."""

    def speed(side: Side, names: Sequence[str | None], turn: int) -> float:
        return BATCH * NEW / side.call("generate", contest.passages(PROMPT, BATCH, turn), NEW, names)["total"]

    scratch = Path(contest.enter_context(tempfile.TemporaryDirectory()))
    folders = [write_adapter(contest.config, scratch / str(seed), seed) for seed in range(ADAPTERS)]
    for weights in "int8", "exact":
        with contest.lockstep(weights) as side:
            for folder in folders:
                side.call("load_adapter", folder.name, str(folder))
            runs = {"ours": [folder.name for folder in folders], "plain": [None]}
            rates = take_turns({run: partial(speed, side, names) for run, names in runs.items()}, contest.rounds)
        task = f"Batch of {BATCH} with {ADAPTERS} adapters of rank {RANK}, {weights}"
        yield Figure(task, SPEED, rates["ours"], "no adapters", rates["plain"], KEPT)
