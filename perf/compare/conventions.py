"""How the exact metrics of tritium's own suites are judged.

These rules go by a metric's name and are not stored with it, so they also hold for the files of earlier releases.
"""

from fnmatch import fnmatchcase
from typing import NamedTuple


class Convention(NamedTuple):
    """The leeway of an exact metric. By default it has none, and any change is a verdict."""

    percent: float = 0.0  # a change of at most this much counts as none
    units: float = 0.0  # and so does a change of at most this many of the metric's units
    rise_is_information: bool = False  # a rise is reported, but as neither slower nor faster
    fall_is_information: bool = False
    harmless_up_to: float | None = None  # a rise that ends at or below this value is information too

    @property
    def is_information(self) -> bool:
        """Whether the metric never gets a verdict."""
        return self.rise_is_information and self.fall_is_information


_INFORMATION = Convention(rise_is_information=True, fall_is_information=True)

# By suite and glob. The first glob that matches counts.
_CONVENTIONS = {
    "counters": {
        # Extracting a helper costs one call. A loop over requests costs hundreds.
        "host.*python_calls*": Convention(percent=5, units=1),
        "host.*": Convention(percent=5),
        # A kernel with one pipeline stage or tiny tiles uses less of these, and is much slower.
        "sm_*.registers": _INFORMATION,
        "sm_*.shared_bytes": _INFORMATION,
        # A small spill is a cost in the predicted time. The limit is `MAX_SPILLED_BYTES`, whose module needs torch.
        "sm_*.spilled_bytes": Convention(fall_is_information=True, harmless_up_to=512),
    },
    "predicted": {
        "*.predicted_us": Convention(percent=2),
        # The ratios follow from the times, which have the verdicts.
        "*.vs_*": _INFORMATION._replace(percent=2),
    },
}


def convention_for(suite: str, metric_name: str) -> Convention:
    """Return how an exact metric of a suite is judged."""
    for glob, convention in _CONVENTIONS.get(suite, {}).items():
        if fnmatchcase(metric_name, glob):
            return convention
    return Convention()
