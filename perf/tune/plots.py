"""Plots the search of one key: each candidate's measured and predicted time, in the order in which they were tried."""

import re
from collections.abc import Mapping
from hashlib import sha256
from io import BytesIO
from pathlib import Path
from typing import NamedTuple

from tritium.files import check_replaceable, make_folder
from tritium.perf.tune.cases import Candidate, Case

_PLOT_TITLE = "tritium tune: the search of one key"  # in the file's metadata, by which an earlier plot is recognised
_MAX_NAME_CHARS = 120


class Search(NamedTuple):
    """What was tried for one key, and what won."""

    case: Case
    default: Candidate
    winner: Candidate
    measured_us: Mapping[Candidate, float | None]  # in the order of the trials; None for a failure
    predicted_us: Mapping[Candidate, float]


def plot_path(table: Path, case: Case) -> Path:
    """Return where the plot of a key goes, beside its op's table. The digest parts keys whose names read alike."""
    name = re.sub(r"[^A-Za-z0-9_]+", "-", str(case))[:_MAX_NAME_CHARS]
    digest = sha256(str(case).encode()).hexdigest()[:6]
    return table.parent / "searches" / f"{name}-{digest}.png"


def check_plot_file(path: Path) -> None:
    """Refuse a path at which the plot would replace a file that is not an earlier plot of a search."""
    if path.parent.exists():
        check_replaceable(path, "the plot of a key's search", b"\x89PNG.*" + _PLOT_TITLE.encode())


def plot_search(path: Path, search: Search) -> None:
    """Write the plot. Candidates that were only predicted follow the measured ones, the fastest first."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    only_predicted = [candidate for candidate in search.predicted_us if candidate not in search.measured_us]
    only_predicted.sort(key=search.predicted_us.__getitem__)
    places = {candidate: place for place, candidate in enumerate([*search.measured_us, *only_predicted], 1)}
    measured_us = {candidate: time_us for candidate, time_us in search.measured_us.items() if time_us}
    failed_places = [places[candidate] for candidate in search.measured_us if candidate not in measured_us]
    deciding_us = measured_us or search.predicted_us

    figure = Figure(figsize=(8, 4))
    axes = figure.add_axes((0.1, 0.13, 0.7, 0.73))
    series = [("predicted", search.predicted_us, "none"), ("measured", measured_us, "#1a73e8")]
    for label, times_us, fill in series:
        if times_us:
            positions = [places[candidate] for candidate in times_us]
            axes.plot(positions, list(times_us.values()), "o", color="#1a73e8", markerfacecolor=fill, label=label)
    if failed_places:
        along_top = axes.get_xaxis_transform()
        axes.plot(failed_places, [0.97] * len(failed_places), "x", color="#d93025", transform=along_top, label="failed")
    if search.default in deciding_us:
        axes.axhline(deciding_us[search.default], color="#9aa0a6", linestyle="--", label="default")
    if search.winner in deciding_us:
        axes.plot(places[search.winner], deciding_us[search.winner], "*", color="#f9ab00", ms=13, label="chosen")

    order = "in the order measured" if search.measured_us else "by predicted time; none was measured"
    axes.set_title(f"{search.case}\nchosen: {search.winner}", fontsize=9, parse_math=False)
    axes.set(xlabel=f"candidates, {order}", ylabel="microseconds", xlim=(0, len(places) + 1))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    shown_us = [*measured_us.values(), *search.predicted_us.values()] or [1.0]  # a damaged journal may have none
    if max(shown_us) > 10 * min(shown_us):
        axes.set_yscale("log")
    else:
        axes.set_ylim(0, 1.15 * max(shown_us))
    axes.legend(loc="upper left", bbox_to_anchor=(1.01, 1))

    # Drawn in memory first, so that a killed run leaves no half of a file.
    image = BytesIO()
    figure.savefig(image, format="png", dpi=80, metadata={"Title": _PLOT_TITLE})
    check_plot_file(path)
    make_folder(path.parent)
    path.write_bytes(image.getvalue())
