"""Benchmarks two git revisions in turns, from copies, so that the checkout and its repository stay as they are."""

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


class BrokenHead(Exception):
    """The base can be benchmarked and the head cannot."""


class _Side(NamedTuple):
    name: str
    commit: str | None
    root: Path


def commit_of(revision: str) -> str | None:
    """None if it names no commit, or this folder is in no repository."""
    found = _git("rev-parse", "--verify", "--quiet", "--end-of-options", f"{revision}^{{commit}}")
    return found.stdout.strip() if found.returncode == 0 else None


def run_revisions(
    names: tuple[str, str],
    suite: str,
    rounds: int,
    workloads: Sequence[str],
    pattern: str,
    options: dict[str, Any],
    log: Callable[[str], None],
) -> list[Results]:
    """Each side's results, with one sample for each round. Every run is a fresh process."""
    checkout = Path(_git("rev-parse", "--show-toplevel").stdout.strip())
    arguments = ["bench", suite, f"--filter={pattern}", *(f"--workload={_anchored(each)}" for each in workloads)]
    arguments += ["--repeats=1", "--peer=none"]
    runs: list[list[Results]] = [[], []]
    with tempfile.TemporaryDirectory(prefix="tritium-compare-") as scratch:
        sides = [_copy(name, checkout, Path(scratch, role)) for name, role in zip(names, ("base", "head"), strict=True)]
        for turn in range(rounds):
            for i in (0, 1) if turn % 2 == 0 else (1, 0):  # so that a steady drift falls on both alike
                log(f"round {turn + 1} of {rounds}: {sides[i].name}")
                outcome = _bench(sides[i], checkout, arguments, options, Path(scratch))
                if isinstance(outcome, str):
                    raise (BrokenHead if i else InputError)(f"cannot benchmark {sides[i].name}: {outcome}")
                runs[i].append(outcome)
    return [
        replace(
            own[0], metrics=merged([run.metrics for run in own]), commit=side.commit, label=side.name,
            options=own[0].options | options,
        )
        for own, side in zip(runs, sides, strict=True)
    ]  # fmt: skip


def _git(*arguments: str, **settings: Any) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(["git", *arguments], capture_output=True, text=True, errors="replace", **settings)
    except FileNotFoundError:
        raise InputError("what is not a file is taken for a git revision, and git is not installed") from None


def _copy(name: str, checkout: Path, root: Path) -> _Side:
    if name == WORKING_TREE:
        return _Side("the working tree", None, checkout)
    commit, own_index = str(commit_of(name)), os.environ | {"GIT_INDEX_FILE": f"{root}.index"}
    for command in (("read-tree", commit), ("checkout-index", "--all", f"--prefix={root}/")):
        if (done := _git(*command, cwd=checkout, env=own_index)).returncode:
            raise InputError(f"git cannot copy {name}: {done.stderr}")
    root.mkdir(exist_ok=True)
    return _Side(name, commit, root)


def _anchored(name: str) -> str:
    """Both sides get the same model and workload files, wherever they run."""
    return str(Path(name).resolve()) if Path(name).exists() else name


def _bench(side: _Side, checkout: Path, arguments: list[str], options: dict[str, Any], scratch: Path) -> Results | str:
    """The results, or why there are none."""

    def own(name: str) -> list[str]:
        """Plugins and tables are under test: if git tracks them, a revision gets its own, or none if it had none."""
        path = Path(name).resolve()
        if not path.is_relative_to(checkout) or not _git("ls-files", "--", name).stdout:
            return [str(path)]
        path = side.root / path.relative_to(checkout)
        return [str(path)] if path.exists() else []

    given = dict(options)
    if Path(given.get("model_path", ""), "config.json").exists() and "model_path" in given:
        given["model_path"] = _anchored(given["model_path"])
    if "plugins" in given:
        given["plugins"] = [
            path for each in given["plugins"] for path in (own(each) if each.endswith(".py") else [each])
        ]
    if "tuning_dir" in given:
        given["tuning_dir"] = next(iter(own(given["tuning_dir"])), None)
    config, output = scratch / "options.yaml", scratch / "results.json"
    config.write_text(yaml.safe_dump(given))
    output.unlink(missing_ok=True)
    search = [str(side.root / "src"), str(side.root), *filter(None, [os.environ.get("PYTHONPATH")])]
    done = subprocess.run(
        [sys.executable, "-m", "tritium", *arguments, f"--config={config}", f"--output={output}"],
        cwd=scratch,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(search)},
        capture_output=True,
        text=True,
        errors="replace",
    )
    if output.exists():  # also when requests failed, which is then a metric
        return read_results(output)
    lines = done.stderr.replace(f"{side.root}/", "").strip().splitlines() or ["it was killed"]
    places = [line.strip() for line in lines if line.startswith('  File "') and not line.startswith('  File "/')]
    return lines[-1].removeprefix("error: ") + (f" ({places[-1]})" if places else "")
