"""`lockstep generate`."""

import os
import sys
from typing import Annotated

import typer

from lockstep.apps.batch.streams import STANDARD_INPUT
from lockstep.apps.batch.tasks import Generate
from lockstep.apps.batch.text import read_text
from lockstep.apps.cli.console import describe, note
from lockstep.apps.cli.jobs import JobFlags, run_job
from lockstep.apps.cli.options import LoadFlags
from lockstep.apps.cli.replies import is_silent, show_record, show_stream, show_whole, suggest_chat, summarise
from lockstep.apps.cli.sampling import Chat, Json, SamplingFlags, System, TaskMask, Unidirectional, method_flag
from lockstep.apps.cli.templates import ChatFlags


def generate(
    prompt: Annotated[str | None, typer.Argument(help="The text to continue: standard input, if unset or -.")] = None,
    *,
    chat: Chat = False,
    system: System = None,
    json: Json = False,
    template: ChatFlags,
    sampling: SamplingFlags,
    n: Annotated[int, method_flag("Samples of each prompt. They share its prefill.", "--n", "-n", min=1)] = 1,
    beams: Annotated[int | None, method_flag("Search with this many beams, up to --max-batch.", min=1)] = None,
    length_penalty: Annotated[float, method_flag("A beam's score is its log-probability / length ** this.")] = 1.0,
    fill: Annotated[bool, method_flag("GLM: fill the prompt's `[MASK]`, or one appended to it.", "--fill")] = False,
    task_mask: TaskMask = False,
    unidirectional: Unidirectional = False,
    job: JobFlags,
    load: LoadFlags,
) -> None:
    """Continue a prompt, or every row of a file."""
    task = Generate(
        params=sampling.params(), chat=chat, system=system, n=n, beams=beams, length_penalty=length_penalty,
        fill=fill, task_mask=task_mask, unidirectional=unidirectional,
        chat_settings=template.settings(), reply_start=template.reply_start, parses=template.parses,
        prompt_column=job.prompt_column,
    )  # fmt: skip
    if job.input:
        if prompt is not None:
            raise ValueError("give a prompt or --input, not both")
        run_job(task, job, load, also_read=[sampling.schema_file, *template.files])
        return

    request = task.prompt(_read_prompt(prompt, load))
    with load.engine() as engine:
        task.check_chat(engine)
        if task.streams and not json:
            completions = [show_stream(engine.stream(request, task.params), task.parses)]
        else:
            completions = task.complete(engine, request, task.params)
            if json:
                show_record(completions, task.parses)
            else:
                for completion in completions if n > 1 else completions[:1]:
                    show_whole(completion, task.parses)
        note(f"{summarise(completions[0])}; {describe(engine.stats())}")
        if not task.chats and is_silent(completions[0].text, completions[0].finish_reason):
            suggest_chat(engine)


def _read_prompt(prompt: str | None, load: LoadFlags) -> str:
    if prompt is not None and prompt != "-":
        if os.path.splitext(prompt)[1] and os.path.isfile(prompt):
            note(f"warning: the prompt is the text {prompt!r}: to run the rows of that file, pass --input")
        return prompt
    if prompt is None and sys.stdin.isatty():
        raise ValueError("give a prompt, or a file of them with --input")
    load.check_readable_by_all(STANDARD_INPUT)
    text = read_text(STANDARD_INPUT)
    if prompt is None and not text:
        raise ValueError("give a prompt, or a file of them with --input: standard input was empty")
    return text
