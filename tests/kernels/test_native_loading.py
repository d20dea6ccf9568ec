"""The native kernels where folders are mounted noexec."""

import ctypes
import os
import shutil
from pathlib import Path

import pytest
import torch

from tritium.kernels.native import library


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """Return an empty cache folder, with a compiler that copies the library that is already built."""
    built = library.library(torch.float32)
    if isinstance(built, str):
        pytest.skip(built)
    name = Path(built.loaded._name).name
    prebuilt = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "tritium", name)
    if not prebuilt.exists():
        pytest.skip("the kernels' cache cannot be written")
    monkeypatch.setattr(library.subprocess, "run", lambda command, **_: shutil.copy(prebuilt, command[-1]))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path


def mount_noexec(monkeypatch, folder):
    """Make the loader fail under the folder, with the words that glibc uses."""
    load = ctypes.CDLL

    def load_elsewhere(path):
        if Path(path).is_relative_to(folder):
            raise OSError(f"{path}: failed to map segment from shared object")
        return load(path)

    monkeypatch.setattr(ctypes, "CDLL", load_elsewhere)


def test_the_kernels_run_and_are_built_once_with_a_noexec_cache(cache, monkeypatch):
    mount_noexec(monkeypatch, cache)
    assert isinstance(library.library.__wrapped__(torch.float32), library.Library)
    monkeypatch.setattr(library.subprocess, "run", lambda *_, **__: pytest.fail("it was built again"))
    assert isinstance(library.library.__wrapped__(torch.float32), library.Library)


def test_the_message_blames_noexec_and_not_the_compiler(cache, monkeypatch):
    mount_noexec(monkeypatch, Path("/"))
    reason = library.library.__wrapped__(torch.float32)
    assert "noexec" in reason
    assert str(cache) in reason
    assert "compiler" not in reason
