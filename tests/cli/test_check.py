"""`tritium check`: the order of defaults and candidates, and what a bad candidate can cost."""

import os
import subprocess
import sys

import pytest
import torch

from tritium.cli.main import run
from tritium.kernels.runtime.target import TARGETS
from tritium.perf.check.plan import Outcome, plan_checks

PLANTED = """
import ctypes
import os
import resource
import time
from pathlib import Path

import torch

import tritium

poisoned = []


def samples(make):
    for tokens in (1, 3):
        yield tritium.Sample(f"{tokens}x8", (make.normal(tokens, 8),))


def only_float32(device, dtype):
    return None if dtype == torch.float32 else "it takes float32"


@tritium.op(samples=samples, cost=lambda x: tritium.Cost(bytes=2 * x.nbytes, flops=x.numel()))
def planted_double(x: torch.Tensor) -> torch.Tensor:
    return x * 2


@planted_double.implementation("segfaults", unsupported=only_float32)
def segfaults(x):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    return ctypes.string_at(0)


@planted_double.implementation("hangs", unsupported=only_float32)
def hangs(x):
    Path(__file__).with_name("hung.pid").write_text(str(os.getpid()))
    time.sleep(600)


@planted_double.implementation("poisons", unsupported=only_float32)
def poisons(x):
    poisoned.append(True)  # like a CUDA error, it stays for the life of the process
    raise RuntimeError("an illegal memory access was encountered")


@planted_double.implementation("right", unsupported=only_float32)
def right(x):
    assert not poisoned
    return x + x


@tritium.op(samples=samples, cost=lambda x: tritium.Cost(bytes=2 * x.nbytes, flops=x.numel()))
def crowded_double(x: torch.Tensor) -> torch.Tensor:
    return x * 2


@crowded_double.implementation("fits_alone", unsupported=only_float32)
def fits_alone(x):
    tried = Path(__file__).with_name("tried")
    if not tried.exists():
        tried.touch()
        raise torch.OutOfMemoryError("CUDA out of memory")
    return x + x


@crowded_double.implementation("never_fits", unsupported=only_float32)
def never_fits(x):
    raise torch.OutOfMemoryError("CUDA out of memory")
"""


def check_planted(tmp_path, *arguments):
    """Return the exit status, and the verdict and note of each implementation that ran."""
    plugin = tmp_path / "planted.py"
    plugin.write_text(PLANTED)
    command = [sys.executable, "-m", "tritium", "check", "--device", "cpu", "--plugin", str(plugin), *arguments]
    finished = subprocess.run(command, capture_output=True, text=True, timeout=200)
    outcomes = {}
    for line in finished.stdout.splitlines()[:-1]:
        verdict, _, implementation, _, note = line.split(maxsplit=4)
        if verdict != "skip":
            outcomes[implementation] = f"{verdict} {note}"
    return finished.returncode, outcomes


@pytest.mark.slow
def test_a_candidate_that_crashes_hangs_or_poisons_its_process_costs_one_result(tmp_path):
    status, outcomes = check_planted(tmp_path, "--op", "planted*", "--timeout", "15")
    assert status == 1
    assert outcomes["segfaults"] == "FAIL crashed: its process ended with status -11"
    assert outcomes["hangs"] == "FAIL hung: no answer in 15 s"
    assert outcomes["poisons"].startswith("FAIL") and "illegal memory access" in outcomes["poisons"]
    assert outcomes["right"].startswith("ok")
    with pytest.raises(ProcessLookupError):
        os.kill(int((tmp_path / "hung.pid").read_text()), 0)


@pytest.mark.slow
def test_a_check_that_runs_out_of_memory_beside_others_runs_again_alone(tmp_path):
    status, outcomes = check_planted(tmp_path, "--op", "crowded*", "--jobs", "2")
    assert status == 1
    assert outcomes["fits_alone"].startswith("ok")
    assert outcomes["never_fits"].startswith("FAIL") and "out of memory" in outcomes["never_fits"]


def implementations(checks):
    return {" ".join(check.name.split()[:2]) for check in checks}


def test_on_a_gpu_the_defaults_are_the_triton_kernels_that_need_no_tuning():
    phases = plan_checks(["attention", "linear", "silu_gate"], [TARGETS["sm_90"]])
    assert list(phases) == ["defaults", "candidates"]
    assert implementations(phases["defaults"]) == {"attention triton", "linear rows", "silu_gate triton"}
    assert {"attention hopper", "attention tma", "linear tiled"} <= implementations(phases["candidates"])


def test_on_a_cpu_the_engine_is_a_default_and_triton_is_a_candidate():
    phases = plan_checks(["sample", "engine"], [torch.device("cpu")])
    assert {check.op for check in phases["defaults"]} == {"sample", "engine"}
    assert "sample native" in implementations(phases["defaults"])
    assert "sample triton" in implementations(phases["candidates"])
    assert "sample triton" not in implementations(phases["defaults"])


def test_candidates_run_after_all_defaults_and_either_can_run_alone(capsys, monkeypatch):
    monkeypatch.setattr("tritium.perf.check.plan.PlannedCheck.run", name_only)

    def printed(*arguments):
        assert run(["check", "--op", "*attention", "--target", "sm_90", *arguments]) == 0
        return capsys.readouterr().out.splitlines()[:-1]

    defaults = printed("--only", "defaults")
    candidates = printed("--only", "candidates")
    assert len(defaults) > 1 and len(candidates) > 1
    assert printed() == defaults + candidates


def test_dtype_leaves_out_the_checks_of_other_dtypes(capsys, monkeypatch):
    monkeypatch.setattr("tritium.perf.check.plan.PlannedCheck.run", name_only)
    assert run(["check", "--op", "silu_gate", "--device", "cpu", "--dtype", "float16"]) == 0
    assert {"float32", "float16", "bfloat16"} & set(capsys.readouterr().out.split()) == {"float16"}


def name_only(check):
    return Outcome("ok", check.name, "")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--only", "default"], "did you mean 'defaults'"),
        (["--dtype", "float"], "unknown dtype"),
        (["--jobs", "-1"], "jobs must be"),
        (["--jobs", "0", "--timeout", "5"], "needs a worker"),
        (["--timeout", "0"], "timeout must be"),
        (["--op", "engine", "--only", "candidates", "--device", "cpu"], "among the candidates"),
    ],
)
def test_bad_usage_is_refused(capsys, arguments, message):
    assert run(["check", *arguments]) == 2
    assert message in capsys.readouterr().err
