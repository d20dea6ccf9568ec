"""`bench serving` sends requests that arrive over time to any OpenAI-compatible server, and times the answers."""

import asyncio
import json
import math
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from hashlib import sha256
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import aiohttp
import numpy as np

from tritium.errors import EngineError, InputError
from tritium.perf.bench.fresh_process import TimedRequest, TimedWorkload, run_fresh
from tritium.perf.bench.workloads import Workload, load_workloads, with_model
from tritium.perf.prompt_files import Line
from tritium.perf.results import Metric, Results, hardware, library_versions

if TYPE_CHECKING:  # it imports torch, which a benchmark of somebody else's server does not need
    from tritium.perf.model_spec import ModelSpec

PLOT_TITLE = "tritium bench serving"  # in the plot's metadata, by which a later run knows that it may replace the file
# A JSON schema that never ends within a workload's output, so constrained requests do the same work as free ones.
_RECORD_SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "year": {"type": "integer"}},
    "required": ["name", "year"],
}
_ENDLESS_SCHEMA = {"type": "array", "minItems": 500, "items": _RECORD_SCHEMA}
_LATENCY_TITLES = {"ttft": "To the first token", "itl": "Between tokens", "latency": "Whole request"}
_PERCENTILES = {"median": 50, "p90": 90, "p99": 99}
_REMOTE_VOCAB_SIZE = 10000  # assumed for the model behind a URL


class Answer(NamedTuple):
    """What the server sent for one request."""

    chunk_seconds: list[float]  # when each streamed chunk came, counted from the request's arrival
    num_tokens: int
    error: str = ""


class _Figure(NamedTuple):
    """One sample of a metric."""

    value: float
    unit: str
    better: Literal["lower", "higher"]


def bench_serving(
    options: dict[str, Any],
    names: Sequence[str],
    rates: Sequence[float],
    repeats: int,
    url: str | None,
    log: Callable[[str], None],
) -> Results:
    """Run each workload at each rate, in requests a second.

    Without a `url`, each repeat starts its own server, and also times constrained output and the offline engine.
    """
    if url and not re.match("https?://", url):
        raise InputError(f"--url must begin with http:// or https://, got {url!r}")
    model_spec = None
    if not url:
        from tritium.perf.model_spec import ModelSpec

        options = with_model(options)
        model_spec = ModelSpec(options)
    workloads = load_workloads(names or ["batch"], model_spec.limits.vocab_size if model_spec else _REMOTE_VOCAB_SIZE)

    figures_by_name = defaultdict(list)
    for repeat in range(1, repeats + 1):
        log(f"repeat {repeat} of {repeats}")
        for name, figure in _run_repeat(options, model_spec, workloads, rates, url, log):
            figures_by_name[name].append(figure)
    metrics = []
    for name, figures in figures_by_name.items():
        samples = [figure.value for figure in figures]
        metrics.append(Metric(name, figures[0].unit, figures[0].better, samples, exact=name.endswith(".failures")))

    descriptions = {workload.name: _describe(workload, rates) for workload in workloads}
    device = str(model_spec.device) if model_spec else str(url)
    return Results("serving", hardware(device) | library_versions(), options, descriptions, metrics)


def _run_repeat(
    options: dict[str, Any],
    model_spec: "ModelSpec | None",
    workloads: list[Workload],
    rates: Sequence[float],
    url: str | None,
    log: Callable[[str], None],
) -> list[tuple[str, _Figure]]:
    """Return one sample of each metric, with the metric's name."""
    samples = []
    burst_throughputs = {}  # of the workloads whose requests all arrive at once, as the offline engine's do
    with nullcontext(url) if url else _start_server(options) as server_url:
        model_name = options.get("model_path") if url else None
        client = _Client(server_url.rstrip("/").removesuffix("/v1"), model_name, log)
        for workload in workloads:
            for rate in rates:
                figures = client.measure(workload, rate)
                prefix = workload.name if math.isinf(rate) else f"{workload.name}@{rate:g}"
                samples += [(f"{prefix}.{name}", figure) for name, figure in figures.items()]
                if math.isinf(rate) and not any(line.arrival_s for line in workload.lines):
                    burst_throughputs[workload.name] = figures["throughput"].value
            if model_spec and workload.name in burst_throughputs and model_spec.prompt_tokenizer.tokenizer:
                share = _constrained_share(client, workload)
                samples.append((f"{workload.name}.constrained_share", _Figure(share, "ratio", "higher")))

    # The server has stopped, so the offline engine has the device to itself.
    for workload in workloads:
        if model_spec and workload.name in burst_throughputs:
            share = burst_throughputs[workload.name] / _offline_throughput(model_spec, options, workload)
            samples.append((f"{workload.name}.offline_share", _Figure(share, "ratio", "higher")))
    return samples


def _constrained_share(client: "_Client", workload: Workload) -> float:
    """Return the throughput with a JSON schema over that without one.

    The free requests run again here, so that neither side pays for the server's first steps.
    """
    constrained = client.measure(workload, math.inf, json_schema=_ENDLESS_SCHEMA)
    free = client.measure(workload, math.inf)
    return constrained["throughput"].value / free["throughput"].value


def _offline_throughput(model_spec: "ModelSpec", options: dict[str, Any], workload: Workload) -> float:
    requests = [TimedRequest(prompt_ids, output_len) for prompt_ids, output_len in model_spec.requests(workload)]
    workloads = {workload.name: TimedWorkload(requests, workload.temperature)}
    report = run_fresh("tritium", {"options": options, "device": str(model_spec.device), "workloads": workloads})
    run = report["runs"][workload.name]
    return run["tokens"] / run["seconds"]


def _describe(workload: Workload, rates: Sequence[float]) -> dict[str, Any]:
    """Return what two runs must have in common to be compared. The place of a request in its file is no part of it."""
    requests = [(line.source, line.max_new_tokens, line.arrival_s, line.extras) for line in workload.lines]
    return {"rates": [str(rate) for rate in rates], "digest": sha256(repr(requests).encode()).hexdigest()}


@contextmanager
def _start_server(options: dict[str, Any]) -> Iterator[str]:
    """Run `tritium serve` on a free port for the length of the block, and yield its URL."""
    with tempfile.TemporaryDirectory() as folder:
        config_path = Path(folder, "options.yaml")
        config_path.write_text(json.dumps(options))
        command = [sys.executable, "-m", "tritium", "serve", "--config", str(config_path), "--port", "0"]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
            assert server.stderr
            try:
                line = ""
                for line in server.stderr:
                    if ready := re.search(r"ready at (\S+)", line):
                        # Keep reading, or the server would block once the pipe is full.
                        threading.Thread(target=server.stderr.read, daemon=True).start()
                        yield ready[1]
                        return
                raise EngineError(f"the server did not start: {line.strip()}")
            finally:
                server.terminate()
                server.wait()


class _Client:
    """Sends a workload's requests to a server as streamed completions. Without a `model`, it takes the first listed."""

    def __init__(self, base_url: str, model: str | None, log: Callable[[str], None]) -> None:
        self.base_url = base_url
        self.model = model
        self.log = log

    def measure(self, workload: Workload, rate: float, **extra_body: Any) -> dict[str, _Figure]:
        """Run the workload once, and return its throughput, failures and latencies by name."""
        seconds, answers = asyncio.run(self._run(workload, _arrival_seconds(workload, rate), extra_body))
        errors = [answer.error for answer in answers if answer.error]
        if errors:
            self.log(f"{len(errors)} requests failed: {errors[0]}")
        completed = [answer for answer in answers if not answer.error]
        figures = {
            "throughput": _Figure(sum(answer.num_tokens for answer in completed) / seconds, "tokens/s", "higher"),
            "failures": _Figure(len(errors), "requests", "lower"),
        }
        latencies = {
            "ttft": [answer.chunk_seconds[0] for answer in completed],
            "itl": [gap for answer in completed for gap in np.diff(answer.chunk_seconds).tolist()],
            "latency": [answer.chunk_seconds[-1] for answer in completed],
        }
        for name, latency_seconds in latencies.items():
            if not latency_seconds:
                continue
            for label, percent in _PERCENTILES.items():
                milliseconds = 1000 * float(np.percentile(latency_seconds, percent))
                figures[f"{name}_{label}"] = _Figure(milliseconds, "ms", "lower")
        return figures

    async def _run(
        self, workload: Workload, arrival_seconds: list[float], extra_body: dict[str, Any]
    ) -> tuple[float, list[Answer]]:
        """Warm the server up, flush its cache and send the requests. Return the total time and the answers."""
        api_key = os.environ.get("OPENAI_API_KEY")
        async with aiohttp.ClientSession(
            headers={"Authorization": f"Bearer {api_key}"} if api_key else {},
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(sock_connect=30, sock_read=3600),
            read_bufsize=1 << 20,
        ) as session:
            await self._find_model(session)
            extra_body = extra_body | {"temperature": workload.temperature}
            warm_up = await self._send(session, workload.lines[0]._replace(max_new_tokens=2), 0, extra_body)
            if warm_up.error:
                raise InputError(f"the server refuses the first request: {warm_up.error}")
            with suppress(aiohttp.ClientError):  # not every server has the route
                response = await session.post(f"{self.base_url}/flush_cache")
                response.release()

            start = time.perf_counter()
            requests = [
                self._send(session, line, start + arrival_s, extra_body)
                for line, arrival_s in zip(workload.lines, arrival_seconds, strict=True)
            ]
            answers = await asyncio.gather(*requests)
            return time.perf_counter() - start, answers

    async def _find_model(self, session: aiohttp.ClientSession) -> None:
        """Check that the server answers, and ask for its model's name if none was given."""
        try:
            async with session.get(f"{self.base_url}/v1/models", raise_for_status=not self.model) as response:
                if not self.model:
                    listing = await response.json()
                    self.model = listing["data"][0]["id"]
        except (aiohttp.ClientError, ValueError, LookupError, TypeError) as error:
            raise InputError(f"no OpenAI-compatible server answers at {self.base_url}: {error}") from None

    async def _send(
        self, session: aiohttp.ClientSession, line: Line, arrival_time: float, extra_body: dict[str, Any]
    ) -> Answer:
        """Send one request at `arrival_time`, a time of `perf_counter`, and read its answer."""
        await asyncio.sleep(arrival_time - time.perf_counter())
        ((source_kind, prompt),) = line.source.items()
        is_chat = source_kind == "messages"
        route = "chat/completions" if is_chat else "completions"
        body = {
            "model": self.model,
            "messages" if is_chat else "prompt": prompt,
            "max_tokens": line.max_new_tokens,
            "ignore_eos": True,
            **extra_body,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        try:
            async with session.post(f"{self.base_url}/v1/{route}", json=body) as response:
                if not response.ok:
                    text = await response.text()
                    return Answer([], 0, f"{response.status} {text[:300]}")
                return await _read_stream(response, arrival_time, line.max_new_tokens)
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            return Answer([], 0, repr(error))


async def _read_stream(response: aiohttp.ClientResponse, arrival_time: float, output_len: int | None) -> Answer:
    """Time the chunks of a streamed answer. If the server reports no usage, each chunk counts as one token."""
    chunk_seconds = []
    num_tokens = 0
    finish_reason = None
    async for event in response.content:
        if not event.startswith(b"data:") or b"[DONE]" in event[:16]:
            continue
        chunk = json.loads(event.removeprefix(b"data:"))
        if choices := chunk.get("choices"):
            chunk_seconds.append(time.perf_counter() - arrival_time)
            finish_reason = choices[0].get("finish_reason") or finish_reason
        usage = chunk.get("usage") or {}
        num_tokens = usage.get("completion_tokens", len(chunk_seconds))
    is_complete = num_tokens == output_len or finish_reason == "stop"  # not every server can ignore EOS
    if chunk_seconds and is_complete:
        return Answer(chunk_seconds, num_tokens)
    return Answer(chunk_seconds, num_tokens, f"it got {num_tokens} of {output_len} tokens")


def _arrival_seconds(workload: Workload, rate: float) -> list[float]:
    """Return Poisson arrivals at this rate. An infinite rate follows the workload's own arrival times."""
    if math.isinf(rate):
        return [line.arrival_s for line in workload.lines]
    gaps = np.random.default_rng(0).exponential(1 / rate, len(workload.lines))
    return (gaps.cumsum() - gaps[0]).tolist()


def plot(results: Results, path: Path) -> None:
    """Plot each kind of latency against throughput, with a point for each rate."""
    from matplotlib.figure import Figure

    medians = {metric.name: median(metric.samples) for metric in results.metrics}
    # A run is a workload at one rate, such as "batch@4".
    runs = [name.removesuffix(".latency_p99") for name in medians if name.endswith(".latency_p99")]
    figure = Figure((11, 4), layout="constrained")
    for axes, (latency, title) in zip(figure.subplots(1, 3), _LATENCY_TITLES.items(), strict=True):
        for workload in results.workload:
            workload_runs = [run for run in runs if re.fullmatch(f"{re.escape(workload)}(@.*)?", run)]
            for percentile, style in (("median", "o-"), ("p99", "s--")):
                points = sorted(
                    (medians[f"{run}.throughput"], medians.get(f"{run}.{latency}_{percentile}", 0))
                    for run in workload_runs
                )
                throughputs = [throughput for throughput, _ in points]
                latencies = [milliseconds for _, milliseconds in points]
                label = f"{workload}, {percentile}".replace("$", r"\$")  # a dollar sign would start a formula
                axes.plot(throughputs, latencies, style, label=label)
        axes.set(title=title, xlabel="output tokens a second", ylabel="ms", xlim=(0, None), ylim=(0, None))
    figure.axes[0].legend()
    figure.savefig(path, metadata={"Title": PLOT_TITLE})
