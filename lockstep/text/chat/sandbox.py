"""Runs a chat template. It is a program from a stranger, so it gets Jinja's sandbox and limits on its time and size.

The dialect is that of transformers, for which templates are written.
"""

import json
import math
import time
from collections.abc import Iterable, Iterator, Mapping, Sized
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import ext, nodes, parser, sandbox, visitor
from jinja2.runtime import Context

from lockstep.support.errors import CheckpointError, InvalidValueError

MAX_SECONDS = 5.0  # This is processor time, so a busy machine does not shorten it.
MAX_LENGTH = 1 << 26  # It counts the characters of the prompt, and of each string or list that a template builds.
_CLOCK = "the clock"  # No template can spell this name.
_GROWING = nodes.Filter, nodes.Concat, nodes.Add, nodes.Mod


class LimitError(InvalidValueError):
    param = "prompt"


def compile_template(source: str) -> jinja2.Template:
    environment = _Environment(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, ext.loopcontrols])
    environment.filters |= {"tojson": _to_json, "timed": _timed, "limited": _limited}
    environment.globals |= {"raise_exception": _raise, "strftime_now": _now}
    try:
        tree = _Limiter().visit(environment.parse(source))
        return environment.from_string(tree.set_environment(environment))
    except jinja2.TemplateSyntaxError as error:
        raise CheckpointError(f"the chat template is not valid, line {error.lineno}: {error.message}") from None


def run(template: jinja2.Template, variables: Mapping[str, Any]) -> str:
    pieces, length = [], 0
    for piece in template.generate({**variables, _CLOCK: _Clock()}):
        pieces.append(piece)
        _check_length(length := length + len(piece))
    return "".join(pieces)


class _Clock:
    def __init__(self) -> None:
        self._earliest, self._end = time.monotonic() + MAX_SECONDS, time.thread_time() + MAX_SECONDS

    def check(self) -> None:
        if time.monotonic() > self._earliest and time.thread_time() > self._end:  # The first clock is the cheaper.
            raise LimitError(f"the chat template ran for more than its limit of {MAX_SECONDS:g} seconds")


def _check_length(length: float) -> None:
    if length > MAX_LENGTH:
        raise LimitError(f"the chat template made a text or a list longer than its limit of {MAX_LENGTH}")


@jinja2.pass_context
def _timed(context: Context, values: Iterable[Any]) -> Iterator[Any]:
    """Every loop takes its values through this filter."""
    check = context[_CLOCK].check
    for value in values:
        check()
        yield value


@jinja2.pass_context
def _limited(context: Context, value: Any) -> Any:
    """The result of every filter, call and concatenation passes through here, so that nothing can keep doubling."""
    context[_CLOCK].check()
    _check_length(len(value) if isinstance(value, str | list | tuple) else 0)
    return value


class _Limiter(visitor.NodeTransformer):
    """Puts those two filters into a parsed template."""

    def visit(self, node: nodes.Node) -> Any:  # type: ignore[override]
        self.generic_visit(node)
        if isinstance(node, nodes.For):
            node.iter = _through("timed", node.iter)
        return _through("limited", node) if isinstance(node, _GROWING) else node


def _through(name: str, node: nodes.Node) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


class _Environment(sandbox.ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**"})

    def call(self, context: Context, function: Any, /, *arguments: Any, **keywords: Any) -> Any:  # type: ignore[override]
        context[_CLOCK].check()  # Macros that call themselves need no loop.
        return _limited(context, super().call(context, function, *arguments, **keywords))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
            if bits > 1 << 16:
                raise LimitError("the chat template made a number longer than its limit of 65536 bits")
        elif isinstance(left, Sized) or isinstance(right, Sized):
            _check_length(math.prod(len(side) if isinstance(side, Sized) else side for side in (left, right)))
        return super().call_binop(context, operator, left, right)


class _GenerationTag(ext.Extension):
    """`{% generation %}` marks the assistant's text for trainers, and changes no output."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: parser.Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _raise(message: str) -> NoReturn:
    raise ValueError(message)


def _now(layout: str) -> str:
    return datetime.now().strftime(layout)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own filter would escape HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)
