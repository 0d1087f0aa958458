"""Modules whose tensors follow `.to()` to a device, but not to a type."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from mxfour._prepared import Matrices


class PackedModule(torch.nn.Module):
    """`.to()` changes the buffers' device, reordering the weights, and never their types."""

    def __init__(self) -> None:
        super().__init__()
        self._matrices: dict[str, Matrices] = {}

    @property
    def device(self) -> torch.device:
        return next(self.buffers(recurse=False)).device

    def _add_weights(self, name: str, matrices: Matrices, data: Tensor) -> None:
        self._matrices[name] = matrices
        self.register_buffer(name, data)

    def _add_bias(self, name: str, bias: Tensor | None) -> None:
        self.register_buffer(
            name,
            None
            if bias is None
            else bias.detach().to(self.device, torch.float32, copy=True).contiguous(),
        )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        device = fn(torch.empty(0, dtype=torch.uint8, device=self.device)).device
        if recurse:
            for child in self.children():
                child._apply(fn)
        # All or nothing: running out of memory half way must not leave the module on two devices.
        moved = {
            name: self._matrices[name].move(name, buffer, device)
            if name in self._matrices
            else buffer.to(device)
            for name, buffer in self.named_buffers(recurse=False)
        }
        self._buffers.update(moved)
        return self

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *rest: Any) -> None:
        for name, matrices in self._matrices.items():
            if (key := prefix + name) in state_dict:
                state_dict[key] = matrices.reprepare(key, state_dict[key], self.device)
        super()._load_from_state_dict(state_dict, prefix, *rest)


class Fp32Module(torch.nn.Module):
    """Casts leave its parameters FP32."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def keeping_type(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            return result if result.dtype == tensor.dtype else tensor.to(result.device)

        return super()._apply(keeping_type, recurse)


def check_bias(name: str, bias: Tensor | None, shape: tuple[int, ...]) -> None:
    if bias is None:
        return
    if not bias.is_floating_point():
        raise TypeError(f"{name} must be floating-point, got {bias.dtype}")
    if bias.shape != shape:
        raise ValueError(f"{name} must have shape {list(shape)}, got {list(bias.shape)}")
