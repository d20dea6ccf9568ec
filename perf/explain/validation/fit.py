"""Fits the chip's constants to measured rows, each within the range that the hardware makes plausible."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.optimize import least_squares

from tritium.compiler.prediction.chip import FITTED, Chip
from tritium.perf.explain.validation.rows import Overheads, Row, predict_us
from tritium.perf.explain.validation.split import CUBLAS

RANGES = {
    "dram_bytes_per_us": (2.8e6, 3.35e6),
    "partial_line_cost": (0.1, 1),
    "l2_bytes_per_us": (4e6, 14e6),
    "l2_capacity_bytes": (15e6, 52e6),
    "port_bytes_per_clock": (32, 75),
    "dram_latency_clocks": (450, 1200),
    "l2_latency_clocks": (200, 550),
    "wgmma_efficiency": (0.8, 1),  # at least what cuBLAS attains with the same instructions
    "mma_efficiency": (0.5, 0.75),
    "issue_efficiency": (0.7, 1.13),  # the clock rises by up to 13% under a light load
    "chain_factor": (0.7, 1.8),
    "wgmma_latency_clocks": (20, 200),
    "barrier_clocks": (5, 60),
    "program_clocks": (100, 1500),
    "launch_us": (0.7, 3),
    "sharpness": (2, 12),
    "library_launch_us": (1, 6),
    "library_bytes_per_us": (2.5e6, 3.35e6),
    "library_flops_per_us": (600e6, 989e6),
    "library_sharpness": (1.2, 8),
    "replay_us": (0.3, 6),
    "routing_us": (0.3, 5),
}
LIBRARY_CONSTANTS = tuple(name for name in RANGES if name.startswith("library_"))
_OVERHEADS = tuple(vars(Overheads()))
_OUTLIER_ERROR = 0.1  # a row with a larger error pulls no harder
_PULL_TO_MIDDLE = 0.1  # a constant at the end of its range costs as much as one row with this error


@dataclass(frozen=True)
class Constants:
    """All that a row's prediction depends on besides its facts."""

    chip: Chip
    overheads: Overheads

    def __getitem__(self, name: str) -> float:
        return float(getattr(self.overheads if name in _OVERHEADS else self.chip, name))

    def with_values(self, values: dict[str, Any]) -> "Constants":
        """Return a copy with some constants changed, by name."""
        overheads = {name: value for name, value in values.items() if name in _OVERHEADS}
        chip = {name: value for name, value in values.items() if name not in _OVERHEADS}
        return Constants(replace(self.chip, **chip), replace(self.overheads, **overheads))

    def predict_us(self, row: Row) -> float:
        return predict_us(row, self.chip, self.overheads)


def fit_all(rows: list[Row], start: Constants) -> Constants:
    """Fit the chip and the overheads to the Triton rows, and the library's roofline to cuBLAS's."""
    library_rows = [row for row in rows if row.case.source == CUBLAS]
    triton_rows = [row for row in rows if row.case.source != CUBLAS]
    # Each fit uses a constant of the other: the small kernels' bandwidth, and the cost of a replay.
    constants = fit_constants(LIBRARY_CONSTANTS, library_rows, start)
    constants = fit_constants((*FITTED, *_OVERHEADS), triton_rows, constants)
    return fit_constants(LIBRARY_CONSTANTS, library_rows, constants)


def fit_constants(names: tuple[str, ...], rows: list[Row], start: Constants) -> Constants:
    """Return `start` with the named constants fitted to the rows' relative errors, to three digits.

    A weak pull to the middle of its range settles any constant about which the rows say little.
    """
    low, high = np.log([RANGES[name] for name in names]).T
    measured_us = np.array([row.measured_us for row in rows])

    # A position runs from 1 to 2 over a constant's range, so that the solver's relative steps suit all of them.
    def values_at(positions: Any) -> dict[str, float]:
        values = np.exp(low + (positions - 1) * (high - low))
        return dict(zip(names, values.tolist(), strict=True))

    def residuals(positions: Any) -> Any:
        constants = start.with_values(values_at(positions))
        predicted_us = np.array([constants.predict_us(row) for row in rows])
        return np.concatenate([np.log(predicted_us / measured_us), _PULL_TO_MIDDLE * (2 * positions - 3)])

    first_positions = 1 + (np.log([start[name] for name in names]) - low) / (high - low)
    result = least_squares(
        residuals,
        first_positions.clip(1.02, 1.98),
        bounds=(1, 2),
        loss="soft_l1",
        f_scale=_OUTLIER_ERROR,
        diff_step=0.01,
        ftol=1e-2,
        max_nfev=8,
    )
    return start.with_values({name: float(f"{value:.3g}") for name, value in values_at(result.x).items()})
