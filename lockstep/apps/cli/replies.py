"""How `generate` and `chat` show a completion."""

import sys
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import asdict
from typing import Any

from lockstep import Chunk, Completion, Engine, Stream
from lockstep.apps.batch.records import generation_fields
from lockstep.apps.cli.console import note, show, show_json


def show_record(completions: Sequence[Completion], parses: bool) -> None:
    show_json(generation_fields(completions, parses) | {"timings": asdict(completions[0].timings)})


def show_whole(completion: Completion, parses: bool) -> None:
    with closing(_Printer()) as printer:
        printer.add(completion.message or {} if parses else {"content": completion.text})


def show_stream(stream: Stream, parses: bool) -> Completion:
    """Print the reply as it comes, and end the line whatever happens."""
    with stream, closing(_Printer()) as printer:
        for chunk in stream:
            printer.add(chunk.delta or {} if parses else {"content": chunk.text})
    return _completion_in(chunk)


def completion_of(stream: Stream) -> Completion:
    """Wait for the stream's end, and print nothing."""
    with stream:
        return _completion_in(deque(stream, maxlen=1)[0])


def _completion_in(last: Chunk) -> Completion:
    assert last.completion is not None
    if last.completion.error is not None:
        raise last.completion.error
    return last.completion


def is_silent(text: str, finish_reason: str) -> bool:
    """Return True if the model ended without a word, as a chat model does after a question outside its template."""
    return finish_reason == "stop" and not text.strip()


def suggest_chat(engine: Engine) -> None:
    try:
        engine.encode([{"role": "user", "content": "."}])
    except ValueError:
        return  # The model has no chat template.
    note("the model ended at once, with no text: if the prompt is a question or an instruction, pass --chat")


class _Printer:
    """Reasoning goes to standard error. The answer goes to standard output, and after it each call as a JSON line."""

    def __init__(self) -> None:
        self._reasoning, self._answered = False, False
        self._calls: list[dict[str, Any]] = []

    def add(self, delta: Mapping[str, Any]) -> None:
        if thought := delta.get("reasoning_content"):
            self._reasoning = True
            show(thought, end="", file=sys.stderr)
        if text := delta.get("content"):
            self._end_reasoning()
            self._answered = True
            show(text, end="")
        self._calls += delta.get("tool_calls", [])

    def close(self) -> None:
        self._end_reasoning()
        if self._answered or not self._calls:
            show("")
        for call in self._calls:
            show_json(call["function"])

    def _end_reasoning(self) -> None:
        if self._reasoning:
            show("", file=sys.stderr)
        self._reasoning = False


def summarise(completion: Completion) -> str:
    timings, parts = completion.timings, [f"{len(completion.token_ids)} tokens ({completion.finish_reason})"]
    if completion.token_ids and timings.total:
        parts.append(f"{timings.tokens_per_second or len(completion.token_ids) / timings.total:.1f} tokens/s")
    if timings.time_to_first_token is not None:
        parts.append(f"first after {timings.time_to_first_token:.2f} s")
    return ", ".join([*parts, f"seed {completion.seed}"])
