"""What a benchmark runs on, and the file of its results."""

import json
import platform
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

import mxfour
from mxfour.bench.timing import Ceilings
from mxfour.kernels import available_kernels, use_kernels


def save(path: Path | None, setup: dict[str, Any], rows: list[Any], **more: Any) -> None:
    """Called after each row, so that a run that is cut short leaves what it has measured."""
    if path:
        path.write_text(
            json.dumps({**setup, **more, "rows": rows}, indent=1, default=asdict) + "\n"
        )


@contextmanager
def set_up(device: torch.device, kernels: str | None) -> Iterator[tuple[dict[str, Any], Ceilings]]:
    """Selects the device and the kernels, and prints and gives a description of both."""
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
        }
        print("; ".join(f"{key}: {value}" for key, value in setup.items()))
        print(
            f"floor: {ceilings.bytes_per_second / 1e9:,.0f} GB/s and "
            f"{ceilings.operations_per_second / 1e9:,.0f} GFLOP/s ({ceilings.source})"
        )
        yield {**setup, "ceilings": asdict(ceilings)}, ceilings
