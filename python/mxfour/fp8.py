"""FP8 weights as checkpoints store them."""

from dataclasses import dataclass

import torch
from torch import Tensor

BLOCKS = (128, 32)


@dataclass(frozen=True, eq=False, init=False)
class Fp8:
    """Matrices [N, K] or [G, N, K] of E4M3 `codes`, with a multiplier for each square block.

    `codes` is float8_e4m3fn, and `scales` [..., ceil(N / block), ceil(K / block)] is FP32 or
    float8_e8m0fnu. Either may be given as its bytes in uint8, which is how both are kept. `block`
    is 128 or 32; by default, whichever the shapes fit. A NaN in either is refused, which takes a
    pass over the codes: make this once, outside any loop or graph.
    """

    codes: Tensor
    scales: Tensor
    block: int

    def __init__(self, codes: Tensor, scales: Tensor, block: int | None = None) -> None:
        codes = _as_bytes("codes", codes, torch.float8_e4m3fn)
        if getattr(scales, "dtype", None) != torch.float32:
            scales = _as_bytes("scales", scales, torch.float8_e8m0fnu)
        if codes.dim() not in (2, 3):
            raise ValueError(f"codes must have shape [N, K] or [G, N, K], got {list(codes.shape)}")
        if block not in (None, *BLOCKS):
            raise ValueError(f"block must be 128 or 32, got {block}")
        *groups, rows, columns = codes.shape
        grids = {
            size: [*groups, -(-rows // size), -(-columns // size)]
            for size in (BLOCKS if block is None else [block])
        }
        fitting = [size for size, grid in grids.items() if grid == list(scales.shape)]
        if not fitting:
            raise ValueError(
                f"scales must have shape {' or '.join(map(str, grids.values()))} to match codes "
                f"{list(codes.shape)}, got {list(scales.shape)}"
            )
        if scales.device != codes.device:
            raise ValueError(f"scales must be on {codes.device} like codes, got {scales.device}")
        if not codes.is_meta:
            _refuse("codes", (codes & 0x7F) == 0x7F)
            _refuse("scales", scales == 255 if scales.dtype == torch.uint8 else ~scales.isfinite())
        vars(self).update(codes=codes, scales=scales.detach().contiguous(), block=fitting[0])

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape

    @property
    def device(self) -> torch.device:
        return self.codes.device

    def to(self, device: str | torch.device) -> "Fp8":
        return Fp8(self.codes.to(device), self.scales.to(device), self.block)

    def dequantize(self, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        """The values. BF16 holds them exactly if the scales are powers of two."""
        wide = torch.promote_types(dtype, torch.float32)
        is_bytes = self.scales.dtype == torch.uint8
        scales = (self.scales.view(torch.float8_e8m0fnu) if is_bytes else self.scales).float()
        for axis in (-2, -1):
            scales = scales.repeat_interleave(self.block, axis).narrow(axis, 0, self.shape[axis])
        return (self.codes.view(torch.float8_e4m3fn).to(wide) * scales).to(dtype)


def _as_bytes(name: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    if not isinstance(tensor, Tensor) or tensor.dtype not in (dtype, torch.uint8):
        kinds = f"{'float32, ' if name == 'scales' else ''}{str(dtype).removeprefix('torch.')}"
        found = getattr(tensor, "dtype", type(tensor))
        raise TypeError(f"{name} must be a {kinds} or uint8 tensor, got {found}")
    return tensor.detach().view(torch.uint8)


def _refuse(name: str, is_bad: Tensor) -> None:
    if is_bad.any():
        raise ValueError(f"{name} is not finite at {is_bad.nonzero()[0].tolist()}")
