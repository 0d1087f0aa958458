"""What transformers' attention modules need to compute as the reference does.

Their own code, cache and masks stay. Only the small modules inside them change.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask
from transformers.models.deepseek_v4 import modeling_deepseek_v4 as stock

from mxfour import ops
from mxfour.models._peft_layers import adopt_wrappers
from mxfour.models.deepseek_v4.layers import Norm
from mxfour.ops._shared_kv import shared_kv_attention

NAME = "mxfour_shared_kv"

_KV_BLOCK = 64
_INDEX_BLOCK = 32
_INDEX_SCORES = 2**26  # at a time


def install(attention: Any, qdq: bool) -> None:
    compressor = attention.compressor
    attention.register_forward_pre_hook(adopt_wrappers)
    attention.q_b_norm = _HeadNorm(attention.config.rms_norm_eps)
    for owner in filter(None, (attention, compressor)) if qdq else ():
        owner.kv_norm.__class__ = _KvNorm
        owner.kv_norm.plain = attention.head_dim - attention.config.qk_rope_head_dim
    if compressor is not None:
        compressor.register_forward_hook(_in_bf16)
    if (indexer := getattr(compressor, "indexer", None)) is not None:
        indexer.scorer.__class__ = _Scorer
        indexer.scorer.qdq = qdq


class Rotary(stock.DeepseekV4RotaryEmbedding):
    """Its cosines and sines stay FP32."""

    def forward(self, x: Tensor, *more: Any, **options: Any) -> tuple[Tensor, Tensor]:
        return super().forward(x.new_empty(0, dtype=torch.float32), *more, **options)


class _HeadNorm(torch.nn.Module):
    """The reference rounds after each of these operators."""

    def __init__(self, eps: float) -> None:
        super().__init__()
        self.eps = eps

    def forward(self, q: Tensor) -> Tensor:
        with torch.autocast(q.device.type, enabled=False):
            return q * (q.square().mean(-1, keepdim=True) + self.eps).rsqrt()


class _KvNorm(Norm):
    """The reference quantises after the rotation, but only the values that it leaves alone."""

    plain: int

    def forward(self, x: Tensor) -> Tensor:
        kv = super().forward(x)
        return torch.cat([ops.qdq(kv[..., : self.plain], _KV_BLOCK), kv[..., self.plain :]], -1)


def _in_bf16(_module: Any, _inputs: Any, out: tuple[Tensor, Any]) -> tuple[Tensor, Any]:
    """Before its first window closes, a compressor's result has the type of its FP32 inputs."""
    return out[0].bfloat16(), out[1]


class _Scorer(stock.DeepseekV4IndexerScorer):
    """Scores only choose, so they have no gradient."""

    qdq: bool

    @torch.no_grad()
    def forward(self, q: Tensor, keys: Tensor, x: Tensor) -> Tensor:
        with torch.autocast(q.device.type, enabled=False):
            if self.qdq:
                q, keys = (_to_fp4(_hadamard(each)) for each in (q, keys))
            step = max(1, _INDEX_SCORES // max(1, len(q) * q.shape[2] * keys.shape[1]))
            score = super().forward
            parts = zip(q.split(step, 1), x.split(step, 1), strict=True)
            return torch.cat([score(own, keys, rows) for own, rows in parts], 1)


@cache
def _signs(size: int, device: torch.device) -> Tensor:
    matrix = torch.ones((1, 1), dtype=torch.float32, device=device)
    while len(matrix) < size:
        matrix = torch.kron(matrix.new_tensor([[1, 1], [1, -1]]), matrix)
    return matrix


def _hadamard(x: Tensor) -> Tensor:
    return (x.float() @ _signs(x.shape[-1], x.device) * x.shape[-1] ** -0.5).bfloat16()


def _to_fp4(x: Tensor) -> Tensor:
    """E2M1 under the least power of two at which nothing in a block saturates."""
    blocks = x.float().unflatten(-1, (-1, _INDEX_BLOCK))
    fraction, exponent = (blocks.abs().amax(-1, keepdim=True) / 6).clamp(min=2**-126).frexp()
    scale = (exponent - (fraction == 0.5).int() + 127).bitwise_left_shift(23).view(torch.float32)
    size = blocks.abs() / scale
    step = scale * torch.where(size < 2, 0.5, torch.where(size < 4, 1.0, 2.0))
    return ((blocks / step).round() * step).flatten(-2)


def _attention(
    _module: Any, query: Tensor, key: Tensor, _value: Tensor, mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    if options["dropout"]:
        raise ValueError('attention_dropout needs attn_implementation="eager"')
    rows, keys = query.transpose(1, 2).bfloat16(), key[:, 0].bfloat16()
    shape = (*rows.shape[:2], keys.shape[1])
    bias = rows.new_zeros(()) if mask is None else mask[:, 0]
    sinks, scale = options["s_aux"], options["scaling"]
    return shared_kv_attention(rows, keys, bias.expand(shape), sinks, scale), None


AttentionInterface.register(NAME, _attention)
AttentionMaskInterface.register(NAME, eager_mask)
