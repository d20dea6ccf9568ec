"""The validation script's own logic. Nothing here needs NVIDIA's data or the peers' wheels."""

import json
from dataclasses import astuple, replace
from pathlib import Path

import numpy as np
import pytest
import torch

from tritium.compiler.prediction import chip as chip_module
from tritium.compiler.prediction.accuracy import held_out_error
from tritium.compiler.prediction.chip import FITTED, H100
from tritium.kernels.runtime.launch import divert
from tritium.perf.explain.validation import report, split
from tritium.perf.explain.validation.__main__ import parse_arguments
from tritium.perf.explain.validation.expert_loads import choose_experts, group_into_tiles
from tritium.perf.explain.validation.fit import LIBRARY_CONSTANTS, RANGES, Constants, fit_constants
from tritium.perf.explain.validation.peer_files import load_file
from tritium.perf.explain.validation.rows import Overheads, load_row

COMMITTED = Constants(H100, Overheads())


def matmul_row(*sizes, measured_us=1.0):
    return load_row(split.Case(split.CUBLAS, split.Matmul(*sizes)), measured_us, peers=None, cache=None)


def test_the_held_out_set_has_other_kernels_other_shapes_and_other_models():
    fit, held_out = split.fit_cases(), split.held_out_cases()
    assert not {case.shape for case in fit} & {case.shape for case in held_out}
    new_sources = {case.source for case in held_out} - {case.source for case in fit}
    assert new_sources == {split.VLLM_EXPERTS, split.DECODE, split.DELTA_RULE}

    def models(cases):
        return {astuple(case.shape)[1:5] for case in cases if isinstance(case.shape, split.Experts)}

    assert models(fit) and not models(fit) & models(held_out)
    assert len({case.label for case in fit + held_out}) == len(fit + held_out)  # labels name the cached files


@pytest.mark.parametrize("load", ["balanced", "power_law_1.01"])
@pytest.mark.parametrize(("num_tokens", "top_k", "num_experts"), [(1, 8, 128), (4, 2, 8), (16, 10, 512), (512, 2, 8)])
def test_each_token_gets_different_experts(load, num_tokens, top_k, num_experts):
    expert_ids = choose_experts(load, num_tokens, top_k, num_experts)
    assert expert_ids.shape == (num_tokens, top_k)
    assert all(len(set(row)) == top_k for row in expert_ids)
    assert expert_ids.min() >= 0 and expert_ids.max() < num_experts


def test_only_the_power_law_is_uneven():
    assert set(np.bincount(choose_experts("balanced", 1024, 8, 128).ravel())) == {64}
    counts = np.bincount(choose_experts("power_law_1.01", 1024, 8, 128).ravel())
    assert counts.max() > 5 * np.median(counts)


def test_each_experts_tokens_are_padded_to_whole_tiles():
    tiles = group_into_tiles(np.array([[2, 0], [2, 3], [0, 2]]), tile_rows=2, num_experts=4)
    assert tiles.num_rows == 8
    assert tiles.pair_ids.tolist() == [1, 4, 0, 2, 5, 6, 3, 6, 6, 6]
    assert tiles.expert_ids[:4].tolist() == [0, 2, 2, 3]


PEER_FILE = """
import triton
from peer.utils import is_hip, unknown

@triton.jit
def kernel(x, size):
    pass

def run(x):
    kernel[lambda arguments: (arguments["size"],)](x, 7 if is_hip() else 3)

def branch():
    return 1 if unknown else 0
"""


def test_a_peers_file_runs_without_its_package_and_fails_on_what_is_not_provided(tmp_path):
    (tmp_path / "peer").mkdir()
    (tmp_path / "peer" / "ops.py").write_text(PEER_FILE)
    module = load_file(tmp_path, "peer/ops.py", {"is_hip": lambda: False})
    launches = []
    with divert(launches.append):
        module.run(torch.zeros(1))
    assert [(launch.name, launch.grid) for launch in launches] == [("kernel", (3,))]
    for use in (module.branch, module.unknown):
        with pytest.raises(LookupError, match=r"peer\.utils\.unknown"):
            use()


def test_only_a_replay_that_fits_in_l2_finds_its_bytes_there():
    assert matmul_row(1, 1024, 1024).cached_share == 1
    row = matmul_row(1, 4096, 2048)  # 17 MB, but each of the replay's six products has its own
    assert row.cached_share == 0
    assert COMMITTED.predict_us(replace(row, has_same_inputs=True)) < COMMITTED.predict_us(row)


def test_the_fit_recovers_planted_constants_despite_an_outlier():
    planted = {"library_launch_us": 2.0, "library_bytes_per_us": 2.7e6, "library_flops_per_us": 700e6}
    truth = COMMITTED.with_values(planted)
    rows = [matmul_row(m, n, 4096) for m in (1, 16, 256, 4096, 8192) for n in (256, 512, 1024, 4096, 8192, 16384)]
    rows = [replace(row, measured_us=truth.predict_us(row)) for row in rows]
    rows[-1] = replace(rows[-1], measured_us=5 * rows[-1].measured_us)
    far_off = COMMITTED.with_values({"library_launch_us": 5.0, "library_flops_per_us": 950e6})
    fitted = fit_constants(tuple(planted), rows, far_off)
    assert {name: fitted[name] for name in planted} == pytest.approx(planted, rel=0.08)


def test_errors_are_relative_to_the_measurement():
    times = [(10, 11), (20, 16), (40, 60), (50, 50), (100, 70)]
    outcomes = [report.Outcome(matmul_row(1, 1, 1, measured_us=real), predicted) for real, predicted in times]
    assert astuple(report.summarise(outcomes)) == pytest.approx((5, 0.2, 0.42, 0, 0.9))
    assert json.loads(report.accuracy_record(outcomes)) == {"library matmul": {"median": 0.2, "p90": 0.42, "cases": 5}}


def test_the_committed_constants_are_in_range_and_writing_them_back_changes_nothing():
    assert set(RANGES) == {*FITTED, *LIBRARY_CONSTANTS, *vars(Overheads())}
    for name, (low, high) in RANGES.items():
        assert low <= COMMITTED[name] <= high, name
    source = Path(chip_module.__file__).read_text()
    assert report.with_defaults(source, {name: COMMITTED[name] for name in (*FITTED, *LIBRARY_CONSTANTS)}) == source
    assert "    launch_us: float = 9.5 " in report.with_defaults(source, {"launch_us": 9.5})
    with pytest.raises(ValueError, match="no_such_field"):
        report.with_defaults(source, {"no_such_field": 1.0})


def test_a_folder_with_another_version_is_refused(tmp_path, capsys):
    for package in ("aiconfigurator_core-0.12.0", "sglang-0.5.13", "vllm-0.24.0"):
        (tmp_path / f"{package}.dist-info").mkdir()
    with pytest.raises(SystemExit):
        parse_arguments([f"--{option}={tmp_path}" for option in ("aiconfigurator", "sglang", "vllm")])
    assert "does not hold sglang-0.5.14" in capsys.readouterr().err


@pytest.mark.parametrize("kind", ["attention", "gathered matmul", "gathered matmul fp8", "streaming"])
def test_the_docs_give_the_errors_that_predictions_carry(kind):
    error = held_out_error(kind)
    page = (Path(__file__).parents[2] / "docs" / "prediction-accuracy.md").read_text()
    assert f"| Kind `{kind}` | {error.cases} | {error.median:.1%} | {error.p90:.1%} |" in page
