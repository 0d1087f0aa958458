"""The vocabulary head: FP32 logits from frozen BF16 weights, and losses that hold few."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mxfour.ops._common import check_device, check_integers, wants_grad
from mxfour.ops._exact import frozen_linear, product

IGNORE = -100
CHUNK_LOGITS = 2**27


def chunk_rows(vocabulary: int) -> int:
    """How many tokens' logits exist at a time: a power of two, which suits the products' tiles."""
    return 1 << (max(1, CHUNK_LOGITS // vocabulary).bit_length() - 1)


def logits(x: Tensor, weight: Tensor) -> Tensor:
    """FP32 [..., V] from BF16 or FP32 `x` [..., H] and frozen BF16 `weight` [V, H]."""
    _check("logits", x, weight)
    return frozen_linear(x, weight)


def log_probs(x: Tensor, weight: Tensor, targets: Tensor, *, scale: float = 1.0) -> Tensor:
    """FP32 [...]: the log-probability of each of `targets` [...] under `scale * logits(x, weight)`.

    A target of -100 gives 0. Any other outside the vocabulary gives NaN.
    """
    return interruptible_log_probs(x, weight, targets, scale, lambda: None)


def cross_entropy(
    x: Tensor, weight: Tensor, targets: Tensor, *, scale: float = 1.0, reduction: str = "mean"
) -> Tensor:
    """Minus `log_probs`: its "mean" over the targets that count (0 if none), "sum" or "none"."""
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"cross_entropy: reduction must be mean, sum or none, got {reduction!r}")
    losses = -log_probs(x, weight, targets, scale=scale)
    if reduction == "mean":
        return losses.sum() / (targets != IGNORE).sum().clamp(min=1)
    return losses.sum() if reduction == "sum" else losses


def interruptible_log_probs(
    x: Tensor, weight: Tensor, targets: Tensor, scale: float, between_chunks: Callable[[], None]
) -> Tensor:
    _check("log_probs", x, weight)
    check_integers("log_probs", "targets", targets, weight.device)
    if targets.shape != x.shape[:-1]:
        raise ValueError(
            f"log_probs: targets must have shape {list(x.shape[:-1])}, got {list(targets.shape)}"
        )
    rows = x.reshape(-1, x.shape[-1])
    return _LogProbs.apply(
        rows, weight, targets.flatten().long(), scale, wants_grad(x), between_chunks
    ).view(targets.shape)


def _check(op: str, x: Tensor, weight: Tensor) -> None:
    if weight.dtype != torch.bfloat16 or x.dtype not in (torch.bfloat16, torch.float32):
        raise TypeError(
            f"{op}: weight must be bfloat16, and x bfloat16 or float32; "
            f"got {weight.dtype} and {x.dtype}"
        )
    if weight.dim() != 2 or x.dim() == 0 or x.shape[-1] != weight.shape[1] or 0 in weight.shape:
        raise ValueError(
            f"{op}: x must have shape [..., H] and weight [V, H], "
            f"got {list(x.shape)} and {list(weight.shape)}"
        )
    check_device(op, weight.device, x=x)
    if wants_grad(weight):
        raise ValueError(f"{op}: weight must be frozen; it gets no gradient")


class _LogProbs(torch.autograd.Function):
    """A token's result depends on its own row alone. So the forward pass works out that slope
    while it has the logits, and the backward pass only scales it."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        targets: Tensor,
        scale: float,
        with_slopes: bool,
        between_chunks: Callable[[], None],
    ) -> Tensor:
        safe = targets.clamp(0, len(weight) - 1)
        result = x.new_empty(len(x), dtype=torch.float32)
        slopes = torch.empty_like(x, dtype=torch.float32) if with_slopes else None
        step = chunk_rows(len(weight))
        for first in range(0, len(x), step):
            between_chunks()
            rows = slice(first, first + step)
            result[rows] = _chunk(
                x[rows], weight, safe[rows], scale, None if slopes is None else slopes[rows]
            )
        ignored = targets == IGNORE
        if slopes is not None:
            ctx.save_for_backward(slopes.masked_fill_(ignored[:, None], 0))
        ctx.scale = scale
        return result.masked_fill_(safe != targets, torch.nan).masked_fill_(ignored, 0)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.saved_tensors[0] * (ctx.scale * grad[:, None]), None, None, None, None, None


def _chunk(
    x: Tensor, weight: Tensor, targets: Tensor, scale: float, slopes: Tensor | None
) -> Tensor:
    scores = product(x, weight.mT)
    scores = (scores if scale == 1 else scores.mul_(scale)).log_softmax(1)
    chosen = scores.gather(1, targets[:, None])
    if slopes is not None:
        # The target's own term stays in FP32: rounding a probability near 1 would swamp 1 - p.
        others = torch.exp(scores, out=torch.empty_like(scores, dtype=x.dtype))
        del scores
        others.scatter_(1, targets[:, None], 0)
        torch.sub(-chosen.expm1() * weight[targets], product(others, weight), out=slopes)
    return chosen[:, 0]
