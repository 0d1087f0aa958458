from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from mxfour._native import native
from mxfour.ops._common import as_floats, check_rows


def rms_norm(x: Tensor, gain: Tensor | None = None, eps: float = 1e-6) -> Tensor:
    """gain x / sqrt(mean x^2 + eps) over the last axis of BF16 or FP32 `x`, rounded once."""
    check_rows("rms_norm", "x", x, "..., H")
    if gain is not None:
        gain = as_floats("rms_norm", "gain", gain, x.shape[-1:], x.device)
    out: Tensor = _Norm.apply(x.contiguous().view(-1, x.shape[-1]), gain, eps)
    return out.view(x.shape)


def norm_gradients(
    x: Tensor, gain: Tensor | None, eps: float, grad: Tensor, of_gain: bool
) -> tuple[Tensor, Tensor | None]:
    grad_x = torch.empty_like(x)
    native.rms_norm_backward(x, gain, eps, grad, grad_x)
    if not of_gain:
        return grad_x, None
    norms = torch.linalg.vector_norm(x, dim=1, keepdim=True, dtype=torch.float32)
    return grad_x, (x * (norms.square() / x.shape[1] + eps).rsqrt()).mul_(grad).sum(0)


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor | None, eps: float) -> Tensor:
        out = torch.empty_like(x)
        native.rms_norm(x, gain, eps, out)
        ctx.save_for_backward(x, gain)
        ctx.eps = eps
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, gain = ctx.saved_tensors
        return *norm_gradients(x, gain, ctx.eps, grad.contiguous(), ctx.needs_input_grad[1]), None
