"""A new drafter for a model, in a published layout."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mxfour.models.drafters.layout import DFLASH, DSPARK, Layout, read_layout
from mxfour.models.drafters.network import Ends, Trained
from mxfour.models.drafters.qwen import COPIES, QwenNetwork

_TAPS = 5
_MOST_GROUP = 16  # heads to a key, as the kernels take them


def usual_taps(layers: int) -> tuple[int, ...]:
    """Evenly spread, up to what leaves the last layer."""
    count = min(_TAPS, layers)
    return tuple(layers * (i + 1) // count for i in range(count))


def fresh_layout(
    target: Any, taps: Sequence[int], mask: int, kind: str, layers: int, rows: int, rank: int
) -> Layout:
    """`target` is a config, whose heads the drafter takes over where its layers can have them."""
    hidden, heads = target.hidden_size, target.num_attention_heads
    size = getattr(target, "head_dim", None) or hidden // heads
    groups = getattr(target, "num_key_value_heads", None) or heads
    if size > 128 or heads > _MOST_GROUP * groups:
        size, groups = 128, max(1, hidden // 1024)
        heads = 8 * groups
    block = {"mask_token_id": mask, "target_layer_ids": [each - 1 for each in taps]}
    heads_of_dspark = {
        "markov_rank": rank,
        "markov_head_type": "vanilla",
        "enable_confidence_head": True,
        "confidence_head_with_markov": rank > 0,
    }
    return read_layout(
        {
            "architectures": [DFLASH if kind == "dflash" else DSPARK],
            "model_type": "qwen3",
            "dtype": "bfloat16",
            "vocab_size": target.vocab_size,
            "hidden_size": hidden,
            "intermediate_size": -(-hidden // 24) * 64,
            "num_hidden_layers": layers,
            "num_attention_heads": heads,
            "num_key_value_heads": groups,
            "head_dim": size,
            "max_position_embeddings": target.max_position_embeddings,
            "rms_norm_eps": 1e-6,
            "rope_theta": 1e6,
            "num_target_layers": target.num_hidden_layers,
            "block_size": rows,
            **({"dflash_config": block} if kind == "dflash" else block | heads_of_dspark),
        }
    )


class FreshNetwork(QwenNetwork):
    """With random weights, all of which can be trained."""

    def __init__(self, layout: Layout, ends: Ends, generator: torch.Generator) -> None:
        super().__init__(layout, _Initial(layout, generator), ends)
        self.trained = {name: Trained(m.merged()[0].float()) for name, m in self.matrices.items()}
        self.matrices = dict(self.trained)

    def parameters(self) -> dict[str, Tensor]:
        return self.loose | {f"{name}.weight": own.weight for name, own in self.trained.items()}

    @torch.no_grad()
    def published(self) -> dict[str, Tensor]:
        """Copies on the host."""
        tensors = self.loose | {f"{n}.weight": m.merged()[0] for n, m in self.trained.items()}
        if self.layout.kind == DSPARK:
            tensors |= zip(COPIES, self.ends[:2], strict=True)
        return {name: own.to("cpu", torch.bfloat16, copy=True) for name, own in tensors.items()}


class _Initial:
    """Answers for a checkpoint."""

    def __init__(self, layout: Layout, generator: torch.Generator) -> None:
        self.layers, self.generator = layout.config.num_hidden_layers, generator
        self.types: dict[str, str] = {}

    def read(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        if len(shape) == 1 or name == QwenNetwork.markov[1]:
            return torch.full(shape, float(name.endswith("norm.weight")), dtype=dtype, device="cpu")
        deviation = 0.5 if name == QwenNetwork.markov[0] else 0.5 / math.sqrt(shape[1])
        if name.endswith(("o_proj.weight", "down_proj.weight")):
            deviation /= math.sqrt(2 * self.layers)
        normal = torch.randn(shape, generator=self.generator, device=self.generator.device)
        return (normal * deviation).to(dtype)
