"""`lockstep quantize`."""

import io
from pathlib import Path
from typing import Annotated

import typer

from lockstep import save_quantized
from lockstep.apps.batch.text import sound_lines
from lockstep.apps.cli.console import note, show_json
from lockstep.apps.cli.groups import Without
from lockstep.apps.cli.options import LoadFlags, ModelArgument
from lockstep.apps.cli.sampling import Json

_CHARACTERS_READ = 1 << 22


def quantize(
    source: ModelArgument = None,
    *,
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder to write. It appears only when whole.")],
    load: Annotated[LoadFlags, Without("weights", "gguf_file", "tensor_parallel")],
    weights: Annotated[str, typer.Option(help="int8, int6 or int4.")] = "int8",
    calibrate: Annotated[
        bool, typer.Option("--calibrate", help="Take minutes to round the weights so that they lose far less.")
    ] = False,
    calibration_text: Annotated[
        Path | None,
        typer.Option(help="A text file to calibrate on, or - for standard input: the model's own, if unset."),
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace a model that is in that folder.")] = False,
    json: Json = False,
) -> None:
    """Save a model with int8, int6 or int4 weights, as a folder that --model opens.

    It takes the model flags of the other commands, but the folder depends only on --model, --revision, --tokenizer,
    --weights and the calibration.
    """
    load = load.with_model(source)
    try:
        divergence = save_quantized(
            load.model, output, weights=weights, overwrite=force,
            revision=load.revision, token=load.token, tokenizer=load.tokenizer,
            calibrate=calibrate or calibration_text is not None,
            calibration_text=None if calibration_text is None else _read_beginning(calibration_text),
        )  # fmt: skip
    except FileExistsError as error:
        if error.errno:  # The system raised it, about another path.
            raise
        raise ValueError(f"{error}: pass --force to replace it") from None
    size = sum(file.stat().st_size for file in output.expanduser().iterdir())
    measured = {} if divergence is None else {"kl": divergence}
    if json:
        show_json({"output": str(output), "weights": weights, "bytes": size} | measured)
    note(f"wrote {output} ({weights}, {size / 1e6:.1f} MB)")
    if measured:
        note(f"its KL divergence from the exact model is {divergence:.2g} nats, on text that calibration did not see")


def _read_beginning(path: Path) -> str:
    """Calibration takes only some thousands of tokens, so a huge corpus is not read to its end."""
    text = io.StringIO()
    for line in sound_lines(path):
        text.write(line)
        if text.tell() >= _CHARACTERS_READ:
            break
    return text.getvalue()[:_CHARACTERS_READ]
