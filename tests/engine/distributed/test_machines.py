"""One model on several machines, started by hand or by torchrun."""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pytest

import tritium
from support import assert_oracle, fixed
from support.ranks import PROMPTS, SMALL, assert_gone, descendants
from support.server import free_port, until
from support.updates import save_trained

FLAGS = [word for name, value in SMALL.items() for word in (f"--{name.replace('_', '-')}", str(value))]
ASKED = {"input_ids": PROMPTS[:4], "sampling_params": fixed(8), "return_logprob": True, "logprob_start_len": 0}


@contextmanager
def started(*command, **pipes):
    with subprocess.Popen(list(map(str, command)), text=True, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def assert_right(path, results):
    for prompt, result in zip(ASKED["input_ids"], results, strict=True):
        assert_oracle(path, prompt, result)


@pytest.fixture
def namespaces():
    """For each of two new network namespaces, the command that enters it. A veth pair joins them, and nothing else."""
    with ExitStack() as stack:
        try:
            holding = "unshare", "--net", "sh", "-c", "echo; exec cat"
            holders = [
                stack.enter_context(started(*holding, stdin=subprocess.PIPE, stdout=subprocess.PIPE)) for _ in range(2)
            ]
            if not all(holder.stdout.readline() for holder in holders):
                pytest.skip("making a network namespace needs CAP_SYS_ADMIN")
            inside = [["nsenter", f"--net=/proc/{holder.pid}/ns/net"] for holder in holders]
            scripts = [f"link add v0 type veth peer name v1 netns {holders[1].pid}\n", ""]
            for i, script in enumerate(scripts):
                script += f"address add 10.77.0.{i + 1}/24 dev v{i}\nlink set v{i} up\nlink set lo up\n"
                subprocess.run([*inside[i], "ip", "-batch", "-"], input=script, text=True, check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            pytest.skip(f"joining two network namespaces needs unshare, nsenter, ip and veth: {error}")
        yield inside


CLIENT = """
import sys, urllib.request as web
request = web.Request("http://127.0.0.1:30000/generate", sys.argv[1].encode(), {"content-type": "application/json"})
print(web.build_opener(web.ProxyHandler({})).open(request).read().decode())
"""


@pytest.mark.slow
def test_two_network_namespaces_serve_one_model_and_both_end_when_the_cable_is_cut(moe, namespaces):
    layout = (
        "--tp",
        4,
        "--dp",
        2,
        "--ep",
        2,
        "--enable-dp-attention",
        "--nnodes",
        2,
        "--dist-init-addr",
        "10.77.0.1:5000",
    )
    serve = sys.executable, "-m", "tritium", "serve", "--model", moe, *FLAGS, *layout, "--node-rank"
    with (
        started(*namespaces[1], *serve, 1, stderr=subprocess.PIPE) as second,
        started(*namespaces[0], *serve, 0, stderr=subprocess.PIPE) as first,
    ):
        assert any("ready at" in line for line in first.stderr)
        client = [*namespaces[0], sys.executable, "-c", CLIENT, json.dumps(ASKED)]
        assert_right(moe, json.loads(subprocess.check_output(client)))
        pids = descendants(first.pid) + descendants(second.pid)
        assert len(pids) == 7  # on each machine two ranks and their parent, and one frontend worker
        subprocess.run([*namespaces[0], "ip", "link", "set", "v0", "down"], check=True)
        assert (first.wait(30), second.wait(30)) == (1, 1)
        assert "has been silent" in first.stderr.read() and "machine 0 is out of reach" in second.stderr.read()
        assert_gone(pids)


@pytest.mark.slow
def test_a_stranger_is_dropped_and_a_machine_with_other_options_is_named(dense):
    options = SMALL | {"pp_size": 2, "nnodes": 2, "dist_init_addr": f"127.0.0.1:{(port := free_port())}"}

    def knocks():
        with socket.socket() as stranger:
            return not stranger.connect_ex(("127.0.0.1", port)) and stranger.send(b"GET / HTTP/1.1\r\n\r\n")

    with ThreadPoolExecutor(1) as thread:
        first = thread.submit(tritium.Engine, dense, **options)
        until(knocks)
        for start in lambda: tritium.Engine(dense, **options | {"node_rank": 1, "page_size": 8}), first.result:
            with pytest.raises(tritium.InputError, match="machine 1 has page_size=8, and machine 0 has 4"):
                start()


@pytest.mark.slow
def test_a_machine_with_other_weights_is_named(dense, tmp_path):
    options = SMALL | {"pp_size": 2, "nnodes": 2, "dist_init_addr": f"127.0.0.1:{free_port()}"}
    newer = save_trained(tmp_path / "newer", dense)
    with ThreadPoolExecutor(1) as thread:
        first = thread.submit(tritium.Engine, dense, **options)
        for start in lambda: tritium.Engine(newer, **options, node_rank=1), first.result:
            with pytest.raises(tritium.InputError, match="machine 1 has weights="):
                start()


def test_a_machine_that_never_comes_is_named(dense):
    options = {"tp_size": 2, "nnodes": 2, "dist_init_addr": f"127.0.0.1:{free_port()}", "dist_timeout": 0.5}
    with pytest.raises(tritium.EngineError, match=r"1\] did not join within dist_timeout=0.5"):
        tritium.Engine(dense, **SMALL | options)


@pytest.mark.slow
def test_an_interrupted_wait_for_a_machine_leaves_no_process_and_blocks_no_other_engine(dense, request):
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, earlier))
    options, before = (
        {"tp_size": 2, "nnodes": 2, "dist_init_addr": f"127.0.0.1:{free_port()}"},
        descendants(os.getpid()),
    )

    def interrupt():
        until(lambda: {*descendants(os.getpid())} - {*before})
        started = {*descendants(os.getpid())} - {*before}
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return started

    with ThreadPoolExecutor() as pool, pytest.raises(KeyboardInterrupt):
        started = pool.submit(interrupt)
        tritium.Engine(dense, **SMALL | options)
    assert_gone(started.result(), 30)
    tritium.Engine(dense, **SMALL).shutdown()


@pytest.mark.slow
def test_a_script_under_torchrun_runs_once(dense, tmp_path):
    code = f"import json, tritium\nwith tritium.Engine({dense!r}, pp_size=2, **{SMALL}) as engine:\n"
    (script := tmp_path / "script.py").write_text(code + f"    print(json.dumps(engine.generate(**{ASKED})))")
    torchrun = "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"
    output = subprocess.check_output([sys.executable, *torchrun, f"--master-port={free_port()}", script], timeout=120)
    (line,) = output.splitlines()
    assert_right(dense, json.loads(line))
