"""Chat templates. They come with the checkpoint, so they run in Jinja's sandbox."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from lockstep.support.errors import CheckpointError, first_line
from lockstep.support.files import read_json, read_text

if TYPE_CHECKING:
    import jinja2


def find_template(folder: Path, tokenizer_config: Mapping[str, Any]) -> str | None:
    """The source of a checkpoint's template, from any of the places where checkpoints keep it."""
    if (folder / "chat_template.jinja").exists():
        return read_text(folder / "chat_template.jinja")
    found = tokenizer_config.get("chat_template") or read_json(folder / "chat_template.json").get("chat_template")
    if isinstance(found, list) and all(isinstance(entry, dict) for entry in found):
        found = {entry.get("name"): entry.get("template") for entry in found}
    if isinstance(found, dict):
        found = found.get("default")
    if not isinstance(found, str | None):
        raise CheckpointError(f"{folder}: chat_template must be a string or a list of named templates")
    return found


class ChatTemplate:
    """Compiled on first use, so that programs which never chat do not import Jinja."""

    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        self._source = source
        self._special_tokens = special_tokens

    def render(self, messages: Sequence[Mapping[str, Any]]) -> str:
        """The conversation as text, ending where the assistant's reply starts."""
        if not isinstance(messages, list | tuple):
            raise TypeError(f"messages must be a list, not {type(messages).__name__}")
        if not messages:
            raise ValueError("messages must not be empty")
        checked = [_read_message(f"messages[{index}]", message) for index, message in enumerate(messages)]
        template = self._compiled
        try:
            return template.render(
                self._special_tokens, messages=checked, tools=None, documents=None, add_generation_prompt=True
            )
        except Exception as error:  # A template is a program, and can raise anything.
            raise ValueError(f"the chat template refused these messages: {first_line(error)}") from None

    @cached_property
    def _compiled(self) -> "jinja2.Template":
        import jinja2

        try:
            return _environment().from_string(self._source)
        except jinja2.TemplateSyntaxError as error:
            raise CheckpointError(f"the chat template is not valid, line {error.lineno}: {error.message}") from None


def _read_message(where: str, message: Any) -> dict[str, Any]:
    """A copy whose content is one string, which is the only form that every template understands."""
    if not isinstance(message, Mapping):
        raise TypeError(f"{where} must be a dict with a role and content, not {type(message).__name__}")
    if not isinstance(message.get("role"), str):
        raise ValueError(f'{where} needs a role, such as "user"')
    content = message.get("content")
    if isinstance(content, list) and all(map(_is_text_part, content)):
        return {**message, "content": "".join(part["text"] for part in content)}
    if isinstance(content, str) or (content is None and message.get("tool_calls")):
        return dict(message)
    raise ValueError(f"{where} needs content that is a string or a list of text parts")


def _is_text_part(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") == "text" and isinstance(part.get("text"), str)


def _environment() -> "jinja2.Environment":
    """The dialect that templates are written in, which is that of transformers."""
    from jinja2 import ext, nodes, parser, sandbox

    class GenerationTag(ext.Extension):
        """`{% generation %}` marks the assistant's text for trainers, and changes no output."""

        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: parser.Parser) -> nodes.Node:
            next(parser.stream)
            return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))

    def raise_exception(message: str) -> NoReturn:
        raise ValueError(message)

    def to_json(value: Any, ensure_ascii: bool = False, **layout: Any) -> str:
        """The `tojson` filter. Jinja's own would escape HTML."""
        options = {key: layout[key] for key in ("indent", "separators", "sort_keys") if key in layout}
        return json.dumps(value, ensure_ascii=ensure_ascii, **options)

    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[GenerationTag, ext.loopcontrols]
    )
    environment.filters["tojson"] = to_json
    environment.globals["raise_exception"] = raise_exception
    environment.globals["strftime_now"] = lambda layout: datetime.now().strftime(layout)
    return environment
