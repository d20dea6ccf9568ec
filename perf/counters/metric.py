"""Builds the metric of a counter from the causes that add up to it."""

from collections.abc import Mapping

from tritium.perf.results import Metric


def counter(name: str, unit: str, parts: Mapping[str, float], per: int = 1) -> Metric:
    """Return an exact metric that is the sum of `parts` divided by `per`. Lower is better.

    The metric keeps each part's share, so that a comparison can name what changed.
    """
    shares = {part: round(count / per, 6) for part, count in sorted(parts.items()) if count}
    total = round(sum(parts.values()) / per, 6)
    return Metric(name, unit, "lower", [total], True, shares)


def plain_counter(name: str, unit: str, value: float) -> Metric:
    """Return an exact metric that has no parts. Lower is better."""
    return Metric(name, unit, "lower", [value], True)
