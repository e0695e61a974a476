"""`lockstep chat`."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Annotated, Any

from lockstep import Chat, Engine, SamplingParams
from lockstep.apps.batch.tasks import completion_of
from lockstep.apps.batch.text import STANDARD_INPUT, sound_lines
from lockstep.apps.cli.console import describe, note
from lockstep.apps.cli.groups import Without
from lockstep.apps.cli.options import LoadFlags
from lockstep.apps.cli.replies import show_json, show_stream, summarise
from lockstep.apps.cli.sampling import Json, SamplingFlags, System
from lockstep.apps.cli.templates import ChatFlags

_Message = dict[str, Any]


def chat(
    *,
    system: System = None,
    json: Json = False,
    template: Annotated[ChatFlags, Without("reply_start", "continue_final_message")],
    sampling: Annotated[SamplingFlags, Without("top_logprobs", "logprobs_mode", "truncate_prompt_tokens")],
    load: LoadFlags,
) -> None:
    """Talk with a model. Ctrl-C cancels a reply, /clear forgets the conversation and Ctrl-D ends it."""
    load.check_readable_by_all(STANDARD_INPUT)
    params, interactive = sampling.params(default_max_tokens=None), sys.stdin.isatty()
    opening, settings = [] if system is None else [_message("system", system)], template.settings()
    with load.engine() as engine:
        conversation = _Conversation(engine, params, opening, settings, template.parses, json)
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
    settings: dict[str, Any]  # These are fields of `Chat`.
    parses: bool
    json: bool
    turns: list[list[_Message]] = field(default_factory=list)  # Each is a user's message and all that answers it.

    def check(self) -> None:
        """Raise for a model without a template, or a bad setting, before the user types anything."""
        nothing = replace(self.params, min_tokens=0, max_tokens=0)
        self.engine.generate(self._chat([[_message("user", ".")]]), nothing)
        if self.parses and self.engine.tokenizer:
            self.engine.tokenizer.require_reply_parser()

    def reply(self, text: str) -> None:
        """Answer a line. After a reply that calls tools, the next lines are their results, one for each."""
        if waiting := self._waiting_calls():
            result = {"tool_call_id": waiting[0]["id"], "name": waiting[0]["function"]["name"]}
            turns = [*self.turns[:-1], [*self.turns[-1], _message("tool", text) | result]]
        else:
            turns = [*self.turns, [_message("user", text)]]
        self.turns = turns if len(waiting) > 1 else self._answered(turns)
        if waiting := self._waiting_calls():
            note(f"the next line is the result of {waiting[0]['function']['name']}")

    def _answered(self, turns: list[list[_Message]]) -> list[list[_Message]]:
        kept = self._fitting(turns)
        stream = self.engine.stream(self._chat(kept), self.params)
        if dropped := len(turns) - len(kept):
            note(f"the context is full: dropped the oldest {'turn' if dropped == 1 else f'{dropped} turns'}")
        if self.json:
            show_json([completion := completion_of(stream)], self.parses)
        else:
            completion = show_stream(stream, self.parses)
        note(summarise(completion))
        reply = (self.parses and completion.message) or _message("assistant", completion.text)
        return [*kept[:-1], [*kept[-1], reply]]

    def _waiting_calls(self) -> list[dict[str, Any]]:
        turn = self.turns[-1] if self.turns else []
        calls = [call for message in turn for call in message.get("tool_calls", [])]
        return calls[sum(message["role"] == "tool" for message in turn) :]

    def _chat(self, turns: list[list[_Message]]) -> Chat:
        messages, settings = [*self.opening, *chain(*turns)], dict(self.settings)
        if messages[-1]["role"] == "tool":  # If a call were required again, the model could never answer.
            settings["tool_choice"] = "auto"
        return Chat(messages, **settings, free_reasoning=self.parses, restore_calls=True)

    def _fitting(self, turns: list[list[_Message]]) -> list[list[_Message]]:
        """The latest turns that leave room for a reply."""
        capacity, most = self.engine.stats()["default_seq_len"], self.params.max_tokens
        room = capacity - max(1, capacity // 4 if most is None else min(most, capacity // 4))
        if not self._fits(turns, room):
            # Dropping a turn makes the cached prefix useless, so enough go to last for a while.
            while len(turns) > 1 and not self._fits(turns, room * 3 // 4):
                turns = turns[1:]
        return turns

    def _fits(self, turns: list[list[_Message]], tokens: int) -> bool:
        try:
            return len(self.engine.encode(self._chat(turns))) <= tokens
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
