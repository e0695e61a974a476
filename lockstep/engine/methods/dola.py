"""DoLa: decoding by contrasting the last layer with an earlier one (Chuang et al. 2024)."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from lockstep.engine.methods.generation import Generation
from lockstep.engine.runner.rows import Rows
from lockstep.engine.scheduling.jobs import Steps
from lockstep.engine.tokens.processors import call_users
from lockstep.engine.tokens.sampler import TokenSampler
from lockstep.kernels.ops.adapters import Adapters
from lockstep.kernels.ops.divergence import divergences
from lockstep.kernels.ops.sample import log_softmax
from lockstep.models.config import DecoderConfig
from lockstep.models.decoder import Decoder
from lockstep.support import exact

_LOG_PLAUSIBLE = exact.log(0.1)  # Tokens less likely than this share of the best one are cut.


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


def final_and_premature(
    model: Decoder, states: Tensor, layers: list[int], adapters: Adapters | None
) -> tuple[Tensor, Tensor]:
    """The logits of `states` `[layers + 1, dim]`, and the log-probabilities of the layer that differs most."""
    logits_of = partial(model.logits_of, adapters=adapters)
    # A soft cap belongs to the last layer alone. Without one, a single call reads the weights once.
    if model.config.logit_softcap:
        logits = torch.cat([logits_of(states[-1:]), logits_of(states[layers], capped=False)])
    else:
        logits = logits_of(states[[-1, *layers]])
    logprobs = log_softmax(logits, model.storage.backend)
    furthest = divergences(logprobs, backend=model.storage.backend).argmax() if len(layers) > 1 else 0
    return logits[:1], logprobs[1 + furthest, None]


def decode_with_dola(generation: Generation, layers: list[int]) -> Steps[None]:
    runtime, sampler = generation.runtime, generation.sampler
    adapters = runtime.adapters.of_one_row(generation.sequence.adapter)
    while generation.finish_reason is None:
        feed = generation.next_feed()
        feed.logit_rows, feed.state_rows = 0, 1
        [rows] = yield [feed]
        assert rows.hidden is not None
        logits, premature = final_and_premature(runtime.model, rows.hidden[0], layers, adapters)
        rows = Rows.sampled_from(logits, sampler.sampling, len(generation.tokens), runtime.backend, rows.hidden)
        generation.sample(rows, process=partial(_contrast, sampler, premature))


def _contrast(sampler: TokenSampler, premature: Tensor, tokens: list[int], logits: Tensor) -> Tensor:
    # Masks come before the cut, or they could remove every token that it leaves.
    edits, final = sampler.edits_after(tokens), log_softmax(logits, sampler.runtime.backend)
    final = edits.mask(final) if edits else final
    scores = (final - premature).masked_fill(final < final.max() + _LOG_PLAUSIBLE, -torch.inf)
    return call_users(sampler.params, tokens, edits.change(scores) if edits else scores)


def contrasted_logits(model: Decoder, states: Tensor, layers: list[int], adapters: Adapters | None) -> Tensor:
    """The scores `[tokens, vocab]` of `states` `[tokens, layers + 1, dim]`. Scoring leaves out the cut."""
    pairs = (final_and_premature(model, token_states, layers, adapters) for token_states in states)
    return torch.cat([log_softmax(logits, model.storage.backend) - premature for logits, premature in pairs])
