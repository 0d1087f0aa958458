"""The sizes of published models and of their expert blocks."""

from typing import NamedTuple

_ALL_TOKENS = (1, 4, 16, 64, 256, 1024, 4096, 16384)


class Shape(NamedTuple):
    experts: int
    hidden: int
    intermediate: int
    top_k: int
    recipe: str
    tokens: tuple[int, ...] = _ALL_TOKENS


SHAPES = {
    "gpt-oss-20b": Shape(32, 2880, 2880, 4, "gpt-oss"),
    "gpt-oss-120b": Shape(128, 2880, 2880, 4, "gpt-oss"),
    "deepseek-v4-flash": Shape(256, 4096, 2048, 6, "deepseek-v4"),
    "deepseek-v4.1-drafter": Shape(128, 5120, 1152, 3, "deepseek-v4.1", (1, 5, 10, 20)),
}

# Where each differs from transformers' GptOssConfig.
MODELS = {
    "gpt-oss-20b": {"num_hidden_layers": 24, "num_local_experts": 32},
    "gpt-oss-120b": {"num_hidden_layers": 36, "num_local_experts": 128},
}
