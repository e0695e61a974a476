"""Lets commands share flags: a parameter whose type is a dataclass stands for one flag per field."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Annotated, Any, get_args, get_origin

import typer


def panel(title: str) -> Callable[..., Any]:
    """Return a function `(help, *names, **limits)` that makes the flags which `--help` lists under `title`."""
    return lambda help, *names, **limits: typer.Option(*names, help=help, rich_help_panel=title, **limits)


class Without:
    """`Annotated[Group, Without("field")]` offers no flag for those fields, which keep their defaults."""

    def __init__(self, *fields: str) -> None:
        self.fields = fields


class FieldsOf:
    """In a group, `Annotated[dict, FieldsOf(Settings)]` stands for those settings' flags, and gets their values."""

    def __init__(self, kind: type) -> None:
        self.kind = kind


def expand_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Return `command` with the flat signature that Typer reads. It is still called with whole dataclasses."""
    flat: list[inspect.Parameter] = []
    groups: dict[str, type] = {}
    for name, parameter in inspect.signature(command, eval_str=True).parameters.items():
        kind, *marks = _split(parameter.annotation)
        if isinstance(kind, type) and dataclasses.is_dataclass(kind):
            left_out = {field for mark in marks if isinstance(mark, Without) for field in mark.fields}
            groups[name] = kind
            flat += [flag for flag in flags_of(kind) if flag.name not in left_out]
        else:
            flat.append(parameter)
    own = inspect.signature(command).parameters.keys() - groups.keys()

    @functools.wraps(command)
    def expanded(**values: Any) -> None:
        direct = {name: values.pop(name) for name in own}
        command(**direct, **{name: kind(**_take(kind, values)) for name, kind in groups.items()})

    signature = inspect.Signature([parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in flat])
    expanded.__signature__ = signature  # type: ignore[attr-defined]
    expanded.__annotations__ = {parameter.name: parameter.annotation for parameter in flat}
    return expanded


def flags_of(kind: Any) -> Iterator[inspect.Parameter]:
    """Yield a flag for each field that is annotated for Typer, and for each setting of the library that has help."""
    for field in dataclasses.fields(kind):
        annotation, marks = field.type, _split(field.type)[1:]
        if nested := _nested(field):
            yield from flags_of(nested)
        elif marks or field.metadata.get("help"):
            annotation = annotation if marks else _flag_for(field)
            yield inspect.Parameter(
                field.name, inspect.Parameter.KEYWORD_ONLY, default=field.default, annotation=annotation
            )


def _flag_for(setting: dataclasses.Field[Any]) -> Any:
    """Of a setting's types, the first is the one to parse. A switch that is off by default has no `--no-` form."""
    kind: Any = (get_args(setting.type) or [setting.type])[0]
    names = [f"--{setting.name.replace('_', '-')}"] * (setting.default is False)
    option = panel(setting.metadata["group"] or "Model")(setting.metadata["help"], *names)
    return Annotated[kind | None if setting.default is None else kind, option]


def _take(kind: Any, values: dict[str, Any]) -> dict[str, Any]:
    """Remove the arguments of the group `kind` from `values`, and return them."""
    taken = {field.name: values.pop(field.name) for field in dataclasses.fields(kind) if field.name in values}
    return taken | {
        field.name: _take(nested, values) for field in dataclasses.fields(kind) if (nested := _nested(field))
    }


def _nested(field: dataclasses.Field[Any]) -> type | None:
    return next((mark.kind for mark in _split(field.type)[1:] if isinstance(mark, FieldsOf)), None)


def _split(annotation: Any) -> tuple[Any, ...]:
    return get_args(annotation) if get_origin(annotation) is Annotated else (annotation,)
