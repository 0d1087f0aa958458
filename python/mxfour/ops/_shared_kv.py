"""Attention in which all heads share one set of keys, which are the values too."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from mxfour.ops._exact import product

CHUNK_SCORES = 2**27

_MOST_QUERIES = 512


def shared_kv_attention(q: Tensor, kv: Tensor, bias: Tensor, sinks: Tensor, scale: float) -> Tensor:
    """BF16 `q` [B, T, heads, D] on `kv` [B, S, D], with `bias` [B, T, S] added to the FP32 scores.

    It works through a few queries at a time, on those keys alone that one of them can see.
    """
    out: Tensor = _Attention.apply(q, kv, bias, sinks.float(), scale)
    return out


def _chunks(q: Tensor, bias: Tensor) -> Iterator[tuple[tuple[int, slice], Tensor | slice]]:
    """Some queries of one sequence, and their keys."""
    _, length, heads, _ = q.shape
    step = max(1, min(_MOST_QUERIES, CHUNK_SCORES // (heads * bias.shape[2])))
    for index in range(len(q)):
        for first in range(0, length, step):
            rows = index, slice(first, first + step)
            if length <= step:  # finding the keys waits for the device
                yield rows, slice(None)
            else:
                yield rows, (bias[rows].amax(0) > torch.finfo(bias.dtype).min).nonzero()[:, 0]


def _shares(q: Tensor, keys: Tensor, bias: Tensor, sinks: Tensor, scale: float) -> Tensor:
    """FP32 [T heads, S + padding]. The sink's is the last, and `keys` is padded to match."""
    scores = product(q.flatten(0, 1), keys.mT).view(*q.shape[:2], -1)
    padded = torch.nn.functional.pad(bias.float(), (0, len(keys) - bias.shape[1]), value=-torch.inf)
    torch.add(padded[:, None], scores, alpha=scale, out=scores)
    scores[..., -1] = sinks
    return scores.softmax(-1).flatten(0, 1)


def _padded(keys: Tensor) -> Tensor:
    """With a row of zeros for the sink, and up to a multiple of eight, for the fast products."""
    return torch.nn.functional.pad(keys, (0, 0, 0, 8 - len(keys) % 8))


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, kv: Tensor, bias: Tensor, sinks: Tensor, scale: float
    ) -> Tensor:
        out = q.new_empty(q.shape)
        for rows, columns in _chunks(q, bias):
            keys = _padded(kv[rows[0], columns])
            shares = _shares(q[rows], keys, bias[rows][:, columns], sinks, scale)
            out[rows] = product(shares.bfloat16(), keys).view(-1, *q.shape[2:])
        ctx.save_for_backward(q, kv, bias, sinks, out)
        ctx.scale = scale
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, kv, bias, sinks, out = ctx.saved_tensors
        grad_q, grad_sinks = torch.empty_like(q), torch.zeros_like(sinks)
        grad_kv = torch.zeros_like(kv, dtype=torch.float32)
        for rows, columns in _chunks(q, bias):
            own, given = bias[rows][:, columns], grad[rows].flatten(0, 1)
            keys = _padded(kv[rows[0], columns])
            shares = _shares(q[rows], keys, own, sinks, ctx.scale)
            along = (given * out[rows].flatten(0, 1).float()).sum(1, keepdim=True)
            slopes = product(given, keys.mT).sub_(along).mul_(shares)
            grad_sinks += slopes[:, -1].view(-1, len(sinks)).sum(0)
            slopes = slopes.bfloat16()
            grad_q[rows] = product(slopes, keys).mul_(ctx.scale).view(-1, *q.shape[2:])
            as_keys = product(slopes.mT, q[rows].flatten(0, 1))
            both = product(shares.bfloat16().mT, given).add_(as_keys, alpha=ctx.scale)
            grad_kv[rows[0], columns] += both[: own.shape[1]]
        return grad_q, grad_kv, None, grad_sinks, None
