"""MXFP4 weights as checkpoints store them."""

from dataclasses import dataclass
from typing import Any

import torch

from mxfour._native import native

BLOCK = 32
_RULES = ("least-error", "ocp", "ceiling")  # in the order of mxfour::ScaleRule


@dataclass(frozen=True, eq=False)
class Packed:
    """Matrices [..., N, K] in MXFP4.

    `codes` is uint8 [..., N, K/2], low nibble first, and `scales` is uint8 [..., N, K/32].
    """

    codes: torch.Tensor
    scales: torch.Tensor

    def __post_init__(self) -> None:
        for name, tensor in (("codes", self.codes), ("scales", self.scales)):
            if not isinstance(tensor, torch.Tensor) or tensor.dtype != torch.uint8:
                raise TypeError(
                    f"{name} must be a uint8 tensor, got {getattr(tensor, 'dtype', type(tensor))}"
                )
        shape = list(self.codes.shape)
        if len(shape) < 2 or shape[-1] % (BLOCK // 2):
            raise ValueError(
                f"codes must have shape [..., N, K/2] with K a multiple of 32, got {shape}"
            )
        expected = [*shape[:-1], shape[-1] * 2 // BLOCK]
        if list(self.scales.shape) != expected:
            raise ValueError(
                f"scales must have shape {expected} to match codes {shape}, "
                f"got {list(self.scales.shape)}"
            )
        if self.scales.device != self.device:
            raise ValueError(
                f"scales must be on {self.device} like codes, got {self.scales.device}"
            )

    @property
    def shape(self) -> torch.Size:
        """The shape of the decoded values."""
        return torch.Size([*self.codes.shape[:-1], self.codes.shape[-1] * 2])

    @property
    def device(self) -> torch.device:
        return self.codes.device

    def __getitem__(self, index: Any) -> "Packed":
        """Selects matrices or rows. The last axis cannot be indexed."""
        index = (
            (*index, ..., slice(None)) if isinstance(index, tuple) else (index, ..., slice(None))
        )
        return Packed(self.codes[index], self.scales[index])

    def to(self, device: str | torch.device) -> "Packed":
        return Packed(self.codes.to(device), self.scales.to(device))

    def dequantize(self, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
        """The values, which BF16 and wider types hold exactly. Decoded on the host."""
        exact = torch.bfloat16 if dtype == torch.bfloat16 else torch.float32
        values = torch.empty(self.shape, dtype=exact, device="cpu")
        native.dequantize(host_rows(self.codes), host_rows(self.scales), values.flatten(0, -2))
        return values.to(self.device, dtype)


def host_rows(tensor: torch.Tensor) -> torch.Tensor:
    """All the rows of `tensor` as one contiguous matrix on the host."""
    return tensor.detach().flatten(0, -2).cpu().contiguous()


def quantize(tensor: torch.Tensor, rule: str = "least-error") -> Packed:
    """Rounds finite matrices [..., N, K] to MXFP4, on the host.

    `rule` picks each block's scale: "least-error", "ocp" or "ceiling". Values that are already
    MXFP4 are kept. FP64 is first rounded to FP32.
    """
    if rule not in _RULES:
        raise ValueError(f"rule must be one of {', '.join(_RULES)}, got {rule!r}")
    if not tensor.is_floating_point():
        raise TypeError(f"tensor must be floating-point, got {tensor.dtype}")
    if tensor.dim() < 2 or tensor.shape[-1] % BLOCK:
        raise ValueError(
            f"tensor must have shape [..., N, K] with K a multiple of 32, got {list(tensor.shape)}"
        )
    *rows, columns = tensor.shape
    values = host_rows(tensor)
    codes = values.new_empty((*rows, columns // 2), dtype=torch.uint8)
    scales = values.new_empty((*rows, columns // BLOCK), dtype=torch.uint8)
    exact = values if values.dtype == torch.bfloat16 else values.float()
    native.quantize(exact, _RULES.index(rule), codes.flatten(0, -2), scales.flatten(0, -2))
    return Packed(codes, scales).to(tensor.device)
