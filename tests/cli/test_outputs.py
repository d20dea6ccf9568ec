"""No command destroys a file by default, and `generate --resume` ends with what one whole run writes."""

import json
import shutil
import stat
from pathlib import Path

import pytest

from tritium.cli.main import run
from tritium.cli.result_file import open_results
from tritium.files import write_whole
from tritium.perf.bench import serving as bench_serving
from tritium.perf.results import read_results

BENCH_RESULTS = Path(__file__).parents[1] / "perf" / "results_format_1.json"
RECORDS = [{"id": f"q{number}", "prompt": "東" * (number + 1)} for number in range(4)]


def save_records(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))


def results(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def answers(path):
    return [(result["index"], result["id"], result["output_ids"]) for result in results(path)]


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.fixture
def generate(tiny, tmp_path, output, capsys):
    """Return a function that runs a file of records into `output`, and gives the status and stderr."""

    def command(*flags, records=RECORDS):
        save_records(tmp_path / "in.jsonl", records)
        files = ["--input", str(tmp_path / "in.jsonl"), "--output", str(output)]
        sampling = ["--max-new-tokens", "3", "--temperature", "1", "--random-seed", "0"]
        status = run(["generate", "--model", tiny, "--device", "cpu", *files, *sampling, *flags])
        return status, capsys.readouterr().err

    return command


def test_an_existing_output_is_replaced_only_on_request(generate, output):
    output.write_text("a night's work")
    for flags, message in ((), "--overwrite"), (["--resume"], "not a result"), (["--resume", "--overwrite"], "both"):
        status, err = generate(*flags)
        assert status == 2
        assert message in err
        assert output.read_text() == "a night's work"
    assert generate("--overwrite")[0] == 0
    assert [result["id"] for result in results(output)] == ["q0", "q1", "q2", "q3"]


def test_resume_runs_only_what_is_missing_failed_or_cut(generate, output):
    flags = "--resume", "--sampling-params", '{"n": 2}'
    assert generate(*flags)[0] == 0
    whole = answers(output)
    assert [record_id for _, record_id, _ in whole] == ["q0", "q0", "q1", "q1", "q2", "q2", "q3", "q3"]

    saved = results(output)
    saved[0]["text"] = "kept"
    saved[3]["meta_info"]["finish_reason"] = {"type": "abort", "message": "it failed"}
    saved[3]["output_ids"] = []
    save_records(output, [saved[0], saved[3], saved[5]])
    with output.open("ab") as file:
        file.write('{"text": "東'.encode()[:-1])

    assert generate(*flags)[0] == 0
    assert answers(output) == whole
    assert results(output)[0]["text"] == "kept"

    complete = output.read_bytes()
    output.write_bytes(complete.rstrip())
    status, err = generate(*flags)
    assert (status, output.read_bytes()) == (0, complete)
    assert err.splitlines()[-1].startswith("0 tokens")


def test_resume_refuses_the_results_of_another_input(generate, output):
    generate()
    before = output.read_bytes()
    other_ids = [record | {"id": "other"} for record in RECORDS]
    other_prompts = [record | {"prompt": "a"} for record in RECORDS]
    for records in RECORDS[:2], other_ids, other_prompts:
        status, err = generate("--resume", records=records)
        assert status == 2
        assert "another input" in err
        assert output.read_bytes() == before


def test_two_runs_never_write_one_file(generate, output):
    with open_results(output):
        status, err = generate()
    assert status == 2
    assert "another run" in err


def test_extra_keys_reach_the_output_and_displace_none_of_the_results(generate, output):
    record = {"prompt": "a", "index": 7, "text": "gold", "input_text": "taken", "tags": [None, "\ud83d"]}
    assert generate(records=[record])[0] == 0
    (result,) = results(output)
    assert (result["index"], result["input_index"]) == (0, 7)
    assert (result["input_text"], result["input_input_text"]) == ("taken", "gold")
    assert result["tags"] == record["tags"]


@pytest.mark.parametrize(
    "arguments",
    [
        ["bench", "host"],
        ["bench", "engine", "--overwrite", "--workload", "{}"],
        ["bench", "engine", "--overwrite", "--config", "{}"],
        ["compare", "HEAD", ".", "--workload", "{}"],
        ["compare", "HEAD", ".", "--config", "{}"],
        ["generate", "a", "--model", "absent", "--overwrite", "--image", "{}"],
    ],
)
def test_other_commands_spare_their_inputs_and_foreign_files(arguments, output, capsys):
    output.write_text("device: cpu")
    assert run([*(word.format(output) for word in arguments), "--output", str(output)]) == 2
    assert "overwrite" in capsys.readouterr().err
    assert output.read_text() == "device: cpu"


def test_benchmark_results_are_not_replaced_by_a_report_or_another_suite(output):
    shutil.copy(BENCH_RESULTS, output)
    assert run(["compare", str(BENCH_RESULTS), str(BENCH_RESULTS), "--output", str(output)]) == 2
    assert run(["bench", "host", "--output", str(output)]) == 2
    assert output.read_bytes() == BENCH_RESULTS.read_bytes()


def test_a_report_replaces_an_earlier_report(tmp_path):
    command = ["compare", str(BENCH_RESULTS), str(BENCH_RESULTS), "--output", str(tmp_path / "report.json")]
    assert [run(command), run(command)] == [0, 0]


def test_a_private_file_stays_private_when_it_is_replaced(output):
    output.touch(0o600)
    write_whole(output, "new")
    assert (output.read_text(), stat.S_IMODE(output.stat().st_mode)) == ("new", 0o600)


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("verify {model} --tiny --device cpu --output {file}", "a.txt"),
        ("verify {model} --tiny --device cpu --output {file}", "a.json"),
        ("verify {model} --tiny --device cpu --save-reference {file}", "a.safetensors"),
        ("models --sweep --filter MambaForCausalLM --output {file}", "a.md"),
        *(("compare {results} {results} --output {file}", f"a.{suffix}") for suffix in ("txt", "md", "json", "html")),
    ],
)
def test_a_report_replaces_an_earlier_one_and_no_other_file(command, name, tiny, tmp_path, capsys):
    file = tmp_path / name
    arguments = [word.format(model=tiny, file=file, results=BENCH_RESULTS) for word in command.split()]
    file.write_text("a night's work")
    assert run(arguments) == 2
    assert "would overwrite" in capsys.readouterr().err
    assert file.read_text() == "a night's work"
    file.unlink()
    assert [run(arguments), run(arguments)] == [0, 0]


@pytest.mark.parametrize("suffix", ["txt", "md", "json", "html"])
def test_a_report_replaces_that_of_a_comparison_that_failed(suffix, tmp_path):
    flags = ["--output", str(tmp_path / f"a.{suffix}")]
    (tmp_path / "cut.json").write_text("{")
    assert run(["compare", str(BENCH_RESULTS), str(tmp_path / "cut.json"), *flags]) == 2
    assert run(["compare", str(BENCH_RESULTS), str(BENCH_RESULTS), *flags]) == 0


@pytest.mark.parametrize("name", ["a.png", "a.svg"])
def test_a_plot_replaces_an_earlier_one_and_no_other_picture(name, tmp_path, monkeypatch):
    monkeypatch.setattr(bench_serving, "bench_serving", lambda *_: read_results(BENCH_RESULTS))
    picture = tmp_path / name
    command = ["bench", "serving", "--plot", str(picture)]
    picture.write_text("a drawing")
    assert run(command) == 2
    assert picture.read_text() == "a drawing"
    assert [run([*command, "--overwrite"]), run(command)] == [0, 0]


@pytest.mark.parametrize("name", ["report.md", "report.png"])
def test_tune_refuses_a_folder_with_another_report(name, tiny, tmp_path, capsys):
    (tmp_path / name).write_text("a night's work")
    assert run(["tune", "--model", tiny, "--device", "cpu", "--output", str(tmp_path)]) == 2
    assert "would overwrite" in capsys.readouterr().err
    assert (tmp_path / name).read_text() == "a night's work"
