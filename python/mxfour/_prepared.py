"""Packed weights in the order that a device's kernels read."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from mxfour._native import cuda_index, native
from mxfour.packed import BLOCK, Packed, host_rows

_LONGER_THAN_FIRST_TILES = 128  # bytes of a matrix; see format/tiles.h


@dataclass(frozen=True)
class Matrices:
    """Describes a uint8 tensor [count, bytes] of prepared matrices. Its width shows its layout."""

    count: int
    rows: int
    columns: int
    gated: bool = False

    def prepare(
        self, name: str, matrix: Callable[[int], Packed], device: torch.device
    ) -> torch.Tensor:
        """Validates each `matrix(i)` on the host and uploads it, so only one is in flight."""
        tiled = cuda_index(device) >= 0
        data = torch.empty((self.count, self._bytes(tiled)), dtype=torch.uint8, device=device)
        staging = torch.empty_like(data[0], device="cpu", pin_memory=True) if tiled else None
        for i in range(self.count):
            source = matrix(i)
            target = data[i] if staging is None else staging
            native.prepare(
                self.label(name, i),
                host_rows(source.codes),
                host_rows(source.scales),
                self.gated,
                tiled,
                target,
            )
            if staging is not None:
                data[i].copy_(staging)
        return data

    def restore(self, data: torch.Tensor) -> Packed:
        """The checkpoint's bytes again, on the host."""
        codes = torch.empty(
            (len(data), self.rows, self.columns // 2), dtype=torch.uint8, device="cpu"
        )
        scales = codes.new_empty((len(data), self.rows, self.columns // BLOCK))
        for i, matrix in enumerate(data):
            native.restore(matrix.cpu(), self.gated, self._is_tiled(data), codes[i], scales[i])
        return Packed(codes, scales)

    def move(self, name: str, data: torch.Tensor, device: torch.device) -> torch.Tensor:
        """`data` on `device`, reordered if that reads another layout."""
        if device.type == "meta" or self._is_tiled(data) == (device.type == "cuda"):
            return data.to(device)
        return self.reprepare(name, data, device)

    def reprepare(self, name: str, data: torch.Tensor, device: torch.device) -> torch.Tensor:
        """Prepares `data`, in either layout, afresh. That validates it."""
        shapes = [[self.count, self._bytes(tiled)] for tiled in (False, True)]
        first_format = [self.count, self._bytes(tiled=True) - _LONGER_THAN_FIRST_TILES]
        if data.dtype != torch.uint8 or list(data.shape) not in (*shapes, first_format):
            raise ValueError(
                f"{name} must be uint8 {shapes[0]} or {shapes[1]}, "
                f"got {data.dtype} {list(data.shape)}"
            )
        return self.prepare(name, lambda i: self.restore(data[i : i + 1]), device)

    def label(self, name: str, index: int) -> str:
        return f"{name}, expert {index}" if self.count > 1 else name

    def _bytes(self, tiled: bool) -> int:
        return int(native.prepared_bytes(self.rows, self.columns, self.gated, tiled))

    def _is_tiled(self, data: torch.Tensor) -> bool:
        return data.shape[-1] != self._bytes(tiled=False)


def check_packed(name: str, weight: Packed) -> None:
    """Raises unless the kernels can take matrices of this size."""
    if not isinstance(weight, Packed):
        raise TypeError(
            f"{name} must be a mxfour.Packed (see mxfour.quantize), got {type(weight).__name__}"
        )
    if weight.shape[-2] % BLOCK or 0 in weight.shape:
        raise ValueError(
            f"{name} must have sides that are positive multiples of 32, got {list(weight.shape)}"
        )
