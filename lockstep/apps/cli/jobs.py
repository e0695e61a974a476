"""`--input` and `--output`: runs a task on every row of a file."""

import os
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, redirect_stdout
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Annotated

import typer

from lockstep.apps.batch.formats import InputFormat
from lockstep.apps.batch.input import InputFile
from lockstep.apps.batch.output import OutputFile
from lockstep.apps.batch.pipeline import Results, run_concurrently, run_in_step
from lockstep.apps.batch.records import make_record, to_json
from lockstep.apps.batch.rows import Row
from lockstep.apps.batch.streams import STANDARD_INPUT
from lockstep.apps.batch.tasks import Task
from lockstep.apps.cli.console import describe, is_first_rank, note, progress_bar, show_json
from lockstep.apps.cli.groups import panel
from lockstep.apps.cli.options import LoadFlags
from lockstep.apps.cli.tally import Tally

file_flag = _flag = panel("Files")

_OTHER_FORMATS = ".csv", ".tsv", ".parquet", ".arrow", ".feather", ".xlsx", ".gz", ".bz2", ".zst"
# Each of these flags means nothing without the other.
_NEEDS = {
    "prompt_column": "input",
    "output": "input",
    "ray": "input",
    "resume": "output",
    "force": "output",
    "ray_address": "ray",
    "ray_workers": "ray",
}


@dataclass(frozen=True, kw_only=True)
class JobFlags:
    input: Annotated[
        Path | None, _flag("A table, JSON or a prompt on each line: a file, or - for a pipe.", "--input", "-i")
    ] = None
    input_format: Annotated[
        InputFormat, _flag("auto goes by the file's name and start. text makes every line a prompt.")
    ] = "auto"
    prompt_column: Annotated[str | None, _flag("The column or key that holds the prompt: prompt, if unset.")] = None
    output: Annotated[Path | None, _flag("JSON Lines to write: standard output, if unset.", "--output", "-o")] = None
    resume: Annotated[bool, _flag("Keep the rows that --output has, and do the rest.", "--resume")] = False
    force: Annotated[bool, _flag("Replace --output if it exists.", "--force")] = False
    ray: Annotated[bool, _flag("Spread the rows over Ray workers, each with an engine.", "--ray")] = False
    ray_address: Annotated[str | None, _flag("The cluster: RAY_ADDRESS, or else a new local Ray, if unset.")] = None
    ray_workers: Annotated[int | None, _flag("How many: one for each GPU, or else two, if unset.", min=1)] = None

    def __post_init__(self) -> None:
        for flag, needed in _NEEDS.items():
            if getattr(self, flag) and not getattr(self, needed):
                raise ValueError(f"--{flag.replace('_', '-')} needs --{needed}")
        if self.resume and self.force:
            raise ValueError("give --resume or --force, not both")


def run_job(task: Task, job: JobFlags, load: LoadFlags, also_read: Sequence[Path | None] = ()) -> None:
    """Write a result for each row. The output may be neither the input nor one of the files in `also_read`."""
    assert job.input is not None
    _check_ranks(job, load)
    source, output = InputFile(job.input, task.columns, job.input_format), None
    rows, tally = source.rows(), Tally(task, source.name)
    if job.output and job.output != STANDARD_INPUT:
        output = OutputFile(job.output, [job.input, *filter(None, also_read)], may_exist=job.resume or job.force)
        if job.output.suffix.lower() in _OTHER_FORMATS:
            note(f"warning: {job.output} gets plain JSON Lines, whatever its name says")
        if job.resume:
            _resume(output, source, rows, task)
            tally.kept, tally.failures = output.rows, output.failures
    first = next(rows, None)  # Reading it finds a missing or unreadable file before the model loads.
    if first is None and not tally.kept:
        raise ValueError(f"{source.name} has no rows")

    stdout = sys.stdout  # It is redirected while Ray runs.
    with ExitStack() as stack:
        results = stack.enter_context(_running(task, chain([first], rows), job, load)) if first else ()
        write = stack.enter_context(output.appending()) if output and is_first_rank() else None
        update = stack.enter_context(progress_bar("Rows", source.count, beside_results=not output and stdout.isatty()))
        started = time.perf_counter()
        for row, result in results:
            record = make_record(row, result, task.result_keys)
            if write:
                write(to_json(record))
            else:
                show_json(record, stdout)
            tally.add(row, result)
            update(tally.rows, None)
        seconds = time.perf_counter() - started
    tally.report(seconds)
    if tally.failures == tally.rows:
        raise typer.Exit(1)


def _resume(output: OutputFile, source: InputFile, rows: Iterator[Row], task: Task) -> None:
    try:
        output.resume(rows, task.result_keys)
    except ValueError as error:
        if output.rows or source.format in ("text", "jsonl", "parquet", "arrow"):
            raise
        # Version 0.1.0 read every file but JSON Lines in that way.
        advice = "An output that was begun with each line as a prompt resumes with --input-format text"
        raise ValueError(f"{error}. {advice}") from None


@contextmanager
def _running(task: Task, rows: Iterator[Row], job: JobFlags, load: LoadFlags) -> Iterator[Results]:
    """Load the model, here or on Ray's workers."""
    if job.ray:
        from lockstep.apps.ray.actors import engine_actors

        with (
            redirect_stdout(sys.stderr),  # Ray prints its notices there.
            engine_actors(task, load.arguments(), job.ray_workers, job.ray_address) as actors,
        ):
            note(f"{actors.count} Ray workers, {describe(actors.stats)}")
            with closing(run_concurrently(rows, actors.start, actors.width)) as results:
                yield results
        return
    with load.engine() as engine:
        task.check(engine)
        note(describe(engine.stats()))
        pipeline = run_in_step if load.tensor_parallel else run_concurrently
        with closing(pipeline(rows, partial(task.start, engine), load.max_batch)) as results:
            yield results


def _check_ranks(job: JobFlags, load: LoadFlags) -> None:
    assert job.input is not None
    load.check_readable_by_all(job.input)
    if load.tensor_parallel and job.ray:
        raise ValueError("give --ray or --tensor-parallel, not both")
    if load.tensor_parallel and job.resume and os.environ.get("LOCAL_WORLD_SIZE") != os.environ.get("WORLD_SIZE"):
        raise ValueError("--resume with --tensor-parallel needs all ranks on one machine, to read the same --output")
