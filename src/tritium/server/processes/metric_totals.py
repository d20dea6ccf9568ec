"""Adds up the counters and histograms of all frontend workers, so that any worker can answer `/metrics`."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Iterator
from typing import NamedTuple

from prometheus_client import CollectorRegistry, Metric, generate_latest

from tritium.errors import EngineError
from tritium.messaging.peer import not_forwarded

ANSWER_SECONDS = 2.0  # a worker that takes longer counts with its last answer


class MetricSample(NamedTuple):
    name: str
    labels: dict[str, str]
    value: float


class MetricFamily(NamedTuple):
    """A metric with its samples, as Prometheus's text format lists them."""

    name: str
    description: str
    kind: str
    samples: list[MetricSample]


ReadMetrics = Callable[[], Awaitable[list[MetricFamily]]]


class WorkerMetrics:
    """The latest metrics of one worker. `read` raises `EngineError` once the worker has ended."""

    def __init__(self, read: ReadMetrics) -> None:
        self.read: ReadMetrics | None = read  # None once the worker has ended
        self.latest: list[MetricFamily] = []

    async def refresh(self) -> bool:
        """Ask the worker again. Return False if it still runs, but has not answered in time."""
        if self.read is None:
            return True
        try:
            self.latest = await asyncio.wait_for(self.read(), ANSWER_SECONDS)
        except TimeoutError:
            return False
        except EngineError:
            self.read = None
        return True


class MetricTotals:
    """Asks every worker for its metrics. One that has ended keeps its last answer, so that no counter ever falls."""

    def __init__(self) -> None:
        self._workers: list[WorkerMetrics] = []

    @not_forwarded
    def add_worker(self, read: ReadMetrics) -> WorkerMetrics:
        """Count a worker from now on."""
        worker = WorkerMetrics(read)
        self._workers.append(worker)
        return worker

    async def gather(self) -> list[MetricFamily]:
        """Return the sum of all workers' metrics."""
        await asyncio.gather(*(worker.refresh() for worker in self._workers))
        return _add_up(family for worker in self._workers for family in worker.latest)


def _add_up(families: Iterable[MetricFamily]) -> list[MetricFamily]:
    """Return one family of each name, in which samples with the same name and labels are one."""
    headers: dict[str, MetricFamily] = {}
    totals: dict[str, dict[tuple[object, ...], MetricSample]] = {}
    for family in families:
        headers.setdefault(family.name, family)
        samples = totals.setdefault(family.name, {})
        for sample in family.samples:
            key = (sample.name, *sorted(sample.labels.items()))
            earlier = samples.get(key)
            if earlier is None:
                samples[key] = sample
            elif sample.name.endswith("_created"):  # a time, and no count
                samples[key] = sample._replace(value=min(earlier.value, sample.value))
            else:
                samples[key] = sample._replace(value=earlier.value + sample.value)
    return [family._replace(samples=list(totals[name].values())) for name, family in headers.items()]


def list_samples(registry: CollectorRegistry) -> list[MetricFamily]:
    """Return the present values of a registry's metrics."""
    families = []
    for metric in registry.collect():
        samples = [MetricSample(sample.name, sample.labels, sample.value) for sample in metric.samples]
        families.append(MetricFamily(metric.name, metric.documentation, metric.type, samples))
    return families


class _Collector(NamedTuple):
    """Gives prometheus_client the metrics to write."""

    families: list[MetricFamily]

    def collect(self) -> Iterator[Metric]:
        for family in self.families:
            metric = Metric(family.name, family.description, family.kind)
            for sample in family.samples:
                metric.add_sample(sample.name, sample.labels, sample.value)
            yield metric


def render_samples(families: list[MetricFamily]) -> bytes:
    """Return metrics in Prometheus's text format."""
    return generate_latest(_Collector(families))
