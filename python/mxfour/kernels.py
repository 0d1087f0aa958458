"""Which family of kernels runs."""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum

import torch

from mxfour._native import cuda_index, native

INEXACT = "avx2-int8"  # which rounds the experts' activations, and so is never listed

_forced = {"cpu": "", "cuda": ""}


def available_kernels(device: str | torch.device = "cpu") -> list[str]:
    """The kernel families that can run on `device`. The first is the default."""
    return list(native.kernels(cuda_index(torch.device(device))))


@contextmanager
def use_kernels(name: str) -> Iterator[None]:
    """Forces one of `available_kernels()`, or `INEXACT`, on its kind of device in this process.

    A backward pass always uses the kernels of its forward pass.
    """
    kinds = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
    choices = {each: kind for kind in kinds for each in available_kernels(kind)}
    if "avx2" in choices:
        choices[INEXACT] = "cpu"
    if name not in choices:
        raise ValueError(f"kernels must be one of {', '.join(choices)} here, got {name!r}")
    kind = choices[name]
    previous, _forced[kind] = _forced[kind], name
    try:
        yield
    finally:
        _forced[kind] = previous


def forced_kernels(device: torch.device) -> str:
    """The name to hand to an op. Empty lets the library choose."""
    return _forced.get(device.type, "")


class Overlap(IntEnum):
    """As in mxfour/context.h."""

    NONE = 0
    PREPARE = 1
    RUN_AHEAD = 2


@contextmanager
def use_overlap(overlap: Overlap) -> Iterator[None]:
    """For the kernels that this thread launches."""
    previous = native.set_overlap(overlap)
    try:
        yield
    finally:
        native.set_overlap(previous)


def choose_device(device: str | torch.device | None) -> torch.device:
    """Checks that the kernels can run on `device`. None is a GPU if there is one."""
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device(device)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise ValueError(
            f"device {device} is not available: PyTorch sees {torch.cuda.device_count()} GPUs"
        )
    if not available_kernels(device):
        raise ValueError(
            f"no kernels run on {device}: they need SM80 or later, and a build made with nvcc"
        )
    return device
