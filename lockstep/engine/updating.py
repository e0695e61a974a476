"""Replaces a running engine's weights: all of those that are given, on every rank, or none."""

import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from lockstep.engine.runtime import Runtime
from lockstep.engine.scheduling.jobs import Call
from lockstep.engine.scheduling.worker import Worker
from lockstep.engine.startup import Started
from lockstep.kernels.backends import set_compute_threads
from lockstep.models.sharding.ranks import Ranks
from lockstep.models.updates.staging import Update
from lockstep.models.updates.trainers import Weights, named_tensors
from lockstep.support.errors import EngineFailedError

_REFUSED = -1  # A rank that has no update to apply says this in place of a digest.


def update_weights(started: Started, weights: Weights) -> None:
    runtime, worker = started.runtime, started.worker
    update = Update(started.architecture, runtime.model.parts)
    try:
        _stage(started, update, weights)
        _warn_of_rounding(runtime, update)  # This comes first, since a filter can make a warning an error.
    except BaseException:
        update.release()
        if runtime.model.shard.ranks > 1:  # The others may have found no fault, and then wait for this rank.
            worker.submit([Call(partial(_all_ranks_have, _REFUSED), runtime.max_batch)])
        raise
    worker.run([Call(partial(_apply, runtime, worker, update), runtime.max_batch)])


def _stage(started: Started, update: Update, weights: Weights) -> None:
    """Copy each tensor before the next is asked for, since a generator may free or reuse its memory."""
    runtime, refusal = started.runtime, None
    # On a thread of its own, quantising can use the engine's cores and leave the caller's settings alone.
    with ThreadPoolExecutor(1, initializer=partial(set_compute_threads, started.threads, runtime.backend)) as pool:
        for name, value in named_tensors(weights):  # It goes on after a refusal, as other ranks may still be gathering.
            refusal = refusal or pool.submit(update.add, name, value).exception()
    if refusal:
        raise refusal
    update.check_complete()


def _warn_of_rounding(runtime: Runtime, update: Update) -> None:
    if not runtime.has_warned_of_rounding and (transfer := update.rounded):
        warnings.warn(
            f"This engine rounds updates such as {transfer.name} to {transfer.format}, which loses small steps, so its "
            'log-probabilities will drift from the trainer\'s. Load it with weights="fp32" to follow them exactly',
            stacklevel=4,
        )
        runtime.has_warned_of_rounding = True


def _all_ranks_have(digest: int) -> bool:
    [digests] = Ranks.current().confer("update", digest)
    return len(set(digests)) == 1


def _apply(runtime: Runtime, worker: Worker, update: Update) -> None:
    """Overwrite the weights on the compute thread, where no request is running and Ctrl-C cannot interrupt."""
    is_split = runtime.model.shard.ranks > 1
    if is_split and not _all_ranks_have(update.digest):
        raise ValueError("another rank refused this update, or was given other tensors, so no rank has applied it")
    runtime.cache.forget_prefixes()
    try:
        update.apply()
    except Exception as cause:  # Only the machine can fail here. A model that is half updated must never answer.
        failure = EngineFailedError(f"an update of the weights failed half-way, which closed the engine: {cause!r}")
        if is_split:
            Ranks.current().leave(failure)
        worker.abandon(failure)
        raise failure from cause
    runtime.weights_version += 1
    update.release()
