"""`lockstep chat`."""

import re
import sys
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Annotated, Any

from lockstep import Chat, Engine, SamplingParams
from lockstep.apps.batch.streams import STANDARD_INPUT
from lockstep.apps.batch.text import sound_lines
from lockstep.apps.cli.console import describe, note
from lockstep.apps.cli.groups import Without
from lockstep.apps.cli.options import LoadFlags, ModelArgument
from lockstep.apps.cli.replies import completion_of, show_record, show_stream, summarise
from lockstep.apps.cli.sampling import Json, SamplingFlags, System
from lockstep.apps.cli.templates import ChatFlags

_Message = dict[str, Any]

_COMMAND = re.compile(r"/[a-z]+")
_HELP = (
    "Enter sends a message, and Alt-Enter starts a new line in it. Pasted lines stay one message.",
    "Ctrl-C cancels a reply and forgets that turn.",
    "/clear forgets the conversation.",
    "/exit or Ctrl-D ends it.",
)


def chat(
    source: ModelArgument = None,
    *,
    system: System = None,
    json: Json = False,
    template: Annotated[ChatFlags, Without("reply_start", "continue_final_message")],
    sampling: Annotated[SamplingFlags, Without("top_logprobs", "logprobs_mode", "truncate_prompt_tokens")],
    load: LoadFlags,
) -> None:
    """Talk with a model. /help lists the keys and commands, and Ctrl-D ends the conversation."""
    load = load.with_model(source)
    load.check_readable_by_all(STANDARD_INPUT)
    params, interactive = sampling.params(default_max_tokens=None), sys.stdin.isatty()
    opening, settings = [] if system is None else [_message("system", system)], template.settings()
    with load.engine() as engine:
        conversation = _Conversation(engine, params, opening, settings, template.parses, json)
        conversation.check()
        note(describe(engine.stats()))
        if interactive:
            from lockstep.apps.cli.keyboard import typed_messages  # Only a terminal needs prompt_toolkit.

            note("/help lists the keys and commands, and Ctrl-D ends the conversation")
        for message in typed_messages() if interactive else sound_lines(STANDARD_INPUT):
            match message.strip():
                case "":
                    pass
                case "/exit" | "/quit":
                    break
                case "/clear":
                    conversation.turns.clear()
                    note("the conversation is forgotten")
                case "/help" | "/?":
                    for line in _HELP:
                        note(line)
                case word if interactive and _COMMAND.fullmatch(word):
                    note(f"there is no command {word}: /help lists them")
                case _:
                    try:
                        conversation.reply(message.rstrip("\n"))
                    except (KeyboardInterrupt, ValueError) as error:
                        if not interactive:
                            raise
                        note(f"error: {error}" if isinstance(error, ValueError) else "cancelled; the turn is forgotten")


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
            show_record([completion := completion_of(stream)], self.parses)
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
        """Return the latest turns that leave room for a reply."""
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
