"""A DeepSeek-V4's tensors under the native model's names for them."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from mxfour.models._stock import Parts, Unsupported, base_of, in_use, joined

_TYPES = {"router": torch.bfloat16, "compressing": torch.bfloat16, "choices": torch.int64}
_FP8 = ("qkv", "out", "query", "shared_up", "shared_down", "narrow", "index_query")


def parts_of(layer: Any) -> Parts:
    attention, mlp = layer.self_attn, layer.mlp
    shared = mlp.shared_experts
    return Parts(
        attention,
        [
            [attention.q_a_proj, attention.kv_proj],
            [attention.o_b_proj],
            [attention.q_b_proj],
            [shared.gate_proj, shared.up_proj],
            [shared.down_proj],
        ],
        [layer.input_layernorm, layer.post_attention_layernorm],
        mlp.gate,
        mlp.experts,
        [*_connection(layer.attn_hc), *_connection(layer.ffn_hc)],
    )


def last_connection(backbone: Any) -> list[Tensor]:
    return _connection(backbone.hc_head, "hc_")


def of_connection(name: str, parameters: Sequence[Tensor]) -> dict[str, Tensor]:
    named = zip(("fn", "scale", "base"), parameters, strict=True)
    return {f"{name}.{part}": tensor for part, tensor in named}


def of_layer(parts: Parts) -> dict[str, Any]:
    attention, router = parts.attention, parts.router
    tensors = {
        "attention_gain": parts.norms[0].weight,
        "experts_gain": parts.norms[1].weight,
        "query_gain": attention.q_a_norm.weight,
        "key_gain": attention.kv_norm.weight,
        "sinks": attention.sinks,
        "router": router.weight,
        "router_bias": router._buffers.get("e_score_correction_bias"),
        "choices": router._buffers.get("tid2eid"),
        **of_connection("attention", parts.connections[:3]),
        **of_connection("experts", parts.connections[3:]),
        **_projections("narrow", [attention.o_a_proj]),
    }
    for name, modules in zip(_FP8, parts.sites, strict=False):
        tensors |= _projections(name, [*map(base_of, modules)])
    compressor = attention.compressor
    indexer = getattr(compressor, "indexer", None)
    compressing: list[torch.nn.Module] = []
    for name, own in (("compressor", compressor), ("indexer", indexer)):
        if own is not None:
            tensors |= {name: own.position_bias, f"{name}.gain": own.kv_norm.weight}
            compressing += own.kv_proj, own.gate_proj
    if indexer is not None:
        tensors |= _projections("index_query", [indexer.q_b_proj])
        compressing.append(indexer.scorer.weights_proj)
    return tensors | (_projections("compressing", compressing) if compressing else {})


def type_of(name: str, others: Collection[str]) -> torch.dtype:
    if (matrix := name.partition(".")[0]) in _FP8:
        return torch.uint8 if f"{matrix}.scales" in others else torch.bfloat16
    return _TYPES.get(name, torch.float32)


def quantises(backbone: Any) -> bool:
    """What `load` was given as `qdq`."""
    return base_of(backbone.layers[0].self_attn.kv_proj).dense.qdq is not None


def _connection(module: Any, prefix: str = "") -> list[Tensor]:
    return [in_use(module)._parameters[prefix + name] for name in ("fn", "scale", "base")]


def _projections(name: str, modules: Sequence[Any]) -> dict[str, Tensor]:
    if any("dense" not in module._modules for module in modules):
        raise Unsupported("an adapter on o_a_proj, a compressor or an indexer")
    weights, scales = (
        [module._modules["dense"]._buffers[part] for module in modules]
        for part in ("weight", "scales")
    )
    return {name: joined(weights)} | (
        {} if scales[0] is None else {f"{name}.scales": joined(scales)}
    )
