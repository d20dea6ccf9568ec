"""Prometheus metrics, under the names that SGLang's routers and dashboards read."""

from collections.abc import Iterator
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily

_TIER_FIGURES = {
    "hit_tokens": "Prompt tokens whose pages came from the tier.",
    "bytes_read": "Bytes read from the tier.",
    "bytes_written": "Bytes written to the tier.",
    "errors": "Faults of the tier.",
}
_SECONDS = tuple(round(step * 10.0**power, 3) for power in range(-3, 3) for step in (1, 2, 5))


class Metrics:
    def __init__(self, model_name: str) -> None:
        self.registry, self.model_name = CollectorRegistry(), model_name
        self.tiers: dict[str, dict[str, int]] = {}
        self.registry.register(self)

        def metric(kind: Any, name: str, meaning: str) -> Any:
            buckets = {"buckets": _SECONDS} if kind is Histogram else {}
            return kind(f"sglang:{name}", meaning, ["model_name"], registry=self.registry, **buckets).labels(model_name)

        self.requests = metric(Counter, "num_requests", "Requests that finished.")
        self.refused = metric(Counter, "num_refused_requests", "Requests that met a full queue.")
        self.tokens = {
            "prompt_tokens": metric(Counter, "prompt_tokens", "Prompt tokens of finished requests."),
            "cached_tokens": metric(Counter, "cached_tokens", "Those that came from the prefix cache."),
            "completion_tokens": metric(Counter, "generation_tokens", "Tokens generated for finished requests."),
            "spec_draft_token_num": metric(Counter, "spec_drafted_tokens", "Guesses verified for finished requests."),
            "spec_accept_token_num": metric(Counter, "spec_accepted_tokens", "Those that were accepted."),
        }
        self.latency = metric(Histogram, "e2e_request_latency_seconds", "From arrival to the last token.")
        self.first_token = metric(
            Histogram, "time_to_first_token_seconds", "From a stream's arrival to its first token."
        )
        self.between_tokens = metric(Histogram, "inter_token_latency_seconds", "Between a stream's tokens.")
        self.gauges = {
            "running_requests": metric(Gauge, "num_running_reqs", "Requests that run now."),
            "waiting_requests": metric(Gauge, "num_queue_reqs", "Requests that wait."),
            "retractions": metric(Gauge, "num_retracted_reqs", "Retractions since start."),
            "token_usage": metric(Gauge, "token_usage", "The share of the KV pool that running requests hold."),
            "accept_length": metric(Gauge, "spec_accept_length", "Tokens that a step with drafts gives a request."),
            "accept_rate": metric(Gauge, "spec_accept_rate", "The share of the drafts that were accepted."),
        }

    def collect(self) -> Iterator[CounterMetricFamily]:
        for name, meaning in _TIER_FIGURES.items() if self.tiers else ():
            family = CounterMetricFamily(f"sglang:cache_tier_{name}", meaning, labels=["model_name", "tier"])
            for tier, figures in self.tiers.items():
                family.add_metric([self.model_name, tier], figures[name])
            yield family

    def count(self, meta: Any, seconds: float) -> None:
        self.requests.inc()
        self.latency.observe(seconds)
        for name, counter in self.tokens.items():
            counter.inc(meta.get(name, 0))

    def text(self, stats: dict[str, Any]) -> bytes:
        figures = stats | {
            "token_usage": stats["pages_held"] / stats["pages_total"],
            "accept_rate": stats["accepted_tokens"] / max(stats["drafted_tokens"], 1),
        }
        for name, gauge in self.gauges.items():
            gauge.set(figures[name])
        self.tiers = stats["cache_tiers"]
        return generate_latest(self.registry)
