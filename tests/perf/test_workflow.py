"""The steps of .github/workflows/speed.yml, run in bash with programs that only record their arguments."""

import os
import subprocess
from pathlib import Path

import pytest
import typer
import yaml

from tritium.cli.main import app

WORKFLOW = yaml.safe_load((Path(__file__).parents[2] / ".github" / "workflows" / "speed.yml").read_text())
JOB = WORKFLOW["jobs"]["speed"]
AWKWARD = "-a b; touch ran $(touch ran) `touch ran` \"q\" 'q' * \\n"


def commands_of(step_name, folder, **variables):
    """Return the arguments of each call of pip or tritium that a step makes."""
    for program in ("pip", "tritium"):
        (folder / program).write_text("#!/bin/sh\nprintf '%s\\0' \"$@\" >> calls; echo >> calls\n")
        (folder / program).chmod(0o755)
    (script,) = [step["run"] for step in JOB["steps"] if step.get("name", "").startswith(step_name)]
    environment = dict.fromkeys(JOB["env"], "") | variables | {"PATH": f"{folder}{os.pathsep}{os.environ['PATH']}"}
    subprocess.run(["bash", "-e", "-c", script], cwd=folder, env=environment, check=True)
    assert not (folder / "ran").exists()
    return [line.split("\0")[:-1] for line in (folder / "calls").read_text().splitlines()]


def parsed(arguments):
    name, *rest = arguments
    return typer.main.get_command(app).commands[name].make_context(name, rest).params


def test_every_input_is_used_and_none_is_spliced_into_a_script():
    inputs = WORKFLOW[True]["workflow_call"]["inputs"]  # YAML reads the key `on` as True
    assert all(f"inputs.{name}" in str(JOB) for name in inputs)
    assert not any("${{" in step.get("run", "") for step in JOB["steps"])


@pytest.mark.parametrize(("source", "arguments"), [(AWKWARD, ["--", AWKWARD]), (".", ["--editable=."])])
def test_tritium_is_installed_from_a_url_or_a_folder(tmp_path, source, arguments):
    calls = commands_of("Install", tmp_path, SOURCE=source, CONSTRAINTS=AWKWARD)
    assert calls == [["install", f"--constraint={AWKWARD}", *arguments]]


def test_inputs_reach_the_predictions_as_text(tmp_path):
    variables = {"PLUGINS": f"{AWKWARD}\nsecond.py\n", "PREDICTED_FILTERS": "*\ngemm.*", "TUNING_DIR": AWKWARD}
    bench, compare = map(parsed, commands_of("Predicted", tmp_path, PREDICTED_BASELINE=AWKWARD, **variables))
    assert list(bench["plugins"]) == [AWKWARD, "second.py"]
    assert list(bench["filter"]) == ["*", "gemm.*"]
    assert bench["tuning_dir"] == compare["base"] == AWKWARD


def test_inputs_reach_the_timings_as_text(tmp_path):
    (compare,) = map(parsed, commands_of("Timings", tmp_path, MODEL=AWKWARD, WORKLOADS=f"short\n{AWKWARD}"))
    assert compare["model_path"] == AWKWARD
    assert list(compare["workload"]) == ["short", AWKWARD]


def test_inputs_that_are_left_out_add_no_flags(tmp_path):
    bench, compare = commands_of("Counters", tmp_path, COUNTERS_BASELINE="base.json")
    assert bench == ["bench", "counters", "--output", "results/counters.json"]
    assert parsed(compare)["base"] == "base.json"
