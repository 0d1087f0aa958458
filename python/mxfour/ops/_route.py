from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from mxfour._native import native
from mxfour.ops._common import as_floats, check_integers, check_rows

SCORINGS = ("sqrtsoftplus", "softmax")


def route(
    logits: Tensor,
    top_k: int,
    scoring: str = "sqrtsoftplus",
    *,
    bias: Tensor | None = None,
    ids: Tensor | None = None,
    scale: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """int32 ids [..., top_k], best first with ties to the lower id, and their weights, which have
    the type of `logits` [..., E] and sum to `scale`.

    "sqrtsoftplus" weighs by each chosen score's share, and "softmax" by the softmax of the chosen
    logits. `bias` [E] moves the choice alone. Given `ids`, as in a hash layer, nothing is chosen.
    """
    check_rows("route", "logits", logits, "..., E")
    *lead, count = logits.shape
    if scoring not in SCORINGS:
        raise ValueError(f"route: scoring must be {' or '.join(SCORINGS)}, got {scoring!r}")
    if not 1 <= top_k <= count:
        raise ValueError(f"route: top_k must be from 1 to {count}, got {top_k}")
    if bias is not None:
        if ids is not None:
            raise ValueError("route: give bias or ids, not both")
        bias = as_floats("route", "bias", bias.detach(), (count,), logits.device)
    rows, shape = logits.contiguous().view(-1, count), (*lead, top_k)
    if ids is None:
        chosen = rows.new_empty((len(rows), top_k), dtype=torch.int32)
    else:
        check_integers("route", "ids", ids, logits.device)
        if ids.shape != shape:
            raise ValueError(f"route: ids must have shape {list(shape)}, got {list(ids.shape)}")
        chosen = ids.clamp(-1, count).int().contiguous().view(-1, top_k)
    weights = _Route.apply(rows, scoring == "softmax", scale, bias, ids is None, chosen)
    return chosen.view(shape), weights.view(shape)


class _Route(torch.autograd.Function):
    """Fills `ids` if it `chooses`."""

    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        softmax: bool,
        scale: float,
        bias: Tensor | None,
        chooses: bool,
        ids: Tensor,
    ) -> Tensor:
        weights = logits.new_empty(ids.shape)
        native.route(logits, softmax, scale, bias, chooses, ids, weights)
        ctx.save_for_backward(logits, ids)
        ctx.how = softmax, scale
        return weights

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        logits, ids = ctx.saved_tensors
        grad_logits = torch.empty_like(logits)
        native.route_backward(logits, *ctx.how, ids, grad.contiguous(), grad_logits)
        return grad_logits, *[None] * 5
