"""Causal attention with sinks, a sliding window and packed documents, in linear memory."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from mxfour.ops._common import check_device, is_recording, wants_grad
from mxfour.ops._native_attention import SIZES, attend_natively

CHUNK_SCORES = 2**25
_MAX_CHUNK_QUERIES = 256


@dataclass
class Visibility:
    """A token sees itself and those before it that have its document's number and are in reach."""

    documents: Tensor  # [B, T]
    window: int | None

    @property
    def reach(self) -> int:
        return min(self.window or self.documents.shape[1], self.documents.shape[1])

    @cached_property
    def lengths(self) -> list[int] | None:
        """Of the documents, row after row, unless one goes on after another has begun."""
        lengths = []
        for row in self.documents.cpu():
            numbers, counts = row.unique_consecutive(return_counts=True)
            if len(numbers.unique()) < len(numbers):
                return None
            lengths += counts.tolist()
        return lengths


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    sinks: Tensor | None = None,
    window: int | None = None,
    documents: Tensor | None = None,
    scale: float | None = None,
) -> Tensor:
    """Attends `q` [B, heads, T, D] to `k` and `v` [B, groups, T, D], and gives [B, T, heads, D].

    Each head's entry of `sinks` joins its softmax as a score without a value. `window` counts the
    token itself. Tokens see only those with the same number in `documents` [B, T].
    """
    if (
        q.dim() != 4
        or k.shape != v.shape
        or (k.shape[:1], k.shape[2:]) != (q.shape[:1], q.shape[2:])
    ):
        raise ValueError(
            "attention: q must have shape [B, heads, T, D], and k and v [B, groups, T, D]; "
            f"got {list(q.shape)}, {list(k.shape)} and {list(v.shape)}"
        )
    batch, heads, length, _ = q.shape
    if not k.shape[1] or heads % k.shape[1]:
        raise ValueError(f"attention: {heads} heads do not divide into {k.shape[1]} groups")
    if not (q.is_floating_point() and q.dtype == k.dtype == v.dtype):
        raise TypeError(
            "attention: q, k and v must have one floating-point type, "
            f"got {q.dtype}, {k.dtype} and {v.dtype}"
        )
    if window is not None and window < 1:
        raise ValueError(f"attention: window must be at least 1, got {window}")
    if documents is None:
        documents = q.new_zeros((batch, length), dtype=torch.int32)
    check_device("attention", q.device, k=k, v=v)
    for name, tensor, shape in (
        ("sinks", sinks, (heads,)),
        ("documents", documents, (batch, length)),
    ):
        if tensor is not None:
            check_device("attention", q.device, **{name: tensor})
            if tensor.shape != shape:
                raise ValueError(
                    f"attention: {name} must have shape {list(shape)}, got {list(tensor.shape)}"
                )
    return attend(q, k, v, sinks, Visibility(documents, window), scale)


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    visibility: Visibility,
    scale: float | None,
    dropout: float = 0.0,
) -> Tensor:
    """`attention` without its checks."""
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    if q.numel() == 0:
        return q.transpose(1, 2).clone()
    with torch.autocast(q.device.type, enabled=False):
        fits = q.dtype == torch.bfloat16 and q.shape[-1] <= SIZES[-1] and q.shape[1] <= 1024
        if fits and scale > 0 and not dropout and not is_recording() and visibility.lengths:
            return attend_natively(q, k, v, sinks, visibility.lengths, visibility.reach, scale)
        return _chunked(q, k, v, sinks, visibility, scale, dropout)


def _chunked(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    visibility: Visibility,
    scale: float,
    dropout: float,
) -> Tensor:
    """A few queries at a time in FP32. The backward pass forms each chunk's scores again."""
    batch, heads, length, _ = q.shape
    groups, documents, reach = k.shape[1], visibility.documents, visibility.reach

    def chunk(queries: Tensor, k: Tensor, v: Tensor, first: int) -> Tensor:
        end = first + queries.shape[2]
        start = max(0, first + 1 - reach)
        places = torch.arange(start, end, device=q.device)
        distance = places[first - start :, None] - places
        hidden = documents[:, first:end, None] != documents[:, None, start:end]
        hidden = hidden | (distance < 0) | (distance >= reach)

        grouped = (queries.float() * scale).reshape(batch, groups, -1, q.shape[-1])
        scores = (grouped @ k[:, :, start:end].mT).view(batch, heads, end - first, -1)
        scores = scores.masked_fill(hidden[:, None], -torch.inf)
        if sinks is not None:
            column = sinks.float().view(-1, 1, 1).expand(batch, -1, end - first, 1)
            scores = torch.cat([scores, column], -1)
        weights = torch.nn.functional.dropout(scores.softmax(-1)[..., : end - start], dropout)
        out = weights.reshape(batch, groups, -1, end - start) @ v[:, :, start:end]
        return out.view(queries.shape).transpose(1, 2).to(q.dtype)

    step = min(max(1, CHUNK_SCORES // (batch * heads * (reach + 1))), _MAX_CHUNK_QUERIES)
    k, v = k.float(), v.float()
    chunks = zip(q.split(step, 2), range(0, length, step), strict=True)
    if wants_grad(q, k, v, sinks):
        parts = [checkpoint(chunk, each, k, v, at, use_reentrant=False) for each, at in chunks]
    else:
        parts = [chunk(each, k, v, at) for each, at in chunks]
    return torch.cat(parts, 1)
