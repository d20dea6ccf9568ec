"""`tritium explain`, on a plugin's kernel, on the registry and on a model."""

import json
import sys
from pathlib import Path

import pytest

from tritium.cli.main import run
from tritium.kernels.catalog import ops

PLUGIN = str(Path(__file__).parents[2] / "examples" / "my_matmul.py")
PRODUCT = ["--plugin", PLUGIN, "--op", "large_product"]
PUBLISHED_CUBLAS_US = 1005  # for the plugin's sample, as NVIDIA measured it on an H100


@pytest.fixture(autouse=True)
def forget_the_plugin():
    yield
    if declared := ops.pop("large_product", None):
        del sys.modules[declared.reference.__module__]


def explain(capsys, *arguments):
    assert run(["explain", "--format", "json", *arguments]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.slow
def test_good_tiles_are_near_cublas_and_crippled_ones_are_clearly_slower(capsys):
    [good] = explain(capsys, *PRODUCT)
    [one_stage] = explain(capsys, *PRODUCT, "--set", "num_stages=1")
    [tiny] = explain(capsys, *PRODUCT, "--set", "BLOCK_M=16", "--set", "BLOCK_N=32", "--set", "num_warps=4")

    assert good["roofline_us"] < good["predicted_us"] == pytest.approx(PUBLISHED_CUBLAS_US, rel=0.25)
    assert (good["bound"], good["kind"], good["spilled_bytes"]) == ("tensor cores", "matmul", 0)
    assert good["shared_bytes"] == 3 * (128 + 256) * 64 * 2
    assert good["occupancy"] == 8 / 64
    assert good["kernels"][0]["inner_loop"]["max_trips"] == 12288 / 64

    assert one_stage["shared_bytes"] < good["shared_bytes"]
    assert one_stage["predicted_us"] > 1.5 * good["predicted_us"]
    assert one_stage["bound"] == "latency" and "more stages" in one_stage["advice"]
    assert tiny["predicted_us"] > 3 * good["predicted_us"]
    assert "tiles" in tiny["advice"]


def test_the_text_and_the_dump(capsys, tmp_path):
    assert run(["explain", *PRODUCT, "--dump", str(tmp_path / "code")]) == 0
    text = capsys.readouterr().out
    for words in ("large_product/triton on 8192x12288x4096", "predicted", "registers", "waves", "4 tensor", "bound:"):
        assert words in text
    code = {path.suffix: path.read_text() for path in (tmp_path / "code").iterdir()}
    assert "warp_group_dot" in code[".ttgir"] and "wgmma" in code[".ptx"] and "HGMMA" in code[".sass"]


@pytest.mark.slow
def test_a_models_keys_with_cublas_beside_triton(capsys):
    model = ["--model", "tiny", "--op", "linear", "--sample", "* tokens=1"]
    calls = explain(capsys, *model, "--implementation", "t*")
    assert {call["implementation"] for call in calls} == {"torch", "tiled"}
    assert {call["kind"] for call in calls if call["implementation"] == "torch"} == {"library matmul"}
    assert all(call["sample"].endswith("tokens=1") and call["predicted_us"] > call["roofline_us"] for call in calls)


@pytest.mark.slow
def test_an_op_that_the_model_never_calls_is_refused_with_those_that_it_does(capsys):
    assert run(["explain", "--model", "tiny", "--op", "accept"]) == 2
    assert "it has keys for add_rms_norm, attention" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.sweep(sample=8)
@pytest.mark.parametrize("name", [name for name, op in ops.items() if "triton" in op.implementations])
def test_every_op_can_be_explained(capsys, name):
    calls = explain(capsys, "--op", name, "--implementation", "triton")
    assert all(call["kernels"] and call["predicted_us"] >= call["roofline_us"] for call in calls)


def test_a_kernel_that_cannot_start_is_reported_and_fails_the_command(capsys):
    assert run(["explain", *PRODUCT, "--set", "num_stages=5"]) == 1
    assert "bytes of shared memory" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--target", "sm_80"], "no time model for sm_80"),
        (["--op", "nothing"], "nothing"),
        (["--format", "xml"], "xml"),
        (["--set", "num_stages"], "--set takes an axis"),
        (["--op", "rms_norm", "--set", "stages=2"], "unknown axis 'stages'"),
        (["--page-size", "64"], "--page-size needs --model"),
    ],
)
def test_bad_input_is_refused(capsys, arguments, message):
    assert run(["explain", *arguments]) == 2
    assert message in capsys.readouterr().err
