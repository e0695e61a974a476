"""Loads an engine's parts and starts its thread."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from random import Random
from typing import Any

import torch

from lockstep.engine.adapters import DEFAULT, LoadedAdapters
from lockstep.engine.api.options import LoadOptions
from lockstep.engine.cache.sizing import DEFAULT_SEQ_LEN, Needs, Plan, Planner
from lockstep.engine.cache.storage import Cache
from lockstep.engine.checking.verdict import trusted
from lockstep.engine.drafting.policy import Policy
from lockstep.engine.methods.blanks import with_end_of_answer
from lockstep.engine.parallel.joining import count_local_ranks, join_ranks, own_device, shared_seeds
from lockstep.engine.parallel.runner import SplitRunner
from lockstep.engine.parallel.worker import RankWorker
from lockstep.engine.runner.modes import CompiledStep
from lockstep.engine.runner.passes import Run
from lockstep.engine.runner.step import Step
from lockstep.engine.runtime import Runtime
from lockstep.engine.scheduling.scheduler import Scheduler
from lockstep.engine.scheduling.worker import Worker
from lockstep.engine.sources import OpenModel, Sources, open_sources
from lockstep.kernels import backends
from lockstep.kernels.backends import resolve_backend, resolve_device, set_compute_threads
from lockstep.kernels.formats.quantized import SCHEMES
from lockstep.kernels.ops.attention import CACHE_FORMATS
from lockstep.models.adapters.bank import AdapterBank, Room
from lockstep.models.adapters.fitting import fit
from lockstep.models.checkpoint.hub import Token
from lockstep.models.checkpoint.peft_folder import PeftFolder
from lockstep.models.checkpoint.special_ids import special_ids
from lockstep.models.config import Architecture
from lockstep.models.decoder import Decoder
from lockstep.models.loading import load_decoder
from lockstep.models.sharding.ranks import Ranks
from lockstep.models.sharding.shard import WHOLE, Shard
from lockstep.models.state import CacheTensors
from lockstep.models.storage import choose_storage
from lockstep.support.cores import usable_cores
from lockstep.support.memory import allocate_cache, free_memory, release_freed_memory
from lockstep.support.progress import showing_progress


@dataclass(frozen=True)
class Started:
    """All that a loaded engine holds."""

    name: str
    commit: str | None
    tokenizer_name: str | None
    runtime: Runtime
    worker: Worker
    steps: list[CompiledStep]  # The model's comes first, and then the draft model's.
    architecture: Architecture
    generation_config: dict[str, Any]
    cache_dtype: str
    threads: int
    token: Token = field(repr=False)  # Adapters come from the hub with it too.


def start(options: LoadOptions) -> Started:
    checks_kernels = "auto" in (options.backend, options.compile)
    if options.compile == "replay":
        options = replace(options, backend=_backend_to_replay(options))
    if not options.tensor_parallel:
        return _start(options, resolve_device(options.device, options.backend), checks_kernels)
    device = resolve_device(own_device(options.device, options.backend), options.backend)
    ranks = join_ranks(device)
    try:
        with showing_progress(ranks.rank == 0):
            return _start(options, device, checks_kernels, ranks, count_local_ranks(ranks))
    except BaseException as error:
        ranks.leave(repr(error))
        raise


def _backend_to_replay(options: LoadOptions) -> str:
    """The reference cannot be replayed, so nothing falls back to it. Only a named device or back end takes a GPU."""
    if options.backend != "auto":
        return options.backend
    return "triton" if str(options.device).startswith("cuda") else "cpu"


def _start(
    options: LoadOptions, device: torch.device, checks_kernels: bool, ranks: Ranks | None = None, neighbours: int = 1
) -> Started:
    """`neighbours` counts the ranks that share this machine, this one included."""
    threads, sources = options.threads or max(1, usable_cores() // neighbours), open_sources(options)
    models = _load_models(options, sources, device, threads, ranks)
    # After the weights: parsing raises glibc's thresholds, and each loading thread would then keep megabytes for good.
    tokenizer, tokenizer_name = sources.read_tokenizer() or (None, None)
    special = special_ids(sources.model.checkpoint, tokenizer)
    if checks_kernels and backends.launches_on_gpu(models[0].storage.backend, device):
        dtypes = [CACHE_FORMATS[_cache_dtype(options.cache_dtype, model)] for model in models]
        most_tokens = _chunk(options, models[0]) + options.max_batch
        models = trusted(models, dtypes, options.max_seq_len, most_tokens, options.backend == "auto", ranks)
    model, config, architecture = models[0], models[0].config, sources.model.architecture
    adapters = _make_adapters(options, model, architecture, sources.adapter)

    free = free_memory(device) // (neighbours if device.type == "cpu" else 1)
    if ranks:  # All ranks must come to the same plan, since each runs a scheduler of its own.
        settings = options.max_seq_len, options.kv_cache_memory_bytes, options.max_batch, options.prefill_chunk
        free = min(ranks.confer((config, model.storage, settings), free)[0])
    caches, plan = _make_caches(options, models, free)
    length_option = "kv_cache_memory_bytes" if plan.is_limited_by_memory else "max_seq_len"
    runtime = Runtime(
        model=model,
        tokenizer=tokenizer,
        special=with_end_of_answer(special, tokenizer) if config.prefix_lm and tokenizer else special,
        cache=caches[0],
        draft_cache=caches[1] if sources.draft else None,
        draft_vocab_size=models[1].config.vocab_size if sources.draft else 0,
        policy=None if options.draft is None else Policy(_draft_size(models, ranks)),
        max_batch=options.max_batch,
        chunk=_chunk(options, model),
        max_seq_len=plan.max_seq_len,
        default_seq_len=min(plan.max_seq_len, options.max_seq_len or DEFAULT_SEQ_LEN),
        length_option=length_option if plan.max_seq_len < config.max_positions or config.stretches else None,
        adapters=adapters,
        seeds=shared_seeds(ranks) if ranks else Random(),
    )
    worker, steps = _start_worker(options, runtime, dict(zip(caches, models, strict=True)), threads, ranks)
    release_freed_memory()
    return Started(
        name=sources.origin.name,
        commit=sources.origin.commit,
        tokenizer_name=tokenizer_name,
        runtime=runtime,
        worker=worker,
        steps=steps,
        architecture=architecture,
        generation_config=sources.model.checkpoint.generation_config(),
        cache_dtype=_cache_dtype(options.cache_dtype, model),
        threads=threads,
        token=options.token,
    )


def _load_models(
    options: LoadOptions, sources: Sources, device: torch.device, threads: int, ranks: Ranks | None
) -> list[Decoder]:
    """This rank's share of the model, and then the draft model if there is one."""
    backend = resolve_backend(options.backend, device, options.cache_dir)
    if options.compile == "replay" and backend != "cpu" and not backends.launches_on_gpu(backend, device):
        raise ValueError('compile="replay" needs the cpu back end, or the triton back end on a GPU: use "auto"')

    def load(source: OpenModel, weights: str, shard: Shard) -> Decoder:
        storage = choose_storage(*source, weights, backend, device)
        storage = replace(storage, invariant=options.invariant or backend != "triton")
        return load_decoder(*source, storage, device, threads, shard)

    models = [load(sources.model, options.weights, Shard(ranks.rank, ranks.size) if ranks else WHOLE)]
    if sources.draft:  # It is small, so every rank holds all of it.
        models.append(load(sources.draft, options.draft_weights or options.weights, WHOLE))
    return models


def _make_adapters(
    options: LoadOptions, model: Decoder, architecture: Architecture, default: PeftFolder | None
) -> LoadedAdapters:
    bank = AdapterBank(model, Room(options.max_loras, options.max_lora_rank)) if options.max_loras else None
    if bank:
        bank.allocate(model.device)
    adapters = LoadedAdapters(bank, has_default=default is not None)
    if default:
        adapters.put(DEFAULT, fit(default, architecture, model, options.max_lora_rank))
    return adapters


@torch.inference_mode(False)  # Whatever the caller's mode, the compute thread must be able to write to them.
def _make_caches(options: LoadOptions, models: list[Decoder], free_bytes: int) -> tuple[list[Cache], Plan]:
    needs = [
        Needs(model.states, CACHE_FORMATS[_cache_dtype(options.cache_dtype, model)], model.config.max_positions)
        for model in models
    ]
    device, asked = models[0].device, options.kv_cache_memory_bytes
    planner = Planner(needs, options.max_batch, _chunk(options, models[0]), speculates=options.draft is not None)
    plan, caches = planner.plan(options.max_seq_len, asked, free_bytes, is_lazy=device.type == "cpu"), []
    frugal = device.type == "cpu" and asked is None
    for own, size, capacity in zip(needs, plan.sizes, plan.capacities, strict=True):
        allocate_cache(tensors := CacheTensors(own.states, size, own.dtype), device)
        caches.append(Cache(tensors, capacity, options.enable_prefix_caching, frugal))
    return caches, plan


def _start_worker(
    options: LoadOptions, runtime: Runtime, models: dict[Cache, Decoder], threads: int, ranks: Ranks | None
) -> tuple[Worker, list[CompiledStep]]:
    """Start the compute thread, and wait until it has made a step for each of `models`."""
    steps: list[CompiledStep] = []
    # The thread must not hold `options`, which would keep a transformers model in memory.
    mode, cache_dir = options.compile, None if options.cache_dir is None else Path(options.cache_dir)
    chunk = min(runtime.chunk, runtime.max_batch * runtime.max_seq_len)  # No pass can use a larger CUDA graph.

    def make_scheduler() -> Scheduler:
        set_compute_threads(threads, runtime.backend)
        if runtime.model.device.type == "cuda":
            torch.cuda.set_device(runtime.model.device)
        if ranks:
            ranks.bind()
        for cache, model in models.items():  # A draft model only guesses, so it does without adapters.
            bank = runtime.adapters.bank if model is runtime.model else None
            steps.append(CompiledStep(Step(model, cache.tensors, bank), mode, cache_dir, chunk, ranks))
        runs: dict[Cache, Run] = dict(zip(models, steps, strict=True))
        if ranks:
            runs[runtime.cache] = SplitRunner(steps[0], ranks, runtime.model.vocabulary.start, runtime.backend)
        if runtime.policy:
            for cache, costs in zip(models, (runtime.policy.costs, runtime.policy.draft_costs), strict=False):
                runs[cache] = costs.timing(runs[cache], ranks)
        return Scheduler(runs, runtime.max_batch, runtime.chunk, runtime.counts)

    def release() -> None:
        for step in steps:
            step.close()
        release_freed_memory()

    return RankWorker(make_scheduler, release, ranks) if ranks else Worker(make_scheduler, release), steps


def _draft_size(models: list[Decoder], ranks: Ranks | None) -> float:
    """The draft model's bytes over those of the model's share. Shares differ a little, and the ranks must agree."""
    own, draft = (sum(buffer.nbytes for buffer in model.buffers()) for model in (models[0], models[-1]))
    return draft / (max(ranks.confer("weight bytes", own)[0]) if ranks else own)


def _chunk(options: LoadOptions, model: Decoder) -> int:
    return options.prefill_chunk or backends.default_prefill_chunk(model.storage.backend, model.device)


def _cache_dtype(choice: str, model: Decoder) -> str:
    """Quantised weights have already rounded far more than a 16-bit cache does."""
    weights = model.storage.weights
    if choice != "auto":
        return choice
    return "fp16" if weights in SCHEMES else weights if model.device.type == "cuda" else "fp32"
