"""The base of every JSON object that clients send."""

from collections.abc import Collection, Mapping
from functools import cache
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import BaseModel, ConfigDict, FailFast, ValidationError, model_validator
from pydantic_core import from_json

from lockstep.apps.server.errors import ApiError, unsupported

Json = dict[str, Any]
Lacking = Mapping[str, tuple[object, ...]]
_Entry = TypeVar("_Entry")
Many = Annotated[list[_Entry], FailFast()]  # Only the first mistake is reported, so the rest need no checking.


class Body(BaseModel):
    """A key is a field, is ignored or is refused. So a misspelt one is never dropped in silence."""

    model_config = ConfigDict(strict=True, frozen=True)

    # The keys that only label or hint. Whatever their values are, the reply is still what was asked for.
    ignored: ClassVar[Collection[str]] = ()
    # The protocol's features that this server lacks, each with the values that do not ask for it.
    lacking: ClassVar[Lacking] = {}

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            return cls.model_validate(from_json(body, allow_inf_nan=False))
        except ValidationError as error:
            first = error.errors(include_url=False, include_input=False)[0]
            param = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in first["loc"])[1:]
            message = first["msg"].removeprefix("Value error, ")
            raise ApiError(400, f"{param or 'the body'}: {message}", param or None) from None
        except ValueError as error:
            raise ApiError(400, f"the body is not valid JSON: {error}") from None

    @model_validator(mode="before")
    @classmethod
    def _keep_fields(cls, data: Any) -> Json:
        if not isinstance(data, dict):
            raise ValueError("must be a JSON object")
        fields, given = _keys_of(cls), {}
        for key, value in data.items():
            if value is None or key in cls.ignored:  # Null asks for the default.
                continue
            if key in cls.lacking:
                if value not in cls.lacking[key]:
                    raise unsupported(key, key, "unsupported_parameter")
            elif key in fields:
                given[key] = value
            else:
                raise ApiError(400, f"unknown parameter: {key}", key, "unknown_parameter")
        return given


@cache
def _keys_of(body: type[Body]) -> set[str]:
    return {field.alias or name for name, field in body.model_fields.items()}


def type_of(data: Any) -> Any:
    """The `type` of what should be a JSON object, before it has been checked."""
    return data.get("type") if isinstance(data, dict) else None
