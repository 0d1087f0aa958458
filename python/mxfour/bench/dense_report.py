"""Runs the dense suite and prints it."""

from argparse import Namespace
from collections.abc import Sequence
from dataclasses import asdict
from statistics import geometric_mean

from mxfour.bench import dense
from mxfour.bench.setup import set_up
from mxfour.bench.shapes import DENSE

SCORED = (1, 8, 16, 32, 128, 256)
_TOKENS = {"muse-spark": (*SCORED, 1024, 4096), "deepseek-v4-flash": (1, 8, 16, 20, 128, 1024)}


def bench(arguments: Namespace) -> None:
    with set_up(arguments) as (device, ceilings, results):
        on_gpu = device.type == "cuda"
        print("microseconds, on cold weights; launches overlap only in the column that says so")
        for model in arguments.shapes or (DENSE if on_gpu else ["muse-spark"]):
            counts = arguments.tokens or (_TOKENS.get(model, SCORED) if on_gpu else (1, 16, 256))
            rows: list[dense.Row] = []
            for name, layer in DENSE[model].items():
                for row in dense.run(name, layer, counts, device, ceilings):
                    if not rows:
                        titles = "floor", "cuBLAS" if on_gpu else "PyTorch", *row.ours, "speed-up"
                        print(f"\n{model:<18}tokens" + "".join(f"{t:>11}" for t in titles))
                    print(f"{_line(name, [row])}  error {row.error:.1e}", flush=True)
                    rows.append(row)
                    results.add({"model": model, **asdict(row)})
            _summarise([[row for row in rows if row.tokens == count] for count in counts])


def _speed_up(rows: Sequence[dense.Row], mode: str) -> float:
    return sum(row.library for row in rows) / sum(row.ours[mode] for row in rows)


def _line(name: str, rows: Sequence[dense.Row]) -> str:
    """The rows' summed times, and the speed-up of the first mode."""
    times = zip(*((row.floor, row.library, *row.ours.values()) for row in rows), strict=True)
    cells = "".join(f"{sum(column):>11.1f}" for column in times)
    return (
        f"{name:<18}{rows[0].tokens:>6}{cells}{_speed_up(rows, next(iter(rows[0].ours))):>10.2f}x"
    )


def _summarise(batches: list[list[dense.Row]]) -> None:
    for rows in batches:
        print(_line("all", rows))
    scored = [rows for rows in batches if rows[0].tokens in SCORED]
    if len(scored) == len(SCORED):
        scores = (
            f"{mode} {geometric_mean(_speed_up(rows, mode) for rows in scored):.2f}x"
            for mode in scored[0][0].ours
        )
        print(f"geometric mean over {', '.join(map(str, SCORED))} tokens: {', '.join(scores)}")
