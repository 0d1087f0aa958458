"""Attention on a GPU, through PyTorch's flex attention.

A batch is laid end to end and padded to a power of two, and the masks are data. So there are few
kernels to compile, and which one a call gets never depends on earlier calls.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from mxfour.ops._rotary import Rotation, rotate

BLOCK = 128
_SHORTEST = 1024
_MAX_COMPILATIONS = 64

# With this mask and heads of 64, PyTorch's own tiles of 128 take twice as long in the forward pass.
_HOPPER_TILES = {
    **{f"fwd_BLOCK_{side}": 64 for side in ("M", "N")},
    **{f"bwd_BLOCK_{side}": 64 for side in ("M1", "N1", "M2", "N2")},
    "bwd_num_warps": 4,
}


def block_mask(documents: Tensor, reach: int) -> BlockMask:
    """Works on whole blocks, so nothing has an entry for each pair of tokens."""
    batch, length = documents.shape
    total = max(_SHORTEST, 1 << (batch * length - 1).bit_length())
    places = torch.arange(total, dtype=torch.int32, device=documents.device)
    first = torch.maximum(places - (reach - 1), places - places % length)  # key of each query
    first = first.where(places < batch * length, places)
    numbers = torch.nn.functional.pad(documents.flatten().int(), (0, total - batch * length))

    def is_visible(_batch: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (key >= first[query]) & (numbers[key] == numbers[query])

    # Rows are blocks of queries, and columns blocks of keys.
    starts, (earliest, latest) = places[::BLOCK], first.view(-1, BLOCK).aminmax(dim=1)
    lowest, highest = numbers.view(-1, BLOCK).aminmax(dim=1)
    some = (starts <= starts[:, None]) & (starts + BLOCK > earliest[:, None])
    some &= (lowest <= highest[:, None]) & (highest >= lowest[:, None])
    every = (starts < starts[:, None]) & (starts >= latest[:, None])
    every &= (lowest == highest[:, None]) & (highest == lowest[:, None])
    return BlockMask.from_kv_blocks(
        *_listed(some & ~every), *_listed(every), BLOCK_SIZE=BLOCK, mask_mod=is_visible
    )


def flex(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    mask: BlockMask,
    scale: float,
    rotation: Rotation | None,
) -> Tensor:
    batch, heads, length, _ = q.shape
    padding = mask.seq_lengths[0] - batch * length

    def end_to_end(x: Tensor) -> Tensor:
        """From [B, heads, T, D] to [tokens, heads, D], without a copy if there is no padding."""
        x = x.expand(batch, -1, -1, -1).transpose(1, 2).flatten(0, 1)
        return torch.nn.functional.pad(x, (0, 0, 0, 0, 0, padding)) if padding else x

    angles = [end_to_end(part[:, None]) for part in rotation or ()]
    with torch._dynamo.config.patch(recompile_limit=_MAX_COMPILATIONS):
        out = _compiled()(*map(end_to_end, (q, k, v)), angles, sinks, mask, scale, _tiles(q))
    return (out[: batch * length] if padding else out).view(batch, length, heads, -1)


def _tiles(q: Tensor) -> dict[str, int]:
    is_measured = q.shape[-1] == 64 and q.dtype == torch.bfloat16
    return (
        _HOPPER_TILES if is_measured and torch.cuda.get_device_capability(q.device)[0] == 9 else {}
    )


def _listed(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's count, and its columns with the chosen ones first."""
    ones = blocks.int()[None, None]
    return ones.sum(-1, dtype=torch.int32), ones.argsort(descending=True, stable=True).int()


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    angles: list[Tensor],
    sinks: Tensor | None,
    mask: BlockMask,
    scale: float,
    tiles: Any,
) -> Tensor:
    if angles:
        q, k = rotate(q, *angles), rotate(k, *angles)
    q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
    extra: Any
    out, extra = flex_attention(
        q,
        k,
        v,
        block_mask=mask,
        scale=scale,
        enable_gqa=True,
        kernel_options=tiles,
        return_aux=AuxRequest(lse=True),
    )
    out, lse = (x.squeeze(0).transpose(0, 1) for x in (out, extra.lse))
    if sinks is not None:
        out = (out * torch.sigmoid(lse - sinks.float())[..., None]).to(q.dtype)
    return out.contiguous()


@cache
def _compiled() -> Callable[..., Tensor]:
    # Without "deterministic", a reduction's order would follow from a race between candidates.
    options: Any = {"deterministic": True, "emulate_precision_casts": True}
    return torch.compile(_attend, fullgraph=True, dynamic=False, options=options)
