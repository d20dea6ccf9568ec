"""`tune` and `check` on a GPU. Times mean nothing here: the tests are of what is run, checked and written."""

import json

import pytest
import torch

import tritium
from support import assert_oracle, fixed, prompt_of
from tritium.cli.main import run
from tritium.kernels.runtime.tuning import H100_SXM, table_path
from tritium.perf import roofline

pytestmark = pytest.mark.gpu

SMALL = {"dtype": "float32", "page_size": 4, "max_running_requests": 1, "chunked_prefill_size": 2}
FLAGS = [part for name, value in SMALL.items() for part in (f"--{name.replace('_', '-')}", str(value))]


def test_an_engine_serves_from_predictions_until_tune_has_timed_the_candidates(tiny, tmp_path, monkeypatch, capsys):
    # The ceilings are products of 8,192 rows, and only put the keys in order.
    monkeypatch.setattr(roofline, "measure_ceilings", lambda *_: roofline.Ceilings(3e12, 8e14))
    workload, folder = tmp_path / "workload.jsonl", tmp_path / "tuned"
    workload.write_text(json.dumps({"input_ids": prompt_of(3), "max_new_tokens": 2}))
    command = ["tune", "--model", tiny, "--device", "cuda", "--op", "add_rms_norm", "--workload", str(workload), *FLAGS]

    options = {"device": "cuda", "tuning_dir": str(folder), **SMALL}
    prompt = prompt_of(5)

    def origins_in_an_engine():
        with tritium.Engine(tiny, **options) as engine:
            assert_oracle(tiny, prompt, engine.generate(None, fixed(3), input_ids=prompt, return_logprob=True))
            return {origin for key, origin in engine.stats()["tuning"].items() if key.startswith("add_rms_norm")}

    # Predictions come first, and are filed under this GPU's name, whichever it is.
    assert run([*command, "--output", str(folder), "--predict"]) == 0
    table_path(folder, H100_SXM, "").parent.rename(table_path(folder, torch.cuda.get_device_name(), "").parent)
    assert origins_in_an_engine() == {"predicted"}
    assert run([*command, "--output", str(folder), "--dry-run"]) == 1

    status = run([*command, "--output", str(folder)])

    assert status == 0 or "the workload is slower" in capsys.readouterr().err
    trials = [json.loads(line) for path in folder.rglob("trials.jsonl") for line in path.read_text().splitlines()]
    assert {trial["verdict"] for trial in trials if "verdict" in trial} <= {"ok", "spills"}
    timed = [trial for trial in trials if trial["kind"] == "trial" and trial["implementation"] == "triton"]
    assert len({str(trial["config"]) for trial in timed}) > 2
    assert run([*command, "--output", str(folder), "--dry-run"]) == 0
    assert origins_in_an_engine() == {"user"}
    if torch.cuda.get_device_capability() == (9, 0):
        predictions = map(json.loads, (folder / "predictions.jsonl").read_text().splitlines())
        predicted_us = {(record["case"], record["candidate"]): record.get("time_us") for record in predictions}
        case = timed[0]["case"]
        _, *after_default = [predicted_us[case, trial["candidate"]] for trial in timed if trial["case"] == case]
        assert after_default == sorted(after_default) and len(set(after_default)) > 1


def test_check_passes_the_whole_engine(capsys):
    assert run(["check", "--device", "cuda", "--op", "engine"]) == 0
    assert "0 failed, 0 skipped" in capsys.readouterr().out
