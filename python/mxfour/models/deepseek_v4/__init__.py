"""DeepSeek-V4 in its published layout: transformers' model, with our modules inside it."""

from collections.abc import Collection
from typing import Any

MODEL_TYPE = "deepseek_v4"

# Without o_a_proj, whose groups stock PEFT cannot run an adapter on.
ADAPTED_PROJECTIONS = ("kv_proj", "o_b_proj", "q_a_proj", "q_b_proj")


def check_targets(config: Any, targets: Collection[str]) -> None:
    if "mhc" in targets and config.model_type != MODEL_TYPE:
        raise ValueError(f"{config.model_type} has no hyper-connections for the target mhc")
