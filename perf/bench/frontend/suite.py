"""Runs a frontend worker, a bare ASGI application and a core without a model side by side, and compares CPU times.

The core takes a step only when the client has read every chunk of the step before. So each token is a chunk of its own,
which is the dearest way to send it. A *window* is a run of such steps at some length of output. The bare application
sends the chunks that the frontend has sent just before it. The two take turns, so that a busy machine slows both alike.
"""

import json
import sys
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from tritium.engine.config.validation import parse_options
from tritium.engine.core.engine_core import EngineCore
from tritium.engine.frontend.arguments import Arguments
from tritium.errors import EngineError, InputError
from tritium.kernels.runtime.tuning import device_name
from tritium.messaging import start_child
from tritium.perf.bench.frontend import bare_app
from tritium.perf.bench.frontend.scripted_core import ScriptedCore, random_words, save_checkpoint
from tritium.perf.bench.frontend.streams import ProcessClock, Streams
from tritium.perf.results import Metric, Results, hardware, library_versions
from tritium.server.options import ServerOptions
from tritium.server.processes.pool import FrontendPool
from tritium.server.run import bind


class Load(NamedTuple):
    """The sizes of a run. Result files store these fields under these names."""

    streams: int = 256
    short_output: int = 100  # the tokens that a stream has when its first window begins
    long_output: int = 10_000  # likewise, for the second
    window_steps: int = 48  # whole pages, since a step in which every request fills a page costs the core far more
    merged_tokens: int = 8  # in a chunk, for `merged_us`
    typical_output: int = 500  # of a request, for the number of workers


LOAD = Load()
_TOKENS_A_SECOND = 100_000
_PROMPT_ROOM = 1024
_MAX_STEPS_UNREAD = 1000
_SCHEMA = {"type": "object", "properties": {"text": {"type": "string"}}}
_MESSAGES = [{"role": "user", "content": "Write a story."}]
_THINKING = "<think>"
_ANSWERING = "<think>\nYes.\n</think>\n\n"
_CALLING = _ANSWERING + '<tool_call>\n{"name": "write", "arguments": {"text": "'
_SYNC_TEXT = "~"  # a token that is no word, with which the client learns that it has read all there is


class Case(NamedTuple):
    """A route, a request without its length, and the text with which the reply begins before its random words."""

    path: str
    body: dict[str, Any]
    beginning: str
    length_field: str = "max_tokens"
    repeats_output: bool = False  # each chunk holds all the output so far, so a long one is not measured

    def request(self, num_tokens: int) -> bytes:
        """Return the body of a request for a stream of this many tokens."""
        length: dict[str, Any] = {self.length_field: num_tokens}
        if self.repeats_output:
            length = {"sampling_params": length}
        return json.dumps({"model": "any", "stream": True, **self.body, **length}).encode()


_CHAT = {"messages": _MESSAGES, "tools": [{"type": "function", "function": {"name": "write", "parameters": _SCHEMA}}]}
_ANTHROPIC = {"messages": _MESSAGES, "tools": [{"name": "write", "input_schema": _SCHEMA}]}
_RESPONSES = {"input": _MESSAGES, "tools": [{"type": "function", "name": "write", "parameters": _SCHEMA}]}
CASES = {
    "chat": Case("/v1/chat/completions", _CHAT, _ANSWERING),
    "chat_reasoning": Case("/v1/chat/completions", _CHAT, _THINKING),
    "chat_tool_call": Case("/v1/chat/completions", _CHAT, _CALLING),
    "completions": Case("/v1/completions", {"prompt": "Once"}, ""),
    "messages": Case("/v1/messages", _ANTHROPIC, _ANSWERING),
    "responses": Case("/v1/responses", _RESPONSES, _ANSWERING, "max_output_tokens"),
    "generate": Case("/generate", {"text": "Once"}, "", "max_new_tokens", repeats_output=True),
}


class _Window(NamedTuple):
    """The microseconds of CPU time that each token of a window took."""

    front_us: float
    bare_us: float


class _Bench:
    """The three processes of a run, and the samples so far by metric."""

    def __init__(self, load: Load, resources: ExitStack) -> None:
        self.load = load
        self.samples: dict[str, list[float]] = defaultdict(list)
        folder = Path(resources.enter_context(tempfile.TemporaryDirectory()))
        # A long stream goes on for a window with a token to a chunk, and another with merged tokens.
        self.max_tokens = load.long_output + load.window_steps * (2 + load.merged_tokens) + 2
        save_checkpoint(folder, self.max_tokens + _PROMPT_ROOM)
        options = parse_options({"model_path": str(folder), "device": "cpu", "max_running_requests": load.streams})
        server_options = ServerOptions(port=0, enable_metrics=True)
        listener = resources.enter_context(bind(server_options))
        pool = resources.enter_context(FrontendPool(options, server_options, listener))
        self.port = listener.getsockname()[1]

        bare_process, self.bare_channel = start_child(bare_app.__name__)
        resources.callback(bare_process.wait)
        resources.callback(bare_process.kill)
        self.bare_port = int.from_bytes(self.bare_channel.receive_bytes(2))
        self.bare_clock = ProcessClock(bare_process.pid)

        self.core = ScriptedCore(options)
        resources.enter_context(self.core.engine)
        self.words = random_words(load.streams, self.max_tokens)
        supervisor = threading.Thread(target=pool.serve, args=(self.core.engine,), daemon=True)
        supervisor.start()
        resources.callback(supervisor.join)
        resources.callback(pool.drain)
        resources.callback(pool.drain)  # a second call ends the wait for open requests
        while not pool.ready.wait(0.1):
            if not supervisor.is_alive():
                raise EngineError("the frontend worker did not start")
        self.front_clock = ProcessClock(pool.pids[0])

    # The measurements.

    def measure_tokens(self, name: str, case: Case) -> None:
        """Sample the cost of a token after a short and after a long output, and that of a merged token."""
        load = self.load
        self._write_script(case, [load.short_output, load.long_output])
        with self._streams(case, self.max_tokens) as streams:
            windows = self._on_core(lambda core: self._run_windows(core, case, streams, name))
        for length, window in windows.items():
            self.samples[f"{name}.at_{length}.token_us"].append(window.front_us)
            self.samples[f"{name}.at_{length}.bare_us"].append(window.bare_us)
            self.samples[f"{name}.at_{length}.vs_bare"].append(window.front_us / window.bare_us)
        if not case.repeats_output:
            growth = windows[load.long_output].front_us / windows[load.short_output].front_us
            self.samples[f"{name}.growth"].append(growth)

    def measure_request(self, name: str, case: Case) -> None:
        """Sample the frontend's cost of a request with a short prompt and one token, from connecting to closing."""
        self._write_script(case, [])
        before = self.front_clock.seconds()
        with self._streams(case, 1) as streams:
            self._on_core(EngineCore.stop_holding)
            streams.read_to_end()
        request_us = 1e6 * (self.front_clock.seconds() - before) / self.load.streams
        self.samples[f"{name}.request_us"].append(request_us)

        token_us = self.samples[f"{name}.at_{self.load.short_output}.token_us"][-1]
        workers = _TOKENS_A_SECOND * (token_us + request_us / self.load.typical_output) / 1e6
        if not case.repeats_output:
            self.samples[f"{name}.workers_for_{_TOKENS_A_SECOND}"].append(workers)

    def measure_core(self) -> None:
        """Sample the CPU time of the core's process for a step of streams, and for one of offline requests."""
        load = self.load
        case = CASES["completions"]  # the offline requests have its prompt
        self._write_script(case, [load.short_output])

        def run_streamed(core: EngineCore) -> tuple[float, list[list[bytes]]]:
            core.stop_holding()
            self._run_ahead(core, streams, load.short_output)
            return self._step_in_turn(core, streams.read_chunks)

        with self._streams(case, self.max_tokens) as streams:
            streamed_us, chunks = self._on_core(run_streamed)

        def run_offline(core: EngineCore) -> float:
            core.stop_holding()
            for _ in range(load.short_output):
                core.step()
            # The bare application streams between the steps, so that they find the processor's caches as cold.
            with self._bare_streams(chunks) as bare_streams:
                offline_us, _ = self._step_in_turn(core, lambda: self._step_bare_app(bare_streams))
                self._step_bare_app(bare_streams)
            core.abort(core.jobs.values(), "the measurement has ended")
            return offline_us

        self._on_core(lambda core: core.hold(aborts=True))
        arguments = Arguments(case.body["prompt"], {"max_new_tokens": self.max_tokens})
        outputs = self.core.engine.prepare([arguments] * load.streams).outputs()
        offline_us = self._on_core(run_offline)
        outputs.close()
        self.samples["core.streamed_step_us"].append(streamed_us)
        self.samples["core.offline_step_us"].append(offline_us)
        self.samples["core.vs_offline"].append(streamed_us / offline_us)

    # Setting a measurement up.

    def _write_script(self, case: Case, sync_lengths: Sequence[int]) -> None:
        """Have each reply be the case's beginning and then words, with `_SYNC_TEXT` at these lengths."""
        tokenizer = self.core.engine.tokenizer
        beginning = tokenizer.encode(case.beginning)
        script = self.core.runner.script
        script[:, : self.max_tokens] = self.words
        script[:, : len(beginning)] = beginning
        script[:, np.array(sync_lengths, int) - 1] = tokenizer.encode(_SYNC_TEXT)

    @contextmanager
    def _streams(self, case: Case, num_tokens: int) -> Iterator[Streams]:
        """Open the streams, whose jobs the core holds back. At the end, hang up and wait until it has none left.

        An abort by the core would end each stream with an error, which the frontend logs.
        """
        self._on_core(lambda core: core.hold(aborts=True))
        with Streams(self.port, case.path, [case.request(num_tokens)] * self.load.streams) as streams:
            yield streams
        while self._on_core(lambda core: core.is_serving):
            time.sleep(0.01)

    def _bare_streams(self, chunks_by_step: list[list[bytes]]) -> Streams:
        """Open streams on which the bare application will send these chunks."""
        # Each gets one chunk more, so that none ends within the window.
        bodies = [bare_app.CHUNK_SEPARATOR.join([*chunks, b"-"]) for chunks in zip(*chunks_by_step, strict=True)]
        return Streams(self.bare_port, "/", bodies)

    def _on_core(self, function: Callable[[EngineCore], Any]) -> Any:
        """Run a function on the core's thread. Until it returns, the core takes only the steps that it asks for."""
        return self.core.thread.call(function).result()

    # On the core's thread.

    def _step(self, core: EngineCore) -> None:
        core.step()
        self.core.thread.after_step(core)

    def _run_windows(self, core: EngineCore, case: Case, streams: Streams, name: str) -> dict[int, _Window]:
        """Run the streams to each length and through its window."""
        load = self.load
        core.stop_holding()
        windows = {}
        num_tokens = 0
        for length in [load.short_output] if case.repeats_output else [load.short_output, load.long_output]:
            self._run_ahead(core, streams, length - num_tokens)
            windows[length] = self._run_window(core, streams)
            num_tokens = length + 2 * load.window_steps
        self.samples[f"{name}.merged_us"].append(self._run_merged(core, streams))
        return windows

    def _run_ahead(self, core: EngineCore, streams: Streams, num_steps: int) -> None:
        """Take steps whose tokens go to the frontend many at once, and read the streams up to `_SYNC_TEXT`."""
        self._step(core)
        for step in range(1, num_steps):
            core.step()
            if step % _MAX_STEPS_UNREAD == 0:
                self.core.thread.after_step(core)
        self.core.thread.after_step(core)
        streams.read_through(_SYNC_TEXT.encode())

    def _run_window(self, core: EngineCore, streams: Streams) -> _Window:
        """Record the chunks of some steps, and then time as many more in turn with the bare application's."""
        _, chunks = self._step_in_turn(core, streams.read_chunks)
        with self._bare_streams(chunks) as bare_streams:
            front_before = self.front_clock.seconds()
            bare_before = self.bare_clock.seconds()
            for recorded in chunks:
                self._step(core)
                streams.read_chunks()
                if self._step_bare_app(bare_streams) != recorded:
                    raise EngineError("the bare application has sent other chunks than the frontend")
            front_seconds = self.front_clock.seconds() - front_before
            bare_seconds = self.bare_clock.seconds() - bare_before
            self._step_bare_app(bare_streams)
        num_tokens = self.load.streams * self.load.window_steps
        return _Window(1e6 * front_seconds / num_tokens, 1e6 * bare_seconds / num_tokens)

    def _run_merged(self, core: EngineCore, streams: Streams) -> float:
        """Return the microseconds for a token if the frontend gets those of several steps at once."""
        load = self.load
        before = self.front_clock.seconds()
        for _ in range(load.window_steps):
            for _ in range(load.merged_tokens - 1):
                core.step()
            self._step(core)
            streams.read_chunks()
        seconds = self.front_clock.seconds() - before
        return 1e6 * seconds / (load.streams * load.window_steps * load.merged_tokens)

    def _step_in_turn(self, core: EngineCore, read: Callable[[], list[bytes]]) -> tuple[float, list[list[bytes]]]:
        """Step and read in turn for a window. Return the microseconds of a step, and the chunks of each."""
        chunks = []
        seconds = 0.0
        for _ in range(self.load.window_steps):
            before = time.process_time()
            self._step(core)
            seconds += time.process_time() - before
            chunks.append(read())
        return 1e6 * seconds / self.load.window_steps, chunks

    def _step_bare_app(self, streams: Streams) -> list[bytes]:
        self.bare_channel.socket.send(b"s")
        return streams.read_chunks()


def bench_frontend(globs: Sequence[str], repeats: int, log: Callable[[str], None]) -> Results:
    """Measure the cases whose names match, and `core`, which is the core's part."""
    if sys.platform != "linux":
        raise InputError("the frontend suite reads the CPU time of other processes, which needs Linux")
    names = [name for name in (*CASES, "core") if any(fnmatchcase(name, glob) for glob in globs)]
    if not names:
        raise InputError(f"--filter matches none of {', '.join(CASES)} and core")

    with ExitStack() as resources:
        log("starting a frontend worker")
        bench = _Bench(LOAD, resources)
        # The first time that a worker meets a token, it has the tokenizer decode it.
        for name in () if names == ["core"] else ("chat", "completions"):
            bench.measure_tokens(name, CASES[name])
        bench.samples.clear()
        for name in names:
            log(f"timing {name}")
            for _ in range(repeats):
                if name == "core":
                    bench.measure_core()
                else:
                    bench.measure_tokens(name, CASES[name])
                    bench.measure_request(name, CASES[name])

    metrics = [_metric(name, samples) for name, samples in bench.samples.items()]
    environment = hardware(device_name(torch.device("cpu"))) | library_versions()
    return Results("frontend", environment, {}, LOAD._asdict(), metrics)


def _metric(name: str, samples: list[float]) -> Metric:
    unit = "us" if name.endswith("_us") else "workers" if ".workers_" in name else "x"
    return Metric(name, unit, "lower", samples, control=name.endswith(".bare_us"))
