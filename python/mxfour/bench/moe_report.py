"""Runs the expert suite and prints it."""

from argparse import Namespace

from mxfour.bench import moe, peers
from mxfour.bench.setup import set_up
from mxfour.bench.shapes import SHAPES

_CPU_SHAPES = ("gpt-oss-20b",)
_CPU_TOKENS = (1, 16, 512)


def bench(arguments: Namespace) -> None:
    with_peers = not arguments.no_peers
    options = {"skew": arguments.skew, "backward": arguments.backward, "with_peers": with_peers}
    with set_up(arguments, skew=arguments.skew) as (device, ceilings, results):
        on_gpu = device.type == "cuda"
        for reason in peers.missing(device) if with_peers else ():
            print(f"not timed, {reason}")
        print("microseconds (relative L2 error of the timed output against FP64)")
        for name in arguments.shapes or (SHAPES if on_gpu else _CPU_SHAPES):
            counts = arguments.tokens or (SHAPES[name].tokens if on_gpu else _CPU_TOKENS)
            for index, row in enumerate(moe.run(name, counts, device, ceilings, **options)):
                if index == 0:
                    titles = "".join(f"{title:>22}" for title in row.timings)
                    print(f"\n{name:>21}{'floor':>11}{titles}")
                cells = "".join(map(_cell, row.timings.values()))
                print(f"{row.tokens:>14} tokens{row.floor_microseconds:>11.1f}{cells}", flush=True)
                results.add(row)


def _cell(timing: moe.Timing) -> str:
    error = "" if timing.error is None else f"({timing.error:.1e})"
    return f"{timing.microseconds:>12.1f} {error:<9}"
