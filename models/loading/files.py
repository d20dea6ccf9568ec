"""A model's files, in a folder or on the Hugging Face hub, and the errors for files that cannot be read."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from transformers.utils import cached_file

from tritium.errors import InputError

SINGLE_FILE = "model.safetensors"
INDEX = "model.safetensors.index.json"
_MAX_NAMES_SHOWN = 5


class Unreadable(InputError):
    """Raised when a file is absent or damaged, as opposed to a model that is not supported."""


@contextmanager
def reading(what: object) -> Iterator[None]:
    """Turn any error of a library that reads a file into one line that names the file."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise Unreadable(f"cannot read {what}: {str(error)[:400] or type(error).__name__}") from error


def list_names(names: Iterable[str]) -> str:
    """Return the first few names in alphabetical order, and how many more there are, for a message."""
    ordered = sorted(names)
    shown = ", ".join(ordered[:_MAX_NAMES_SHOWN])
    num_hidden = len(ordered) - _MAX_NAMES_SHOWN
    return f"{shown} and {num_hidden} more" if num_hidden > 0 else shown


class FileVersion(NamedTuple):
    """The metadata that changes when a file is written or replaced."""

    inode: int
    size: int
    modified_ns: int

    @staticmethod
    def of(path: Path) -> "FileVersion":
        with reading(path):
            stat = path.stat()
        return FileVersion(stat.st_ino, stat.st_size, stat.st_mtime_ns)


class ModelFiles:
    """The files of one model. Those on the hub are downloaded when they are first asked for."""

    def __init__(self, model_path: str, revision: str | None, first_file: str = "config.json") -> None:
        """`first_file` is one that a repository on the hub must have."""
        self.name = model_path
        self._first_versions: dict[Path, FileVersion] = {}
        folder = Path(model_path).expanduser()
        self.is_local = folder.is_dir()
        # For the hub, the cache's folder is named after the commit, so that every file comes from the same one.
        self.folder = folder if self.is_local else self._find_on_hub(revision, first_file)
        # Other methods only look whether these two exist.
        self.path("generation_config.json")
        self.path(INDEX)

    def source(self) -> tuple[Any, str | None]:
        """Return the name and the revision under which transformers finds these very files."""
        return (self.folder, None) if self.is_local else (self.name, self.folder.name)

    def path(self, name: str) -> Path:
        """Return where a file is, after any download. It need not exist; the hub's cache remembers that too."""
        if not self.is_local:
            with reading(f"{name} of {self.name} from the Hugging Face hub"):
                cached_file(self.name, name, revision=self.folder.name, _raise_exceptions_for_missing_entries=False)
        return self.folder / name

    def watch(self, path: Path) -> Path:
        """Return `path`, and remember the version that the file has the first time, for `require_unchanged`."""
        self._first_versions.setdefault(path, FileVersion.of(path))
        return path

    def require_unchanged(self) -> None:
        """Raise if a watched file has been written or replaced, since what was read may then mix two models."""
        for path, version in self._first_versions.items():
            if FileVersion.of(path) != version:
                raise InputError(f"the files of {self.name} changed while they were read: {path.name}")

    def json_object(self, name: str) -> dict[str, Any]:
        """Return the contents of a JSON file that is in the folder already, and must hold an object."""
        with reading(self.folder / name):
            return dict(json.loads((self.folder / name).read_bytes()))

    def optional_json(self, name: str) -> Any:
        """Return the contents of a JSON file, or None if the model has no such file."""
        path = self.path(name)
        with reading(path):
            return json.loads(path.read_bytes()) if path.exists() else None

    def weight_map(self) -> dict[str, str] | None:
        """Return the file of each tensor according to the usual index, or None if the weights are in one file.

        Saving a model in one file can leave an earlier index behind, so that file comes first, as in transformers. The
        index still counts if it lists that file among shards that all exist.
        """
        if not (self.folder / INDEX).exists():
            return None
        if not (self.folder / SINGLE_FILE).exists():
            return self.read_index(INDEX)
        try:
            weight_map = self.read_index(INDEX)
        except Unreadable:
            return None
        shards = set(weight_map.values())
        is_current = SINGLE_FILE in shards and all(self.path(shard).exists() for shard in shards)
        return weight_map if is_current else None

    def read_index(self, name: str) -> dict[str, str]:
        """Return the file of each tensor according to a safetensors index."""
        with reading(self.path(name)):
            weight_map = dict(self.json_object(name)["weight_map"])
            if not all(isinstance(shard, str) for shard in weight_map.values()):
                raise ValueError("its weight_map must give the names of files")
            return weight_map

    def _find_on_hub(self, revision: str | None, first_file: str) -> Path:
        """Download a first file, and return its folder in the hub's cache."""
        try:
            return Path(cached_file(self.name, first_file, revision=revision) or "").parent
        except (OSError, ValueError) as error:
            cause: BaseException = error
            while cause.__cause__ is not None:
                cause = cause.__cause__
            raise Unreadable(
                f"model {self.name!r} is not a folder, and the Hugging Face hub did not give it: {str(cause)[:160]}"
            ) from error
