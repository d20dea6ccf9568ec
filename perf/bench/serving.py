"""`bench serving`: requests that arrive over time, against any OpenAI-compatible server."""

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
from typing import Any, NamedTuple

import aiohttp
import numpy as np

from tritium.errors import EngineError, InputError
from tritium.perf.bench.workloads import Workload, load_workloads, with_model
from tritium.perf.prompt_files import Line
from tritium.perf.results import Metric, Results, hardware, library_versions

PLOT_TITLE = "tritium bench serving"  # in its metadata, by which a later run knows that it may replace the file
# It never ends within a workload's output, so constrained requests do the same work as free ones.
_RECORD = {"type": "object", "properties": {"name": {"type": "string"}, "year": {"type": "integer"}}}
_CONSTRAINED = {"json_schema": {"type": "array", "minItems": 500, "items": _RECORD | {"required": ["name", "year"]}}}
_LATENCIES, _RANKS = ("ttft", "itl", "latency"), {"median": 50, "p90": 90, "p99": 99}


class Answer(NamedTuple):
    times: list[float]  # of its chunks, from its arrival
    tokens: int
    error: str = ""


def bench_serving(
    options: dict[str, Any], names: Sequence[str], rates: Sequence[float], repeats: int, url: str | None,
    log: Callable[[str], None],
) -> Results:  # fmt: skip
    """Without a `url` it starts a server, and also times the offline engine and constrained output."""
    if url and not re.match("https?://", url):
        raise InputError(f"--url must begin with http:// or https://, got {url!r}")
    model_spec, vocab, samples = None, 10000, defaultdict[tuple[str, str, Any], list[float]](list)
    if not url:
        from tritium.perf.model_spec import ModelSpec

        model_spec = ModelSpec(options := with_model(options))
        vocab = model_spec.limits.vocab_size
    workloads = load_workloads(names or ["batch"], vocab)
    for repeat in range(1, repeats + 1):
        log(f"repeat {repeat} of {repeats}")
        served = {}
        with nullcontext(url) if url else _own_server(options) as base:
            client = _Client(base.rstrip("/").removesuffix("/v1"), options.get("model_path") if url else None, log)
            for workload in workloads:
                for rate in rates:
                    name = workload.name + ("" if math.isinf(rate) else f"@{rate:g}")
                    for key, value in client.measure(workload, rate).items():
                        samples[f"{name}.{key[0]}", key[1], key[2]].append(value)
                if model_spec and math.inf in rates and not any(line.arrival_s for line in workload.lines):
                    served[workload.name] = samples[f"{workload.name}.throughput", "tokens/s", "higher"][-1]
                    if (
                        model_spec.encoder.tokenizer
                    ):  # both run again, so that neither pays for the server's first steps
                        held, free = (client.measure(workload, math.inf, **more) for more in (_CONSTRAINED, {}))
                        share = held["throughput", "tokens/s", "higher"] / free["throughput", "tokens/s", "higher"]
                        samples[f"{workload.name}.constrained_share", "ratio", "higher"].append(share)
        for workload in (each for each in workloads if each.name in served):
            share = served[workload.name] / _offline_rate(model_spec, options, workload)
            samples[f"{workload.name}.offline_share", "ratio", "higher"].append(share)
    metrics = [Metric(*key, values, exact=key[0].endswith(".failures")) for key, values in samples.items()]
    described = {
        each.name: {
            "rates": list(map(str, rates)),
            "digest": sha256(repr([e[1:] for e in each.lines]).encode()).hexdigest(),
        }
        for each in workloads
    }
    return Results(
        "serving",
        hardware(url or str(model_spec and model_spec.device)) | library_versions(),
        options,
        described,
        metrics,
    )


def _offline_rate(model_spec: Any, options: dict[str, Any], workload: Workload) -> float:
    from tritium.perf.bench.contenders import run_fresh

    timed = {workload.name: ([(*pair, 0) for pair in model_spec.requests(workload)], workload.temperature)}
    run = run_fresh("tritium", {"options": options, "device": str(model_spec.device), "workloads": timed})["runs"]
    return run[workload.name]["tokens"] / run[workload.name]["seconds"]


@contextmanager
def _own_server(options: dict[str, Any]) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        (config := Path(folder, "options.yaml")).write_text(json.dumps(options))
        command = [sys.executable, "-m", "tritium", "serve", "--config", str(config), "--port", "0"]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
            assert server.stderr
            try:
                line = ""
                for line in server.stderr:
                    if found := re.search(r"ready at (\S+)", line):
                        threading.Thread(target=server.stderr.read, daemon=True).start()
                        yield found[1]
                        return
                raise EngineError(f"the server did not start: {line.strip()}")
            finally:
                server.terminate()
                server.wait()


class _Client:
    def __init__(self, base: str, model: str | None, log: Callable[[str], None]) -> None:
        self.base, self.model, self.log = base, model, log

    def measure(self, workload: Workload, rate: float, **more: Any) -> dict[tuple[str, str, str], float]:
        """By (name, unit, which way is better). An infinite rate follows the workload's own arrival times."""
        gaps = np.random.default_rng(0).exponential(1 / rate, len(workload.lines))
        arrivals = (
            [line.arrival_s for line in workload.lines] if math.isinf(rate) else (gaps.cumsum() - gaps[0]).tolist()
        )
        seconds, answers = asyncio.run(self._run(workload, arrivals, more))
        good = [each for each in answers if not each.error]
        if len(good) < len(answers):
            self.log(
                f"{len(answers) - len(good)} requests failed: {next(each.error for each in answers if each.error)}"
            )
        found = {
            ("throughput", "tokens/s", "higher"): sum(each.tokens for each in good) / seconds,
            ("failures", "requests", "lower"): len(answers) - len(good),
        }
        between: Any = [gap for each in good for gap in np.diff(each.times)]
        for name, spans in zip(
            _LATENCIES, ([e.times[0] for e in good], between, [e.times[-1] for e in good]), strict=True
        ):
            for rank, percent in _RANKS.items() if spans else ():
                found[f"{name}_{rank}", "ms", "lower"] = 1000 * float(np.percentile(np.array(spans), percent))
        return found

    async def _run(self, workload: Workload, arrivals: list[float], more: dict[str, Any]) -> tuple[float, list[Answer]]:
        key, timeout = os.environ.get("OPENAI_API_KEY"), aiohttp.ClientTimeout(sock_connect=30, sock_read=3600)
        settings: Any = {"connector": aiohttp.TCPConnector(limit=0), "timeout": timeout, "read_bufsize": 1 << 20}
        async with aiohttp.ClientSession(
            headers={"Authorization": f"Bearer {key}"} if key else {}, **settings
        ) as session:
            try:
                async with session.get(f"{self.base}/v1/models", raise_for_status=not self.model) as response:
                    self.model = self.model or (await response.json())["data"][0]["id"]
            except (aiohttp.ClientError, ValueError, LookupError, TypeError) as error:
                raise InputError(f"no OpenAI-compatible server answers at {self.base}: {error}") from None
            more = more | {"temperature": workload.temperature}
            if error_text := (await self._ask(session, workload.lines[0]._replace(max_new_tokens=2), 0, more)).error:
                raise InputError(f"the server refuses the first request: {error_text}")
            with suppress(aiohttp.ClientError):  # not every server has the route
                (await session.post(f"{self.base}/flush_cache")).release()
            start = time.perf_counter()
            asked = (
                self._ask(session, line, start + at, more) for line, at in zip(workload.lines, arrivals, strict=True)
            )
            answers = await asyncio.gather(*asked)
            return time.perf_counter() - start, answers

    async def _ask(self, session: aiohttp.ClientSession, line: Line, arrival: float, more: dict[str, Any]) -> Answer:
        await asyncio.sleep(arrival - time.perf_counter())
        ((kind, given),), times, tokens, reason = line.source.items(), [], 0, None
        route, field = ("chat/completions", kind) if kind == "messages" else ("completions", "prompt")
        body = {"model": self.model, field: given, "max_tokens": line.max_new_tokens, "ignore_eos": True, **more}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        try:
            async with session.post(f"{self.base}/v1/{route}", json=body) as response:
                if not response.ok:
                    return Answer([], 0, f"{response.status} {(await response.text())[:300]}")
                async for raw in response.content:
                    if raw.startswith(b"data:") and b"[DONE]" not in raw[:16]:
                        chunk = json.loads(raw[5:])
                        times += [time.perf_counter() - arrival] * bool(chunk.get("choices"))
                        reason = (chunk.get("choices") or [{}])[0].get("finish_reason") or reason
                        tokens = (chunk.get("usage") or {}).get("completion_tokens", len(times))
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            return Answer([], 0, repr(error))
        is_whole = times and (tokens == line.max_new_tokens or reason == "stop")  # not every server can ignore EOS
        return Answer(times, tokens, "" if is_whole else f"it got {tokens} of {line.max_new_tokens} tokens")


def plot(results: Results, path: Path) -> None:
    """Throughput against latency, with a point for each rate."""
    from matplotlib.figure import Figure

    values, figure = (
        {each.name: median(each.samples) for each in results.metrics},
        Figure((11, 4), layout="constrained"),
    )
    runs = [name.removesuffix(".latency_p99") for name in values if name.endswith(".latency_p99")]
    titles = "To the first token", "Between tokens", "Whole request"
    for axes, latency, title in zip(figure.subplots(1, 3), _LATENCIES, titles, strict=True):
        for workload in results.workload:
            own = [run for run in runs if re.fullmatch(f"{re.escape(workload)}(@.*)?", run)]
            for rank, style in ("median", "o-"), ("p99", "s--"):
                points = sorted((values[f"{run}.throughput"], values.get(f"{run}.{latency}_{rank}", 0)) for run in own)
                axes.plot(*np.reshape(points, (-1, 2)).T, style, label=f"{workload}, {rank}".replace("$", r"\$"))
        axes.set(title=title, xlabel="output tokens a second", ylabel="ms", xlim=(0, None), ylim=(0, None))
    figure.axes[0].legend()
    figure.savefig(path, metadata={"Title": PLOT_TITLE})
