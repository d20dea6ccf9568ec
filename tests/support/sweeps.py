"""A pytest plugin that runs a seeded sample of each test marked `sweep(sample=N)`, or with `--all` every case.

Tests that name the same `group` share one sample.
"""

import hashlib
from collections import defaultdict


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="Run every case of the tests marked `sweep`.")
    parser.addoption("--sweep-seed", default="0", help="Chooses the sample of each sweep.")


def sample_of(cases, size, seed):
    """Return `size` of the cases. Each is ranked by a hash of its own, so a new case displaces at most one other."""
    return sorted(cases, key=lambda case: hashlib.sha256(f"{seed} {case.name}".encode()).digest())[:size]


def pytest_collection_modifyitems(config, items):
    if config.getoption("--all"):
        return
    sweeps = defaultdict(list)
    for item in items:
        if marker := item.get_closest_marker("sweep"):
            is_slow = item.get_closest_marker("slow") is not None
            sweeps[marker.kwargs.get("group", item.function), is_slow, marker.kwargs["sample"]].append(item)
    left_out = set()
    for (_, _, size), cases in sweeps.items():
        left_out |= set(cases) - set(sample_of(cases, size, config.getoption("--sweep-seed")))
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


def pytest_report_header(config):
    return "sweeps: all cases" if config.getoption("--all") else f"sweeps: seed {config.getoption('--sweep-seed')}"
