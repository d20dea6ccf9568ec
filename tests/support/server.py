"""A real server on a loopback port, in a thread of the test's own process or in real frontend workers."""

import http.client
import json
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import fields

import anthropic
import openai

import tritium
from tritium.engine.config.validation import parse_options
from tritium.server.options import ServerOptions
from tritium.server.processes.pool import FrontendPool
from tritium.server.run import Server, bind
from tritium.server.service import Service

LONG = {"max_position_embeddings": 4096}
HELLO = [{"role": "user", "content": "Hello"}]
default_options = {}  # `pytest --frontend-workers` puts tokenizer_worker_num here


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Site:
    def __init__(self, port, service=None, pool=None):
        self.pool = pool
        self.port, self.service, self.url = port, service, f"http://127.0.0.1:{port}"
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", api_key="key", max_retries=0)
        self.anthropic = anthropic.Anthropic(base_url=self.url, api_key="key", max_retries=0)

    def connect(self):
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)

    def send(self, path, body=None, **headers):
        connection = self.connect()
        data = body if isinstance(body, bytes | None) else json.dumps(body).encode()
        headers = {"Content-Type": "application/json"} | {name.replace("_", "-"): v for name, v in headers.items()}
        connection.request("GET" if body is None else "POST", path, data, headers)
        return connection

    def ask(self, path, body=None, **headers):
        """The status, and the JSON, the events or the text."""
        connection = self.send(path, body, **headers)
        response = connection.getresponse()
        text, kind = response.read().decode(), response.getheader("content-type", "")
        connection.close()
        if "event-stream" in kind:
            lines = [line.removeprefix("data: ") for line in text.split("\n") if line and line[:6] != "event:"]
            return response.status, [line if line == "[DONE]" else json.loads(line) for line in lines]
        return response.status, json.loads(text) if "json" in kind else text

    def stats(self):
        return self.service.engine.stats()

    def assert_idle(self):
        until(lambda: not self.service.num_open_requests and not self.stats()["running_requests"])
        stats = self.stats()
        assert stats["pages_free"] + stats["pages_cached"] == stats["pages_total"]
        assert self.service.num_reserved == stats["waiting_requests"] == 0


@contextmanager
def process(*flags):
    command = [sys.executable, "-m", "tritium", "serve", "--port", "0", "--device", "cpu", *map(str, flags)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            startup_log = ""
            while "ready at http://127.0.0.1:" not in (line := server.stderr.readline()):
                assert line, startup_log
                startup_log += line
            site = Site(int(line.rpartition(":")[2]))
            site.startup_log = startup_log
            yield server, site
        finally:
            server.kill()


@contextmanager
def serving(path, is_local=True, **options):
    """Serve a model. With `tokenizer_worker_num`, worker processes answer, and `site.service` only looks on."""
    options = {"model_path": path, "device": "cpu", "page_size": 4, **default_options, **options}
    has_workers = "tokenizer_worker_num" in options and is_local
    own_names = [field.name for field in fields(ServerOptions) if field.name in options]
    own = ServerOptions(port=0, **{name: options.pop(name) for name in own_names})
    with _in_workers(options, own) if has_workers else _in_thread(options, own, is_local) as site:
        yield site


@contextmanager
def _in_workers(options, own):
    with (
        bind(own) as bound,
        FrontendPool(parse_options(options), own, bound) as pool,
        tritium.Engine(**options) as engine,
        ThreadPoolExecutor(1) as thread,
    ):
        served = thread.submit(pool.serve, engine)
        try:
            until(lambda: pool.ready.is_set() or served.done(), seconds=180)
            yield Site(bound.getsockname()[1], Service(engine, own, True, pool.counts, pool.shared), pool)
        finally:
            pool.counts.drain(0)
            served.result()


@contextmanager
def _in_thread(options, own, is_local):
    with bind(own) as bound, tritium.Engine(**options) as engine:
        server = Server(Service(engine, own, is_local))
        (thread := threading.Thread(target=server.run, args=([bound],))).start()
        try:
            until(lambda: server.started)
            yield Site(bound.getsockname()[1], server.service)
        finally:
            server.should_exit = True
            thread.join()
