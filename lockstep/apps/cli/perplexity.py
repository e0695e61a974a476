"""`lockstep perplexity`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from lockstep.apps.batch.text import read_text
from lockstep.apps.cli.console import progress_bar, show, show_json
from lockstep.apps.cli.options import LoadFlags
from lockstep.apps.cli.sampling import Json, TaskMask, Unidirectional


def perplexity(
    file: Annotated[Path | None, typer.Argument(help="A text file, or - for standard input.")] = None,
    *,
    input: Annotated[Path | None, typer.Option("--input", "-i", help="The same, as a flag.")] = None,
    window: Annotated[int | None, typer.Option(help="Tokens in a window: --max-seq-len or 2048, if unset.")] = None,
    stride: Annotated[int | None, typer.Option(help="Tokens between windows: half a window, if unset.")] = None,
    json: Json = False,
    task_mask: TaskMask = False,
    unidirectional: Unidirectional = False,
    load: LoadFlags,
) -> None:
    """Measure the perplexity of a text of any length, with a sliding window."""
    path = file or input
    if path is None or (file and input):
        raise ValueError("give one text file, or - for standard input")
    load.check_readable_by_all(path)
    text = read_text(path)
    with load.engine() as engine, progress_bar("Tokens") as update:
        result = engine.perplexity(text, window, stride, None, task_mask, unidirectional, progress=update)
    if json:
        show_json(asdict(result))
    else:
        show(f"perplexity {result.perplexity:.4f}, nll {result.nll:.4f}, {result.tokens} tokens")
