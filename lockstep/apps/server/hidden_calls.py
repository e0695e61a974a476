"""SmolLM3's template teaches the model `<tool_call>`, but leaves the `tool_calls` of earlier messages out of a prompt.

The model then sees a result that it never asked for, and calls the tool again, for ever. The template expects a call
to have stayed in the content, as the model wrote it. Parsing took it out of there, so the server puts it back.
"""

import json
from dataclasses import replace

from lockstep import Chat, Tokenizer
from lockstep.apps.server.bodies import Json
from lockstep.apps.server.messages import text_of

_MARK = "LOCKSTEP_ARGUMENT"
_FUNCTION = {"name": "f", "description": "", "parameters": {"type": "object", "properties": {}}}
_CALL = {"id": "123456789", "type": "function", "function": {"name": "f", "arguments": {"a": _MARK}}}
_TRIAL = Chat(
    [{"role": "user", "content": "?"}, {"role": "assistant", "content": "", "tool_calls": [_CALL]}],
    [{"type": "function", "function": _FUNCTION}],
)


def with_visible_calls(chat: Chat, tokenizer: Tokenizer | None) -> Chat:
    if tokenizer and any("tool_calls" in message for message in chat.messages) and _hides_calls(tokenizer):
        return replace(chat, messages=list(map(_with_calls_as_text, chat.messages)))
    return chat


def _hides_calls(tokenizer: Tokenizer) -> bool:
    try:
        prompt = tokenizer.render_chat(_TRIAL)
    except ValueError:
        return False
    return "<tool_call>" in prompt and _MARK not in prompt


def _with_calls_as_text(message: Json) -> Json:
    if message["role"] != "assistant" or "tool_calls" not in message:
        return message
    content = text_of(message["content"])
    functions = (json.dumps(call["function"], ensure_ascii=False) for call in message["tool_calls"])
    calls = [f"<tool_call>\n{function}\n</tool_call>" for function in functions]
    return message | {"content": "\n".join([content, *calls] if content else calls)}
