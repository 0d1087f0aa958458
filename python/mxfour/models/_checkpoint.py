"""The tensors in a folder of safetensors, read one at a time."""

import json
import re
from collections.abc import Set
from functools import lru_cache, partial
from itertools import product
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.files: dict[str, Path] = {}
        self.types: dict[str, str] = {}  # as safetensors spells them
        for path in _shards(folder):
            for name, dtype in tensor_types(path).items():
                if self.files.setdefault(name, path) != path:
                    raise ValueError(f"{name} is in both {self.files[name].name} and {path.name}")
                self.types[name] = dtype
        _check_single_experts(self.files.keys())
        self.unread = set(self.files)
        self._open: Any = lru_cache(2)(partial(safe_open, framework="pt"))

    def read(
        self, name: str, shape: tuple[int, ...], dtype: torch.dtype, rows: range | None = None
    ) -> Tensor:
        """All of it, or some `rows`. Converts between floating-point types of 16 bits or more."""
        if name not in self.files:
            raise ValueError(
                f"the checkpoint has no {name}; expected {dtype} with shape {list(shape)}"
            )
        self.unread.discard(name)
        file = self._open(self.files[name])
        stored = file.get_slice(name)
        found = stored.get_shape()
        tensor = (
            stored[rows.start : rows.stop]
            if rows and found == list(shape)
            else file.get_tensor(name)
        )
        converts = all(t.is_floating_point and t.itemsize > 1 for t in (tensor.dtype, dtype))
        if found != list(shape) or not (tensor.dtype == dtype or converts):
            raise ValueError(
                f"{name} must be {dtype} with shape {list(shape)}, "
                f"got {tensor.dtype} with shape {found}"
            )
        return tensor.to(dtype)


def tensor_types(path: Path) -> dict[str, str]:
    try:
        with safe_open(path, "pt") as file:
            return {name: file.get_slice(name).get_dtype() for name in list(file.keys())}
    except SafetensorError as error:
        raise ValueError(f"{path} is not a whole safetensors file: {error}") from error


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


def _shards(folder: Path) -> list[Path]:
    single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if single.is_file():
        return [single]
    if not index.is_file():
        raise FileNotFoundError(
            f"{folder} has neither {single.name} nor {index.name}; pickled weights are never loaded"
        )
    files = json.loads(index.read_bytes()).get("weight_map")
    if not isinstance(files, dict) or not all(
        isinstance(name, str) and Path(name).name == name for name in files.values()
    ):
        raise ValueError(f"{index} must have a weight_map from tensors to files in the same folder")
    return [folder / name for name in sorted(set(files.values()))]
