"""The arguments of `Engine.load` as flags. A command gets them all by taking a `LoadFlags` parameter."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Self

import typer

from lockstep import Engine, LoadOptions
from lockstep.apps.batch.streams import STANDARD_INPUT, name_of
from lockstep.apps.cli.groups import panel

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_flag = panel("Model")

# The commands that take no text also take the model without its flag, as in `lockstep serve MODEL`.
ModelArgument = Annotated[str | None, typer.Argument(metavar="MODEL", help="The same as --model.")]


@dataclass(frozen=True)
class LoadFlags(LoadOptions):
    model: Annotated[str, _flag("A hub name, a local folder or a GGUF file.", "--model", "-m")] = DEFAULT_MODEL

    def with_model(self, argument: str | None) -> Self:
        if argument is None:
            return self
        if self.model not in (DEFAULT_MODEL, argument):
            raise ValueError(f"give one model, not both {argument} and --model {self.model}")
        return replace(self, model=argument)

    def arguments(self) -> dict[str, Any]:
        """Return the keywords for `Engine.load`, `model` included."""
        return asdict(self)

    def engine(self) -> Engine:
        return Engine.load(**self.arguments())

    def check_readable_by_all(self, path: Path) -> None:
        """Ranks must make the same calls, but only one of them would get what comes through a pipe."""
        if self.tensor_parallel and (path == STANDARD_INPUT or path.is_fifo() or path.is_char_device()):
            raise ValueError(
                f"with --tensor-parallel every rank needs the text, so it cannot come from {name_of(path)}"
            )
