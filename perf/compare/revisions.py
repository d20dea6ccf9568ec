"""Benchmarks two git revisions in alternating rounds. It runs copies, and only reads the checkout and repository."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from tritium.errors import InputError
from tritium.perf.results import Results, merged, read_results

WORKING_TREE = "."
_BASE = 0
_HEAD = 1


class BrokenHead(Exception):
    """The base can be benchmarked and the head cannot."""


class _Revision(NamedTuple):
    """One side of the comparison."""

    name: str
    commit: str | None  # None for the working tree
    root: Path  # the folder with its files


def commit_of(revision: str) -> str | None:
    """Return the commit that a revision names. Return None if there is none, or this folder is in no repository."""
    process = _git("rev-parse", "--verify", "--quiet", "--end-of-options", f"{revision}^{{commit}}")
    return process.stdout.strip() if process.returncode == 0 else None


def run_revisions(
    names: tuple[str, str],
    suite: str,
    rounds: int,
    workloads: Sequence[str],
    globs: Sequence[str],
    options: dict[str, Any],
    log: Callable[[str], None],
) -> list[Results]:
    """Return the results of the base and of the head, with one sample for each round. Every run is a fresh process."""
    checkout = Path(_git("rev-parse", "--show-toplevel").stdout.strip())
    workload_flags = [f"--workload={_absolute_if_exists(workload)}" for workload in workloads]
    filter_flags = [f"--filter={glob}" for glob in globs]
    arguments = ["bench", suite, *filter_flags, *workload_flags, "--repeats=1", "--peer=none"]
    runs: list[list[Results]] = [[], []]
    with tempfile.TemporaryDirectory(prefix="tritium-compare-") as scratch:
        revisions = [
            _copy_revision(names[_BASE], checkout, Path(scratch, "base")),
            _copy_revision(names[_HEAD], checkout, Path(scratch, "head")),
        ]
        order = [_BASE, _HEAD]
        for round_number in range(1, rounds + 1):
            for side in order:
                revision = revisions[side]
                log(f"round {round_number} of {rounds}: {revision.name}")
                side_options = _options_for(revision, checkout, options)
                outcome = _run_bench(revision, arguments, side_options, Path(scratch))
                if isinstance(outcome, str):
                    error_type = BrokenHead if side == _HEAD else InputError
                    raise error_type(f"cannot benchmark {revision.name}: {outcome}")
                runs[side].append(outcome)
            order.reverse()  # so that a steady drift of the machine falls on both sides alike
    return [_merge_rounds(revisions[side], runs[side], options) for side in (_BASE, _HEAD)]


def _merge_rounds(revision: _Revision, runs: list[Results], options: dict[str, Any]) -> Results:
    """Return one revision's results, with the options as the user gave them and not with paths into its copy."""
    return replace(
        runs[0],
        metrics=merged([run.metrics for run in runs]),
        commit=revision.commit,
        label=revision.name,
        options=runs[0].options | options,
    )


def _git(*arguments: str, **settings: Any) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(["git", *arguments], capture_output=True, text=True, errors="replace", **settings)
    except FileNotFoundError:
        raise InputError("what is not a file is taken for a git revision, and git is not installed") from None


def _copy_revision(name: str, checkout: Path, root: Path) -> _Revision:
    """Write a revision's files to `root`, through a separate git index. The working tree is used in place."""
    if name == WORKING_TREE:
        return _Revision("the working tree", None, checkout)
    commit = str(commit_of(name))
    environment = os.environ | {"GIT_INDEX_FILE": f"{root}.index"}
    for command in (("read-tree", commit), ("checkout-index", "--all", f"--prefix={root}/")):
        process = _git(*command, cwd=checkout, env=environment)
        if process.returncode:
            raise InputError(f"git cannot copy {name}: {process.stderr}")
    root.mkdir(exist_ok=True)
    return _Revision(name, commit, root)


def _absolute_if_exists(name: str) -> str:
    """Make a path absolute, so that both sides get the same model and workload files wherever they run."""
    return str(Path(name).resolve()) if Path(name).exists() else name


def _options_for(revision: _Revision, checkout: Path, options: dict[str, Any]) -> dict[str, Any]:
    """Return the engine options with the paths that this revision should use."""
    options = dict(options)
    if "model_path" in options and Path(options["model_path"], "config.json").exists():
        options["model_path"] = _absolute_if_exists(options["model_path"])
    if "plugins" in options:
        plugins = []
        for plugin in options["plugins"]:
            if not plugin.endswith(".py"):
                plugins.append(plugin)  # a module's name
            elif path := _path_in_revision(revision, checkout, plugin):
                plugins.append(path)
        options["plugins"] = plugins
    if "tuning_dir" in options:
        options["tuning_dir"] = _path_in_revision(revision, checkout, options["tuning_dir"])
    return options


def _path_in_revision(revision: _Revision, checkout: Path, name: str) -> str | None:
    """Return the path of a plugin or a tuning folder for this revision.

    These are under test. So if git tracks one, each revision gets its own version, or None if it had none.
    """
    path = Path(name).resolve()
    is_tracked = path.is_relative_to(checkout) and _git("ls-files", "--", name).stdout
    if not is_tracked:
        return str(path)
    path = revision.root / path.relative_to(checkout)
    return str(path) if path.exists() else None


def _run_bench(revision: _Revision, arguments: list[str], options: dict[str, Any], scratch: Path) -> Results | str:
    """Run the revision's own `tritium bench`. Return its results, or the reason why there are none."""
    config_path = scratch / "options.yaml"
    config_path.write_text(yaml.safe_dump(options))
    output_path = scratch / "results.json"
    output_path.unlink(missing_ok=True)
    python_path = [str(revision.root / "src"), str(revision.root)]
    if inherited_path := os.environ.get("PYTHONPATH"):
        python_path.append(inherited_path)
    process = subprocess.run(
        [sys.executable, "-m", "tritium", *arguments, f"--config={config_path}", f"--output={output_path}"],
        cwd=scratch,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(python_path)},
        capture_output=True,
        text=True,
        errors="replace",
    )
    if output_path.exists():  # whatever the exit status: failed requests are a metric
        return read_results(output_path)
    return _failure_reason(process.stderr, revision.root)


def _failure_reason(stderr: str, root: Path) -> str:
    """Return the last line of the output, with the last frame of its traceback that is in the revision's own code."""
    lines = stderr.replace(f"{root}/", "").strip().splitlines() or ["it was killed"]
    reason = lines[-1].removeprefix("error: ")
    # With the root removed, only the revision's files have relative paths.
    frames = [line.strip() for line in lines if line.startswith('  File "') and not line.startswith('  File "/')]
    return f"{reason} ({frames[-1]})" if frames else reason
