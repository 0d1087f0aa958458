"""Whole models with generated weights: ours, and transformers' own on BF16 weights."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from transformers import AutoModelForCausalLM, DeepseekV4Config, GptOssConfig, Qwen3MoeConfig

from mxfour.bench.shapes import MODELS, QWEN3, V4_MODELS
from mxfour.generation._method import with_generate
from mxfour.models import deepseek_v4
from mxfour.models.deepseek_v4 import generated
from mxfour.models.generated import bf16_gpt_oss, packed_moe


def config_of(name: str) -> Any:
    if name == QWEN3:
        return Qwen3MoeConfig(
            num_hidden_layers=48,
            head_dim=128,
            norm_topk_prob=True,
            max_position_embeddings=40960,
            rope_parameters={"rope_type": "default", "rope_theta": 1e6},
        )
    if name not in V4_MODELS:
        return GptOssConfig(**MODELS[name])
    yarn = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 65536}
    layers, experts = V4_MODELS[name]
    return DeepseekV4Config(
        num_hidden_layers=layers,
        n_routed_experts=experts,
        compress_ratios=[0, 0, *[4, 128] * 21][:layers],
        rope_parameters=yarn,
    )


def packed_model(config: Any, generator: torch.Generator) -> Any:
    is_v4 = config.model_type == deepseek_v4.MODEL_TYPE
    return with_generate((generated.packed_v4 if is_v4 else packed_moe)(config, generator))


def peer_model(config: Any, generator: torch.Generator) -> Any:
    is_v4 = config.model_type == deepseek_v4.MODEL_TYPE
    return (generated.bf16_v4 if is_v4 else bf16_gpt_oss)(config, generator)


def peer_bytes(config: Any) -> int:
    with torch.device("meta"):
        return 2 * int(AutoModelForCausalLM.from_config(config).num_parameters())


def peer_context(config: Any, device: torch.device) -> AbstractContextManager[Any]:
    """transformers 5.17 runs DeepSeek-V4 in BF16 only under autocast."""
    return torch.autocast(device.type, torch.bfloat16, config.model_type == deepseek_v4.MODEL_TYPE)
