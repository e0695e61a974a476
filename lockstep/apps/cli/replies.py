"""How `generate` and `chat` show a completion."""

from collections.abc import Sequence
from dataclasses import asdict

from lockstep import Completion, Stream
from lockstep.apps.batch.records import generation_fields, to_json
from lockstep.apps.batch.tasks import checked
from lockstep.apps.cli.console import show


def show_json(completions: Sequence[Completion]) -> None:
    show(to_json(generation_fields(completions) | {"timings": asdict(completions[0].timings)}))


def show_stream(stream: Stream) -> Completion:
    """Print the text as it comes, and end the line whatever happens."""
    with stream:
        try:
            for chunk in stream:
                show(chunk.text, end="")
        finally:
            show("")
    assert chunk.completion is not None
    return checked(chunk.completion)


def summarise(completion: Completion) -> str:
    timings, parts = completion.timings, [f"{len(completion.token_ids)} tokens ({completion.finish_reason})"]
    if completion.token_ids and timings.total:
        parts.append(f"{timings.tokens_per_second or len(completion.token_ids) / timings.total:.1f} tokens/s")
    if timings.time_to_first_token is not None:
        parts.append(f"first after {timings.time_to_first_token:.2f} s")
    return ", ".join([*parts, f"seed {completion.seed}"])
