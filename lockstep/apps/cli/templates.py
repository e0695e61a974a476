"""The flags that make a `Chat` of a prompt."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from lockstep import Chat
from lockstep.apps.batch.text import read_text
from lockstep.apps.cli.groups import panel

_flag = panel("Chat")


@dataclass(frozen=True, kw_only=True)
class ChatFlags:
    tools: Annotated[str | None, _flag("Tools that the model may call: a JSON list, or a file of it.")] = None
    tool_choice: Annotated[str | None, _flag("auto, none, required, or the name of the tool to call.")] = None
    chat_template_kwargs: Annotated[
        str | None, _flag('Variables for the template, like {"enable_thinking": false}, or a file of them.')
    ] = None
    reply_start: Annotated[str | None, _flag("Begin the reply with this text, for the model to continue.")] = None
    continue_final_message: Annotated[
        bool, _flag("Continue the last message, instead of answering it.", "--continue-final-message")
    ] = False
    parse_replies: Annotated[
        bool, _flag("Set reasoning and tool calls apart from the answer. --tools implies it.", "--parse-replies")
    ] = False

    @property
    def parses(self) -> bool:
        return self.parse_replies or self.tools is not None

    @property
    def files(self) -> list[Path]:
        return [file for text in (self.tools, self.chat_template_kwargs) if (file := json_file(text))]

    def settings(self) -> dict[str, Any]:
        """Return the fields of `Chat` that were given."""
        choice: Any = self.tool_choice
        if choice not in (None, "auto", "none", "required"):
            choice = {"type": "function", "function": {"name": choice}}
        given = {
            "tools": _read_json("--tools", self.tools),
            "tool_choice": choice,
            "chat_template_kwargs": _read_json("--chat-template-kwargs", self.chat_template_kwargs),
            "continue_final_message": self.continue_final_message or self.reply_start is not None or None,
        }
        settings = {name: value for name, value in given.items() if value is not None}
        # This finds mistakes before the model loads. The tools that a choice needs may come with each row.
        trial: dict[str, Any] = settings if self.tools else settings | {"tool_choice": "auto"}
        Chat([{"role": "user", "content": "."}], **trial)
        return settings


def json_file(text: str | None) -> Path | None:
    """Return the file that a flag names, unless the flag holds its JSON itself."""
    return None if text is None or text.lstrip().startswith(("{", "[")) else Path(text)


def _read_json(flag: str, text: str | None) -> Any:
    try:
        return None if text is None else json.loads(read_text(file) if (file := json_file(text)) else text)
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"{flag} is not valid JSON: {error}") from None
