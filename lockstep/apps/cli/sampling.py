"""The fields of `SamplingParams` as flags, and the flags that shape a prompt."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import typer

from lockstep import SamplingParams
from lockstep.apps.batch.text import read_text
from lockstep.apps.cli.groups import FieldsOf, panel
from lockstep.apps.cli.templates import json_file

_sampling, _stopping, method_flag = panel("Sampling"), panel("Stopping"), panel("Decoding methods")

Chat = Annotated[bool, typer.Option("--chat", help="Put the text in the model's chat template, as a user's message.")]
System = Annotated[str | None, typer.Option(help="A system message to start the conversation with.")]
Json = Annotated[bool, typer.Option("--json", help="Print the result as a JSON object.")]
TopLogprobs = Annotated[int, _sampling("Report this many of the likeliest tokens at each position.")]
DolaLayers = Annotated[str | None, method_flag("Contrast with earlier layers (DoLa): low, high or a list like 2,4,6.")]
TaskMask = Annotated[bool, method_flag("GLM: append `[gMASK]`, for a long answer.", "--task-mask")]
Unidirectional = Annotated[bool, method_flag("GLM: read the context causally. Needs --task-mask.", "--unidirectional")]


@dataclass(frozen=True, kw_only=True)
class SamplingFlags:
    """`SamplingParams` defines most of the flags, and checks all values. The others here need parsing."""

    plain: Annotated[dict[str, Any], FieldsOf(SamplingParams)] = field(default_factory=dict)
    logit_bias: Annotated[list[str] | None, _sampling("ID=BIAS, added to a token's logit. Repeatable.")] = None

    max_tokens: Annotated[int | None, _stopping("The most new tokens: 128 if unset, and more in chat.")] = None
    stop: Annotated[list[str] | None, _stopping("Stop at this text. Repeatable.")] = None
    stop_token_ids: Annotated[str | None, _stopping("Stop at any of these ids, like 13,198.")] = None
    stop_sequences: Annotated[list[str] | None, _stopping("Stop at this run of ids, like 13,198. Repeatable.")] = None

    dola_layers: DolaLayers = None
    json_schema: Annotated[str | None, method_flag("Write JSON that fits this schema: JSON, or a file of it.")] = None
    choice: Annotated[list[str] | None, method_flag("Write one of these texts. Repeatable.")] = None

    @property
    def schema_file(self) -> Path | None:
        return json_file(self.json_schema)

    def params(self, default_max_tokens: int | None = SamplingParams.max_tokens) -> SamplingParams:
        parsed: dict[str, Any] = {
            "max_tokens": default_max_tokens if self.max_tokens is None else self.max_tokens,
            "logit_bias": dict(map(_bias, self.logit_bias)) if self.logit_bias else None,
            "stop": self.stop,
            "choice": self.choice or None,
            "stop_token_ids": _integers("--stop-token-ids", self.stop_token_ids or ""),
            "stop_sequences": [_integers("--stop-sequences", ids) for ids in self.stop_sequences or ()],
            "dola_layers": parse_dola_layers(self.dola_layers),
            "json_schema": read_text(self.schema_file) if self.schema_file else self.json_schema,
        }
        return SamplingParams(**self.plain | parsed)


def parse_dola_layers(text: str | None) -> str | list[int] | None:
    return text if text is None or text.isalpha() else _integers("--dola-layers", text)


def _integers(flag: str, text: str) -> list[int]:
    try:
        return [int(part) for part in text.replace(",", " ").split()]
    except ValueError:
        raise ValueError(f"{flag} takes whole numbers with commas between them, not {text!r}") from None


def _bias(text: str) -> tuple[int, float]:
    token, _, bias = text.partition("=")
    try:
        return int(token), float(bias)
    except ValueError:
        raise ValueError(f"--logit-bias takes ID=BIAS, like 50256=-100, not {text!r}") from None
