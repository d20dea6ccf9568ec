"""Draws docs/cpu-speed.svg from the first table of docs/performance.md: python docs/speed_chart.py"""

from itertools import takewhile
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parent
TITLE = "SmolLM2-135M on two cores of an AMD EPYC (Zen 3, AVX2)"
WORKLOADS = ("One request", "A mixed batch", "A shared prefix")
BITS = ("16", "8", "4")
COLOURS = {"tritium": "#1f6fb2", "llama.cpp": "#e08a1e", "OpenVINO GenAI": "#8a8f98"}
BAR_WIDTH = 0.28


def read_throughputs() -> dict[tuple[str, str], list[float]]:
    """Return the three workloads' figures for each engine and number of bits."""
    page = (DOCS / "performance.md").read_text()
    lines = page[page.index("| Bits | Engine |") :].splitlines()
    throughputs = {}
    for line in takewhile(bool, lines[2:]):
        bits, engine, *figures = (cell.strip(" *") for cell in line.strip("|").split("|"))
        if engine in COLOURS:
            throughputs[engine, bits] = [float(figure) for figure in figures]
    return throughputs


def main() -> None:
    throughputs = read_throughputs()
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "fixed"})  # a small file, the same each time
    figure, panels = plt.subplots(1, len(WORKLOADS), figsize=(10, 3.4), sharey=True, layout="constrained")
    for column, panel in enumerate(panels):
        for place, (engine, colour) in enumerate(COLOURS.items()):
            centres = [group + (place - 1) * BAR_WIDTH for group in range(len(BITS))]
            heights = [throughputs[engine, bits][column] for bits in BITS]
            panel.bar_label(panel.bar(centres, heights, BAR_WIDTH, color=colour, label=engine), fontsize=8)
        panel.set_xticks(range(len(BITS)), [f"{bits} bits" for bits in BITS])
        panel.set_title(WORKLOADS[column], fontsize=10)
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("Output tokens a second")
    panels[0].legend(frameon=False, loc="upper left")
    figure.suptitle(TITLE)
    figure.savefig(DOCS / "cpu-speed.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
