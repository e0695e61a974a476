"""A conversation as a prompt."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from lockstep.support.checks import check_choice, check_settings, flag, optional, setting
from lockstep.support.errors import blaming
from lockstep.text.chat.messages import last_text_part, plain, read_messages
from lockstep.text.chat.tools import function_of, read_tools

_SET_BY_CHAT = ("messages", "tools", "add_generation_prompt", "continue_final_message", "chat_template")


def _tool_choice(name: str, value: Any) -> str | dict[str, Any]:
    if isinstance(value, str):
        check_choice(name, value, ("auto", "none", "required"))
        return value
    function = function_of(value) if isinstance(value, Mapping) else None
    if not (isinstance(function, Mapping) and isinstance(function.get("name"), str)):
        raise TypeError(f'{name} must be a string, or like {{"type": "function", "function": {{"name": "get_time"}}}}')
    return {"type": "function", "function": {"name": function["name"]}}


def _continued(name: str, value: Any) -> bool | str:
    return value if isinstance(value, str) else flag(name, value)


def _variables(name: str, value: Any) -> dict[str, Any]:
    if not (isinstance(value, Mapping) and all(isinstance(key, str) for key in value)):
        raise TypeError(f"{name} must map the names of variables to their values")
    for key in _SET_BY_CHAT:
        if key in value:
            raise ValueError(f"{name} cannot set {key}")
    return plain(name, value)


@dataclass(frozen=True)
class Chat:
    """Messages, with the tools that the model may call and the settings of its template. See docs/chat.md.

    It keeps a copy of what it is given, so changing the list of messages afterwards does not change it.
    """

    messages: Sequence[Any]
    tools: Sequence[Mapping[str, Any] | Callable[..., Any]] | None = setting(None, read_tools)
    tool_choice: str | Mapping[str, Any] = setting("auto", optional(_tool_choice, "auto"))
    continue_final_message: bool | str = setting(False, _continued)  # A string names the key to continue.
    chat_template_kwargs: Mapping[str, Any] | None = setting(None, _variables)
    _: KW_ONLY
    add_generation_prompt: bool = setting(True, flag)  # It has no effect when the final message is continued.
    parallel_tool_calls: bool = setting(True, flag)
    free_reasoning: bool = setting(True, flag)  # If this is unset, a request's grammar covers the whole output.
    restore_calls: bool = setting(False, flag)  # It writes calls into the content, if the template leaves them out.

    def __post_init__(self) -> None:
        with blaming("messages"):
            object.__setattr__(self, "messages", read_messages("messages", self.messages))
        check_settings(self)
        with blaming("tool_choice"):
            if requires_call(self) and not offered_functions(self):
                raise ValueError("tool_choice asks for a call, but tools has no such function")
        with blaming("continue_final_message"):
            text = self.messages[-1].get(key := continued_key(self))
            if key and not isinstance(text, str) and last_text_part(text) is None:
                raise ValueError(f"continue_final_message is set, but the final message has no text in {key!r}")


def requires_call(chat: Chat) -> bool:
    return chat.tool_choice not in ("auto", "none")


def offered_functions(chat: Chat) -> list[dict[str, Any]]:
    """The functions that the reply may call. The prompt shows all the tools, whatever `tool_choice` says."""
    functions = [function_of(tool) for tool in chat.tools or () if isinstance(tool, Mapping)]
    if isinstance(chat.tool_choice, Mapping):
        return [function for function in functions if function["name"] == chat.tool_choice["function"]["name"]]
    return [] if chat.tool_choice == "none" else functions


def constrains_calls(chat: Chat) -> bool:
    """Whether the chat asks for something that only a grammar can guarantee."""
    functions = offered_functions(chat)
    strict = any(function.get("strict") for function in functions)
    return bool(functions) and (strict or requires_call(chat) or not chat.parallel_tool_calls)


def grammar_follows_format(chat: Chat) -> bool:
    """Whether a grammar gives the reply the model's own tags. If not, the request's grammar covers the whole output."""
    return chat.free_reasoning or constrains_calls(chat)


def continued_key(chat: Chat) -> str | None:
    return "content" if chat.continue_final_message is True else chat.continue_final_message or None
