"""The grammar of a reply to a chat: free reasoning, and then an answer or tool calls."""

import json
import re
from typing import Any

from lockstep.engine.tokens.grammars.arguments import Arguments
from lockstep.engine.tokens.grammars.lark import ANY_TEXT, Lark, Part, either
from lockstep.text.chat.conversation import Chat, offered_functions, requires_call
from lockstep.text.chat.formats import ReplyFormat
from lockstep.text.chat.reading import Dialect

MAX_TOOLS_LENGTH = 1 << 20  # It counts the characters of the tools as JSON.
_SPACE = "/[ \\n]{1,2}/?"


def reply_grammar(chat: Chat, dialect: Dialect, opening: str, answer: Part | None) -> list[Part]:
    """Without `answer`, the text for the user is free. `opening` is what the prompt has written of the reply."""
    form, functions = dialect.format, offered_functions(chat)
    lark = Lark(form.markers, dialect.marker_ids)
    begun = bool(form.answer) and opening.startswith(form.answer)
    heading = "" if begun else lark.literal(form.answer)
    calls = form.before + form.call
    marker = lark.first_marker(calls)

    bodies = []
    if not requires_call(chat):
        # Where a call has no tag, free text must not start as one does.
        text = lark.part(answer) if answer else ANY_TEXT if marker else "/[^{\\s](?s:.*)/?"
        bodies.append(f"{heading} {text}")
    if functions:
        follows_text = marker and not (answer or requires_call(chat) or form.answer)
        start = either(map(lark.until if follows_text else lark.literal, [marker, *form.other_openers])) * bool(marker)
        bodies.append(f"{start} {_calls(lark, form, functions, chat, marker)}")
    spaced = _SPACE if answer or requires_call(chat) or not marker else ""  # Free text brings its own spaces.
    return lark.finish(f"{_reasoning(lark, dialect, opening, '' if form.answer else spaced)} {either(bodies)}")


def _reasoning(lark: Lark, dialect: Dialect, opening: str, space: str) -> str:
    opener, closer = dialect.format.reasoning
    marker = lark.first_marker(closer)
    rest = f"{lark.until(marker)} {lark.literal(closer.removeprefix(marker))} {space}"
    if opening.lstrip().startswith(opener.rstrip()) and marker not in opening:
        return rest
    return f"({lark.literal(opener)} {rest})?" if dialect.reasons and not opening else ""


def _calls(lark: Lark, form: ReplyFormat, functions: list[dict[str, Any]], chat: Chat, marker: str) -> str:
    """One call or several, from just after the `marker` that starts the first."""
    if (length := len(json.dumps(functions, default=str))) > MAX_TOOLS_LENGTH:
        raise ValueError(f"tools has {length} characters as JSON, and the limit for a grammar is {MAX_TOOLS_LENGTH}")
    own_marker = "" if form.before else marker
    head, _, tail = form.call.removeprefix(own_marker).partition("ARGUMENTS")
    options = []
    for function in functions:
        if not re.fullmatch(r"[\w.-]+", function["name"]):
            raise ValueError(f"a tool's name may hold only letters, digits, _, . and -, unlike {function['name']!r}")
        arguments = getattr(Arguments(lark, function), form.arguments)()
        options.append(f"{lark.literal(head.replace('NAME', function['name']))} {arguments} {lark.literal(tail)}")
    call, more = lark.rule(either(options)), ""
    if form.between is not None and chat.parallel_tool_calls and isinstance(chat.tool_choice, str):
        more = f"({lark.literal(form.between + own_marker)} {call})*"
    return f"{lark.literal(form.before.removeprefix(marker))} {call} {more} {lark.literal(form.after)}"
