"""Stored pages reveal their prompts, so only their owner may read them."""

import os
import shutil
import stat
from pathlib import Path

import pytest

from tritium.batch.cache.tiers.storage import FileStorage

SAMPLE_PAGES = Path(__file__).with_name("format-1") / "pages"


@pytest.fixture(autouse=True)
def open_umask():
    previous = os.umask(0)
    yield
    os.umask(previous)


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_every_file_and_folder_of_a_store_is_private(tmp_path):
    FileStorage(tmp_path / "cache" / "kv", 1 << 20).set(["ab" * 32], [b"page"], used_at=1)
    created = list(tmp_path.rglob("*"))
    assert any(path.suffix == ".kv" for path in created)
    for path in created:
        assert mode(path) == (0o700 if path.is_dir() else 0o600), path


def test_an_open_store_is_closed_and_still_read_and_other_folders_are_left_alone(tmp_path):
    store = shutil.copytree(SAMPLE_PAGES, tmp_path / "kv")
    unrelated = store / "db"
    unrelated.mkdir()
    for folder in (store, *store.glob("??")):
        folder.chmod(0o755)
    pages = sorted(store.glob("*/*.kv"))

    storage = FileStorage(store, 1 << 20)

    assert storage.get([page.stem for page in pages]) == [page.read_bytes() for page in pages]
    assert {mode(page.parent) for page in pages} == {0o700}
    assert mode(store) == mode(unrelated) == 0o755
