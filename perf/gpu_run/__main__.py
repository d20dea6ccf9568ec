"""`python -m tritium.perf.gpu_run PART...`, which the Makefile's GPU targets call. It does not import torch."""

import argparse
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from tritium.errors import InputError
from tritium.files import make_folder
from tritium.perf.gpu_run.archive import Archive
from tritium.perf.gpu_run.catalog import BUDGET_SECONDS, Catalog
from tritium.perf.gpu_run.part import Part
from tritium.perf.gpu_run.runner import run_parts
from tritium.perf.results import library_versions


def describe_machine(device: str) -> str:
    """Return the device's name and the versions of the libraries that its figures depend on."""
    name = device
    if device != "cpu":
        query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
        try:
            gpus = subprocess.run(query, capture_output=True, text=True, timeout=10, check=True).stdout
            name = " + ".join(gpus.splitlines())
        except (OSError, subprocess.SubprocessError):
            name = f"{device}, which nvidia-smi does not list"
    versions = [f"{library} {version}" for library, version in library_versions().items()]
    return ", ".join([name, *versions])


def run(parts: Sequence[Part], output: Path, budget_seconds: float, machine: str) -> int:
    """Run the parts into the output folder, print the summary, and return the exit status."""
    for stop in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(stop) is not signal.SIG_IGN:  # under nohup, a hang-up stays ignored
            signal.signal(stop, signal.default_int_handler)
    make_folder(output)
    with tempfile.TemporaryDirectory(prefix="tritium-", ignore_cleanup_errors=True) as scratch:
        archive = Archive(output, Path(scratch))
        try:
            status = 0 if run_parts(parts, archive, budget_seconds, machine) else 1
        except KeyboardInterrupt:
            status = 130
        print(f"\n{archive.summary()}\nEverything is in {archive.path}")
    return status


def main() -> int:
    """Run the parts that the command line names, and return the exit status."""
    parser = argparse.ArgumentParser(description="Test and benchmark on a GPU, in parts with time limits.")
    parser.add_argument("parts", nargs="+", metavar="PART", help="A part, or the group first, all or check.")
    parser.add_argument("--output", type=Path, default=Path("results"), help="The folder for the archive.")
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"], help="cpu only tries the commands.")
    parser.add_argument("--tiny", action="store_true", help="Use the tiny model in place of every other.")
    parser.add_argument("--budget", type=int, default=BUDGET_SECONDS, help="Seconds that the parts may share.")
    arguments = parser.parse_args()
    try:
        parts = Catalog(arguments.device, arguments.tiny).select(arguments.parts)
        machine = describe_machine(arguments.device)
        if arguments.tiny:
            machine += "; every model is replaced by the tiny one"
        return run(parts, arguments.output, arguments.budget, machine)
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main())
