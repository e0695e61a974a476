"""Checks each call against the model, before any compute, and makes its jobs."""

import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from lockstep.engine.api.params import SamplingParams, check_dola_layers
from lockstep.engine.api.prompts import Prompt, Text, encode_continuation, encode_pair, encode_prompt, or_bos
from lockstep.engine.layout import CAUSAL, Layout
from lockstep.engine.methods import blanks
from lockstep.engine.methods.dola import candidate_layers, decode_with_dola
from lockstep.engine.methods.generation import Generation, Method, Request, derive_seed
from lockstep.engine.methods.sampling import decode
from lockstep.engine.methods.scoring import Scorer, Scoring
from lockstep.engine.methods.search import Search
from lockstep.engine.methods.speculation import speculate
from lockstep.engine.methods.strategies import Strategy
from lockstep.engine.runtime import Runtime
from lockstep.engine.tokens.sampler import safe_temperature
from lockstep.support.checks import flag, integer, number, token_ids


class Blank(NamedTuple):
    """How a GLM's context is framed. Other models take None; for a GLM, None means the defaults."""

    task_mask: bool = False
    unidirectional: bool = False


def check_request(
    runtime: Runtime, prompt: Prompt, params: SamplingParams | None, blank: Blank | None = None
) -> Request:
    params = SamplingParams() if params is None else params
    if not isinstance(params, SamplingParams):
        raise TypeError(f"params must be SamplingParams, not {type(params).__name__}")
    token_ids("stop_token_ids", params.stop_token_ids, runtime.vocab_size)
    token_ids("logit_bias", list(params.logit_bias or ()), runtime.vocab_size)
    for sequence in params.stop_sequences:
        token_ids("stop_sequences", sequence, runtime.vocab_size)
    integer("top_logprobs", params.top_logprobs, 0, runtime.vocab_size)
    if params.stop:
        runtime.require_tokenizer("a stop string")

    tokens, layout = _frame(runtime, prompt, encode_prompt(runtime, prompt, params.truncate_prompt_tokens), blank)
    if len(tokens) + min(params.max_tokens, 1) > runtime.capacity:
        raise ValueError(
            f"the prompt has {len(tokens)} tokens, which leaves no room for a new one within max_seq_len of "
            f"{runtime.capacity}: shorten it, or set truncate_prompt_tokens"
        )
    grammar = None
    if params.json_schema is not None or params.regex is not None:
        from lockstep.engine.tokens.grammars import compile_grammar

        grammar = compile_grammar(params, runtime.grammar_tokenizer, len(tokens))
    # Once a grammar is complete it allows nothing but eos.
    stop_ids = frozenset(params.stop_token_ids) | (
        frozenset() if params.ignore_eos and not grammar else runtime.special.eos
    )
    return Request(tokens, params, stop_ids, min(params.max_tokens, runtime.capacity - len(tokens)), layout, grammar)


def generations(runtime: Runtime, request: Request, count: int = 1) -> list[Generation]:
    """`count` samples that share one prefill."""
    method, seed, group = _method(runtime, request.params), _seed(runtime, request), object()
    return [Generation(runtime, request, derive_seed(seed, number), method, group) for number in range(count)]


def search(runtime: Runtime, request: Request, strategy: Strategy) -> Search:
    if not isinstance(strategy, Strategy):
        raise TypeError("a strategy needs a `width` and an `advance` method")
    if integer("a strategy's width", strategy.width, 1) > runtime.slots:
        raise ValueError(f"{strategy.width} beams or candidates need as many slots, but max_batch is {runtime.slots}")
    for option in ("dola_layers", "return_attentions"):
        if getattr(request.params, option) not in (None, False):
            raise ValueError(f"{option} cannot be combined with beams or another strategy")
    return Search(runtime, request, _seed(runtime, request), strategy)


def scorer(runtime: Runtime, temperature: float, dola_layers: Any, top_logprobs: int) -> Scorer:
    return Scorer(
        runtime,
        safe_temperature(number("temperature", temperature, 0)),
        None
        if dola_layers is None
        else candidate_layers(check_dola_layers("dola_layers", dola_layers), runtime.model._config),
        integer("top_logprobs", top_logprobs, 0, runtime.vocab_size),
    )


def scorings(
    scorer: Scorer, context: Prompt, choices: Sequence[Text], blank: Blank | None = None
) -> list[tuple[Scoring, list[int]]]:
    """Jobs, and the choices that each scores. Text can split differently for each choice, so there may be several."""
    runtime, group = scorer.runtime, object()
    by_context: dict[tuple[tuple[int, ...], Layout], dict[int, list[int]]] = {}
    for index, choice in enumerate(choices):
        if runtime.model._config.prefix_lm:
            before = encode_prompt(runtime, context)
            after = encode_continuation(runtime, choice) or [blanks.marker(runtime, blanks.END)]
        else:
            before, after = encode_pair(runtime, context, choice)
        tokens, layout = _frame(runtime, context, before, blank)
        if len(tokens) + len(after) - 1 > runtime.capacity:  # The last token is scored but never fed.
            raise ValueError(
                f"{len(tokens)} tokens of context and {len(after)} to score exceed max_seq_len of {runtime.capacity}"
            )
        by_context.setdefault((tuple(tokens), layout), {})[index] = after
    return [
        (Scoring(scorer, list(tokens), layout, list(members.values()), group), list(members))
        for (tokens, layout), members in by_context.items()
    ]


def _frame(runtime: Runtime, prompt: Prompt, ids: list[int], blank: Blank | None) -> tuple[list[int], Layout]:
    if blank is None and not runtime.model._config.prefix_lm:
        return or_bos(runtime, ids), CAUSAL
    suffix = runtime.tokenizer.suffix if runtime.tokenizer and isinstance(prompt, str) else ()
    if suffix and not blanks.has_blank(runtime, ids):  # The text goes on, so it must not be closed.
        ids = ids[: -len(suffix)]
    task_mask, unidirectional = blank or Blank()
    return blanks.frame(runtime, ids, flag("task_mask", task_mask), flag("unidirectional", unidirectional))


def _seed(runtime: Runtime, request: Request) -> int:
    return runtime.seeds.getrandbits(63) if request.params.seed is None else request.params.seed


def _method(runtime: Runtime, params: SamplingParams) -> Method:
    if params.dola_layers is None:
        return speculate if runtime.speculates else decode
    layers = candidate_layers(params.dola_layers, runtime.model._config)
    if params.repetition_penalty < 1.2:
        warnings.warn("DoLa tends to repeat itself with a repetition_penalty below 1.2", stacklevel=2)
    return partial(decode_with_dola, layers=layers)
