"""Low-rank updates: their checks, and the products that PyTorch's own kernels serve."""

from typing import Any

import torch
from torch import Tensor

from mxfour.ops._common import as_bf16, check_device
from mxfour.ops._exact import frozen_linear, product, split

KERNELS_MAX_RANK = 256

Lora = tuple[Tensor, Tensor]
"""A [..., rank, K] and B [..., N, rank]. A weight W then acts as W + B A."""


def check_lora(
    op: str, name: str, lora: Lora, shape: tuple[int, ...], device: torch.device
) -> None:
    """`shape` is the weight's."""
    a, b = lora
    *count, rows, columns = shape
    rank = b.shape[-1] if b.dim() else 0
    if a.shape != (*count, rank, columns) or b.shape != (*count, rows, rank):
        lead = "".join(f"{size}, " for size in count)
        raise ValueError(
            f"{op}: {name} must be A [{lead}rank, {columns}] and B [{lead}{rows}, rank], "
            f"got {list(a.shape)} and {list(b.shape)}"
        )
    if not (a.is_floating_point() and b.is_floating_point()):
        raise TypeError(f"{op}: {name} must be floating-point, got {a.dtype} and {b.dtype}")
    check_device(op, device, **{f"{name}'s A": a, f"{name}'s B": b})


def kernel_factors(
    op: str, name: str, lora: Lora | None, shape: tuple[int, ...], device: torch.device
) -> Lora | tuple[None, None]:
    """A and the transpose of B, as the kernels take them."""
    if lora is None:
        return None, None
    check_lora(op, name, lora, shape, device)
    if not 1 <= (rank := lora[1].shape[-1]) <= KERNELS_MAX_RANK:
        raise ValueError(f"{op}: {name} must have a rank from 1 to {KERNELS_MAX_RANK}, got {rank}")
    return lora[0].float().contiguous(), lora[1].mT.float().contiguous()


def join_gate_and_up(gate: Lora | None, up: Lora | None) -> Lora | None:
    """Separate updates of gate and up as one, of their summed rank, whose rows alternate."""
    given = [(side, lora) for side, lora in enumerate((gate, up)) if lora is not None]
    if not given:
        return None
    spread = [
        torch.nn.functional.pad(b.unsqueeze(-2), (0, 0, side, 1 - side)).flatten(-3, -2)
        for side, (_, b) in given
    ]
    return torch.cat([a for _, (a, _) in given], -2), torch.cat(spread, -1)


def factor_gradients(x: Tensor, grad: Tensor, low: Tensor, grad_low: Tensor) -> Lora:
    """Those of A and B, from a linear's BF16 input and gradient and their low-rank rows."""
    return product(grad_low.mT, x), product(grad.mT, low)


def bf16_linear(x: Tensor, weight: Tensor, bias: Tensor | None, lora: Lora) -> Tensor:
    """BF16 `x` [..., K] times the transpose of frozen BF16 `weight` + B A, rounded once."""
    x = as_bf16("linear", x)
    if x.dim() == 0 or x.shape[-1] != weight.shape[1]:
        raise ValueError(f"linear: x must have shape [..., {weight.shape[1]}], got {list(x.shape)}")
    check_device("linear", weight.device, x=x)
    check_lora("linear", "lora", lora, weight.shape, weight.device)
    with torch.autocast(x.device.type, enabled=False):
        rows, a, b = x.reshape(-1, x.shape[-1]), lora[0].float(), lora[1].float()
        if x.is_cuda:
            out = _Bf16Linear.apply(rows, weight, bias, a, b)
        else:  # most CPUs multiply FP32 many times as fast as BF16
            rows = rows.float()
            out = torch.addmm(frozen_linear(rows, weight, bias), rows @ a.mT, b.mT).bfloat16()
    return out.view(*x.shape[:-1], len(weight))


class _Bf16Linear(torch.autograd.Function):
    """The update rides along as extra columns of both operands, so one product sums everything."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, a: Tensor, b: Tensor
    ) -> Tensor:
        rank = len(a)
        if padding := -rank % 8:  # rows off a 16-byte boundary would get slow kernels
            a = torch.nn.functional.pad(a, (0, 0, 0, padding))
            b = torch.nn.functional.pad(b, (0, padding))
        (a_high, a_low), (b_high, b_low) = split(a), split(b)
        parts = product(x, torch.cat([a_high, a_low]).mT)
        high, low = split(torch.add(*parts.chunk(2, 1)))
        ctx.rank = rank
        ctx.save_for_backward(x, weight, a_high, b_high, high)
        return torch.nn.functional.linear(
            torch.cat([x, high, low, high], 1), torch.cat([weight, b_high, b_high, b_low], 1), bias
        )

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, a, b, low = ctx.saved_tensors
        with torch.autocast(x.device.type, enabled=False):
            grad_low = grad @ b
            grad_x = (grad_low @ a).addmm_(grad, weight) if ctx.needs_input_grad[0] else None
            grad_a, grad_b = factor_gradients(x, grad, low, grad_low)
        return grad_x, None, None, grad_a[: ctx.rank], grad_b[:, : ctx.rank]
