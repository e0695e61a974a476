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
from typing import Annotated, Any

import typer

from lockstep.apps.batch.output import OutputFile
from lockstep.apps.batch.pipeline import Results, run_concurrently, run_in_step
from lockstep.apps.batch.records import make_record, to_json
from lockstep.apps.batch.rows import InputFormat, Row, read_rows
from lockstep.apps.batch.tasks import Task
from lockstep.apps.batch.text import STANDARD_INPUT, name_of, read_lines
from lockstep.apps.cli.console import describe, is_first_rank, note, progress_bar, show
from lockstep.apps.cli.groups import panel
from lockstep.apps.cli.options import LoadFlags

_flag = panel("Files")


@dataclass(frozen=True, kw_only=True)
class JobFlags:
    input: Annotated[Path | None, _flag("A file with a row on each line, or - for a pipe.", "--input", "-i")] = None
    input_format: Annotated[InputFormat, _flag("auto goes by the file's name and first line.")] = "auto"
    output: Annotated[Path | None, _flag("JSON Lines to write: standard output, if unset.", "--output", "-o")] = None
    resume: Annotated[bool, _flag("Keep the rows that --output has, and do the rest.", "--resume")] = False
    force: Annotated[bool, _flag("Replace --output if it exists.", "--force")] = False
    ray: Annotated[bool, _flag("Spread the rows over Ray workers, each with an engine.", "--ray")] = False
    ray_address: Annotated[str | None, _flag("The cluster: RAY_ADDRESS, or else a new local Ray, if unset.")] = None
    ray_workers: Annotated[int | None, _flag("How many: one for each GPU, or else two, if unset.", min=1)] = None

    def __post_init__(self) -> None:
        needs = {"output": "input", "ray": "input", "resume": "output", "force": "output"}
        for flag, needed in (needs | {"ray_address": "ray", "ray_workers": "ray"}).items():
            if getattr(self, flag) and not getattr(self, needed):
                raise ValueError(f"--{flag.replace('_', '-')} needs --{needed}")
        if self.resume and self.force:
            raise ValueError("give --resume or --force, not both")


def run_job(task: Task, job: JobFlags, load: LoadFlags, also_read: Sequence[Path | None] = ()) -> None:
    assert job.input is not None
    _check_ranks(job, load)
    with ExitStack() as stack:
        rows: Iterator[Row] = read_rows(job.input, job.input_format)
        output, kept, failures = None, 0, 0
        if job.output and job.output != STANDARD_INPUT:
            inputs = [job.input, *filter(None, also_read)]
            output = OutputFile(job.output, inputs, may_exist=job.resume or job.force)
            if job.resume:
                output.resume(rows, task.result_keys)
                kept, failures = output.rows, output.failures
        first = next(rows, None)  # Reading it finds a missing file before the model loads.
        if first is None and not kept:
            raise ValueError(f"{name_of(job.input)} has no rows")

        print_line, scrolls = partial(show, file=sys.stdout), output is None and sys.stdout.isatty()
        results = stack.enter_context(_running(task, chain([first], rows), job, load)) if first else ()
        write = stack.enter_context(output.appending()) if output and is_first_rank() else print_line
        update = stack.enter_context(progress_bar("Rows", partial(_count_rows, job.input), beside_results=scrolls))
        done, tokens, started = kept, 0, time.perf_counter()
        for row, result in results:
            record = make_record(row, result, task.result_keys)
            write(to_json(record))
            if "error" in result and not failures:
                note(f"warning: {name_of(job.input)}, {record['error']}")
            done, failures, tokens = done + 1, failures + ("error" in result), tokens + _count_tokens(result)
            update(done, None)
        seconds = time.perf_counter() - started

    counts = f"{done} rows" + f", {kept} of them from before" * bool(kept) + f", {failures} failed" * bool(failures)
    note(f"{counts}; {tokens} tokens in {seconds:.1f} s, {tokens / max(seconds, 1e-9):.1f} tokens/s")
    if failures == done:
        raise typer.Exit(1)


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


def _count_rows(path: Path) -> int | None:
    """None for a pipe, which can be read only once."""
    if path == STANDARD_INPUT or not path.is_file():
        return None
    return sum(bool(line.text.strip()) for line in read_lines(path))


def _count_tokens(result: dict[str, Any]) -> int:
    return sum(len(part.get("token_ids", ())) for part in result.get("completions") or result.get("scores") or [result])
