"""A folder's config.json and generation_config.json, checked before anything is built from them."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from transformers import AutoConfig, GenerationConfig

from mxfour.models._folder import blaming

GENERATION = "generation_config.json"
MAX_LAYERS, MAX_SIDE = 1024, 2**20  # as in the converter

_SIDES = (
    *("vocab_size", "hidden_size", "intermediate_size", "moe_intermediate_size", "head_dim"),
    *("num_attention_heads", "num_key_value_heads", "num_local_experts", "num_experts"),
    *("n_routed_experts", "num_experts_per_tok"),
)

# Settings that change what is drawn and that our sampler lacks, each with the value that is off.
FILTERS = {"top_h": None, "typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0}
_PROCESSORS = {"encoder_repetition_penalty": 1, "guidance_scale": 1} | dict.fromkeys(
    (
        *("bad_words_ids", "begin_suppress_tokens", "exponential_decay_length_penalty"),
        *("forced_bos_token_id", "forced_eos_token_id", "min_length", "no_repeat_ngram_size"),
        *("encoder_no_repeat_ngram_size", "sequence_bias", "suppress_tokens", "stop_strings"),
        *("watermarking_config", "max_time"),
    )
)
_RANGES = {
    **dict.fromkeys(("temperature", "repetition_penalty", "guidance_scale"), (0, math.inf)),
    **dict.fromkeys(("top_p", "min_p", *FILTERS), (0, 1)),
    **dict.fromkeys(("presence_penalty", "frequency_penalty"), (-math.inf, math.inf)),
}
_COUNTS = (
    "top_k",
    "min_new_tokens",
    "max_new_tokens",
    "min_length",
    "max_length",
    "num_beams",
    "no_repeat_ngram_size",
)


def read_config(folder: Path) -> Any:
    given = json.loads((folder / "config.json").read_bytes())
    if str(given.get("model_type")).startswith("deepseek_v41"):
        raise ValueError("config.json: this is DeepSeek-V4.1, whose backbone is not supported")
    check_sizes(given)
    with blaming("config.json"):
        return AutoConfig.from_pretrained(folder, trust_remote_code=False)


def check_sizes(given: Mapping[str, Any]) -> None:
    limits = {"num_hidden_layers": MAX_LAYERS} | dict.fromkeys(_SIDES, MAX_SIDE)
    if given.get("use_sliding_window", True):
        limits["sliding_window"] = 2**31 - 1
    for name, most in limits.items():
        if type(value := given.get(name)) is int and not 1 <= value <= most:
            raise ValueError(f"config.json: {name} must be from 1 to {most:,}, got {value:,}")


def read_generation_config(folder: Path) -> Any:
    """None if the folder has none."""
    if not (folder / GENERATION).exists():
        return None
    for name, value in json.loads((folder / GENERATION).read_bytes()).items():
        if value is not None and (wanted := _fault(name, value)):
            raise ValueError(f"{GENERATION}: {name} must be {wanted}, got {json.dumps(value)[:60]}")
    with blaming(GENERATION):
        return GenerationConfig.from_pretrained(folder)


def beyond_the_sampler(generation: Any) -> list[str]:
    given = {name: getattr(generation, name, None) for name in FILTERS | _PROCESSORS}
    return [
        name for name, off in (FILTERS | _PROCESSORS).items() if given[name] and given[name] != off
    ]


def _fault(name: str, value: Any) -> str | None:
    """What the value should have been."""
    if name in _RANGES:
        low, high = _RANGES[name]
        if type(value) not in (int, float) or not (low <= value <= high and math.isfinite(value)):
            return "a number" + ("" if low else " from 0 to 1" if high == 1 else ", at least 0")
    elif name in _COUNTS and not (type(value) is int and value >= 0):
        return "a whole number, at least 0"
    elif name.endswith("_token_id") and any(
        type(each) is not int for each in (value if isinstance(value, list) else [value])
    ):
        return "a token's id, or a list of them"
    elif name == "do_sample" and type(value) is not bool:
        return "true or false"
    return None
