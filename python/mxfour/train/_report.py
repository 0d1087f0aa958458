"""What the user sees of a run: a progress bar, or a line a step in a file, and the loss plot."""

import io
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from mxfour._ranks import Ranks
from mxfour._terminal import printable
from mxfour.models._folder import ADAPTER_WEIGHTS

Entry = dict[str, Any]

BEFORE = "held_out_loss_before"  # in the first entry
ROUND, ROUND_BEFORE = "tokens_a_round", "tokens_a_round_before"  # a drafter's
_LEARNED = 0.98  # of the loss before training


def say(text: str) -> None:
    if Ranks().rank == 0:
        with suppress(OSError):  # a terminal that has hung up must not keep a run from saving
            print(printable(text), file=sys.stderr, flush=True)


@contextmanager
def progress(done: int, steps: int) -> Iterator[Callable[[Entry], None]]:
    """Gives the function that shows a step's entry of the log."""
    columns = (
        BarColumn(20),
        MofNCompleteColumn(),
        TextColumn("{task.description}"),
        TimeRemainingColumn(),
    )
    on_terminal = sys.stderr.isatty() and Ranks().rank == 0
    with Progress(*columns, console=Console(stderr=True), disable=not on_terminal) as bar:
        task = bar.add_task("starting", total=steps, completed=done)

        def show(entry: Entry) -> None:
            unit = "blocks" if "blocks" in entry else "tokens"
            text = (
                f"loss {entry['loss']:.4f}  {entry[f'{unit}_per_second']:,.0f} {unit}/s  "
                f"{entry['peak_gib']:.1f} GiB"
            )
            bar.update(task, completed=entry["step"], description=text)
            if "held_out_loss" in entry:
                text += f"  held-out loss {entry['held_out_loss']:.4f}"
            if ROUND in entry:
                text += f"  held-out tokens a round {entry[ROUND]:.3f}"
            if "held_out_loss" in entry or ROUND in entry or not on_terminal:
                say(f"step {entry['step']}/{steps}  {text}")

        yield show


def best_of(log: list[Entry]) -> Entry | None:
    """The first step with the lowest held-out loss."""
    judged = (entry for entry in log if "held_out_loss" in entry)
    return min(judged, key=lambda entry: entry["held_out_loss"], default=None)


def is_best(log: list[Entry]) -> bool:
    return bool(log) and best_of(log) is log[-1]


def conclude(log: list[Entry], folder: Path) -> None:
    """Says which adapter is which, and whether the run has helped."""
    if (best := best_of(log)) is None:
        return
    lowest, before, last = best["held_out_loss"], log[0].get(BEFORE), log[-1].get("held_out_loss")
    figures = {"before training": before, f"at step {best['step']:,}": lowest}
    figures |= {} if best is log[-1] else {"at the last step": last}
    say("Held-out loss: " + ", ".join(f"{v:.4f} {k}" for k, v in figures.items() if v is not None))
    if (folder / ADAPTER_WEIGHTS).is_file():
        say(f"The best adapter, of step {best['step']:,}, is in {folder}")
    if before is not None and lowest > _LEARNED * before:
        say("The held-out loss has hardly fallen: try more --epochs, or another --learning-rate.")


def plot(log: list[Entry]) -> bytes:
    """A PNG."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.add_subplot(xlabel="step", ylabel="loss")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    for key, label, marker in (("loss", "training", "."), ("held_out_loss", "held out", "o")):
        if points := [(entry["step"], entry[key]) for entry in log if key in entry]:
            if key == "held_out_loss" and BEFORE in log[0]:
                points.insert(0, (0, log[0][BEFORE]))
            axes.plot(*zip(*points, strict=True), marker=marker, markersize=4, label=label)
            axes.legend()
    if rounds := [(entry["step"], entry[ROUND]) for entry in log if ROUND in entry]:
        right = axes.twinx()
        right.plot(*zip((0, log[0][ROUND_BEFORE]), *rounds, strict=True), "C1o-", markersize=4)
        right.set_ylabel("held-out tokens a round", color="C1")
    axes.grid(alpha=0.3)
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=120)
    return image.getvalue()
