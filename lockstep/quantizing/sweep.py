"""Runs a model on some text with only one block's weights in memory at a time."""

from collections import defaultdict

import torch
from torch import Tensor

from lockstep.kernels.backends import resolve_backend
from lockstep.models.checkpoint.source import Checkpoint
from lockstep.models.decoder import Decoder
from lockstep.models.inventory import architecture_of, as_stored
from lockstep.models.loading import run_transfers
from lockstep.models.storage import choose_storage
from lockstep.models.transfers import Transfer
from lockstep.support.cores import usable_cores
from lockstep.support.memory import allocate_cache, release_buffers
from lockstep.support.progress import track
from lockstep.torchtune.inputs import flatten_call


class Sweep:
    """A decoder that can run once. Each block reads its weights when its turn comes, and drops them afterwards."""

    def __init__(self, checkpoint: Checkpoint, weights: str) -> None:
        architecture, cpu = architecture_of(checkpoint, max_seq_len=1), torch.device("cpu")
        storage = choose_storage(checkpoint, architecture, weights, resolve_backend("auto", cpu, None), cpu)
        self.model = model = Decoder(architecture.config, storage)
        allocate_cache(model, cpu)  # Unlike `allocate_weights`, it takes memory only when written.
        model.fill_constants()
        self.transfers = [Transfer(checkpoint, stored, model.parts) for stored in as_stored(checkpoint, architecture)]
        # No later pass needs the keys and values, so all the layers of a kind take turns in one place.
        for state in model.states:
            model.states[state] = 1
        for block in model.blocks:
            block.get_submodule("mixer").layer = 0  # type: ignore[assignment]

    def run(self, tokens: Tensor, description: str) -> Tensor:
        """The last block's output `[tokens, dim]` for `tokens` `[sequences, length]`. The output layer stays loaded."""
        model, stages = self.model, defaultdict[str, list[Transfer]](list)
        for transfer in self.transfers:
            first, second, *_ = transfer.stored.parts[0].split(".")
            stages[second if first == "blocks" else "outside"].append(transfer)
        run_transfers(stages["outside"], usable_cores())
        x, context = model.begin(*flatten_call(model, None, tokens, None, None, None, True, False))
        for number, block in track(enumerate(model.blocks), len(model.blocks), description):
            run_transfers(stages[str(number)], usable_cores())
            x = block(x, context)
            release_buffers(block)
        return x
