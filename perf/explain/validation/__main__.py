"""The command: `python -m tritium.perf.explain.validation --help`."""

import argparse
import sys
from pathlib import Path

from tritium.compiler.prediction.chip import FITTED, H100
from tritium.perf.explain.validation import report, split
from tritium.perf.explain.validation.fit import LIBRARY_CONSTANTS, RANGES, Constants, fit_all
from tritium.perf.explain.validation.measurements import read_measurements
from tritium.perf.explain.validation.regions import Peers
from tritium.perf.explain.validation.report import Outcome
from tritium.perf.explain.validation.rows import Overheads, Row, load_row, time_kernels

_PACKAGES = {"aiconfigurator": "aiconfigurator_core-0.12.0", "sglang": "sglang-0.5.14", "vllm": "vllm-0.24.0"}


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    """Return the command's options, or exit if a folder lacks the version that the measurements need."""
    parser = argparse.ArgumentParser(
        prog="python -m tritium.perf.explain.validation",
        description="Compare the time model with NVIDIA's H100 measurements of SGLang's and vLLM's Triton kernels.",
    )
    for option, package in _PACKAGES.items():
        parser.add_argument(f"--{option}", type=Path, required=True, metavar="DIR", help=f"where {package} is unpacked")
    parser.add_argument(
        "--cache", type=Path, metavar="DIR", help="keeps the analyses; empty it when their code changes"
    )
    parser.add_argument("--refit", action="store_true", help="fit the constants, instead of using the committed ones")
    parser.add_argument("--list-rows", action="store_true", help="print each Triton row, worst first")
    outputs = parser.add_mutually_exclusive_group()
    outputs.add_argument("--fit-set-only", action="store_true", help="never look at held-out rows")
    outputs.add_argument("--write", type=Path, metavar="REPOSITORY", help="update its constants, errors and plot")
    arguments = parser.parse_args(argv)
    for option, package in _PACKAGES.items():
        folder = getattr(arguments, option)
        if not (folder / f"{package}.dist-info").is_dir():
            parser.error(f"--{option}: {folder} does not hold {package}")
    if arguments.write and not (arguments.write / "src" / "tritium").is_dir():
        parser.error(f"--write: {arguments.write} is no checkout of tritium")
    return arguments


def main(argv: list[str] | None = None) -> None:
    """Print the errors on the fit set and on the held-out set."""
    arguments = parse_arguments(argv)
    peers = Peers(arguments.sglang, arguments.vllm)

    def load(cases: list[split.Case]) -> list[Row]:
        measured_us = read_measurements(arguments.aiconfigurator, cases)
        for case in cases:
            if case not in measured_us:
                print(f"NVIDIA has no row for {case.label}", file=sys.stderr)
        return [load_row(case, time_us, peers, arguments.cache) for case, time_us in measured_us.items()]

    fit_rows = load(split.fit_cases())
    constants = Constants(H100, Overheads())
    if arguments.refit:
        constants = fit_all(fit_rows, constants)
        for name, (low, high) in RANGES.items():
            print(f"{name} = {constants[name]:g}  (range {low:g} to {high:g})")
    _print_errors("The fit set", fit_rows, constants, arguments.list_rows)
    if arguments.fit_set_only:
        return
    held_out = _print_errors("The held-out set", load(split.held_out_cases()), constants, arguments.list_rows)
    if arguments.write:
        _write_results(arguments.write, constants, held_out)


def _print_errors(title: str, rows: list[Row], constants: Constants, list_rows: bool) -> list[Outcome]:
    outcomes = [Outcome(row, constants.predict_us(row)) for row in rows]
    print(f"\n{title}\n\n{report.error_table(outcomes)}\n")
    if list_rows:
        triton = [outcome for outcome in outcomes if outcome.row.case.source != split.CUBLAS]
        for outcome in sorted(triton, key=lambda outcome: -abs(outcome.error)):
            row = outcome.row
            kernels = ", ".join(f"{timing.us:.1f} {timing.bound}" for timing in time_kernels(row, constants.chip))
            times = f"measured {row.measured_us:.1f}, predicted {outcome.predicted_us:.1f}"
            print(f"{outcome.error:+5.0%} {row.case.label}: {times} ({kernels})")
    return outcomes


def _write_results(repository: Path, constants: Constants, held_out: list[Outcome]) -> None:
    package = repository / "src" / "tritium"
    fields_by_file = {
        package / "compiler" / "prediction" / "chip.py": (*FITTED, *LIBRARY_CONSTANTS),
        package / "perf" / "explain" / "validation" / "rows.py": tuple(vars(constants.overheads)),
    }
    for path, names in fields_by_file.items():
        path.write_text(report.with_defaults(path.read_text(), {name: constants[name] for name in names}))
    (package / "compiler" / "prediction" / "accuracy.json").write_text(report.accuracy_record(held_out))
    report.plot(held_out, repository / "docs" / "prediction-accuracy.png")


if __name__ == "__main__":
    main()
