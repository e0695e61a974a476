"""Loads an engine's parts and starts its thread."""

import warnings
from dataclasses import dataclass, field, replace
from pathlib import Path
from random import Random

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
from lockstep.kernels import backends
from lockstep.kernels.backends import resolve_backend, resolve_device, set_compute_threads
from lockstep.kernels.formats.quantized import SCHEMES
from lockstep.kernels.ops.attention import CACHE_FORMATS
from lockstep.models.adapters.bank import AdapterBank, Room
from lockstep.models.adapters.fitting import fit
from lockstep.models.checkpoint.folder import open_adapter, open_checkpoint, open_source
from lockstep.models.checkpoint.hub import Token
from lockstep.models.checkpoint.peft_folder import PeftFolder
from lockstep.models.checkpoint.source import Checkpoint
from lockstep.models.checkpoint.special_ids import special_ids
from lockstep.models.checkpoint.tokenizer_sources import open_tokenizer, tokenizer_name, tokenizer_revision
from lockstep.models.config import Architecture
from lockstep.models.decoder import Decoder
from lockstep.models.inventory import architecture_of
from lockstep.models.loading import load_decoder
from lockstep.models.sharding.ranks import Ranks
from lockstep.models.sharding.shard import WHOLE, Shard
from lockstep.models.state import CacheTensors
from lockstep.models.storage import choose_storage
from lockstep.support.cores import usable_cores
from lockstep.support.errors import CheckpointError
from lockstep.support.memory import allocate_cache, free_memory, release_freed_memory
from lockstep.support.progress import showing_progress
from lockstep.text.tokenizer import Tokenizer, load_tokenizer


@dataclass(frozen=True)
class Started:
    name: str
    commit: str | None
    tokenizer_name: str | None
    runtime: Runtime
    worker: Worker
    steps: list[CompiledStep]  # The model's comes first, and then the draft model's.
    architecture: Architecture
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
    threads = options.threads or max(1, usable_cores() // neighbours)
    origin, checkpoint, adapter = _open_model(options)
    architecture = architecture_of(checkpoint, options.max_seq_len)
    config = architecture.config
    config.check_length(options.max_seq_len)
    draft = _open_draft(options, architecture)
    tokenizer, source = None, options.tokenizer
    if source is not None:  # A mistake in this option should not wait for the weights.
        tokenizer = open_tokenizer(source, tokenizer_revision(source, origin.name, options.revision), options.token)
    backend = resolve_backend(options.backend, device, options.cache_dir)
    on_gpu = backends.launches_on_gpu(backend, device)
    if options.compile == "replay" and backend != "cpu" and not on_gpu:
        raise ValueError('compile="replay" needs the cpu back end, or the triton back end on a GPU: use "auto"')

    def load(checkpoint: Checkpoint, architecture: Architecture, weights: str, shard: Shard) -> Decoder:
        storage = choose_storage(checkpoint, architecture, weights, backend, device)
        storage = replace(storage, invariant=options.invariant or backend != "triton")
        return load_decoder(checkpoint, architecture, storage, device, threads, shard)

    models = [load(checkpoint, architecture, options.weights, Shard(ranks.rank, ranks.size) if ranks else WHOLE)]
    if draft:  # It is small, so every rank holds all of it.
        models.append(load(*draft, options.draft_weights or options.weights, WHOLE))
    # After the weights: parsing raises glibc's thresholds, and each loading thread would then keep megabytes for good.
    if tokenizer is None and isinstance(origin, PeftFolder):  # Its trainer may have added a chat template.
        tokenizer = load_tokenizer(origin.folder, checkpoint.config)
        source = origin.name if tokenizer else None
    tokenizer = tokenizer or checkpoint.tokenizer()
    if draft and tokenizer:
        _check_draft_tokens(draft[0], tokenizer)
    special = special_ids(checkpoint, tokenizer)
    if on_gpu and checks_kernels:
        dtypes = [CACHE_FORMATS[_cache_dtype(options.cache_dtype, model)] for model in models]
        most_tokens = _chunk(options, models[0]) + options.max_batch
        models = trusted(models, dtypes, options.max_seq_len, most_tokens, options.backend == "auto", ranks)
    adapters = _make_adapters(options, models[0], architecture, adapter)

    free = free_memory(device) // (neighbours if device.type == "cpu" else 1)
    if ranks:  # All ranks must come to the same plan, since each runs a scheduler of its own.
        settings = options.max_seq_len, options.kv_cache_memory_bytes, options.max_batch, options.prefill_chunk
        free = min(ranks.confer((config, models[0].storage, settings), free)[0])
    caches, plan = _make_caches(options, models, free)
    length_option = "kv_cache_memory_bytes" if plan.is_limited_by_memory else "max_seq_len"
    runtime = Runtime(
        model=models[0],
        tokenizer=tokenizer,
        special=with_end_of_answer(special, tokenizer) if config.prefix_lm and tokenizer else special,
        cache=caches[0],
        draft_cache=caches[1] if draft else None,
        draft_vocab_size=models[1].config.vocab_size if draft else 0,
        policy=None if options.draft is None else Policy(_draft_size(models, ranks)),
        max_batch=options.max_batch,
        chunk=_chunk(options, models[0]),
        max_seq_len=plan.max_seq_len,
        default_seq_len=min(plan.max_seq_len, options.max_seq_len or DEFAULT_SEQ_LEN),
        length_option=length_option if plan.max_seq_len < config.max_positions or config.stretches else None,
        adapters=adapters,
        seeds=shared_seeds(ranks) if ranks else Random(),
    )
    steps: list[CompiledStep] = []
    worker = _start_worker(options, runtime, dict(zip(caches, models, strict=True)), steps, threads, ranks)
    release_freed_memory()
    cache_dtype = _cache_dtype(options.cache_dtype, models[0])
    named = tokenizer_name(checkpoint.name if source is None else source) if tokenizer else None
    return Started(
        origin.name, origin.commit, named, runtime, worker, steps, architecture, cache_dtype, threads, options.token
    )


def _open_model(options: LoadOptions) -> tuple[Checkpoint | PeftFolder, Checkpoint, PeftFolder | None]:
    """What `model` names, the checkpoint that has the weights, and the adapter for requests that name none."""
    origin = open_source(options.model, options.revision, options.token, options.gguf_file)
    if not isinstance(origin, PeftFolder):
        return origin, origin, None if options.lora is None else open_adapter(options.lora, token=options.token)
    if options.lora is not None:
        raise ValueError(f"{origin.name} is itself an adapter, so it cannot be the base of the one that lora names")
    try:
        return origin, open_checkpoint(*origin.base(), options.token), origin
    except CheckpointError as error:
        raise origin.refusal(f"{error}. Pass its base as the model, and this as lora") from None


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
    options: LoadOptions, runtime: Runtime, models: dict[Cache, Decoder], steps: list[CompiledStep], threads: int,
    ranks: Ranks | None,
) -> Worker:  # fmt: skip
    """The new thread compiles a step for each of `models`, and adds it to `steps`."""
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

    return RankWorker(make_scheduler, release, ranks) if ranks else Worker(make_scheduler, release)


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


def _open_draft(options: LoadOptions, target: Architecture) -> tuple[Checkpoint, Architecture] | None:
    if options.draft is None or options.draft == "ngram":
        return None
    checkpoint = open_checkpoint(options.draft, token=options.token)  # The other options are the model's alone.
    architecture = architecture_of(checkpoint, options.max_seq_len)
    if architecture.config.prefix_lm or target.config.prefix_lm:
        raise ValueError('a GLM takes only draft="ngram"')
    return checkpoint, architecture


def _check_draft_tokens(draft: Checkpoint, tokenizer: Tokenizer) -> None:
    """Either may have added tokens that the other lacks."""
    try:
        own = draft.tokenizer()
    except CheckpointError as error:  # Only this check needs the draft's tokenizer.
        warnings.warn(f"The draft model's tokens cannot be compared with the model's: {error}", stacklevel=2)
        return
    if own is None:
        return
    shared = range(0, min(own.vocab_size, tokenizer.vocab_size), 97)
    if any(own.token_bytes(token) != tokenizer.token_bytes(token) for token in shared):
        raise ValueError("the draft model's vocabulary has other tokens than the model's")
