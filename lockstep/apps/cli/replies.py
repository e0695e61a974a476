"""How `generate` and `chat` show a completion."""

import sys
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import asdict
from typing import Any

from lockstep import Completion, Stream
from lockstep.apps.batch.records import generation_fields, to_json
from lockstep.apps.batch.tasks import checked
from lockstep.apps.cli.console import show


def show_json(completions: Sequence[Completion], parses: bool) -> None:
    show(to_json(generation_fields(completions, parses) | {"timings": asdict(completions[0].timings)}))


def show_whole(completion: Completion, parses: bool) -> None:
    with closing(_Printer()) as printer:
        printer.add(completion.message or {} if parses else {"content": completion.text})


def show_stream(stream: Stream, parses: bool) -> Completion:
    """Print the reply as it comes, and end the line whatever happens."""
    with stream, closing(_Printer()) as printer:
        for chunk in stream:
            printer.add(chunk.delta or {} if parses else {"content": chunk.text})
    assert chunk.completion is not None
    return checked(chunk.completion)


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
            show(to_json(call["function"]))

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
