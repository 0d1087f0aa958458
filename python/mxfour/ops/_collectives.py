"""Exchanges between ranks with their gradients, and the sum of slots that follows them."""

from typing import Any

import torch
from torch import Tensor

from mxfour._ranks import Ranks


def shared(ranks: Ranks, tensor: Tensor) -> Tensor:
    """A tensor that all ranks have and each uses in part, so its gradient is their sum."""
    return _Sum.apply(tensor, ranks, False)


def summed(ranks: Ranks, tensor: Tensor) -> Tensor:
    """The ranks' sum in FP32, which all go on to use alike."""
    return _Sum.apply(tensor, ranks, True)


def exchanged(ranks: Ranks, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
    return _Exchange.apply(rows, ranks, sent, received)


def sum_slots(slots: Tensor, ids: Tensor, weights: Tensor | None, addend: Tensor | None) -> Tensor:
    """As the expert block sums BF16 `slots` [T, k, H]: in FP32, by ascending expert."""
    terms = slots.float() if weights is None else slots * weights.float()[..., None]
    tokens = torch.arange(len(ids), device=ids.device)[:, None]
    total, *rest = terms[tokens, ids.argsort(dim=1, stable=True)].unbind(1)
    for term in rest if addend is None else (*rest, addend):
        total = total + term
    return total.bfloat16()


def _total(ranks: Ranks, tensor: Tensor) -> Tensor:
    return ranks.sum(tensor.to(torch.float32, copy=True)).to(tensor.dtype)


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, ranks: Ranks, is_forward: bool) -> Tensor:
        ctx.ranks, ctx.is_forward = ranks, is_forward
        return _total(ranks, tensor) if is_forward else tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad if ctx.is_forward else _total(ctx.ranks, grad), None, None


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, ranks: Ranks, sent: list[int], received: list[int]
    ) -> Tensor:
        ctx.ranks, ctx.back = ranks, (received, sent)
        return ranks.exchange(rows, sent, received)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.ranks.exchange(grad, *ctx.back), None, None, None
