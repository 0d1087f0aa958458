"""What a benchmark runs on, and the file of its results."""

import json
import platform
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import torch

import mxfour
from mxfour.bench.timing import Ceilings
from mxfour.kernels import available_kernels, choose_device, use_kernels


class Results:
    """Prints what they are `about`. The file is written after each row, so that a run that is cut
    short leaves what it has measured."""

    def __init__(self, path: Path | None, **about: Any) -> None:
        self.path, self.rows = path, list[Any]()
        self.about = {"mxfour": mxfour.__version__, "weights": "generated", **about}
        print("; ".join(f"{key}: {value}" for key, value in self.about.items()))

    def add(self, row: Any) -> None:
        self.rows.append(row)
        if self.path:
            text = json.dumps({**self.about, "rows": self.rows}, indent=1, default=asdict)
            self.path.write_text(text + "\n")


class Setup(NamedTuple):
    device: torch.device
    ceilings: Ceilings
    results: Results


@contextmanager
def set_up(arguments: Namespace, **about: Any) -> Iterator[Setup]:
    """Selects the device and the kernels."""
    device, kernels = choose_device(arguments.device), arguments.kernels
    on_gpu, available = device.type == "cuda", available_kernels(device)
    if kernels and kernels.removesuffix("-int8") not in available:
        raise ValueError(
            f"kernels on {device} must be one of {', '.join(available)}, got {kernels!r}"
        )
    with (
        torch.cuda.device(device) if on_gpu else nullcontext(),
        use_kernels(kernels) if kernels else nullcontext(),
    ):
        host = f"{platform.machine()}, {torch.get_num_threads()} threads"
        ceilings = Ceilings.of(device)
        results = Results(
            arguments.json,
            device=torch.cuda.get_device_name() if on_gpu else host,
            kernels=kernels or available[0],
            torch=str(torch.__version__),
            ceilings=ceilings,
            **about,
        )
        yield Setup(device, ceilings, results)
