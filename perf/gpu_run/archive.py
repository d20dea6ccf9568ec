"""The two files that a GPU run leaves in its output folder: an archive of everything, and its summary."""

import io
import json
import shutil
import tarfile
from dataclasses import asdict
from pathlib import Path

from tritium.errors import InputError
from tritium.files import write_whole
from tritium.perf.gpu_run.part import Record

ARCHIVE_NAME = "gpu-results.tar.gz"
SUMMARY_NAME = "summary.md"
_RECORDS_NAME = "summary.json"
_TOP_FOLDER = "gpu-results"


class Archive:
    """A folder for each part and a record of it, starting from those of earlier runs into the same output."""

    def __init__(self, output: Path, scratch: Path) -> None:
        self.output = output
        self.path = output / ARCHIVE_NAME
        self.root = scratch / _TOP_FOLDER
        self.records: dict[str, Record] = {}
        self.root.mkdir()
        if self.path.exists():
            self._unpack()

    def empty_folder(self, part_name: str) -> Path:
        """Return the part's folder, without what an earlier run of the part left there."""
        folder = self.root / part_name
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        return folder

    def save(self) -> None:
        """Rewrite both files. Each is replaced whole, so a run that is killed leaves the previous ones."""
        records = {name: asdict(record) for name, record in self.records.items()}
        summary = self.summary()
        (self.root / _RECORDS_NAME).write_text(json.dumps(records, indent=1) + "\n")
        (self.root / SUMMARY_NAME).write_text(summary, encoding="utf-8")
        draft = self.output / f".{ARCHIVE_NAME}"
        with tarfile.open(draft, "w:gz", compresslevel=1) as archive:
            for path in sorted(self.root.rglob("*")):
                _add_file(archive, path, path.relative_to(self.root.parent))
        draft.replace(self.path)
        write_whole(self.output / SUMMARY_NAME, summary)

    def summary(self) -> str:
        """Return a table of the parts in Markdown, and then each part's headline figures."""
        lines = ["# GPU run", "", "| Part | Status | Seconds | Limit |", "| --- | --- | --- | --- |"]
        for name, record in self.records.items():
            status = f"{record.status}: {record.reason}" if record.reason else record.status
            status = status.replace("|", "/")
            lines.append(f"| {name} | {status} | {record.seconds:.0f} | {record.limit_seconds:.0f} |")
        for name, record in self.records.items():
            if record.headlines:
                lines += ["", f"## {name}", "", f"{record.started}; {record.machine}", ""]
                lines += [f"- {headline}" for headline in record.headlines]
        return "\n".join(lines) + "\n"

    def _unpack(self) -> None:
        """Extract an earlier call's archive and read its records, so that this call can add to them."""
        try:
            with tarfile.open(self.path) as archive:
                for member in archive:
                    path = (self.root.parent / member.name).resolve()
                    content = archive.extractfile(member) if member.isfile() else None
                    if content and path.is_relative_to(self.root.resolve()):
                        path.parent.mkdir(parents=True, exist_ok=True)
                        path.write_bytes(content.read())
            records = json.loads((self.root / _RECORDS_NAME).read_text())
            self.records = {name: Record(**fields) for name, fields in records.items()}
        except (tarfile.TarError, EOFError, OSError, ValueError, TypeError) as error:
            raise InputError(f"cannot add to {self.path}: {error}; move it away or use another folder") from None
        for record in self.records.values():
            if record.status == "running":  # its run was killed
                record.status = "interrupted"


def _add_file(archive: tarfile.TarFile, path: Path, name: Path) -> None:
    """Add a file as it is now, though the part that is running may be writing or renaming it."""
    try:
        content = path.read_bytes()
        modified = path.stat().st_mtime
    except (FileNotFoundError, IsADirectoryError):
        return
    member = tarfile.TarInfo(str(name))
    member.size = len(content)
    member.mtime = int(modified)
    archive.addfile(member, io.BytesIO(content))
