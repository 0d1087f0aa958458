"""The decoder layer and its feed-forward half, with the reference's roundings."""

from typing import Any

import torch
from torch import Tensor
from transformers.models.deepseek_v4 import modeling_deepseek_v4 as stock

from mxfour import ops


class Norm(stock.DeepseekV4RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        return ops.rms_norm(x.bfloat16(), self.weight, self.variance_epsilon)


class Layer(stock.DeepseekV4DecoderLayer):
    def forward(
        self, hidden_states: Tensor, input_ids: Tensor | None = None, **options: Any
    ) -> Tensor:
        site = self.attn_hc(hidden_states.bfloat16(), norm=self.input_layernorm.weight)
        attended, _ = self.self_attn(site.row, **options)
        site = self.ffn_hc(site, attended, norm=self.post_attention_layernorm.weight)
        return site.expand(self.mlp(site.row, input_ids=input_ids))


class Head(stock.DeepseekV4HyperHead):
    norm_eps: float

    def forward(self, x: Tensor) -> Tensor:
        site = self.hc_fn, self.hc_scale, self.hc_base
        return ops.mhc_head(x, *site, norm_eps=self.norm_eps, eps=self.eps)[0]


def _route(router: Any, x: Tensor, **choice: Any) -> tuple[Tensor, Tensor, Tensor]:
    logits = ops.linear(x.flatten(0, -2), router.weight.bfloat16(), out_dtype=torch.float32)
    ids, weights = ops.route(logits, router.top_k, scale=router.routed_scaling_factor, **choice)
    return logits, weights, ids


class Router(stock.DeepseekV4TopKRouter):
    def forward(self, x: Tensor, _ids: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
        return _route(self, x, bias=self.e_score_correction_bias)


class HashRouter(stock.DeepseekV4HashRouter):
    def forward(self, x: Tensor, ids: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
        if ids is None:
            raise ValueError("DeepSeek-V4's first layers route by token, so they need input_ids")
        return _route(self, x, ids=self.tid2eid[ids.flatten()])


class SharedExpert(stock.DeepseekV4MLP):
    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(gated(self.gate_proj(x), self.up_proj(x), self.limit))


def gated(gate: Tensor, up: Tensor, limit: float) -> Tensor:
    """A shared expert's activation."""
    gate, up = _within(gate.float(), -torch.inf, limit), _within(up.float(), -limit, limit)
    return (torch.nn.functional.silu(gate) * up).bfloat16()


def _within(x: Tensor, low: float, high: float) -> Tensor:
    """The gradient passes at the bounds themselves, as in the routed experts."""
    clamped = x.detach().clamp(low, high)
    return x.where(clamped == x, clamped) if x.requires_grad else clamped


class Moe(stock.DeepseekV4SparseMoeBlock):
    def forward(self, x: Tensor, input_ids: Tensor | None = None) -> Tensor:
        rows = x.flatten(0, -2)
        _, weights, ids = self.gate(rows, input_ids)
        return self.experts(rows, ids, weights, addend=self.shared_experts(rows)).view(x.shape)


CLASSES: dict[type, Any] = {
    own.__base__: own for own in (Norm, Layer, Head, Router, HashRouter, SharedExpert, Moe)
}
