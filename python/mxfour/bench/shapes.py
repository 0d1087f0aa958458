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


V41_DRAFTER = "deepseek-v4.1-drafter"

SHAPES = {
    "gpt-oss-20b": Shape(32, 2880, 2880, 4, "gpt-oss"),
    "gpt-oss-120b": Shape(128, 2880, 2880, 4, "gpt-oss"),
    "deepseek-v4-flash": Shape(256, 4096, 2048, 6, "deepseek-v4"),
    V41_DRAFTER: Shape(128, 5120, 1152, 3, "deepseek-v4.1", (1, 5, 10, 20)),
}

# Where each differs from transformers' GptOssConfig.
MODELS = {
    "gpt-oss-20b": {"num_hidden_layers": 24, "num_local_experts": 32},
    "gpt-oss-120b": {"num_hidden_layers": 36, "num_local_experts": 128},
}

ENGINE_CASES = ("stream", "many", "ragged", "prompt", "context", "cached", "attention", "adapter")
SERVE_CASES = ("http", "vllm")
TRAINER_CASES = ("loops", "score", "grpo", "attention")

QWEN3 = "qwen3-30b-a3b"
V4_MODELS = {  # layers and experts
    "deepseek-v4-flash-4-layers": (4, 256),
    "deepseek-v4-flash-160-experts": (43, 160),  # as many as an H200 has room for
    "deepseek-v4-flash": (43, 256),
}


class Layer(NamedTuple):
    """A dense projection, of which `few_rows` outputs are wanted for up to 8 tokens."""

    rows: int
    columns: int
    kind: str = "bf16"  # or "f32", or "fp8" in blocks of 128
    groups: int = 1
    few_rows: int | None = None

    def rows_for(self, tokens: int) -> int:
        return self.few_rows if self.few_rows and tokens <= 8 else self.rows


# Muse Spark Open's are those of one GPU in eight.
DENSE = {
    "muse-spark": {
        "qkv_gate": Layer(2304, 8192),
        "o": Layer(8192, 1024),
        "pooler": Layer(4096, 8192),
        "unpooler": Layer(8192, 4096, few_rows=1024),
        "router": Layer(256, 8192, "f32"),
    },
    "gpt-oss-20b": {
        "qkv": Layer(5120, 2880),
        "o": Layer(2880, 4096),
        "router": Layer(32, 2880),
        "head": Layer(201088, 2880),
    },
    "deepseek-v4-flash": {
        "wq_a": Layer(1024, 4096, "fp8"),
        "wq_b": Layer(32768, 1024, "fp8"),
        "wo_a": Layer(1024, 4096, "fp8", groups=8),
        "wo_b": Layer(4096, 8192, "fp8"),
        "gate_up": Layer(4096, 4096, "fp8"),
        "down": Layer(4096, 2048, "fp8"),
    },
}

HIDDEN = {"deepseek-v4-flash": 4096, "deepseek-v4.1-flash": 5120, "deepseek-v4-pro": 7168}
