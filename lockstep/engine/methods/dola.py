"""DoLa: decoding by contrasting the last layer with an earlier one (Chuang et al. 2024)."""

import copy
import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from lockstep.engine.methods.generation import Generation
from lockstep.engine.runner.runner import Outputs
from lockstep.engine.scheduling.jobs import Rows, Steps
from lockstep.engine.slots import Slot
from lockstep.engine.tokens import processors
from lockstep.engine.tokens.sampler import Chooser, draw_from
from lockstep.models.config import DecoderConfig
from lockstep.models.decoder import TransformerDecoder
from lockstep.models.sharding.shard import join_shards

_LOG_PLAUSIBLE = math.log(0.1)  # Tokens less likely than this share of the best one are cut.


def candidate_layers(choice: str | Sequence[int], config: DecoderConfig) -> list[int]:
    count = len(config.layers)
    # Through a tied output layer, the first states say little but which token came in.
    start = min(2, count - 1) if config.tied else 0
    if choice == "low":
        layers = [start] if start == count // 2 else list(range(start, count // 2 if count <= 40 else 20, 2))
    elif choice == "high":
        layers = list(range(count // 2 if count <= 40 else count - 20, count, 2))
    else:
        layers = [layer for layer in choice if isinstance(layer, int) and layer < count]
    if not layers:
        raise ValueError(f"dola_layers {choice!r} leaves no candidate among this model's {count} layers")
    return layers


def final_and_premature(model: TransformerDecoder, states: Tensor, layers: list[int]) -> tuple[Tensor, Tensor]:
    """For `states` `[layers + 1, dim]`: the logits, and the log-probabilities of the layer that differs most."""
    # A soft cap belongs to the last layer alone. Without one, a single call reads the weights once.
    if model._head.softcap:
        uncapped = copy.copy(model._head)
        uncapped.softcap = 0.0
        logits = torch.cat([model._head(states[-1:]), uncapped(states[layers])])
    else:
        logits = model._head(states[[-1, *layers]])
    logits = join_shards(model, logits, dim=1)
    logprobs = logits.log_softmax(dim=1)
    final, candidates = logprobs[:1], logprobs[1:]
    if len(layers) == 1:
        return logits[:1], candidates
    probabilities = logits.softmax(dim=1)
    mean = probabilities[1:].add_(probabilities[0]).mul_(0.5).clamp_(min=1e-37)
    # KL(M || P) + KL(M || Q): the reverse of the textbook Jensen-Shannon divergence, as transformers had it.
    divergences = mean.log().mul_(2).sub_(final).sub_(candidates).mul_(mean).sum(dim=1)
    return logits[:1], candidates[divergences.argmax(), None]


def decode_with_dola(generation: Generation, slots: list[Slot], layers: list[int]) -> Steps[None]:
    [slot], runtime, chooser = slots, generation.runtime, generation.chooser
    while generation.finish_reason is None:
        feed = generation.next_feed(slot)
        feed.wanted, feed.inspected = 0, 1
        [rows] = yield [feed]
        logits, premature = final_and_premature(runtime.model, rows.states[0], layers)
        draw = draw_from(logits, chooser.sampling, len(generation.tokens), runtime.backend)
        outputs = Outputs(draw.tokens.tolist(), draw.logprobs.tolist(), draw.summary, logits, rows.states)
        contrast = partial(_contrast, chooser, premature)
        generation.accept(generation.choose(slot, Rows(outputs, range(1), range(1)), process=contrast))


def _contrast(chooser: Chooser, premature: Tensor, tokens: list[int], logits: Tensor) -> Tensor:
    # Masks come before the cut, or they could remove every token that it leaves.
    final = processors.apply(chooser.masks, tokens, logits.log_softmax(dim=1))
    scores = (final - premature).masked_fill(final < final.max() + _LOG_PLAUSIBLE, -torch.inf)
    return processors.apply(chooser.adjustments, tokens, scores)


def contrasted_logits(model: TransformerDecoder, states: Tensor, layers: list[int]) -> Tensor:
    """For scoring, which leaves the cut out: `[tokens, vocab]` from `states` `[tokens, layers + 1, dim]`."""
    pairs = (final_and_premature(model, token_states, layers) for token_states in states)
    return torch.cat([logits.log_softmax(dim=1) - premature for logits, premature in pairs])
