"""How a published checkpoint names transformers' tensors, and states its FP8 blocks."""

import re
from typing import Any

from mxfour.fp8 import BLOCKS

# Applied in order.
_RENAMINGS = [
    (r"^model\.", ""),
    (r"^lm_head", "head"),
    (r"^embed_tokens", "embed"),
    (r"^hc_head\.hc_", "hc_head_"),
    (r"\.(attn|ffn)_hc\.", r".hc_\1_"),
    (r"\.input_layernorm", ".attn_norm"),
    (r"\.post_attention_layernorm", ".ffn_norm"),
    (r"\.self_attn", ".attn"),
    (r"\.mlp", ".ffn"),
    (r"\.compressor\.indexer(?:\.scorer)?\.(q_b_proj|weights_proj)", r".indexer.\1"),
    (r"\.compressor\.indexer", ".indexer.compressor"),
    (r"\.compressor\.kv_norm", ".compressor.norm"),
    (r"\.shared_experts\.gate_proj", ".shared_experts.w1"),
    (r"\.shared_experts\.down_proj", ".shared_experts.w2"),
    (r"\.shared_experts\.up_proj", ".shared_experts.w3"),
    (r"\.(q_a|q_b|kv|gate|o_a|o_b)_proj", r".w\1"),
    (r"\.q_a_norm", ".q_norm"),
    (r"\.sinks", ".attn_sink"),
    (r"\.position_bias", ".ape"),
    (r"\.e_score_correction_bias", ".bias"),
]


def published(name: str) -> str:
    """Of a tensor or a module."""
    for pattern, replacement in _RENAMINGS:
        name = re.sub(pattern, replacement, name)
    return name


def fp8_block(settings: dict[str, Any]) -> int:
    """From the contents of config.json."""
    sides = (settings.get("quantization_config") or {}).get("weight_block_size") or [128, 128]
    if sides not in [[side, side] for side in BLOCKS]:
        raise ValueError(f"config.json's weight_block_size must be 128 or 32 twice, got {sides}")
    return int(sides[0])
