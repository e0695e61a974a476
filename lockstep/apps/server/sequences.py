"""Starts the sequences that a query asks for, and gathers their chunks."""

import asyncio
from functools import partial
from typing import Self

from anyio.to_thread import run_sync

from lockstep import (
    ArgumentError,
    AsyncStream,
    Chunk,
    Completion,
    EngineClosedError,
    PromptTooLongError,
    SamplingParams,
)
from lockstep.apps.server import logprobs
from lockstep.apps.server.choices import Echo
from lockstep.apps.server.errors import ApiError
from lockstep.apps.server.queries import Prompt, Query
from lockstep.apps.server.service import Service


class Sequences:
    """The `n` samples of each prompt, in order. Leaving the `with` block cancels those that are still running."""

    def __init__(self, service: Service, query: Query) -> None:
        self._service, self._query = service, query
        self._streams: list[AsyncStream] = []
        self._readers: list[asyncio.Task[None]] = []
        self._unread: dict[int, list[Chunk]] = {}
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
            params = await run_sync(self._query.sampling_params)
            for prompt in self._query.prompts:
                await self._submit(prompt, params)
        except (ValueError, TypeError) as error:
            param = self._query.field_for(error.param if isinstance(error, ArgumentError) else None)
            code = "context_length_exceeded" if isinstance(error, PromptTooLongError) else None
            raise ApiError(400, str(error), param, code) from None
        except EngineClosedError as error:
            raise ApiError(503, str(error)) from None
        self._readers = [asyncio.create_task(self._read(*entry)) for entry in enumerate(self._streams)]

    @property
    def finished(self) -> bool:
        return len(self.completions) == len(self._streams)

    async def take(self) -> dict[int, Chunk]:
        """All that has come since the last call, as one chunk for each sequence. Waits if there is nothing."""
        await self._arrived.wait()
        self._arrived.clear()
        chunks, self._unread = {index: _join(unread) for index, unread in self._unread.items()}, {}
        for index, chunk in chunks.items():
            if chunk.error:
                raise ApiError(500, f"generation failed: {chunk.error}")
            if chunk.finish_reason == "cancelled":
                raise ApiError(503, "the engine was closed")
            if chunk.completion:
                self.completions[index] = chunk.completion
                self._service.metrics.observe(chunk.completion)
        return chunks

    def usage(self) -> dict[str, int]:
        """A prompt counts once, however many samples it has."""
        first_samples = (self.completions[index] for index in range(0, len(self.completions), self._query.n))
        prompt = sum(len(completion.prompt_token_ids) for completion in first_samples)
        new = sum(len(completion.token_ids) for completion in self.completions.values())
        return {"prompt_tokens": prompt, "completion_tokens": new, "total_tokens": prompt + new}

    async def _submit(self, prompt: Prompt, params: SamplingParams) -> None:
        service, query = self._service, self._query
        if query.alternatives is not None:
            service.vocabulary.token(0)  # Without a tokenizer, this is refused before the reply begins.
        self.echoes += [await self._echo(prompt, params) if query.echoes else Echo()] * query.n
        self._streams += await run_sync(service.engine.astream_samples, prompt, params, query.n)

    async def _echo(self, prompt: Prompt, params: SamplingParams) -> Echo:
        engine, query = self._service.engine, self._query
        ids = await run_sync(engine.prompt_token_ids, prompt, params)
        is_whole = isinstance(prompt, str) and len(ids) != query.truncate_prompt_tokens
        text = str(prompt) if is_whole else await run_sync(engine.decode, ids)
        if query.alternatives is None:
            return Echo(text)
        submit = partial(engine.submit_choices, ids[:1], [ids[1:]], top_logprobs=query.alternatives)
        [score] = await asyncio.wrap_future(await run_sync(submit))
        return Echo(text, await run_sync(logprobs.for_prompt, self._service.vocabulary, text, ids[0], score))

    async def _read(self, index: int, stream: AsyncStream) -> None:
        unsent: list[Chunk] = []
        async for chunk in stream:
            # A reply that is not streamed needs chunks only to keep the metrics current.
            stream.interval = self._service.event_interval if self._query.stream else 1.0
            self._service.metrics.generated.inc(len(chunk.token_ids))
            unsent.append(chunk)
            if chunk.completion or self._query.stream:
                self._unread.setdefault(index, []).extend(unsent)
                unsent.clear()
                self._arrived.set()


def _join(chunks: list[Chunk]) -> Chunk:
    if len(chunks) == 1:
        return chunks[0]
    return Chunk(
        "".join(chunk.text for chunk in chunks),
        [token for chunk in chunks for token in chunk.token_ids],
        [logprob for chunk in chunks for logprob in chunk.logprobs],
        [top for chunk in chunks for top in chunk.top_logprobs],
        chunks[-1].completion,
    )
