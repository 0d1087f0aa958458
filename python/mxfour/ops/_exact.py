"""FP32 results from BF16 operands, on PyTorch's own products."""

from typing import Any

import torch
from torch import Tensor

_CPU_SLICE = 2**20  # elements widened at a time


def split(values: Tensor) -> tuple[Tensor, Tensor]:
    """Two BF16 tensors whose sum holds the first 16 bits of FP32 `values`."""
    high = values.bfloat16()
    return high, torch.sub(values, high, out=torch.empty_like(high))


def product(a: Tensor, b: Tensor) -> Tensor:
    """FP32 `a @ b` for a BF16 `b`, which is never widened whole. `a` may be FP32."""
    with torch.autocast(a.device.type, enabled=False):
        if not a.is_cuda:
            return _on_cpu(a.float(), b)
        if a.dtype == torch.bfloat16:
            return torch.mm(a, b, out_dtype=torch.float32)
        return torch.add(*product(torch.cat(split(a)), b).view(2, len(a), b.shape[1]))


def frozen_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """FP32 `x @ weight.T + bias`, with the gradient of `x` alone."""
    out = _FrozenLinear.apply(x.reshape(-1, x.shape[-1]), weight).view(*x.shape[:-1], len(weight))
    return out if bias is None else out + bias


class _FrozenLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(weight)
        return product(x, weight.mT)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return product(grad, *ctx.saved_tensors), None


def _on_cpu(a: Tensor, b: Tensor) -> Tensor:
    out = a.new_zeros((len(a), b.shape[1]))
    step = max(1, _CPU_SLICE // max(1, min(b.shape)))
    for first in range(0, max(b.shape), step):
        part = slice(first, first + step)
        if len(b) > b.shape[1]:
            out.addmm_(a[:, part], b[part].float())
        else:
            out[:, part] = a @ b[:, part].float()
    return out
