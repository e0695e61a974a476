"""Loads an engine's parts and starts its thread."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from lockstep.engine.methods import blanks
from lockstep.engine.parallel.joining import count_local_ranks, join_ranks, own_device, shared_seeds
from lockstep.engine.parallel.runner import SplitRunner
from lockstep.engine.parallel.worker import RankWorker
from lockstep.engine.runner.graph import Step
from lockstep.engine.runner.modes import COMPILE_MODES, CompiledStep
from lockstep.engine.runtime import Runtime
from lockstep.engine.scheduling.scheduler import Scheduler
from lockstep.engine.scheduling.worker import Worker
from lockstep.engine.slots import Lane
from lockstep.kernels.backends import resolve_backend, resolve_device, set_compute_threads
from lockstep.kernels.formats.matrix import DENSE_FORMATS
from lockstep.kernels.formats.quantized import BITS
from lockstep.models.cache import KVCache
from lockstep.models.checkpoint.folder import Checkpoint
from lockstep.models.config import Architecture
from lockstep.models.decoder import TransformerDecoder
from lockstep.models.loading import WEIGHTS, architecture_of, choose_storage, load_decoder
from lockstep.models.parts import Part
from lockstep.models.sharding.ranks import Ranks
from lockstep.models.sharding.shard import Shard
from lockstep.support.checks import check_choice, flag, integer
from lockstep.support.cores import usable_cores
from lockstep.support.memory import release_freed_memory
from lockstep.support.progress import showing_progress
from lockstep.text.special_ids import special_ids
from lockstep.text.tokenizer import Tokenizer, load_tokenizer

DEFAULT_SEQ_LEN = 2048


@dataclass(frozen=True, kw_only=True)
class Options:
    """The arguments of `Engine.load`."""

    weights: str
    compile: str
    backend: str
    device: str | torch.device
    max_batch: int
    max_seq_len: int | None
    threads: int | None
    draft: str | os.PathLike[str] | None
    draft_weights: str | None
    enable_prefix_caching: bool
    cache_dir: str | os.PathLike[str] | None
    cache_dtype: str
    prefill_chunk: int
    tensor_parallel: bool

    def __post_init__(self) -> None:
        check_choice("weights", self.weights, WEIGHTS)
        check_choice("draft_weights", self.draft_weights or self.weights, WEIGHTS)
        check_choice("compile", self.compile, COMPILE_MODES)
        check_choice("cache_dtype", self.cache_dtype, ("auto", *DENSE_FORMATS))
        plain = {
            "max_batch": integer("max_batch", self.max_batch, 1, 4096),
            "max_seq_len": None if self.max_seq_len is None else integer("max_seq_len", self.max_seq_len, 1),
            "threads": None if self.threads is None else integer("threads", self.threads, 1, 1024),
            "prefill_chunk": integer("prefill_chunk", self.prefill_chunk, 1),
            "enable_prefix_caching": flag("enable_prefix_caching", self.enable_prefix_caching),
            "tensor_parallel": flag("tensor_parallel", self.tensor_parallel),
        }
        for name, value in plain.items():
            object.__setattr__(self, name, value)


@dataclass(frozen=True)
class Started:
    name: str
    runtime: Runtime
    worker: Worker
    steps: list[CompiledStep]  # The model's, and then the draft model's.
    architecture: Architecture
    parts: dict[str, Part]
    threads: int


def start(name: str | os.PathLike[str], options: Options) -> Started:
    if not options.tensor_parallel:
        return _start(name, options, resolve_device(options.device, options.backend), usable_cores())
    device = resolve_device(own_device(options.device, options.backend), options.backend)
    ranks = join_ranks(device)
    try:
        with showing_progress(ranks.rank == 0):
            return _start(name, options, device, max(1, usable_cores() // count_local_ranks(ranks)), ranks)
    except BaseException as error:
        ranks.leave(repr(error))
        raise


def _start(
    name: str | os.PathLike[str], options: Options, device: torch.device, cores: int, ranks: Ranks | None = None
) -> Started:
    threads, shard = options.threads or cores, Shard(ranks.rank, ranks.size) if ranks else None
    checkpoint = Checkpoint.open(name)
    architecture = architecture_of(checkpoint)
    config = architecture.config
    capacity = options.max_seq_len or min(DEFAULT_SEQ_LEN, config.max_positions)
    if capacity > config.max_positions:
        raise ValueError(f"max_seq_len is {capacity}, but this model has only {config.max_positions} positions")
    draft = _open_draft(options.draft, architecture)
    backend = resolve_backend(options.backend, device, options.cache_dir)

    def load(
        checkpoint: Checkpoint, architecture: Architecture, weights: str, shard: Shard | None = None
    ) -> tuple[TransformerDecoder, dict[str, Part]]:
        storage = choose_storage(checkpoint, architecture, weights, backend, device)
        return load_decoder(checkpoint, architecture, storage, device, threads, shard)

    model, parts = load(checkpoint, architecture, options.weights, shard)
    draft_model = draft and load(*draft, options.draft_weights or options.weights)[0]
    # After the weights: parsing raises glibc's thresholds, and each loading thread would then keep megabytes for good.
    tokenizer = load_tokenizer(checkpoint)
    if draft and tokenizer:
        _check_draft_tokens(draft[0], tokenizer, config.vocab_size)
    runtime = Runtime(
        model, tokenizer, special_ids(checkpoint, tokenizer), device, capacity, options.max_batch,
        options.prefill_chunk, _cache_dtype(options.cache_dtype, model, device), speculates=options.draft is not None,
    )  # fmt: skip
    if ranks:
        ranks.confer((config, model._storage, capacity, options.max_batch, options.prefill_chunk))
        runtime.rank, runtime.ranks, runtime.seeds = ranks.rank, ranks.size, shared_seeds(ranks)
    if config.prefix_lm and tokenizer and (end := tokenizer.token_id(blanks.END)) is not None:
        runtime.special = replace(runtime.special, eos=runtime.special.eos | {end})
    steps: list[CompiledStep] = []

    def lane_for(model: TransformerDecoder, shard: Shard | None = None) -> Lane:
        length = min(capacity, model._config.max_positions)
        dtype = DENSE_FORMATS[_cache_dtype(options.cache_dtype, model, device)]
        cache = KVCache.allocate(model._config, options.max_batch, length, dtype, device)
        cache_dir = None if options.cache_dir is None else Path(options.cache_dir)
        steps.append(CompiledStep(Step(model, cache, shard), options.compile, cache_dir))
        return Lane(steps[-1], cache, length, options.enable_prefix_caching)

    def make_scheduler() -> Scheduler:
        set_compute_threads(threads, backend)
        if device.type == "cuda":
            torch.cuda.set_device(device)
        if ranks:
            ranks.bind()
        lane = lane_for(model, shard)
        if ranks and shard:
            lane.run = SplitRunner(lane.run, ranks, shard.of(config.vocab_size).start, backend)
        runtime.draft = lane_for(draft_model) if draft_model else None  # Small, so every rank holds all of it.
        return Scheduler(lane, options.prefill_chunk, runtime.counts)

    def release() -> None:
        for step in steps:
            step.close()
        release_freed_memory()

    worker = RankWorker(make_scheduler, release, ranks) if ranks else Worker(make_scheduler, release)
    release_freed_memory()
    return Started(checkpoint.name, runtime, worker, steps, architecture, parts, threads)


def _cache_dtype(choice: str, model: TransformerDecoder, device: torch.device) -> str:
    """Quantised weights have already rounded far more than a 16-bit cache does."""
    weights = model._storage.blocks
    if choice != "auto":
        return choice
    return "fp16" if weights in BITS else weights if device.type == "cuda" else "fp32"


def _open_draft(name: str | os.PathLike[str] | None, target: Architecture) -> tuple[Checkpoint, Architecture] | None:
    if name is None or name == "ngram":
        return None
    checkpoint = Checkpoint.open(name)
    architecture = architecture_of(checkpoint)
    sizes = architecture.config.vocab_size, target.config.vocab_size
    if sizes[0] != sizes[1]:
        raise ValueError("the draft model has a vocabulary of {} tokens, but the model has {}".format(*sizes))
    if architecture.config.prefix_lm or target.config.prefix_lm:
        raise ValueError('a GLM takes only draft="ngram"')
    return checkpoint, architecture


def _check_draft_tokens(draft: Checkpoint, tokenizer: Tokenizer, vocab_size: int) -> None:
    own = load_tokenizer(draft)
    if own and any(own.token_bytes(token) != tokenizer.token_bytes(token) for token in range(0, vocab_size, 97)):
        raise ValueError("the draft model's vocabulary has other tokens than the model's")
