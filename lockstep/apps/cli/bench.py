"""`lockstep bench`."""

import json
import os
from pathlib import Path
from typing import Annotated

import typer

from lockstep.apps.cli.console import note, show
from lockstep.apps.cli.groups import Without
from lockstep.apps.cli.options import LoadFlags, ModelArgument

_SET_HERE = ("weights", "compile", "max_batch", "enable_prefix_caching", "draft", "draft_weights", "tensor_parallel")
_DEFAULT_MODES = {"cpu": "eager,replay,aot", "cuda": "eager,replay,default,reduce-overhead,max-autotune"}


def bench(
    source: ModelArgument = None,
    *,
    load: Annotated[LoadFlags, Without(*_SET_HERE)],
    weights: Annotated[str, typer.Option(help="Weight formats, with commas between.")] = "exact,int8",
    compile: Annotated[
        str | None,
        typer.Option(help="Compile modes. If unset: eager,replay,aot on a CPU; on a GPU, all but aot."),
    ] = None,
    batch: Annotated[str, typer.Option(help="Batch sizes.")] = "1,8",
    context: Annotated[str, typer.Option(help="Prompt lengths, in tokens.")] = "32,512",
    max_tokens: Annotated[int, typer.Option(help="New tokens in a request.")] = 64,
    rounds: Annotated[int, typer.Option(help="Timed rounds, after one that warms up.")] = 3,
    cold: Annotated[bool, typer.Option(help="Also time compiling with empty caches.")] = True,
    sampler: Annotated[bool | None, typer.Option(help="Compare samplers too. If unset, only on a GPU.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON in place of the table.")] = False,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Write the JSON to this file.")] = None,
    plot: Annotated[Path | None, typer.Option(help="Draw the speeds in this PNG, SVG or PDF file.")] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace those files if they exist.")] = False,
) -> None:
    """Compare weight formats, compile modes, batch sizes and context lengths.

    --model may be a config.json, which gets random weights.
    """
    from lockstep.apps.bench.internals import resolve_device
    from lockstep.apps.bench.plan import Plan
    from lockstep.apps.bench.report import as_text, check_plot, save_plot
    from lockstep.apps.bench.run import run

    load = load.with_model(source)
    device, model = resolve_device(load.device, load.backend), os.path.expanduser(load.model)
    plan = Plan(
        weights=_listed(weights),
        modes=_listed(compile or _DEFAULT_MODES[device.type]),
        batches=_numbers("--batch", batch),
        contexts=_numbers("--context", context),
        new_tokens=max_tokens,
        rounds=rounds,
        cold=cold,
        sampler=device.type == "cuda" if sampler is None else sampler,
        load=load.arguments() | {"model": model, "device": str(device)},
    )
    output, plot = (_writable(path, Path(model), force) for path in (output, plot))
    if plot:
        check_plot(plot)
        if plot == output:
            raise ValueError("--output and --plot name the same file")

    report = run(plan, note)
    show(json.dumps(report) if as_json else as_text(report))
    if output:
        output.write_text(json.dumps(report, indent=1) + "\n")
    if plot:
        save_plot(report, plot)


def _listed(text: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(item.strip() for item in text.split(",")))


def _numbers(flag: str, text: str) -> tuple[int, ...]:
    try:
        return tuple(map(int, _listed(text)))
    except ValueError:
        raise ValueError(f"{flag} takes whole numbers with commas between, not {text!r}") from None


def _writable(path: Path | None, model: Path, force: bool) -> Path | None:
    """Check a path before the run, so that minutes of measuring are not lost to a bad name."""
    if path is None:
        return None
    path = path.expanduser()
    if path.exists():
        if any(path.samefile(file) for file in (model, *model.glob("*")) if file.exists()):
            raise ValueError(f"{path} is a part of the model")
        if not force:
            raise ValueError(f"{path} exists: pass --force to replace it")
    if path.is_dir() or not path.parent.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise ValueError(f"cannot write a file at {path}")
    return path.resolve()
