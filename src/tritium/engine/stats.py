"""Assembles `Engine.stats` from the replicas' counters and the workers' figures."""

from typing import Any

from tritium.engine.replica_workers import Workers

# The upper bounds of the histograms of latencies, in seconds.
LATENCY_BUCKETS = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50, 100, 200, 500)


def summarize(replica_counters: list[dict[str, Any]], workers: Workers, bootstrap_port: int | None) -> dict[str, Any]:
    """Return the sum of the replicas' counters, with what is derived from it and what the workers report."""
    stats = _add_up(replica_counters)
    # Features that are off report these values.
    defaults = {
        "encoder_runs": 0,
        "encoder_cache_bytes": 0,
        "drafted_tokens": 0,
        "accepted_tokens": 0,
        "cache_tiers": {},
        "canary_faults": 0,
    }
    for name, default in defaults.items():
        stats.setdefault(name, default)
    num_verified = stats.pop("verified_runs", 0)
    stats["accept_length"] = 1 + stats["accepted_tokens"] / max(num_verified, 1)
    stats["bootstrap_port"] = bootstrap_port
    if not workers.is_local:
        stats["steps_by_group"] = [counters["steps"] for counters in replica_counters]
    return stats | workers.stats()


def _add_up(counters: list[Any]) -> Any:
    """Return the sum of numbers, or of nested dicts of numbers that have the same keys."""
    if not isinstance(counters[0], dict):
        return sum(counters)
    return {name: _add_up([replica[name] for replica in counters]) for name in counters[0]}
