"""The public face of the engine. It checks arguments, makes jobs and waits for them."""

import asyncio
import inspect
import os
import weakref
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import Any, Concatenate, ParamSpec, Protocol, Self, TypeVar

import torch
from torch import Tensor

from lockstep.engine import calls
from lockstep.engine.adapters import check_adapter_name
from lockstep.engine.api.options import LoadOptions
from lockstep.engine.api.params import SamplingParams
from lockstep.engine.api.recommended import recommended_params
from lockstep.engine.api.requests import Framing, Prompt, Request, Text, check_request, encode_prompt
from lockstep.engine.api.results import Completion, Perplexity, Score
from lockstep.engine.api.streams import AsyncStream, Stream
from lockstep.engine.methods.beams import BeamSearch
from lockstep.engine.methods.blanks import BlankFilling, framing_for
from lockstep.engine.methods.generation import Decoding
from lockstep.engine.methods.perplexity import Measuring
from lockstep.engine.methods.scoring import Scorer, Scoring
from lockstep.engine.methods.search import Search
from lockstep.engine.methods.strategies import Strategy
from lockstep.engine.runtime import Runtime
from lockstep.engine.scheduling.jobs import Call, CarefulCall
from lockstep.engine.startup import Started, start
from lockstep.engine.stats import collect_stats
from lockstep.engine.updating import update_weights
from lockstep.models.adapters.fitting import fit
from lockstep.models.checkpoint.folder import open_adapter
from lockstep.models.updates.trainers import Weights
from lockstep.support.checks import integer, items, token_ids
from lockstep.text.tokenizer import Tokenizer

DolaLayers = str | Sequence[int] | None
_Options = ParamSpec("_Options")
_Stream = TypeVar("_Stream", Stream, AsyncStream)


class Streamer(Protocol):
    """As in transformers, it is given the prompt, then each new token, and then `end` is called."""

    def put(self, value: Tensor, /) -> None: ...
    def end(self) -> None: ...


def _loader(options: Callable[_Options, LoadOptions]) -> Callable[Concatenate[Any, _Options], "Engine"]:
    """`Engine.load`, with the parameters of `options` for type checkers and for `help` alike."""

    def load(cls: Any, /, *arguments: _Options.args, **keywords: _Options.kwargs) -> "Engine":
        """Load a hub model, a folder or a transformers model. docs/api.md describes each option."""
        return cls(start(options(*arguments, **keywords)))

    first = inspect.Parameter("cls", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    load.__signature__ = inspect.Signature([first, *inspect.signature(options).parameters.values()])  # type: ignore[attr-defined]
    return load


class Engine:
    """A model that generates and scores. Threads and asyncio tasks can share it. Make one with `Engine.load`."""

    def __init__(self, started: object = None, *_arguments: object, **_options: object) -> None:
        if not isinstance(started, Started):
            raise TypeError("an Engine is made by Engine.load(model, ...), which takes the model and its options")
        self._started: Started | None = started
        self._worker = started.worker
        self._close = weakref.finalize(self, started.worker.close)

    load = classmethod(_loader(LoadOptions))

    def generate(
        self,
        prompt: Prompt,
        params: SamplingParams | None = None,
        strategy: Strategy | None = None,
        *,
        streamer: Streamer | None = None,
    ) -> Completion:
        """Continue a string, a list of token ids or a list of chat messages."""
        return self._complete(self._request(prompt, params), strategy, streamer)

    async def agenerate(self, prompt: Prompt, params: SamplingParams | None = None) -> Completion:
        """`generate` for an event loop. Cancelling the task ends the request."""
        return await asyncio.wrap_future(*self.submit(prompt, params))

    def submit(
        self, prompt: Prompt, params: SamplingParams | None = None, n: int = 1,
        *, task_mask: bool = False, unidirectional: bool = False,
    ) -> list[Future[Completion]]:  # fmt: skip
        """Start `n` samples and return at once. Cancelling a future ends its request. The flags are those of `fill`."""
        request = self._request(prompt, params, framing_for(self._runtime, task_mask, unidirectional))
        return self._worker.start(calls.samples(self._runtime, request, n), self)

    def generate_batch(
        self,
        prompts: Iterable[Prompt],
        params: SamplingParams | Sequence[SamplingParams] | None = None,
        n: int = 1,
    ) -> list[Completion]:
        """`n` completions for each prompt, in order. One that fails has `error` set and leaves the others alone."""
        runtime, listed, n = self._runtime, items("prompts", prompts), integer("n", n, 1)
        each = (
            [params] * len(listed) if params is None or isinstance(params, SamplingParams) else items("params", params)
        )
        if len(each) != len(listed):
            raise ValueError(f"there are {len(listed)} prompts but {len(each)} params")
        checked = list(map(self._request, listed, each))
        return self._worker.run(
            [job for request in checked for job in calls.samples(runtime, request, n, raises=False)]
        )

    def stream(self, prompt: Prompt, params: SamplingParams | None = None) -> Stream:
        """Start generating at once, and iterate over the chunks as they come."""
        return self._stream(Stream, calls.samples(self._runtime, self._request(prompt, params), 1))[0]

    def astream(self, prompt: Prompt, params: SamplingParams | None = None) -> AsyncStream:
        """Start generating at once, and iterate over the chunks with `async for`."""
        return self.astream_samples(prompt, params)[0]

    def astream_samples(self, prompt: Prompt, params: SamplingParams | None = None, n: int = 1) -> list[AsyncStream]:
        """A stream for each of `n` samples. The prompt is encoded and computed once, and a grammar compiled once."""
        return self._stream(AsyncStream, calls.samples(self._runtime, self._request(prompt, params), n))

    def beam_search(
        self,
        prompt: Prompt,
        params: SamplingParams | None = None,
        beams: int = 4,
        max_tokens: int | None = None,
        length_penalty: float = 1.0,
    ) -> list[Completion]:
        """All the beams, best first, each with its `score`."""
        if max_tokens is not None:
            params = replace(params or SamplingParams(), max_tokens=max_tokens)
        search = calls.search(self._runtime, self._request(prompt, params), BeamSearch(beams, length_penalty))
        return self._worker.run([search])[0][:beams]

    def submit_search(
        self, prompt: Prompt, params: SamplingParams | None, strategy: Strategy,
        *, task_mask: bool = False, unidirectional: bool = False,
    ) -> Future[list[Completion]]:  # fmt: skip
        """Start a strategy and return at once. The result has its candidates, best first."""
        request = self._request(prompt, params, framing_for(self._runtime, task_mask, unidirectional))
        return self._worker.start([calls.search(self._runtime, request, strategy)], self)[0]

    def fill(
        self,
        context: Prompt,
        params: SamplingParams | None = None,
        strategy: Strategy | None = None,
        task_mask: bool = False,
        unidirectional: bool = False,
    ) -> Completion:
        """Fill the `[MASK]` in a GLM's context, or one appended to it: `[gMASK]` with `task_mask`."""
        return self._complete(self._request(context, params, BlankFilling(task_mask, unidirectional)), strategy)

    def score(
        self, context: Prompt, continuation: Text, temperature: float = 1.0, dola_layers: DolaLayers = None,
        *, top_logprobs: int = 0, adapter: str | None = None,
    ) -> Score:  # fmt: skip
        """The log-probabilities of `continuation` after `context`, of logits / `temperature`."""
        return self.choose(
            context, [continuation], temperature, dola_layers, top_logprobs=top_logprobs, adapter=adapter
        )[0]

    def score_batch(
        self, pairs: Iterable[tuple[Prompt, Text]], temperature: float = 1.0, dola_layers: DolaLayers = None,
        *, top_logprobs: int = 0, adapter: str | None = None,
    ) -> list[Score]:  # fmt: skip
        """`score` for each (context, continuation)."""
        scorer = calls.scorer(self._runtime, temperature, dola_layers, top_logprobs, adapter)
        frame = framing_for(self._runtime)
        listed = [items("each of pairs", pair) for pair in items("pairs", pairs)]
        if any(len(pair) != 2 for pair in listed):
            raise ValueError("each of pairs must be a context and a continuation")
        jobs = [calls.scoring(scorer, frame, context, [text]) for context, text in listed]
        return [score for [score] in self._worker.run(jobs)]

    def choose(
        self, context: Prompt, choices: Sequence[Text], temperature: float = 1.0, dola_layers: DolaLayers = None,
        task_mask: bool = False, unidirectional: bool = False, *, top_logprobs: int = 0, adapter: str | None = None,
    ) -> list[Score]:  # fmt: skip
        """One `score` for each choice. The context is computed once."""
        scorer = calls.scorer(self._runtime, temperature, dola_layers, top_logprobs, adapter)
        job = self._scoring(scorer, context, choices, task_mask, unidirectional)
        return self._worker.run([job])[0]

    def submit_choices(
        self, context: Prompt, choices: Sequence[Text], temperature: float = 1.0, dola_layers: DolaLayers = None,
        task_mask: bool = False, unidirectional: bool = False, *, top_logprobs: int = 0, adapter: str | None = None,
    ) -> Future[list[Score]]:  # fmt: skip
        """Start `choose` and return at once. Cancelling the future ends the request."""
        scorer = calls.scorer(self._runtime, temperature, dola_layers, top_logprobs, adapter)
        job = self._scoring(scorer, context, choices, task_mask, unidirectional)
        return self._worker.start([job], self)[0]

    def perplexity(
        self, text: Text, window: int | None = None, stride: int | None = None, loss_mask: Sequence[Any] | None = None,
        task_mask: bool = False, unidirectional: bool = False, *, progress: Callable[[int, int], object] | None = None,
        adapter: str | None = None,
    ) -> Perplexity:  # fmt: skip
        """The perplexity of a text of any length. `progress(done, total)` is called, in tokens, after each window."""
        frame = framing_for(self._runtime, task_mask, unidirectional)
        job = Measuring(self._runtime, frame, text, window, stride, loss_mask, progress, adapter)
        return self._worker.run([job])[0]

    def update_weights(self, state_dict: Weights) -> None:
        """Copy in a module's weights, or tensors by name, once earlier requests have finished. It is all or nothing."""
        update_weights(self._open(), state_dict)

    def load_adapter(self, name: str, source: str | os.PathLike[str], *, revision: str | None = None) -> None:
        """Load a PEFT LoRA folder or hub name. If `name` is loaded, it is replaced once earlier requests have ended."""
        started, adapters = self._open(), self._runtime.adapters
        adapters.slot_for(check_adapter_name("name", name))  # A lack of room should not wait for a download.
        folder = open_adapter(source, revision, started.token)
        fitted = fit(folder, started.architecture, started.runtime.model, adapters.max_rank)
        self._change_adapter(name, partial(adapters.put, name, fitted))

    def unload_adapter(self, name: str) -> None:
        """Free an adapter's place and memory, once earlier requests have ended."""
        adapters = self._runtime.adapters
        adapters.find(check_adapter_name("name", name))
        self._change_adapter(name, partial(adapters.remove, name))

    def reset_prefix_cache(self) -> None:
        """Later requests reuse nothing from earlier ones."""
        self._worker.run([Call(cache.forget_prefixes, width=0) for cache in self._runtime.caches])

    def recommended_params(self, **overrides: Any) -> SamplingParams:
        """The settings in the model's generation_config.json, with `overrides` in place of some."""
        return recommended_params(self._open().generation_config, overrides)

    @property
    def tokenizer(self) -> Tokenizer | None:
        """The checkpoint's tokenizer, or None if it has none."""
        return self._runtime.tokenizer

    def encode(self, text: Prompt) -> list[int]:
        """The ids that a prompt would have, for a string of any length or for chat messages."""
        runtime = self._runtime
        if isinstance(text, str):
            return runtime.require_tokenizer("encode").encode_prompt(text)
        return encode_prompt(runtime, text)

    def prompt_token_ids(self, prompt: Prompt, params: SamplingParams | None = None) -> list[int]:
        """The `prompt_token_ids` that a completion would have. It raises if the prompt would be refused."""
        return self._request(prompt, params).prompt

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        """The text of `ids`."""
        return self._runtime.require_tokenizer("decode").decode(token_ids("ids", ids), skip_special_tokens)

    def token_bytes(self, token_id: int) -> bytes:
        """What a token adds in the middle of a text. It may be only a part of a character."""
        return self._runtime.require_tokenizer("token_bytes").token_bytes(integer("token_id", token_id))

    def stats(self) -> dict[str, Any]:
        """The resolved settings, and counts since loading. It raises if the engine is closed or has failed."""
        return collect_stats(self._open())

    def close(self) -> None:
        """Cancel what is running and free the model. Dropping the engine, or leaving the interpreter, does it too."""
        self._close()
        self._started = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _open(self) -> Started:
        started = self._started
        self._worker.check_open()
        assert started is not None
        return started

    @property
    def _runtime(self) -> Runtime:
        return self._open().runtime

    def _change_adapter(self, name: str, change: Callable[[], None]) -> None:
        runtime = self._runtime
        self._worker.run([CarefulCall(change, runtime.max_batch, partial(runtime.adapters.may_be_in_use, name))])

    def _request(self, prompt: Prompt, params: SamplingParams | None, frame: Framing | None = None) -> Request:
        runtime = self._runtime
        return check_request(runtime, prompt, params, frame or framing_for(runtime))

    def _scoring(
        self, scorer: Scorer, context: Prompt, choices: Sequence[Text], task_mask: bool, unidirectional: bool
    ) -> Scoring:
        frame = framing_for(self._runtime, task_mask or False, unidirectional or False)  # `choose` takes None too.
        return calls.scoring(scorer, frame, context, items("choices", choices))

    def _stream(self, kind: type[_Stream], jobs: Sequence[Decoding[Any]]) -> list[_Stream]:
        streams = [kind(job, job.outlet, self._worker, self) for job in jobs]
        self._worker.submit(jobs)
        return streams

    def _complete(self, request: Request, strategy: Strategy | None, streamer: Streamer | None = None) -> Completion:
        runtime = self._runtime
        job: Decoding[Any] = (
            calls.samples(runtime, request, 1)[0] if strategy is None else calls.search(runtime, request, strategy)
        )
        if streamer is None:
            self._worker.run([job])
        else:
            try:
                with self._stream(Stream, [job])[0] as stream:
                    streamer.put(torch.tensor([request.prompt]))
                    for token in (token for chunk in stream for token in chunk.token_ids):
                        streamer.put(torch.tensor([token]))
            finally:
                streamer.end()
        return job.future.result()[0] if isinstance(job, Search) else job.future.result()
