"""The list of commands, and the entry point."""

import sys
from collections.abc import Callable, Sequence
from typing import Annotated, NoReturn

import typer

from lockstep import __version__
from lockstep.apps.cli.bench import bench
from lockstep.apps.cli.chat import chat
from lockstep.apps.cli.console import note, show
from lockstep.apps.cli.faults import reporting_faults
from lockstep.apps.cli.generate import generate
from lockstep.apps.cli.groups import expand_groups
from lockstep.apps.cli.perplexity import perplexity
from lockstep.apps.cli.quantize import quantize
from lockstep.apps.cli.score import score
from lockstep.apps.cli.serve import serve

app = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode="markdown",
    context_settings={"help_option_names": ["--help", "-h"]},
)


def register(command: Callable[..., None]) -> None:
    """Add a command. Its dataclass parameters become flags, and its errors and warnings one line each."""
    app.command()(reporting_faults()(expand_groups(command)))


register(generate)
register(chat)
register(score)
register(perplexity)
register(quantize)
register(serve)
register(bench)


@app.callback(invoke_without_command=True)
def overview(
    context: typer.Context, version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False
) -> None:
    """Fast, bit-exact text generation."""
    if version or context.invoked_subcommand is None:
        show(f"lockstep {__version__}" if version else context.get_help())
        raise typer.Exit


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    try:
        sys.exit(app(arguments, prog_name="lockstep", standalone_mode=False) or 0)
    except typer.TyperException as error:  # Typer would print the usage and a panel.
        note(f"error: {error.format_message()}")
        sys.exit(error.exit_code)
