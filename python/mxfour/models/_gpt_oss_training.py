"""gpt-oss's norms and attention layers in fewer kernels, with the same arithmetic."""

from typing import Any

import torch
from torch import Tensor
from transformers import Cache
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssAttention, GptOssRMSNorm

from mxfour.models._attention import Mask
from mxfour.models._peft_layers import apply_together
from mxfour.ops._attention import attend


class _Norm(GptOssRMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        if x.dtype != self.weight.dtype:
            return super().forward(x)
        return torch.rms_norm(x, self.weight.shape, self.weight, self.variance_epsilon).to(x.dtype)


class _Attention(GptOssAttention):
    """Without a cache, one product makes q, k and v, and attention rotates them as it reads."""

    def forward(
        self,
        hidden_states: Tensor,
        position_embeddings: tuple[Tensor, Tensor],
        attention_mask: Any,
        *more: Any,
        **options: Any,
    ) -> tuple[Tensor, Tensor | None]:
        has_cache = any(isinstance(value, Cache) for value in options.values())  # its name varies
        if more or has_cache or not isinstance(attention_mask, Mask):
            return super().forward(
                hidden_states, position_embeddings, attention_mask, *more, **options
            )
        q, k, v = (
            each.unflatten(-1, (-1, self.head_dim)).transpose(1, 2)
            for each in apply_together((self.q_proj, self.k_proj, self.v_proj), hidden_states)
        )
        visibility = attention_mask.resolve(q, options.get("position_ids"))
        dropout = self.attention_dropout if self.training else 0.0
        out = attend(q, k, v, self.sinks, visibility, self.scaling, dropout, position_embeddings)
        return self.o_proj(out.flatten(2)), None


def install(model: torch.nn.Module) -> None:
    faster: dict[type, Any] = {GptOssRMSNorm: _Norm, GptOssAttention: _Attention}
    for module in model.modules():
        if type(module) in faster:
            module.__class__ = faster[type(module)]
