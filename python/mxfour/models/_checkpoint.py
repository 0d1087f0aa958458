"""The tensors in safetensors files, read one at a time by the converter's reader."""

import json
import math
import re
from collections.abc import Set
from itertools import product
from pathlib import Path

import torch
from torch import Tensor

from mxfour._native import Owned, native, refusals

_TYPES = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F64": torch.float64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "BOOL": torch.bool,
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
}


class Checkpoint:
    """A model's folder, or one file."""

    def __init__(self, path: Path) -> None:
        if path.is_dir() and not any(path.glob("model*.safetensors*")):
            raise FileNotFoundError(
                f"{path} has no model*.safetensors; pickled weights are never loaded"
            )
        with refusals():
            self._native = Owned(native.open_checkpoint(str(path)))
        entries = json.loads(native.list_checkpoint(self._native.number)).items()
        folder = path if path.is_dir() else path.parent
        self.files: dict[str, Path] = {name: folder / file for name, (file, _, _) in entries}
        self.types: dict[str, str] = {name: stored for name, (_, stored, _) in entries}
        self.shapes = {name: shape for name, (_, _, shape) in entries}
        self.unread = set(self.files)
        if path.is_dir():
            _check_single_experts(self.unread)

    def read(
        self, name: str, shape: tuple[int, ...], dtype: torch.dtype, rows: range | None = None
    ) -> Tensor:
        """All of it, or some `rows`. Converts between floating-point types of 16 bits or more."""
        if name not in self.files:
            raise ValueError(
                f"the checkpoint has no {name}; expected {dtype} with shape {list(shape)}"
            )
        self.unread.discard(name)
        stored, found = _TYPES[self.types[name]], self.shapes[name]
        converts = all(t.is_floating_point and t.itemsize > 1 for t in (stored, dtype))
        if found != list(shape) or not (stored == dtype or converts):
            raise ValueError(
                f"{name} must be {dtype} with shape {list(shape)}, got {stored} with shape {found}"
            )
        tensor = torch.empty((len(rows), *shape[1:]) if rows else shape, dtype=stored, device="cpu")
        offset = rows.start * math.prod(shape[1:]) * stored.itemsize if rows else 0
        with refusals():
            native.read_checkpoint(
                self._native.number, name, offset, tensor.view(-1).view(torch.uint8)
            )
        return tensor.to(dtype)

    def as_stored(self, name: str) -> Tensor:
        return self.read(name, tuple(self.shapes.get(name, ())), _TYPES[self.types.get(name, "U8")])


def _check_single_experts(names: Set[str]) -> None:
    """Experts stored one by one must all be there: once they are stacked, a gap has no name."""
    pieces = [
        match.groups()
        for name in names
        if (match := re.fullmatch(r"(.*\.experts\.)(\d+)(\..*)", name))
    ]
    for parts in product(*(sorted(set(column)) for column in zip(*pieces, strict=True))):
        if parts and (name := "".join(parts)) not in names:
            raise ValueError(f"the checkpoint has no {name}, which its other experts have")
