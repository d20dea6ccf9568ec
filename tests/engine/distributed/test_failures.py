"""What cannot work is refused at start. A rank that fails ends every request and every process, within seconds."""

import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

import tritium
from support import fixed, prompt_of
from support.ranks import SMALL, assert_gone, descendants, pids_of
from support.server import until
from tritium.engine.distributed.driver import worker_pool
from tritium.models import registry


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tp_size": 3}, "tp_size=3 does not fit .* 3 ranks cannot split 4 attention heads. tp_size can be 1, 2, 4$"),
        ({"tp": 32, "dp": 8, "enable_dp_attention": True}, "split 80 units of an MLP. tp_size can be 8, 16$"),
        ({"pp_size": 4}, "pp_size can be 1 to its 3 layers"),
        ({"tp_size": 2, "ep_size": 2}, "ep_size=2 needs a mixture of experts"),
        ({"tp_size": 2, "ep_size": 4}, "ep_size=4 must divide tp_size=2"),
        ({"tp_size": 2, "dp_size": 4, "enable_dp_attention": True}, "dp_size=4 must divide tp_size=2"),
        ({"tp_size": 0}, "tp_size"),
        ({"enable_dp_attention": True}, "enable_dp_attention needs dp_size above 1"),
        ({"tp_size": 2, "enable_eplb": True}, "enable_eplb needs ep_size above 1"),
        ({"eplb_rebalance_num_iterations": 5}, "needs enable_eplb"),
        ({"enable_two_batch_overlap": True}, "needs tp_size above 1"),
        ({"tp_size": 2, "nnodes": 2}, "nnodes needs dist_init_addr"),
        ({"tp_size": 2, "node_rank": 1}, "node_rank=1 must be below nnodes=1"),
        ({"tp_size": 2, "dist_init_addr": "nowhere"}, "must be HOST:PORT"),
        ({"pp_size": 3, "nnodes": 2, "dist_init_addr": "127.0.0.1:1"}, "2 machines .* cannot share the 3 ranks"),
        ({"tp": 2, "ep": 2, "enable_eplb": True, "enable_deterministic_inference": True}, "excludes enable_eplb"),
        ({"tp_size": 3, "model_impl": "transformers"}, "3 ranks cannot split 4 attention heads"),
    ],
)  # fmt: skip
def test_a_layout_that_cannot_work_is_refused_before_any_process_starts(dense, monkeypatch, options, message):
    monkeypatch.setattr(subprocess, "Popen", None)
    with pytest.raises(tritium.InputError, match=message):
        tritium.Engine(dense, **SMALL | options)


def test_experts_that_do_not_divide_name_the_sizes_that_do(moe):
    with pytest.raises(tritium.InputError, match=r"cannot split 8 experts. tp_size = ep_size can be 4, 8$"):
        tritium.Engine(moe, tp_size=16, ep_size=16, dp_size=4, enable_dp_attention=True, **SMALL)


def test_each_rank_needs_a_gpu_of_its_own(dense, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    with pytest.raises(tritium.InputError, match="4 ranks need a GPU each, up to cuda:4, but torch finds 4"):
        tritium.Engine(dense, tp_size=2, pp_size=2, device="cuda:1")


def test_what_only_a_rank_finds_wrong_reaches_the_caller(dense, tmp_path):
    path, before = Path(shutil.copytree(dense, tmp_path / "cut")), set(descendants(os.getpid()))
    (path / "model.safetensors").write_bytes((path / "model.safetensors").read_bytes()[:999])
    with pytest.raises(tritium.InputError, match="may be cut short"):
        tritium.Engine(path, tp_size=2, **SMALL)
    assert set(descendants(os.getpid())) <= before


HANGING = """
import pathlib, time, tritium
from tritium.models.families.dense.qwen import Qwen2

@tritium.register_model("Qwen2ForCausalLM")
class Hanging(Qwen2):
    def finish(self, carry):
        if self.ranks.rank == 1 and pathlib.Path(__file__).with_name("hang").exists():
            time.sleep(600)
        return super().finish(carry)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "message"),
    [(signal.SIGKILL, "rank 1 has ended"), (signal.SIGSTOP, "rank 1 is stuck"), (None, "watchdog_timeout=2")],
    ids=["killed", "stopped", "hanging"],
)
def test_open_requests_end_with_an_error(dense, tmp_path, monkeypatch, fault, message):
    monkeypatch.setitem(registry._registered, False, {})
    monkeypatch.setattr(worker_pool, "SILENT_SECONDS", 3 if fault == signal.SIGSTOP else worker_pool.SILENT_SECONDS)
    (plugin := tmp_path / "hanging.py").write_text(HANGING)
    options = {} if fault else {"plugins": [plugin], "watchdog_timeout": 2, "disable_cuda_graph": True}
    with tritium.Engine(dense, tp_size=2, **SMALL | options) as engine:
        pids, streams = (
            pids_of(engine),
            [engine.generate(None, fixed(90), input_ids=[i], stream=True) for i in range(9)],
        )
        next(streams[0])
        os.kill(pids[1], fault) if fault else (tmp_path / "hang").touch()
        start = time.monotonic()
        for stream in streams:
            with pytest.raises(tritium.EngineError, match=message):
                list(stream)
        assert time.monotonic() - start < 7
        assert_gone(pids)
        with pytest.raises(tritium.EngineError, match=message):
            engine.generate(None, fixed(1), input_ids=prompt_of(3))


@pytest.mark.slow
def test_an_idle_engine_stops_too_and_its_sockets_were_on_loopback(dense):
    with tritium.Engine(dense, pp_size=2, dp_size=2, **SMALL) as engine:
        pids = pids_of(engine)
        links = (
            os.readlink(fd) for pid in [os.getpid(), *pids] for fd in Path(f"/proc/{pid}/fd").iterdir() if fd.exists()
        )
        inodes = {link[8:-1] for link in links if link.startswith("socket:")}
        tables = (Path("/proc/net", name) for name in ("tcp", "tcp6"))
        rows = [line.split() for table in tables if table.exists() for line in table.read_text().splitlines()[1:]]
        listening = [row[1].partition(":")[0] for row in rows if row[3] == "0A" and row[9] in inodes]
        assert len(listening) >= 4 and set(listening) == {"0100007F"}
        os.kill(pids[3], signal.SIGKILL)
        until(lambda: engine._loop.stopped)
        assert "rank 3 has ended" in engine._loop.stopped
        assert_gone(pids)


@pytest.mark.slow
def test_no_rank_outlives_a_killed_caller_even_if_it_is_stopped(dense):
    code = f"import tritium; engine = tritium.Engine({dense!r}, tp=2, **{SMALL}); print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as caller:
        caller.stdout.readline()
        pids = descendants(caller.pid)
        assert len(pids) == 3
        os.kill(pids[-1], signal.SIGSTOP), caller.kill()
    assert_gone(pids)
