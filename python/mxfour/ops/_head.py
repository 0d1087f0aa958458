"""The vocabulary head: FP32 logits from frozen BF16 weights, and losses that hold few."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from mxfour._native import native
from mxfour.kernels import forced_kernels
from mxfour.ops._common import check_device, check_integers, wants_grad
from mxfour.ops._exact import frozen_linear, product

IGNORE = -100
CHUNK_LOGITS = 3 * 2**26

_TILE_ROWS = 192  # of a GPU's widest product


def chunk_rows(vocabulary: int, device: torch.device) -> int:
    """How many tokens' logits exist at a time."""
    rows = max(1, CHUNK_LOGITS // vocabulary // (1 if device.type == "cuda" else 4))
    return rows if rows < _TILE_ROWS else rows - rows % _TILE_ROWS


def logits(x: Tensor, weight: Tensor) -> Tensor:
    """FP32 [..., V] from BF16 or FP32 `x` [..., H] and frozen BF16 `weight` [V, H]."""
    _check("logits", x, weight)
    return frozen_linear(x, weight)


def log_probs(x: Tensor, weight: Tensor, targets: Tensor, *, scale: float = 1.0) -> Tensor:
    """FP32 [...]: the log-probability of each of `targets` [...] under `scale * logits(x, weight)`.

    A target of -100 gives 0. Any other outside the vocabulary gives NaN.
    """
    return Head(weight, scale).log_probs(x, targets)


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


class Scores(NamedTuple):
    """As in mxfour/head.h. The first two have gradients."""

    log_probs: Tensor
    entropy: Tensor
    mean_logit: Tensor
    log_sum_of_squares: Tensor
    is_likeliest: Tensor


class Head(NamedTuple):
    weight: Tensor
    scale: float = 1.0
    temperature: float = 1.0
    between_chunks: Callable[[], None] = lambda: None

    def log_probs(self, x: Tensor, targets: Tensor) -> Tensor:
        _check("log_probs", x, self.weight)
        check_integers("log_probs", "targets", targets, self.weight.device)
        if targets.shape != x.shape[:-1]:
            raise ValueError(
                f"log_probs: targets must have shape {list(x.shape[:-1])}, "
                f"got {list(targets.shape)}"
            )
        rows, flat = x.reshape(-1, x.shape[-1]), targets.flatten().long()
        return _Scores.apply(rows, flat, self, wants_grad(x), False)[0].view(targets.shape)

    def scores(self, x: Tensor, targets: Tensor) -> Scores:
        """Of BF16 rows [T, H] and int64 `targets` [T], none of them ignored."""
        return Scores(*_Scores.apply(x, targets, self, wants_grad(x), True))

    def score_in_chunks(
        self,
        x: Tensor,
        targets: Tensor,
        figures: Tensor | None,
        slopes: Tensor | None,
        of_entropy: bool = False,
    ) -> Tensor:
        weight, found = self.weight, x.new_empty(len(x), dtype=torch.float32)
        is_native = x.dtype == torch.bfloat16 and x.shape[1] % 8 == 0
        if is_native:
            x, weight, targets = _aligned(x), _aligned(weight), targets.contiguous()
        settings = self.scale, self.temperature, forced_kernels(x.device)
        for rows in self._chunks(len(x)):
            own = [None if each is None else each[rows] for each in (found, figures, slopes)]
            if is_native:
                native.score(x[rows], weight, targets[rows], *settings, *own, of_entropy)
            else:
                found[rows] = self._score_wide(x[rows], targets[rows], own[2])
        return found

    def _chunks(self, count: int) -> Iterator[slice]:
        step = chunk_rows(len(self.weight), self.weight.device)
        for first in range(0, count, step):
            self.between_chunks()
            yield slice(first, first + step)

    def _score_wide(self, x: Tensor, targets: Tensor, slopes: Tensor | None) -> Tensor:
        """For rows that the kernels do not take, all in FP32."""
        safe = targets.clamp(0, len(self.weight) - 1)[:, None]
        scores = product(x, self.weight.mT).mul_(self.scale / self.temperature).log_softmax(1)
        chosen = scores.gather(1, safe)
        if slopes is not None:
            slopes.copy_(
                product(scores.exp_().neg_().scatter_(1, safe, -chosen.expm1()), self.weight)
            )
        return chosen.masked_fill(safe != targets[:, None], torch.nan)[:, 0]


def _aligned(rows: Tensor) -> Tensor:
    rows = rows.contiguous()
    return rows.clone() if not torch.compiler.is_compiling() and rows.data_ptr() % 16 else rows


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


class _Scores(torch.autograd.Function):
    """A token's result depends on its own row alone. So the forward pass works out that slope
    while it has the logits, and the backward pass only scales it. Few losses read the entropy, so
    its slope waits until one does."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, targets: Tensor, head: Head, has_slopes: bool, has_figures: bool
    ) -> tuple[Tensor, ...]:
        slopes = x.new_empty(x.shape, dtype=torch.float32) if has_slopes else None
        figures = x.new_empty((len(x), 4), dtype=torch.float32) if has_figures else None
        found, ignored = head.score_in_chunks(x, targets, figures, slopes), targets == IGNORE
        if slopes is not None:
            slopes.masked_fill_(ignored[:, None], 0)
        ctx.save_for_backward(slopes, *((x, targets) if has_figures else ()))
        ctx.head = head
        ctx.set_materialize_grads(False)
        others = [] if figures is None else [each.clone() for each in figures.unbind(1)]
        ctx.mark_non_differentiable(*others[1:])
        return found.masked_fill_(ignored, 0), *others

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor | None, *others: Tensor | None) -> tuple[Any, ...]:
        (slopes, *inputs), head = ctx.saved_tensors, ctx.head
        factor = head.scale / head.temperature
        result = torch.zeros_like(slopes) if grad is None else slopes * (factor * grad[:, None])
        if others and others[0] is not None:
            head.score_in_chunks(*inputs, None, slopes := torch.empty_like(slopes), of_entropy=True)
            result.addcmul_(slopes, factor * others[0][:, None])
        return result, None, None, None, None
