"""Benchmark result files."""

import json
import os
import platform
import subprocess
from collections.abc import Mapping, Sequence
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch

import tritium
from tritium.files import write_whole
from tritium.kernels.tuning import device_name

FORMAT = 1


class Metric(NamedTuple):
    name: str
    unit: str
    better: Literal["lower", "higher"]
    samples: Sequence[float]
    exact: bool = False


def write_results(
    path: Path,
    suite: str,
    device: torch.device,
    options: Mapping[str, Any],
    workload: Mapping[str, Any],
    metrics: Sequence[Metric],
) -> None:
    document = {
        "format": FORMAT,
        "suite": suite,
        "commit": _commit(),
        "environment": {"device": device_name(device), "cpus": os.cpu_count(), **library_versions()},
        "options": options,
        "workload": workload,
        "metrics": [metric._asdict() for metric in metrics],
    }
    write_whole(path, json.dumps(document, indent=1) + "\n")


def library_versions() -> dict[str, str]:
    versions = {"python": platform.python_version(), "tritium": tritium.__version__}
    for name in ("torch", "triton", "transformers", "flashinfer-python"):
        try:
            versions[name] = version(name)
        except PackageNotFoundError:
            continue
    return versions


def _commit() -> str | None:
    """The commit of tritium's own checkout, if it runs from one."""
    root = Path(tritium.__file__).parents[2]
    if not (root / ".git").exists():
        return None
    described = subprocess.run(
        ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"],
        cwd=root,
        capture_output=True,
        text=True,
    )
    return described.stdout.strip() or None
