"""`lockstep score`."""

from dataclasses import asdict
from typing import Annotated

import typer

from lockstep import Engine, Score
from lockstep.apps.batch.records import choice_fields
from lockstep.apps.batch.tasks import Evaluate
from lockstep.apps.cli.console import show, show_json
from lockstep.apps.cli.groups import Without
from lockstep.apps.cli.jobs import JobFlags, file_flag, run_job
from lockstep.apps.cli.options import LoadFlags
from lockstep.apps.cli.sampling import (
    Chat,
    DolaLayers,
    Json,
    System,
    TaskMask,
    TopLogprobs,
    Unidirectional,
    parse_dola_layers,
)
from lockstep.apps.cli.templates import ChatFlags


def score(
    context: Annotated[str | None, typer.Argument(help="The text that comes before.")] = None,
    continuations: Annotated[list[str] | None, typer.Argument(help="The text to score, or several choices.")] = None,
    *,
    chat: Chat = False,
    system: System = None,
    json: Json = False,
    template: Annotated[ChatFlags, Without("tool_choice", "parse_replies")],
    temperature: Annotated[float, typer.Option(help="Score logits divided by this.", rich_help_panel="Sampling")] = 1.0,
    top_logprobs: TopLogprobs = 0,
    dola_layers: DolaLayers = None,
    task_mask: TaskMask = False,
    unidirectional: Unidirectional = False,
    job: JobFlags,
    continuation_column: Annotated[str | None, file_flag("The column or key that holds the text to score.")] = None,
    choices_column: Annotated[
        list[str] | None, file_flag("The column or key with a list of choices. Repeat it if each has its own column.")
    ] = None,
    load: LoadFlags,
) -> None:
    """Give the log-probability of a continuation, of each of several choices, or of every row of a file."""
    task = Evaluate(
        chat=chat, system=system, temperature=temperature, dola_layers=parse_dola_layers(dola_layers),
        top_logprobs=top_logprobs, task_mask=task_mask, unidirectional=unidirectional,
        chat_settings=template.settings(), reply_start=template.reply_start, prompt_column=job.prompt_column,
        continuation_column=continuation_column, choices_columns=choices_column or (),
    )  # fmt: skip
    if job.input and context is None:
        run_job(task, job, load, also_read=template.files)
        return
    if job.input or not continuations:
        raise ValueError("give either a context and a continuation, or --input")
    if continuation_column or choices_column:
        raise ValueError("--continuation-column and --choices-column need --input")

    with load.engine() as engine:
        scores = task.scores(engine, task.prompt(context), continuations).result()
        if json:
            show_json(choice_fields(scores) if len(scores) > 1 else asdict(scores[0]))
        elif len(scores) == 1:
            _show_tokens(engine, scores[0])
        else:
            best = choice_fields(scores)["best"]
            for index, (text, choice) in enumerate(zip(continuations, scores, strict=True)):
                show(f"{choice.total:10.4f}  {text!r}{'  best' * (index == best)}")


def _show_tokens(engine: Engine, score: Score) -> None:
    def spelled(token: int) -> str:
        return repr(engine.token_bytes(token).decode(errors="backslashreplace"))

    for index, (token, logprob) in enumerate(zip(score.token_ids, score.logprobs, strict=True)):
        others = score.top_logprobs[index] if score.top_logprobs else []
        likeliest = ", ".join(f"{spelled(other)} {value:.4f}" for other, value in others)
        show(f"{logprob:10.4f}  {spelled(token):20}  {likeliest}".rstrip())
    show(f"{score.total:10.4f}  total")
