"""Prometheus metrics, under the names that SGLang's routers and dashboards read."""

import math
from bisect import bisect_left
from collections.abc import Iterator, Mapping
from itertools import accumulate
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily
from prometheus_client.utils import floatToGoString

from tritium.engine.stats import LATENCY_BUCKETS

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
    "used_tokens": ("num_used_tokens", "The slots of the KV pool that running requests hold."),
    "pool_tokens": ("max_total_num_tokens", "The slots of the KV pool."),
    "gen_throughput": ("gen_throughput", "Output tokens a second in the last decode_log_interval steps; 0 when idle."),
    "cache_hit_rate": ("cache_hit_rate", "The share of the prompt tokens since start that came from the prefix cache."),
    "accept_length": ("spec_accept_length", "Tokens that a step with drafts gives a request."),
    "accept_rate": ("spec_accept_rate", "The share of the draft tokens that were accepted."),
}
_ENGINE_HISTOGRAMS = {
    "queue_time": "From arrival until the request first runs.",
    "time_to_first_token": "From arrival until the first token is sampled, streamed or not.",
}
# A tier is a level of the hierarchical KV cache, such as host memory or storage.
_TIER_COUNTERS = {
    "hit_tokens": "Prompt tokens whose pages came from the tier.",
    "bytes_read": "Bytes read from the tier.",
    "bytes_written": "Bytes written to the tier.",
    "errors": "Faults of the tier.",
}
_METHODS = ("GET", "POST", "DELETE")


class TokenGaps:
    """The histogram of the times between a stream's tokens. `Histogram` would cost more than the rest of a token."""

    def __init__(self, model_name: str) -> None:
        self.model_name = model_name
        self.bounds = (*map(float, LATENCY_BUCKETS), math.inf)
        self.counts = [0] * len(self.bounds)
        self.total_seconds = 0.0

    def observe(self, seconds: float, num_tokens: int) -> None:
        """Count tokens that came together after this long. Each has an equal share of the time."""
        if num_tokens:
            self.counts[bisect_left(self.bounds, seconds / num_tokens)] += num_tokens
            self.total_seconds += seconds

    def collect(self) -> Iterator[HistogramMetricFamily]:
        """Yield the histogram to a registry."""
        name = "sglang:inter_token_latency_seconds"
        family = HistogramMetricFamily(name, "Between a stream's tokens.", labels=["model_name"])
        buckets = list(zip(map(floatToGoString, self.bounds), accumulate(self.counts), strict=True))
        family.add_metric([self.model_name], buckets, self.total_seconds)
        yield family


class Metrics:
    """One frontend worker's metrics, in registries of their own, so that a process may hold several servers.

    `registry` has what the worker counts, which is summed over all workers. The rest follows from the engine's stats.
    """

    def __init__(self, model_name: str) -> None:
        self.model_name = model_name
        self.stats: dict[str, Any] = {}  # the engine's, as of the latest scrape
        self.registry = CollectorRegistry()
        self.stats_registry = CollectorRegistry()
        self.stats_registry.register(self)

        self.requests = self._add(Counter, "num_requests", "Requests that finished.")
        self.refused = self._add(Counter, "num_refused_requests", "Requests that met a full queue.")
        self.aborted = self._add(Counter, "num_aborted_requests", "Requests that were aborted, or lost their client.")
        self.responses = Counter(
            "sglang:http_responses",
            "Responses, without those to probes. A stream that fails counts with its error's status.",
            ["model_name", "endpoint", "method", "status_code"],
            registry=self.registry,
        )
        errors = Counter(
            "sglang:num_errors",
            "Responses and streams that ended in an error, by whose fault it was.",
            ["model_name", "kind"],
            registry=self.registry,
        )
        self.client_errors = errors.labels(model_name, "client")
        self.server_errors = errors.labels(model_name, "server")
        self.token_counters = {key: self._add(Counter, *spec) for key, spec in _TOKEN_COUNTERS.items()}
        self.latency = self._add_histogram("e2e_request_latency_seconds", "From arrival to the last token.")
        self.between_tokens = TokenGaps(model_name)
        self.registry.register(self.between_tokens)
        self.gauges = {key: self._add(Gauge, *spec) for key, spec in _GAUGES.items()}

    def count_request(self, meta_info: Mapping[str, Any], seconds: float) -> None:
        """Count a request that finished this many seconds after it arrived."""
        self.requests.inc()
        self.latency.observe(seconds)
        for key, counter in self.token_counters.items():
            counter.inc(meta_info.get(key, 0))

    def count_response(self, endpoint: str, method: str, status: int) -> None:
        """Count the response to an HTTP request."""
        self.responses.labels(self.model_name, endpoint, method if method in _METHODS else "other", status).inc()
        if status >= 500:
            self.server_errors.inc()
        elif status >= 400:
            self.client_errors.inc()

    def render(self, stats: dict[str, Any], page_size: int) -> bytes:
        """Return the metrics that follow from the engine's stats, in Prometheus's text format."""
        figures = stats | {
            "token_usage": stats["pages_held"] / stats["pages_total"],
            "used_tokens": stats["pages_held"] * page_size,
            "pool_tokens": stats["pages_total"] * page_size,
            "cache_hit_rate": stats["served"]["cached_tokens"] / max(stats["served"]["prompt_tokens"], 1),
            "accept_rate": stats["accepted_tokens"] / max(stats["drafted_tokens"], 1),
        }
        for key, gauge in self.gauges.items():
            gauge.set(figures[key])
        self.stats = stats
        return generate_latest(self.stats_registry)

    def collect(self) -> Iterator[Metric]:
        """Yield to the registry what the engine counts itself, and what is therefore no `Counter` or `Histogram`."""
        for key, description in _ENGINE_HISTOGRAMS.items():
            yield self._engine_histogram(key, description)
        if self.stats["cache_tiers"]:
            yield from self._tier_counters()

    def _engine_histogram(self, key: str, description: str) -> HistogramMetricFamily:
        histogram = self.stats["served"][key]
        bounds = [bound.replace("inf", "+Inf") for bound in histogram["counts"]]
        buckets = list(zip(bounds, accumulate(histogram["counts"].values()), strict=True))
        family = HistogramMetricFamily(f"sglang:{key}_seconds", description, labels=["model_name"])
        family.add_metric([self.model_name], buckets, histogram["seconds"])
        return family

    def _tier_counters(self) -> Iterator[CounterMetricFamily]:
        for key, description in _TIER_COUNTERS.items():
            family = CounterMetricFamily(f"sglang:cache_tier_{key}", description, labels=["model_name", "tier"])
            for tier, figures in self.stats["cache_tiers"].items():
                family.add_metric([self.model_name, tier], figures[key])
            yield family

    def _add(self, metric_class: Any, name: str, description: str, **settings: Any) -> Any:
        """Register a metric under SGLang's prefix, and return it labelled with the model's name."""
        registry = self.stats_registry if metric_class is Gauge else self.registry
        metric = metric_class(f"sglang:{name}", description, ["model_name"], registry=registry, **settings)
        return metric.labels(self.model_name)

    def _add_histogram(self, name: str, description: str) -> Histogram:
        return self._add(Histogram, name, description, buckets=LATENCY_BUCKETS)
