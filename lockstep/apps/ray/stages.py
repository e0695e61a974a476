"""Ray Data stages. Each adds result columns to a dataset, and keeps its rows and other columns."""

import inspect
import os
import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from lockstep import Engine, SamplingParams
from lockstep.apps.batch.tasks import Evaluate, Generate, Task
from lockstep.apps.ray.placement import place
from lockstep.apps.ray.worker import worker_options

if TYPE_CHECKING:
    from ray.data import Dataset


def generate(
    dataset: "Dataset",
    model: str | os.PathLike[str],
    params: SamplingParams | None = None,
    *,
    chat: bool = False,
    system: str | None = None,
    row_number: str | None = None,
    workers: int | None = None,
    batch_size: int = 64,
    **load_options: Any,
) -> "Dataset":
    """Complete each row's "prompt" or "messages". `load_options` go to `Engine.load`.

    A row's seed is its "seed" column, or else comes from `params.seed` and the column that `row_number` names.
    Without `row_number` it comes from `params.seed` and the prompt, so equal prompts get equal samples.
    """
    if not isinstance(params, SamplingParams | None):
        raise TypeError(f"params must be SamplingParams, not {type(params).__name__}")
    task = Generate(params=params or SamplingParams(), chat=chat, system=system)
    return _apply(dataset, task, {"model": model, **load_options}, row_number, workers, batch_size)


def score(
    dataset: "Dataset",
    model: str | os.PathLike[str],
    *,
    temperature: float = 1.0,
    dola_layers: str | Sequence[int] | None = None,
    top_logprobs: int = 0,
    chat: bool = False,
    system: str | None = None,
    workers: int | None = None,
    batch_size: int = 64,
    **load_options: Any,
) -> "Dataset":
    """Score each row's "continuation", or each of its "choices", after its "context", "prompt" or "messages"."""
    task = Evaluate(
        temperature=temperature, dola_layers=dola_layers, top_logprobs=top_logprobs, chat=chat, system=system
    )
    return _apply(dataset, task, {"model": model, **load_options}, None, workers, batch_size)


def _apply(
    dataset: "Dataset",
    task: Task,
    options: Mapping[str, Any],
    row_number: str | None,
    workers: int | None,
    batch_size: int,
) -> "Dataset":
    from ray.data import ActorPoolStrategy

    from lockstep.apps.ray.tables import TableWorker

    inspect.signature(Engine.load).bind(**options)  # An unknown option is an error now, not in a worker.
    for message in task.ignored_settings(set(dataset.columns(fetch_if_missing=False) or ()) - {row_number}):
        warnings.warn(message, stacklevel=3)
    # Other stages need cores too, so a worker takes one unless it is asked to take more.
    placement = place(workers, {"threads": 1, **options}, spare_cores=1)
    return dataset.map_batches(
        TableWorker,
        fn_constructor_args=(task, worker_options(options, placement.threads), row_number),
        compute=ActorPoolStrategy(size=placement.workers),
        batch_format="pyarrow",
        batch_size=batch_size,
        num_cpus=placement.cores,
        num_gpus=placement.gpus,
    )
