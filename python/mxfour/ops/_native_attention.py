"""The native model's attention in both directions, for heads that have been turned already."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from mxfour._native import PAGE_TOKENS, Owned, native
from mxfour.kernels import forced_kernels

SIZES = (32, 64, 128)

_LOG2_E = math.log2(math.e)


def attend_natively(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    lengths: list[int],
    window: int,
    scale: float,
) -> Tensor:
    """For texts of these `lengths`, laid end to end through the batch."""
    batch, heads, length, size = q.shape
    qkv = torch.cat([x.transpose(1, 2) for x in (q, k, v)], 2).flatten(0, 1)
    if size not in SIZES:
        qkv = torch.nn.functional.pad(qkv, (0, min(s for s in SIZES if s > size) - size))
    out = _Attention.apply(qkv.contiguous(), sinks, heads, lengths, window, scale)
    return out[..., :size].unflatten(0, (batch, length))


def _no_turns(qkv: Tensor) -> Tensor:
    turns = qkv.new_zeros((len(qkv), qkv.shape[2]))
    turns[:, : qkv.shape[2] // 2] = 1
    return turns


class _Attention(torch.autograd.Function):
    """The kernels' own sinks are BF16 and frozen, so these join afterwards, by the rows' totals."""

    @staticmethod
    def forward(
        ctx: Any,
        qkv: Tensor,
        sinks: Tensor | None,
        heads: int,
        lengths: list[int],
        window: int,
        scale: float,
    ) -> Tensor:
        tokens, all_heads, size = qkv.shape
        out = qkv.new_empty((tokens, heads, size))
        log_totals = qkv.new_empty((tokens, heads), dtype=torch.float32)
        cache = qkv.new_empty((0, (all_heads - heads) // 2, 2, PAGE_TOKENS * size))
        no_pages = torch.empty(0, dtype=torch.int32, device="cpu")
        starts, kernels = [0] * len(lengths), forced_kernels(qkv.device)
        plan = Owned(native.plan_attention(cache, heads, window, starts, lengths, no_pages))
        arguments = _no_turns(qkv), scale, None, None, None, kernels, out, log_totals
        native.attend(plan.number, qkv, cache, *arguments)
        if sinks is not None:
            with_sinks = torch.logaddexp2(log_totals, sinks.float() * _LOG2_E)
            out.mul_((log_totals - with_sinks).exp2_()[..., None])
            log_totals = with_sinks
        ctx.save_for_backward(qkv, sinks, out, log_totals)
        ctx.settings = lengths, window, scale, kernels
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (qkv, sinks, out, log_totals), grad = ctx.saved_tensors, grad.contiguous()
        lengths, window, scale, kernels = ctx.settings
        plan = Owned(native.plan_attention_backward(qkv, out.shape[1], window, lengths))
        grad_qkv, grad_sinks = torch.empty_like(qkv), None
        arguments = _no_turns(qkv), scale, None, None, kernels, out, log_totals, grad, grad_qkv
        native.attend_backward(plan.number, qkv, *arguments)
        if ctx.needs_input_grad[1]:
            shares = (sinks.float() * _LOG2_E - log_totals).exp2_()
            grad_sinks = -(shares * (out.float() * grad).sum(2)).sum(0)
        return grad_qkv, grad_sinks, None, None, None, None
