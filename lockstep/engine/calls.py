"""Makes the jobs for each kind of call. All that can be checked is checked here, before anything is computed."""

import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any

from lockstep.engine.api.params import check_dola_layers
from lockstep.engine.api.requests import Framing, Prompt, Request, Text
from lockstep.engine.methods.dola import candidate_layers, decode_with_dola
from lockstep.engine.methods.generation import Generation, Grammar, Method, decode, derive_seed
from lockstep.engine.methods.scoring import Pair, Scorer, Scoring
from lockstep.engine.methods.search import Search
from lockstep.engine.methods.speculation import speculate
from lockstep.engine.methods.strategies import Strategy
from lockstep.engine.runtime import Runtime
from lockstep.engine.tokens.sampler import safe_temperature
from lockstep.support.checks import integer, number
from lockstep.support.errors import blaming


def samples(runtime: Runtime, request: Request, count: int, raises: bool = True) -> list[Generation]:
    """A job for each sample. They are one family, so the first computes the prompt and the others fork it."""
    count, method, grammar = integer("n", count, 1), _method(runtime, request), _grammar(runtime, request)
    seed, family = _seed(runtime, request), object() if count > 1 else None
    seeds = [derive_seed(seed, sample) for sample in range(count)]
    return [Generation(runtime, request, grammar, own, family, method, raises) for own in seeds]


def search(runtime: Runtime, request: Request, strategy: Strategy) -> Search:
    if not isinstance(strategy, Strategy):
        raise TypeError("a strategy needs a `width` and an `advance` method")
    if (width := integer("a strategy's width", strategy.width, 1)) > runtime.max_batch:
        raise ValueError(f"{width} beams or candidates must step together, but max_batch is {runtime.max_batch}")
    for option in ("dola_layers", "return_attentions"):
        if getattr(request.params, option) not in (None, False):
            raise ValueError(f"{option} cannot be combined with beams or another strategy")
    return Search(runtime, request, _grammar(runtime, request), _seed(runtime, request), strategy, width)


def scorer(runtime: Runtime, temperature: float, dola_layers: Any, top_logprobs: int, adapter: str | None) -> Scorer:
    runtime.adapters.find(adapter)
    temperature, layers = safe_temperature(number("temperature", temperature, 0)), None
    if dola_layers is not None:
        layers = candidate_layers(check_dola_layers("dola_layers", dola_layers), runtime.model.config)
    return Scorer(runtime, temperature, layers, integer("top_logprobs", top_logprobs, 0, runtime.vocab_size), adapter)


def scoring(scorer: Scorer, frame: Framing, context: Prompt, choices: Sequence[Text]) -> Scoring:
    runtime, pairs = scorer.runtime, []
    for choice in choices:
        before, after = frame.encode_pair(runtime, context, choice)
        tokens, layout = frame(runtime, context, before)
        if len(tokens) + len(after) - 1 > runtime.max_seq_len:  # The last token is scored but never fed.
            raise runtime.too_long(f"{len(tokens)} tokens of context and {len(after)} to score exceed", "shorten them")
        pairs.append(Pair(tuple(tokens), layout, after))
    return Scoring(scorer, pairs)


def _seed(runtime: Runtime, request: Request) -> int:
    return runtime.seeds.getrandbits(63) if request.params.seed is None else request.params.seed


def _grammar(runtime: Runtime, request: Request) -> Grammar | None:
    if request.constraint is None:
        return None
    with blaming(request.constraint):
        from lockstep.engine.tokens.grammars.masks import compile_grammar  # It needs an extra.

        return compile_grammar(runtime, request)


def _method(runtime: Runtime, request: Request) -> Method:
    params = request.params
    if params.return_attentions and not runtime.model.config.attentions:
        raise ValueError("return_attentions needs a model with attention layers")
    if params.dola_layers is None:
        return partial(speculate, policy=runtime.policy) if runtime.policy else decode
    layers = candidate_layers(params.dola_layers, runtime.model.config)
    if params.repetition_penalty < 1.2:
        warnings.warn("DoLa tends to repeat itself with a repetition_penalty below 1.2", stacklevel=2)
    return partial(decode_with_dola, layers=layers)
