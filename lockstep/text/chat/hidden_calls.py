"""Some templates, such as SmolLM3's, teach the model to call tools but leave `tool_calls` out of the prompt.

The model then sees a result that it never asked for, and calls the tool again, for ever. Such a template expects the
turn to have stayed in the content, as the model wrote it. This puts a parsed turn together again.
"""

import json

from lockstep.text.chat.formats import ReplyFormat, detect_format
from lockstep.text.chat.messages import Message, text_of
from lockstep.text.chat.tools import function_of


def hidden_format(template: str) -> ReplyFormat | None:
    """The format of the calls that `template` teaches, if it does not write them itself."""
    form = detect_format(template, lambda _: False)
    return form if form.sign in template and form.arguments == "json" and "tool_calls" not in template else None


def has_calls(message: Message) -> bool:
    calls = message.get("tool_calls")
    return message["role"] == "assistant" and isinstance(calls, list) and bool(calls)


def as_written(message: Message, form: ReplyFormat, thinks: bool) -> Message:
    """A client may have dropped the reasoning. A model that `thinks` does better after an empty thought than none."""
    opener, closer = form.reasoning
    thought = f"{opener}\n{text_of(message, 'reasoning_content')}\n{closer}" if thinks else ""
    calls = form.before + (form.between or "").join(_spelled(call, form) for call in message["tool_calls"]) + form.after
    return message | {"content": "\n".join(filter(None, [thought, text_of(message), calls]))}


def _spelled(call: object, form: ReplyFormat) -> str:
    function = function_of(call) if isinstance(call, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise ValueError('each of tool_calls must be like {"function": {"name": "get_time", "arguments": {}}}')
    arguments = function.get("arguments", {})
    head, _, tail = form.call.partition("ARGUMENTS")
    written = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return head.replace("NAME", function["name"]) + written + tail
