"""Starts the sequences that a query asks for, and gathers their chunks."""

import asyncio
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self

from anyio.to_thread import run_sync

from lockstep import ArgumentError, AsyncStream, Chunk, Completion, EngineClosedError, SamplingParams, Score
from lockstep.apps.server import logprobs
from lockstep.apps.server.conversations import Conversation
from lockstep.apps.server.errors import ApiError
from lockstep.apps.server.queries import Prompt, Query
from lockstep.apps.server.service import Service


@dataclass
class Echo:
    """What a reply tells about a prompt."""

    text: str = ""
    logprobs: dict[str, list[Any]] | None = None  # They go with `text`, before the completion's own.
    prompt_logprobs: list[Any] | None = None


class Usage(NamedTuple):
    prompt: int
    cached: int  # So many of the prompt's tokens were found in the cache.
    new: int


class Sequences:
    """The `n` samples of each prompt, in order. Leaving the `with` block cancels those that are still running."""

    def __init__(self, service: Service, query: Query) -> None:
        self._service, self._query = service, query
        self._streams: list[AsyncStream] = []
        self._readers: list[asyncio.Task[None]] = []
        self._unread: list[tuple[int, Chunk]] = []
        self._arrived = asyncio.Event()
        self.echoes: list[Echo] = []
        self.completions: dict[int, Completion] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for stream in self._streams:
            stream.cancel()
        for reader in self._readers:
            reader.cancel()

    async def start(self) -> None:
        """Encoding a prompt and compiling a grammar take time, so they run in threads."""
        try:
            prompts, params = await run_sync(self._prepare)
            for prompt in prompts:
                self.echoes += [await self._echo(prompt, params)] * self._query.n
                self._streams += await run_sync(self._service.engine.astream_samples, prompt, params, self._query.n)
        except (ValueError, TypeError) as error:
            raise self._query.refusal(error) from None
        except EngineClosedError as error:
            raise ApiError(503, str(error)) from None
        self._readers = [asyncio.create_task(self._read(*entry)) for entry in enumerate(self._streams)]

    @property
    def finished(self) -> bool:
        return len(self.completions) == len(self._streams)

    async def take(self) -> list[tuple[int, Chunk]]:
        """The chunks that have come since the last call, each with its sequence's index. Waits if there are none."""
        await self._arrived.wait()
        self._arrived.clear()
        chunks, self._unread = self._unread, []
        for index, chunk in chunks:
            if isinstance(chunk.error, ArgumentError):  # Some faults of a grammar show only when it runs.
                raise self._query.refusal(chunk.error)
            if chunk.error:
                raise ApiError(500, f"generation failed: {chunk.error}")
            if chunk.finish_reason == "cancelled":
                raise ApiError(503, "the engine was closed")
            if chunk.completion:
                self.completions[index] = chunk.completion
                self._service.metrics.observe(chunk.completion)
        return chunks

    def usage(self) -> Usage:
        """A prompt counts once, however many samples it has. What they take from each other is not `cached`."""
        done, n = [completion for _, completion in sorted(self.completions.items())], self._query.n
        by_prompt = [done[start : start + n] for start in range(0, len(done), n)]
        return Usage(
            prompt=sum(len(samples[0].prompt_token_ids) for samples in by_prompt),
            cached=sum(min(sample.num_cached_tokens for sample in samples) for samples in by_prompt),
            new=sum(len(completion.token_ids) for completion in done),
        )

    def _prepare(self) -> tuple[list[Prompt], SamplingParams]:
        """What the reply will need is asked for now, so that its lack is a refusal and not a broken stream."""
        service, query = self._service, self._query
        params = query.sampling_params(service.adapter_for(query.model))
        if query.alternatives is not None:
            service.vocabulary.token(0)
        if isinstance(query, Conversation) and query.parses:
            service.tokenizer.require_reply_parser()
        return query.prompts(), params

    async def _echo(self, prompt: Prompt, params: SamplingParams) -> Echo:
        engine, vocabulary, query, echo = self._service.engine, self._service.vocabulary, self._query, Echo()
        if not query.echoes and query.prompt_logprobs is None:
            return echo
        ids = await run_sync(engine.prompt_token_ids, prompt, params)
        if query.echoes:
            is_whole = isinstance(prompt, str) and len(ids) != query.truncate_prompt_tokens
            echo.text = str(prompt) if is_whole else await run_sync(engine.decode, ids)
        echoed = query.alternatives if query.echoes else None
        ranked = None if query.prompt_logprobs is None else max(query.prompt_logprobs, 1)  # Ranks need an alternative.
        if echoed is None and ranked is None:
            return echo
        scored = await self._score(ids, params.adapter, max(echoed or 0, ranked or 0))
        if echoed is not None:
            echo.logprobs = await run_sync(logprobs.for_echo, vocabulary, echo.text, ids[0], scored, echoed)
        if query.prompt_logprobs is not None:
            echo.prompt_logprobs = await run_sync(logprobs.for_prompt, vocabulary, scored, query.prompt_logprobs)
        return echo

    async def _score(self, ids: list[int], adapter: str | None, alternatives: int) -> Score:
        """The score of all of a prompt but its first token."""
        submit = partial(self._service.engine.submit_choices, top_logprobs=alternatives, adapter=adapter)
        [score] = await asyncio.wrap_future(await run_sync(submit, ids[:1], [ids[1:]]))
        return score

    async def _read(self, index: int, stream: AsyncStream) -> None:
        async for chunk in stream:
            # A reply that is not streamed needs chunks only to keep the metrics current.
            stream.interval = self._service.event_interval if self._query.stream else 1.0
            self._service.metrics.generated.inc(len(chunk.token_ids))
            if chunk.completion or self._query.stream:
                self._unread.append((index, chunk))
                self._arrived.set()
