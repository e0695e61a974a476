"""`lockstep chat`."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Annotated

from lockstep import Engine, SamplingParams
from lockstep.apps.batch.tasks import completion_of
from lockstep.apps.batch.text import STANDARD_INPUT, sound_lines
from lockstep.apps.cli.console import describe, note
from lockstep.apps.cli.groups import Without
from lockstep.apps.cli.options import LoadFlags
from lockstep.apps.cli.replies import show_json, show_stream, summarise
from lockstep.apps.cli.sampling import Json, SamplingFlags, System

_Message = dict[str, str]


def chat(
    *,
    system: System = None,
    json: Json = False,
    sampling: Annotated[SamplingFlags, Without("top_logprobs", "logprobs_mode", "truncate_prompt_tokens")],
    load: LoadFlags,
) -> None:
    """Talk with a model. Ctrl-C cancels a reply, /clear forgets the conversation and Ctrl-D ends it."""
    load.check_readable_by_all(STANDARD_INPUT)
    params, interactive = sampling.params(default_max_tokens=None), sys.stdin.isatty()
    with load.engine() as engine:
        conversation = _Conversation(engine, params, [] if system is None else [_message("system", system)], json)
        conversation.check()
        note(describe(engine.stats()))
        if interactive:
            note("Ctrl-C cancels a reply, /clear forgets the conversation and Ctrl-D ends it")
        for line in _typed_lines() if interactive else sound_lines(STANDARD_INPUT):
            if line.strip() in ("/exit", "/quit"):
                break
            if line.strip() == "/clear":
                conversation.turns.clear()
                note("the conversation is forgotten")
            elif line.strip():
                try:
                    conversation.reply(line.removesuffix("\n"))
                except (KeyboardInterrupt, ValueError) as error:
                    if not interactive:
                        raise
                    note(f"error: {error}" if isinstance(error, ValueError) else "cancelled; that turn is forgotten")


@dataclass
class _Conversation:
    engine: Engine
    params: SamplingParams
    opening: list[_Message]
    json: bool
    turns: list[_Message] = field(default_factory=list)  # A user's message and its reply, in turn.

    def check(self) -> None:
        """Raise for a model without a template, or a bad setting, before the user types anything."""
        nothing = replace(self.params, min_tokens=0, max_tokens=0)
        self.engine.generate([*self.opening, _message("user", ".")], nothing)

    def reply(self, text: str) -> None:
        turns = self._fitting([*self.turns, _message("user", text)])
        stream = self.engine.stream([*self.opening, *turns], self.params)
        if dropped := (len(self.turns) + 1 - len(turns)) // 2:
            note(f"the context is full: dropped the oldest {'turn' if dropped == 1 else f'{dropped} turns'}")
        if self.json:
            show_json([completion := completion_of(stream)])
        else:
            completion = show_stream(stream)
        self.turns = [*turns, _message("assistant", completion.text)]
        note(summarise(completion))

    def _fitting(self, turns: list[_Message]) -> list[_Message]:
        """The latest turns that leave room for a reply."""
        capacity, most = self.engine.stats()["default_seq_len"], self.params.max_tokens
        room = capacity - max(1, capacity // 4 if most is None else min(most, capacity // 4))
        if not self._fits(turns, room):
            # Dropping a turn makes the cached prefix useless, so enough go to last for a while.
            while len(turns) > 1 and not self._fits(turns, room * 3 // 4):
                turns = turns[2:]
        return turns

    def _fits(self, turns: list[_Message], tokens: int) -> bool:
        try:
            return len(self.engine.encode([*self.opening, *turns])) <= tokens
        except ValueError:  # It is far too long to encode. Any other cause comes up again when the reply starts.
            return False


def _message(role: str, content: str) -> _Message:
    return {"role": role, "content": content}


def _typed_lines() -> Iterator[str]:
    with suppress(ImportError):
        import readline  # noqa: F401 - Importing it gives `input` line editing and history.
    while True:
        try:
            # `input` writes its prompt to standard output, which may be a file that should hold only replies.
            if not sys.stdout.isatty():
                print("> ", end="", file=sys.stderr, flush=True)
            line = input("> " if sys.stdout.isatty() else "")
        except KeyboardInterrupt:
            print(file=sys.stderr)
        except EOFError:
            print(file=sys.stderr)
            return
        else:
            yield line
