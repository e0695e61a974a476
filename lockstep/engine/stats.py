"""What `Engine.stats` reports. docs/api.md describes each key."""

from typing import Any

from lockstep.engine.startup import Started
from lockstep.kernels.cpu.loading import loaded_isa
from lockstep.kernels.formats.matrix import Matrix

_COUNTS = ("prefill_tokens", "reused_tokens", "drafted", "accepted", "preempted")


def collect_stats(started: Started) -> dict[str, Any]:
    runtime, scheduler, model = started.runtime, started.worker.scheduler, started.runtime.model
    size = sum(buffer.nbytes for buffer in model.buffers())
    spare = sum(module.spare_bytes for module in model.modules() if isinstance(module, Matrix))
    return {
        "model": started.name,
        "revision": started.commit,
        "tokenizer": started.tokenizer_name,
        "compile": started.steps[0].mode,
        "backend": runtime.backend,
        "isa": loaded_isa() if runtime.backend == "cpu" else None,
        "device": str(model.device),
        "weights": model.storage.weights,
        "weight_bytes": size,
        "packed_weight_bytes": size - spare,
        "cache_dtype": started.cache_dtype,
        "kv_cache_memory_bytes": sum(cache.total_bytes for cache in runtime.caches),
        "kv_cache_used_bytes": sum(cache.held_bytes for cache in runtime.caches),
        "kv_cache_prefix_bytes": sum(cache.idle_bytes for cache in runtime.caches),
        "threads": started.threads,
        "rank": model.shard.rank,
        "ranks": model.shard.ranks,
        "max_batch": runtime.max_batch,
        "prefill_chunk": runtime.chunk,
        "max_seq_len": runtime.max_seq_len,
        "default_seq_len": runtime.default_seq_len,
        "vocab_size": runtime.vocab_size,
        "bos_token_id": runtime.special.bos,
        "eos_token_ids": sorted(runtime.special.eos),
        "compile_seconds": sum(step.seconds for step in started.steps),
        "compilations": sum(step.compilations for step in started.steps),
        **{name: runtime.counts[name] for name in _COUNTS},
        "running": len(scheduler.running),
        "queued": len(scheduler.queued),
        "free_slots": scheduler.free_width,
        "adapters": list(runtime.adapters.by_name),
        "weights_version": runtime.weights_version,
    }
