"""Draws the README's chart: `python chart.py experts.json experts.svg`.

The first comes from `mxfour bench moe --json`, with triton_kernels installed.
"""

import json
import sys
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

PEER = "triton_kernels"
MODELS = {"gpt-oss-20b": "#0072b2", "gpt-oss-120b": "#56b4e9", "deepseek-v4-flash": "#e69f00"}


def draw(results: Path, chart: Path) -> None:
    found = json.loads(results.read_text())
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    axes = figure.add_subplot(xlabel="tokens", ylabel=f"{PEER}' time / mxfour's")
    for index, (model, colour) in enumerate(MODELS.items()):
        rows = [row for row in found["rows"] if row["shape"] == model]
        gains = [
            row["timings"][PEER]["microseconds"] / row["timings"]["mxfour"]["microseconds"]
            for row in rows
        ]
        places = [place + 0.28 * (index - 1) for place in range(len(rows))]
        bars = axes.bar(places, gains, 0.28, color=colour, label=model)
        axes.bar_label(bars, fmt="%.1f", fontsize=8)
        axes.set_xticks(range(len(rows)), [f"{row['tokens']:,}" for row in rows])
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set_title(f"The expert block's speed-up: {found['device']}, {found['weights']} weights")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(ncols=len(MODELS), frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "mxfour"}):
        figure.savefig(chart, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    draw(*map(Path, sys.argv[1:]))
