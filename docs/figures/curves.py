"""Draws the examples' curves: `python curves.py GRPO_STATE DPO_STATE preferences.svg`.

Each state is the trainer_state.json of a run's last checkpoint.
"""

import json
import sys
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

CURVES = {
    "GRPO": {"rewards/is_right/mean": "right", "rewards/is_brief/mean": "1 / words"},
    "DPO": {"rewards/margins": "margin", "rewards/accuracies": "share preferred"},
}


def draw(grpo: Path, dpo: Path, chart: Path) -> None:
    figure = Figure(figsize=(9, 3), layout="constrained")
    for axes, state, (title, names) in zip(
        figure.subplots(1, 2), (grpo, dpo), CURVES.items(), strict=True
    ):
        log = json.loads(state.read_text())["log_history"]
        for key, label in names.items():
            axes.plot(
                *zip(*((e["step"], e[key]) for e in log if key in e), strict=True), label=label
            )
        axes.set(title=title, xlabel="step")
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "mxfour"}):
        figure.savefig(chart, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    draw(*map(Path, sys.argv[1:]))
