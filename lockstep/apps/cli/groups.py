"""Lets commands share flags: a parameter whose type is a dataclass stands for one flag per field."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any, get_args, get_origin

import typer


def panel(title: str) -> Callable[..., Any]:
    """A function `(help, *names, **limits)` that makes the flags which `--help` lists under `title`."""
    return lambda help, *names, **limits: typer.Option(*names, help=help, rich_help_panel=title, **limits)


class Without:
    """`Annotated[Group, Without("field")]` offers no flag for those fields, which keep their defaults."""

    def __init__(self, *fields: str) -> None:
        self.fields = fields


def expand_groups(command: Callable[..., None]) -> Callable[..., None]:
    """`command` with the flat signature that Typer reads. It is still called with whole dataclasses."""
    flat: list[inspect.Parameter] = []
    groups: dict[str, tuple[Any, list[str]]] = {}
    for name, parameter in inspect.signature(command, eval_str=True).parameters.items():
        annotation = parameter.annotation
        kind, *marks = get_args(annotation) if get_origin(annotation) is Annotated else (annotation,)
        if isinstance(kind, type) and dataclasses.is_dataclass(kind):
            left_out = {field for mark in marks if isinstance(mark, Without) for field in mark.fields}
            fields = [field for field in inspect.signature(kind).parameters.values() if field.name not in left_out]
            groups[name] = kind, [field.name for field in fields]
            flat += fields
        else:
            flat.append(parameter)

    @functools.wraps(command)
    def expanded(**values: Any) -> None:
        built = {
            name: kind(**{field: values.pop(field) for field in fields}) for name, (kind, fields) in groups.items()
        }
        command(**values, **built)

    signature = inspect.Signature([parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in flat])
    expanded.__signature__ = signature  # type: ignore[attr-defined]
    expanded.__annotations__ = {parameter.name: parameter.annotation for parameter in flat}
    return expanded
