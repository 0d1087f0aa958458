"""Loads the compiled library. Its ops are declared in bindings/torch."""

import operator
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

import mxfour

_LIBRARY = "libmxfour_torch.so"

# An editable install keeps the library in a second folder of the package.
_found = [path for folder in mxfour.__path__ if (path := Path(folder, _LIBRARY)).exists()]
if not _found:
    raise ImportError(f"{_LIBRARY} is missing: install mxfour with pip, or run `make build`")
torch.ops.load_library(str(_found[0]))

native = torch.ops.mxfour_native

PAGE_TOKENS = 32  # as in mxfour/attention.h
SCORED_A_ROW = 22  # as in mxfour/sampling.h

for _op in (
    native.qdq,
    native.linear,
    native.experts,
    native.experts_backward,
    native.mhc_project,
    native.mhc_mix,
    native.mhc_mix_backward,
    native.mhc_input_gradient,
    native.mhc_blend,
    native.mhc_blend_backward,
    native.rms_norm,
    native.rms_norm_backward,
    native.rope,
    native.route,
    native.route_backward,
    native.score,
):
    torch.library.register_fake(_op.default)(lambda *_: None)


class Owned:
    """An object of the library's, which lives as long as this does."""

    def __init__(self, number: int) -> None:
        self.number = number
        weakref.finalize(self, native.release, number).atexit = False


@contextmanager
def refusals() -> Iterator[None]:
    """For calls in which the library can only object to what the user gave."""
    try:
        yield
    except RuntimeError as error:
        raise ValueError(str(error)) from None


def signed(seed: Any) -> int:
    """Its low 64 bits, as the library takes a seed."""
    return int((operator.index(seed) + 2**63) % 2**64 - 2**63)


def cuda_index(device: torch.device) -> int:
    """A device as the library takes it: -1 is the host."""
    if device.type == "cpu":
        return -1
    if device.type != "cuda":
        raise ValueError(f"device must be the CPU or a CUDA device, got {device}")
    return torch.cuda.current_device() if device.index is None else device.index
