"""A block drafter's attention in training, where one text has many anchors."""

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

CHUNK_SCORES = 2**28

KeysAndValues = tuple[Tensor, Tensor]


def block_attention(
    q: Tensor,
    own: KeysAndValues,
    context: KeysAndValues,
    anchors: Tensor,
    window: int | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """`q` [N, A, B, heads, D] has a block of B rows for each of `anchors` [N, A].

    A row sees all of its block's `own` [N, A, B, groups, D], and the `context` [N, T, groups, D]
    before its anchor, or the last `window` positions of that. Plain products keep the gradients
    repeatable. Where the scores come in chunks, the backward pass forms each again.
    """
    _, count, rows, heads, size = q.shape
    length, groups = context[0].shape[1:3]
    dtype = q.dtype if q.is_cuda else torch.float32  # most CPUs multiply that faster
    keys, values = (each.to(dtype).transpose(1, 2) for each in context)

    def chunk(q: Tensor, own_keys: Tensor, own_values: Tensor, anchors: Tensor) -> Tensor:
        # [N, groups, anchors, rows x heads of a group, D]
        q = (q.to(dtype) * size**-0.5).unflatten(3, (groups, -1)).movedim(3, 1).flatten(3, 4)
        own_keys, own_values = (each.to(dtype).movedim(3, 1) for each in (own_keys, own_values))
        distance = anchors[:, None, :, None, None] - torch.arange(length, device=q.device)
        is_hidden = (distance < 1) | (distance > (window or length))
        before = (q.flatten(2, 3) @ keys.mT).unflatten(2, q.shape[2:4])
        parts = [before.masked_fill_(is_hidden, -torch.inf), q @ own_keys.mT]
        if sinks is not None:
            column = sinks.to(dtype).view(groups, 1, -1).repeat(1, 1, rows)[..., None]
            parts.append(column.expand(*q.shape[:-1], 1))
        shares = torch.cat(parts, -1).softmax(-1).split([each.shape[-1] for each in parts], -1)
        out = (shares[0].flatten(2, 3) @ values).view(q.shape) + shares[1] @ own_values
        return out.unflatten(3, (rows, -1)).movedim(1, 3).flatten(3, 4)

    step = max(1, CHUNK_SCORES // (len(q) * rows * heads * length))
    if count <= step:
        return chunk(q, *own, anchors).to(q.dtype)
    chunks = zip(*(each.split(step, 1) for each in (q, *own, anchors)), strict=True)
    return torch.cat([checkpoint(chunk, *c, use_reentrant=False) for c in chunks], 1).to(q.dtype)
