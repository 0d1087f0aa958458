"""Runs the expert suite and prints it."""

from pathlib import Path

import torch

from mxfour.bench import moe, peers
from mxfour.bench.setup import save, set_up
from mxfour.bench.shapes import SHAPES

_CPU_SHAPES = ("gpt-oss-20b",)
_CPU_TOKENS = (1, 16, 512)


def bench_moe(
    device: torch.device,
    *,
    shapes: list[str] | None,
    tokens: list[int] | None,
    kernels: str | None,
    skew: float,
    backward: bool,
    with_peers: bool,
    json_path: Path | None,
) -> None:
    on_gpu = device.type == "cuda"
    with set_up(device, kernels) as (setup, ceilings):
        print(f"skew of the routing: {skew}")
        for reason in peers.missing(device) if with_peers else ():
            print(f"not timed, {reason}")
        print("microseconds (relative L2 error of the timed output against FP64)")

        rows: list[moe.Row] = []
        for name in shapes or (SHAPES if on_gpu else _CPU_SHAPES):
            counts = tokens or (SHAPES[name].tokens if on_gpu else _CPU_TOKENS)
            for index, row in enumerate(
                moe.run(
                    name,
                    counts,
                    device,
                    ceilings,
                    skew=skew,
                    backward=backward,
                    with_peers=with_peers,
                )
            ):
                if index == 0:
                    print(
                        f"\n{name:>21}{'floor':>11}"
                        + "".join(f"{column:>22}" for column in row.timings)
                    )
                print(
                    f"{row.tokens:>14} tokens{row.floor_microseconds:>11.1f}"
                    + "".join(map(_cell, row.timings.values())),
                    flush=True,
                )
                rows.append(row)
                save(json_path, setup, rows, skew=skew)


def _cell(timing: moe.Timing) -> str:
    error = "" if timing.error is None else f"({timing.error:.1e})"
    return f"{timing.microseconds:>12.1f} {error:<9}"
