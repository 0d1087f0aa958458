"""Runs a suite and prints it."""

import json
import platform
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path

import torch

import mxfour
from mxfour.bench import moe, peers
from mxfour.bench.shapes import SHAPES
from mxfour.bench.timing import Ceilings
from mxfour.kernels import available_kernels, use_kernels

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
    if kernels and kernels not in available_kernels(device):
        raise ValueError(
            f"kernels on {device} must be one of {', '.join(available_kernels(device))}, "
            f"got {kernels!r}"
        )
    with (
        torch.cuda.device(device) if on_gpu else nullcontext(),
        use_kernels(kernels) if kernels else nullcontext(),
    ):
        ceilings = Ceilings.of(device)
        setup = {
            "device": torch.cuda.get_device_name()
            if on_gpu
            else f"{platform.machine()}, {torch.get_num_threads()} threads",
            "kernels": kernels or next(iter(available_kernels(device)), None),
            "mxfour": mxfour.__version__,
            "torch": str(torch.__version__),
            "weights": "generated",
            "skew": skew,
        }
        print("; ".join(f"{key}: {value}" for key, value in setup.items()))
        print(
            f"floor: {ceilings.bytes_per_second / 1e9:,.0f} GB/s and "
            f"{ceilings.operations_per_second / 1e9:,.0f} GFLOP/s ({ceilings.source})"
        )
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
                if json_path:  # after every row, so that an interrupted run keeps what it has
                    results = {
                        **setup,
                        "ceilings": asdict(ceilings),
                        "rows": list(map(asdict, rows)),
                    }
                    json_path.write_text(json.dumps(results, indent=1) + "\n")


def _cell(timing: moe.Timing) -> str:
    error = "" if timing.error is None else f"({timing.error:.1e})"
    return f"{timing.microseconds:>12.1f} {error:<9}"
