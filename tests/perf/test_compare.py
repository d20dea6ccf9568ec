import json
import os
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from markdown_it import MarkdownIt

from tritium.cli.main import run
from tritium.kernels.runtime.target import MAX_SPILLED_BYTES
from tritium.perf.compare.verdicts import Rules, compare
from tritium.perf.results import Metric, Results, read_results, write_results

STEADY = [99.0, 100.0, 101.0, 100.5, 99.5]


def results(*metrics, **fields):
    return Results(**{"suite": "engine", "environment": {}, "options": {}, "workload": {}} | fields, metrics=metrics)


def timing(factor=1.0, name="time", better="lower", **fields):
    return Metric(name, "ms", better, [each * factor for each in STEADY], **fields)


def count(value, name="syncs", better="lower", **parts):
    return Metric(name, "syncs", better, [value], True, parts)


def noisy(rng, slowdown=1.0, metrics=20, samples=10, day=0.0):
    """The first metric is slowed. `day` is noise that all of a run's samples share."""
    scale = 1 + day * rng.standard_normal()
    times = 100 * scale * (1 + 0.03 * rng.standard_normal((metrics, samples)))
    times[0] *= slowdown
    return results(*(Metric(f"m{i}", "ms", "lower", own.tolist()) for i, own in enumerate(times)))


@pytest.fixture
def check(tmp_path, capsys):
    """Compares through the command; gives the status, and the JSON report or what was printed."""

    def check(base, head, *flags):
        paths = [tmp_path / "base.json", tmp_path / "head.json"]
        for path, given in zip(paths, (base, head), strict=True):
            path.write_bytes(given) if isinstance(given, bytes) else write_results(path, given)
        status = run(["compare", *map(str, paths), *(() if "--format" in flags else ("--format", "json")), *flags])
        out, err = capsys.readouterr()
        return status, err if status == 2 else out if "--format" in flags else json.loads(out)

    return check


@pytest.mark.parametrize(("metrics", "samples"), [(1, 10), (20, 10), (20, 5), (40, 3)])
def test_equals_fail_at_most_once_in_a_hundred(metrics, samples):
    rng = np.random.default_rng(0)
    pairs = ([noisy(rng, 1, metrics, samples) for _ in "ab"] for _ in range(300))
    assert sum(compare([base], head, Rules()).failed for base, head in pairs) <= 3


@pytest.mark.parametrize("paired", [False, True])
def test_a_tenth_slower_is_caught_95_times_in_a_hundred(paired):
    rng = np.random.default_rng(1)
    rows = [compare([noisy(rng)], noisy(rng, 1.1), Rules(), paired).rows[0] for _ in range(300)]
    assert sum(row.verdict == "slower" for row in rows) >= 285


def test_the_smallest_visible_change_is_seen_about_four_times_in_five():
    rng = np.random.default_rng(2)
    rows = [compare([noisy(rng, samples=4)], noisy(rng, 1.04, samples=4), Rules()).rows[0] for _ in range(60)]
    least = np.median([row.detectable for row in rows if row.verdict == "inconclusive"])
    again = (compare([noisy(rng, samples=4)], noisy(rng, 1 + least / 100, samples=4), Rules()) for _ in range(100))
    assert 60 <= sum(each.rows[0].verdict == "slower" for each in again) <= 95


@pytest.mark.parametrize(
    ("base", "head", "flags", "verdict", "status"),
    [
        (timing(), timing(1.03), [], "same", 0),
        (timing(), timing(1.1), [], "slower", 1),
        (timing(), timing(0.9), [], "faster", 0),
        (timing(better="higher"), timing(0.9, better="higher"), [], "slower", 1),
        (timing(better="higher"), timing(1.1, better="higher"), [], "faster", 0),
        (timing(), timing(1.1), ["--threshold", "15"], "same", 0),
        (timing(), timing(1.03), ["--threshold", "ti*=1%", "--threshold", "15"], "slower", 1),
        (timing(), timing(1.1), ["--accept", "t*"], "slower", 0),
        (timing(), timing()._replace(samples=[60, 100, 170]), [], "inconclusive", 0),
        (timing(), timing()._replace(samples=[200]), [], "inconclusive", 0),
        (timing()._replace(samples=[5, 5]), timing()._replace(samples=[6, 6]), [], "slower", 1),
        (timing(0), timing(0), [], "same", 0),
        (timing(0), timing(), [], "slower", 1),
        (timing(), timing(name="other"), [], "missing", 1),
        (timing(), timing(name="other"), ["--accept", "time"], "missing", 0),
        (timing(), timing()._replace(unit="s"), [], "missing", 1),
        (timing(better="higher"), timing(0.82, better="higher"), ["--threshold", "20"], "same", 0),
        (timing(), timing(2, control=True), [], "missing", 1),
        (count(0), count(32)._replace(exact=False), [], "missing", 1),
        (count(0), count(1), [], "slower", 1),
        (count(1000), count(1001), ["--threshold", "50"], "slower", 1),
        (count(1000), count(1001), ["--threshold", "syncs=1"], "same", 0),
        (count(2), count(1), [], "faster", 0),
        (count(2, better="higher"), count(1, better="higher"), [], "slower", 1),
        (count(0), count(0)._replace(samples=[0, 0, 1]), [], "slower", 1),
    ],
)
def test_verdicts(check, base, head, flags, verdict, status):
    got, report = check(results(base), results(head), *flags)
    assert (got, report["metrics"][0]["verdict"], report["passed"]) == (status, verdict, not status)


def exact(suite, values, **fields):
    return results(*(count(value, name) for name, value in values.items()), suite=suite, **fields)


def verdicts_of(report):
    return {metric["name"]: metric["verdict"] for metric in report["metrics"]}


@pytest.mark.parametrize(
    ("suite", "name", "base", "head", "flags", "verdict"),
    [
        ("counters", "host.python_calls_at_8", 159, 160, [], "same"),
        ("counters", "host.python_calls_at_8", 159, 160, ["--threshold", "host.*=0"], "slower"),
        ("counters", "host.python_calls_at_8", 159, 168, [], "slower"),
        ("counters", "host.python_calls_at_8", 159, 140, [], "faster"),
        ("counters", "host.streaming.python_calls_for_each", 10, 11, [], "same"),
        ("counters", "host.streaming.python_calls_for_each", 10, 12, [], "slower"),
        ("counters", "host.python_lines_for_each_request", 0, 1, [], "slower"),
        ("counters", "step.launches_in_graphs", 325, 326, [], "slower"),
        ("counters", "sm_90.decode_1/_attention.shared_bytes", 72192, 20480, [], "changed"),
        ("counters", "sm_90.decode_1/_attention.registers", 117, 168, [], "changed"),
        ("counters", "sm_90.decode_1/_attention.spilled_bytes", 16, 0, [], "changed"),
        ("counters", "sm_90.decode_1/_attention.spilled_bytes", 0, MAX_SPILLED_BYTES, [], "changed"),
        ("counters", "sm_90.decode_1/_attention.spilled_bytes", 0, MAX_SPILLED_BYTES + 8, [], "slower"),
        ("predicted", "moe.bf16.tokens_1.predicted_us", 100, 101, [], "same"),
        ("predicted", "moe.bf16.tokens_1.predicted_us", 100, 103, [], "slower"),
        ("predicted", "attention.decode.uneven.vs_even", 0.9, 0.5, [], "changed"),
        ("another tool's", "host.python_calls_at_8", 159, 160, [], "slower"),
    ],
)
def test_verdicts_of_tritium_s_own_exact_metrics(check, suite, name, base, head, flags, verdict):
    status, report = check(exact(suite, {name: base}), exact(suite, {name: head}), *flags)
    assert verdicts_of(report) == {name: verdict}
    assert status == (verdict == "slower")


def test_small_steps_of_a_counter_add_up_in_a_history():
    runs = [exact("counters", {"host.python_calls_at_8": calls}) for calls in range(160, 171)]
    failed_at = [index for index in range(1, len(runs)) if compare(runs[:index], runs[index], Rules()).failed]
    assert failed_at == [9]


FULL_COUNTERS = exact("counters", {"step.syncs": 0, "step.replays": 1, "work.steps": 9}, options={"filter": "*"})


@pytest.mark.parametrize(
    ("globs", "values", "verdicts"),
    [
        ("step.syncs", {"step.syncs": 0}, ["same"]),
        ("step.syncs", {"step.syncs": 1}, ["slower"]),
        (["step.syncs", "work.*"], {"step.syncs": 0, "work.steps": 9}, ["same", "same"]),
        ("step.*", {"step.syncs": 0}, ["missing", "same"]),
        ("*", {"step.syncs": 0}, ["missing", "missing", "same"]),
        ([7], {"step.syncs": 0}, ["missing", "missing", "same"]),
    ],
)
def test_a_filtered_run_is_held_to_the_part_of_the_baseline_that_it_selects(check, globs, values, verdicts):
    status, report = check(FULL_COUNTERS, exact("counters", values, options={"filter": globs}))
    assert list(verdicts_of(report).values()) == verdicts
    assert status == (set(verdicts) != {"same"})
    assert any("outside the head's --filter" in note for note in report["notes"]) == (len(verdicts) < 3)


def test_a_filter_that_leaves_nothing_to_compare_is_refused(check):
    status, error = check(FULL_COUNTERS, exact("counters", {"bytes.x": 1}, options={"filter": "bytes.*"}))
    assert status == 2 and "no metric within the head's --filter" in error


def test_a_filtered_run_in_a_history_hides_nothing():
    filtered = exact("counters", {"step.syncs": 0}, options={"filter": "step.syncs"})
    head = exact("counters", {"step.syncs": 0, "work.steps": 10})
    rows = compare([FULL_COUNTERS, filtered], head, Rules()).rows
    assert {row.name: row.verdict for row in rows if row.fails} == {"step.replays": "missing", "work.steps": "slower"}


def test_filtered_timings_compare_with_full_ones(check):
    names = ["norm/torch/1x8.time", "norm/torch/2x8.time", "norm/mine/1x8.time", "attention.decode_vs_roofline"]
    base = results(*(timing(name=name) for name in names), suite="kernels", workload={"filter": "*"})
    head = results(timing(name=names[0]), suite="kernels", workload={"filter": "norm/torch"})
    assert verdicts_of(check(base, head)[1]) == {names[0]: "same", names[1]: "missing"}

    base = results(timing(name="single.time"), timing(name="batch.time"), workload={"single": 1, "batch": 32})
    head = results(timing(2, "single.time"), workload={"single": 1}, options={"filter": "s*"})
    assert verdicts_of(check(base, head)[1]) == {"single.time": "slower"}
    head.options = {}
    assert check(base, head)[0] == 2


@pytest.mark.parametrize(("own", "verdict"), [(1.2, "inconclusive"), (1.5, "slower")])
def test_a_slower_machine_excuses_only_its_own_share(check, own, verdict):
    base, head = (results(timing(a), timing(b, "ceiling", control=True)) for a, b in ((1, 1), (own, 1.2)))
    status, report = check(base, head)
    assert (status, {m["name"]: m["verdict"] for m in report["metrics"]}["time"]) == (verdict == "slower", verdict)


def test_a_slower_machine_does_not_excuse_memory(check):
    base, head = (results(timing(a)._replace(unit="MiB"), timing(a, "c", control=True)) for a in (1, 1.4))
    assert check(base, head)[0] == 1


def test_a_change_among_zeros_is_a_plain_percentage(check):
    base, head = (results(timing()._replace(samples=[0, *[level] * 9])) for level in (10, 20))
    assert check(base, head)[1]["metrics"][0]["change"] == pytest.approx(100)


@pytest.mark.parametrize(
    ("key", "status"), [("gpuName", 2), ("cuda_device", 2), ("gpu0", 2), ("CPU", 2), ("gpu_driver", 0), ("torch", 0)]
)
def test_hardware_is_recognised_under_other_tools_keys(check, key, status):
    assert check(*(results(timing(), environment={"host": {key: each}}) for each in "ab"))[0] == status


SAVED = (Path(__file__).parent / "results_format_1.json").read_bytes()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_format_1_opens_however_it_was_saved(check, encoding):
    status, report = check(SAVED, SAVED.decode().replace("\n", "\r\n").encode(encoding))
    assert (status, [m["head"] for m in report["metrics"]]) == (0, [18.375, 0])


@pytest.mark.parametrize(
    ("head", "message"),
    [
        (b"", "empty"),
        (SAVED[:200], "cut short"),
        (b"[]", "JSON object"),
        (b"[" * 100000, "nests deeper"),
        (SAVED.replace(b'"tiny"', b"[" * 40 + b"]" * 40), "nests deeper"),
        (SAVED.replace(b'"format": 1', b'"format": 2'), "format 2"),
        (SAVED.replace(b"18.5", b"NaN"), "each sample"),
        (SAVED.replace(b"[0]", b"[]"), "at least one number"),
        (SAVED.replace(b'"lower"', b'"less"'), "`better`"),
        (SAVED.replace(b"step.syncs", b"single.throughput"), "two metrics"),
        (SAVED[: SAVED.index(b"[\n")] + b"[]}", "`metrics`"),
        (SAVED.replace(b'"requests": 1', b'"requests": 2'), "different workloads"),
        (SAVED.replace(b'"engine"', b'"kernels"'), "different suites"),
        (SAVED.replace(b"AMD EPYC", b"Xeon"), "different hardware"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_compared_exits_2_with_a_report(check, tmp_path, head, message):
    status, error = check(SAVED, head, "--output", str(tmp_path / "report.json"))
    assert status == 2 and message in error and "head.json" in error and error.count("\n") == 1
    assert message in json.loads((tmp_path / "report.json").read_text())["error"]


def test_counters_compare_across_hardware_and_reports_say_what_else_changed(check):
    base = results(count(0), environment={"gpu": "A100", "torch": "2.11"}, observed={"kernels": {"linear": "torch"}})
    head = results(count(0), environment={"gpu": "H100", "torch": "2.13"}, observed={"kernels": {"linear": "mine"}})
    for format in ("text", "markdown", "json", "html"):
        status, report = check(base, head, "--format", format)
        assert status == 0 and all(word in report for word in ("observed.kernels.linear", "mine", "2.13"))


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)

    def handle_data(self, data):
        self.text += data


@pytest.mark.parametrize("format", ["markdown", "html"])
def test_names_stay_text(check, format):
    def page(name):
        metrics = timing(1.2, name)._replace(unit=name), count(1, "c", **{name: 1})
        base = results(timing(name=name)._replace(unit=name), count(0, "c"), suite=name)
        status, report = check(
            base, results(*metrics, suite=name, options={name: name}, commit=name), "--format", format
        )
        assert status == 1
        return Page(MarkdownIt().enable(["table", "strikethrough"]).render(report) if format == "markdown" else report)

    name = "<script>x</script>|`a` \\| *b* _c_ ~~d~~ [e](f) ![g](h) &amp; {{ 1 }} </code></td>"
    assert page(name).tags == page("plain").tags and page(name).text.count(name) >= 5
    assert ("svg" in page("plain").tags) == (format == "html")


def test_names_cannot_drive_a_terminal_or_start_a_line(check):
    name = "a\x1b[2J\n::error::b"
    _, report = check(results(timing(name=name)), results(timing(2, name)), "--format", "text")
    assert "a\\x1b[2J\\n::error::b" in report


def test_reports_are_written_on_failure_in_the_format_of_their_names(check, tmp_path):
    outputs = [f"--output={tmp_path / name}" for name in ("r.md", "r.html")]
    write_results(base := tmp_path / "a.json", results(timing()))
    write_results(head := tmp_path / "b.json", results(timing(2)))
    assert run(["compare", str(base), str(head), *outputs]) == 1
    assert (tmp_path / "r.md").read_text().startswith("### FAILED") and "<svg" in (tmp_path / "r.html").read_text()
    assert run(["compare", str(base), str(head), f"--output={base}"]) == 2 and read_results(base).metrics


def history(rng, levels, day=0.0):
    runs = [noisy(rng, level, metrics=5, day=day) for level in levels]
    for i, each in enumerate(runs):
        each.label = str(i)
    return compare(runs[:-1], runs[-1], Rules())


@pytest.mark.parametrize("flat", [1, 10])
def test_ten_steps_of_one_percent_are_found_and_dated(flat):
    rng = np.random.default_rng(3)
    rows = [history(rng, [1] * flat + [1.01**i for i in range(1, 11)]).rows[0] for _ in range(100)]
    assert sum(row.verdict == "slower" for row in rows) >= 95
    assert np.median([abs(int(row.began) - flat) for row in rows if row.began]) <= 1


@pytest.mark.parametrize(
    ("levels", "began"),
    [
        ([1] * 12 + [1.15], "12"),
        ([1] * 6 + [1.15] * 6, "6"),
        ([1.5] * 6 + [1] * 8 + [1.15], "14"),
        ([1.5] * 6 + [1] * 2 + [1.15], "8"),
        ([1] * 8 + [1.2] * 10 + [1], None),
        ([1.44] * 10 + [1.2] * 10 + [1] * 10 + [1.15], "30"),
        ([4] * 4 + [2] * 4 + [1] * 4 + [1.3], "12"),
        ([2] * 10 + [1, 2], "11"),
        ([1] * 4 + [3] + [1] * 3 + [2], "8"),
        ([1] * 4 + [1.5] * 3 + [1] * 4 + [1.5], "11"),
        ([0.8] + [1] * 10, None),
    ],
)
def test_a_step_in_a_history_is_dated_unless_it_has_been_repaired(levels, began):
    comparison = history(np.random.default_rng(4), levels)
    assert (comparison.rows[0].began if comparison.failed else None) == began


@pytest.mark.parametrize("length", [2, 4, 5, 6, 10])
def test_a_history_of_any_length_shows_a_tenth_slower(length):
    rng = np.random.default_rng(length)
    assert sum(history(rng, [1] * length + [1.1]).rows[0].verdict == "slower" for _ in range(200)) >= 190


@pytest.mark.parametrize("length", [8, 20])
def test_a_machine_that_differs_from_day_to_day_raises_no_alarm(length):
    rng = np.random.default_rng(length)
    assert sum(history(rng, [1] * length, day=0.05).failed for _ in range(200)) <= 2


@pytest.mark.parametrize(("levels", "verdict"), [([1, 1, 1, 1.15], "slower"), ([1, 1.2, 0.9, 1.2], "inconclusive")])
def test_a_short_history_counts_as_one_result_only_if_it_agrees_with_itself(levels, verdict):
    assert history(np.random.default_rng(5), levels).rows[0].verdict == verdict


@pytest.mark.parametrize("dated", [False, True])
def test_a_folder_is_read_in_order_without_the_head_or_other_workloads(tmp_path, capsys, dated):
    for i in range(16):
        name, time = (f"{i * 7 % 16:x}", f"2026-01-{i + 1:02}") if dated else (f"run-{i}", "unknown")
        write_results(
            head := tmp_path / f"{name}.json", results(timing(1.01 ** max(i - 5, 0)), time=time, commit=f"c{i}")
        )
    write_results(tmp_path / "other.json", results(timing(), workload={"n": 2}, time="2026-01-01"))
    assert run(["compare", str(tmp_path), str(head)]) == 1
    out = capsys.readouterr().out
    assert "it began at" in out and "(c6)" in out and "1 of 16 results were left out" in out


# A repository whose `tritium bench` reports the speed that is committed with it.
FAKE_BENCH = """
import json, os, sys
from pathlib import Path
level = (Path(__file__).parents[2] / "level").read_text()
with open(os.environ["TURNS"], "a") as log:
    print(level, file=log)
metric = {"name": "time", "unit": "s", "better": "lower", "exact": sys.argv[2] == "counters", "samples": [float(level)]}
document = {"format": 1, "suite": sys.argv[2], "metrics": [metric]}
Path(sys.argv[-1].partition("=")[2]).write_text(json.dumps(document))
"""


def git(*arguments):
    identity = "-c", "user.name=test", "-c", "user.email=test@localhost"
    return subprocess.run(["git", *identity, *arguments], capture_output=True, text=True, check=True).stdout


@pytest.fixture
def repository(tmp_path, monkeypatch):
    (package := tmp_path / "repository" / "src" / "tritium").mkdir(parents=True)
    monkeypatch.chdir(package.parents[1])
    monkeypatch.setenv("TURNS", str(tmp_path / "turns"))
    (package / "__init__.py").touch()
    (package / "__main__.py").write_text(FAKE_BENCH)
    git("init")
    git("add", ".")
    for i, level in enumerate(["1", "1.01", "broken", "1.02", "1.3", "1.31"]):
        Path("level").write_text(level)
        git("add", "level")
        git("commit", "-m", f"commit {i}")
        git("tag", f"v{i}")
    return tmp_path


def test_revisions_take_turns_and_leave_the_checkout_alone(repository, capsys):
    def state():
        return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file() and path.suffix != ".pyc"}

    Path("level").write_text("2")
    untouched = state()
    assert run(["compare", "v0", "v1", "--suite", "engine", "--repeats", "3"]) == 0
    assert (repository / "turns").read_text().split() == ["1", "1.01", "1.01", "1", "1", "1.01"]
    assert run(["compare", "v0", "HEAD", "--suite", "engine", "--repeats", "3"]) == 1
    assert run(["compare", "HEAD", "HEAD"]) == 0 and run(["compare", "HEAD", "."]) == 1
    assert state() == untouched
    assert [run(["compare", *pair]) for pair in (["v0", "v2"], ["v2", "v0"], ["v0", "nowhere"])] == [125, 2, 2]
    assert "'nowhere' is neither" in capsys.readouterr().err


def test_git_bisect_finds_the_commit_and_skips_a_broken_one(repository):
    git("bisect", "start", "v5", "v0")
    source = os.pathsep.join(sys.path)
    command = f"import sys; sys.path[:0] = {source.split(os.pathsep)!r}; from tritium.cli.main import main; main()"
    git("bisect", "run", sys.executable, "-c", command, "compare", "v0", "HEAD", "--suite=engine", "--repeats=2")
    assert git("describe", "--tags", "refs/bisect/bad").strip() == "v4"


@pytest.mark.slow
def test_a_plugins_regression_is_found_between_two_revisions_of_a_users_repository(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    git("init")
    slow = "from tritium.models.layers.mlp import GatedMLP\nGatedMLP.forward = lambda mlp, x, _: x * x.sum().item()\n"
    for text in ("", slow):
        Path("mine.py").write_text(text)
        git("add", ".")
        git("commit", "-m", "change")
    assert run(["compare", "HEAD~", "HEAD", "--model", "tiny", "--plugin", "mine.py", "--filter", "step.*"]) == 1
    assert "item in <lambda> (mine.py): 0 -> 2" in capsys.readouterr().out
