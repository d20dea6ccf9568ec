"""Prometheus metrics, under the names that SGLang's routers and dashboards read."""

from collections.abc import Iterator, Mapping
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily

# Each of these maps a key of a finished request's `meta_info`, or of the engine's stats, to a name and a description.
_TOKEN_COUNTERS = {
    "prompt_tokens": ("prompt_tokens", "Prompt tokens of finished requests."),
    "cached_tokens": ("cached_tokens", "Prompt tokens of finished requests that came from the prefix cache."),
    "completion_tokens": ("generation_tokens", "Tokens generated for finished requests."),
    "spec_draft_token_num": ("spec_drafted_tokens", "Draft tokens verified for finished requests."),
    "spec_accept_token_num": ("spec_accepted_tokens", "Draft tokens accepted for finished requests."),
}
_GAUGES = {
    "running_requests": ("num_running_reqs", "Requests that run now."),
    "waiting_requests": ("num_queue_reqs", "Requests that wait."),
    "retractions": ("num_retracted_reqs", "Retractions since start."),
    "token_usage": ("token_usage", "The share of the KV pool that running requests hold."),
    "accept_length": ("spec_accept_length", "Tokens that a step with drafts gives a request."),
    "accept_rate": ("spec_accept_rate", "The share of the draft tokens that were accepted."),
}
# A tier is a level of the hierarchical KV cache, such as host memory or storage.
_TIER_COUNTERS = {
    "hit_tokens": "Prompt tokens whose pages came from the tier.",
    "bytes_read": "Bytes read from the tier.",
    "bytes_written": "Bytes written to the tier.",
    "errors": "Faults of the tier.",
}
_BUCKET_SECONDS = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50, 100, 200, 500)


class Metrics:
    """One frontend worker's metrics, in registries of their own, so that a process may hold several servers.

    `registry` has what the worker counts, which is summed over all workers. The rest follows from the engine's stats.
    """

    def __init__(self, model_name: str) -> None:
        self.model_name = model_name
        self.tier_stats: dict[str, dict[str, int]] = {}
        self.registry = CollectorRegistry()
        self.stats_registry = CollectorRegistry()
        self.stats_registry.register(self)

        self.requests = self._add(Counter, "num_requests", "Requests that finished.")
        self.refused = self._add(Counter, "num_refused_requests", "Requests that met a full queue.")
        self.token_counters = {key: self._add(Counter, *spec) for key, spec in _TOKEN_COUNTERS.items()}
        self.latency = self._add_histogram("e2e_request_latency_seconds", "From arrival to the last token.")
        self.first_token = self._add_histogram(
            "time_to_first_token_seconds", "From a stream's arrival to its first token."
        )
        self.between_tokens = self._add_histogram("inter_token_latency_seconds", "Between a stream's tokens.")
        self.gauges = {key: self._add(Gauge, *spec) for key, spec in _GAUGES.items()}

    def count_request(self, meta_info: Mapping[str, Any], seconds: float) -> None:
        """Count a request that finished this many seconds after it arrived."""
        self.requests.inc()
        self.latency.observe(seconds)
        for key, counter in self.token_counters.items():
            counter.inc(meta_info.get(key, 0))

    def render(self, stats: dict[str, Any]) -> bytes:
        """Return the metrics that follow from the engine's stats, in Prometheus's text format."""
        figures = stats | {
            "token_usage": stats["pages_held"] / stats["pages_total"],
            "accept_rate": stats["accepted_tokens"] / max(stats["drafted_tokens"], 1),
        }
        for key, gauge in self.gauges.items():
            gauge.set(figures[key])
        self.tier_stats = stats["cache_tiers"]
        return generate_latest(self.stats_registry)

    def collect(self) -> Iterator[CounterMetricFamily]:
        """Yield the cache tiers' counters to the registry. The engine counts them, so they are not `Counter`s."""
        if not self.tier_stats:
            return
        for key, description in _TIER_COUNTERS.items():
            family = CounterMetricFamily(f"sglang:cache_tier_{key}", description, labels=["model_name", "tier"])
            for tier, figures in self.tier_stats.items():
                family.add_metric([self.model_name, tier], figures[key])
            yield family

    def _add(self, metric_class: Any, name: str, description: str, **settings: Any) -> Any:
        """Register a metric under SGLang's prefix, and return it labelled with the model's name."""
        registry = self.stats_registry if metric_class is Gauge else self.registry
        metric = metric_class(f"sglang:{name}", description, ["model_name"], registry=registry, **settings)
        return metric.labels(self.model_name)

    def _add_histogram(self, name: str, description: str) -> Histogram:
        return self._add(Histogram, name, description, buckets=_BUCKET_SECONDS)
