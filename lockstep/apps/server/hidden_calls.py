"""SmolLM3's template teaches the model `<tool_call>`, but leaves the `tool_calls` of earlier messages out of a prompt.

The model then sees a result that it never asked for, and calls the tool again, for ever. The template expects such a
turn to have stayed in the content, as the model wrote it. Parsing took it apart, so the server puts it together again.
"""

import json
from dataclasses import replace

from lockstep import Chat, Tokenizer
from lockstep.apps.server.bodies import Json
from lockstep.apps.server.messages import text_of

_CONTENT, _ARGUMENT = "LOCKSTEP_CONTENT", "LOCKSTEP_ARGUMENT"
_TOOL = {"type": "function", "function": {"name": "f", "description": "", "parameters": {"type": "object"}}}
_CALL = {"id": "123456789", "type": "function", "function": {"name": "f", "arguments": {"a": _ARGUMENT}}}
_TRIAL = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _CONTENT, "tool_calls": [_CALL]}]


def with_visible_calls(chat: Chat, tokenizer: Tokenizer | None) -> Chat:
    if not (tokenizer and any(map(_has_calls, chat.messages))):
        return chat
    trial = _render_trial(chat, tokenizer)
    if "<tool_call>" not in trial or _ARGUMENT in trial:
        return chat
    # With thinking off, the template begins each turn with an empty thought. Otherwise the turn must bring its own.
    has_thought = trial.partition(_CONTENT)[0].rstrip().endswith("</think>")
    thinks = not has_thought and tokenizer.token_id("<think>") is not None
    return replace(chat, messages=[_as_written(each, thinks) if _has_calls(each) else each for each in chat.messages])


def _has_calls(message: Json) -> bool:
    return message["role"] == "assistant" and "tool_calls" in message


def _render_trial(chat: Chat, tokenizer: Tokenizer) -> str:
    """The prompt for one call. It has the chat's variables and system message, as either can switch thinking off."""
    system = [first for first in chat.messages[:1] if first["role"] in ("system", "developer")]
    try:
        return tokenizer.render_chat(Chat(system + _TRIAL, [_TOOL], chat_template_kwargs=chat.chat_template_kwargs))
    except ValueError:
        return ""


def _as_written(message: Json, thinks: bool) -> Json:
    """A client may have dropped the reasoning. The model then does better after an empty thought than after none."""
    content = text_of(message["content"])
    thought = f"<think>\n{message.get('reasoning_content', '')}\n</think>" if thinks else ""
    functions = (json.dumps(call["function"], ensure_ascii=False) for call in message["tool_calls"])
    calls = [f"<tool_call>\n{function}\n</tool_call>" for function in functions]
    return message | {"content": "\n".join(filter(None, [thought, content, *calls]))}
