"""Prometheus metrics. Each server has a registry of its own."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from lockstep import Completion, Engine

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)
_ENGINE_GAUGES = {
    "running": "Requests that have been admitted",
    "queued": "Requests that wait for their turn",
    "free_slots": "How many more sequences could step together",
    "kv_cache_memory_bytes": "The size of the KV cache",
    "kv_cache_used_bytes": "The part of the KV cache that running sequences hold",
}
_ENGINE_COUNTERS = {
    "prefill_tokens": "Prompt tokens that were computed",
    "reused_tokens": "Prompt tokens that were found in the cache",
    "drafted": "Tokens that a draft proposed",
    "accepted": "Proposed tokens that were kept",
    "preempted": "Sequences that gave up their part of the KV cache",
}


class _EngineCollector(Collector):
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def collect(self) -> Iterator[Metric]:
        stats = self._engine.stats()
        for name, meaning in _ENGINE_GAUGES.items():
            yield GaugeMetricFamily(f"lockstep_{name}", meaning, stats[name])
        for name, meaning in _ENGINE_COUNTERS.items():
            yield CounterMetricFamily(f"lockstep_{name}", meaning, stats[name])


class Metrics:
    def __init__(self, engine: Engine) -> None:
        self.registry = registry = CollectorRegistry()
        registry.register(_EngineCollector(engine))
        ProcessCollector(registry=registry)
        self.requests = Counter("lockstep_requests", "Completion requests and refusals", ["status"], registry=registry)
        self.admitted = Gauge("lockstep_admitted", "Sequences of the requests being answered", registry=registry)
        self.generated = Counter("lockstep_generated_tokens", "New tokens", registry=registry)
        self._first_token = Histogram(
            "lockstep_time_to_first_token_seconds", "Of finished sequences", buckets=_SECONDS, registry=registry
        )
        self._duration = Histogram(
            "lockstep_duration_seconds", "Of finished sequences", buckets=_SECONDS, registry=registry
        )

    def observe(self, completion: Completion) -> None:
        self._duration.observe(completion.timings.total)
        if completion.timings.time_to_first_token is not None:
            self._first_token.observe(completion.timings.time_to_first_token)
