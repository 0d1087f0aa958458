"""A DeepSeek-V4 of any size with random weights, built on a device without a file."""

import copy
import math
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from mxfour.generated import random_normal, random_packed, random_routing
from mxfour.models._load import install_native
from mxfour.models.deepseek_v4.loading import build, experts_of
from mxfour.models.deepseek_v4.names import published
from mxfour.models.deepseek_v4.placement import homes_of

_FP8_DEVIATION = 64


class Weights:
    """Answers for a checkpoint, with values that keep activations near 1."""

    def __init__(self, config: Any, generator: torch.Generator, block: int = 128) -> None:
        self.config, self.generator, self.block = config, generator, block
        self.types: dict[str, str] = {}
        self.scales = torch.empty(0)  # of the codes that were read last

    def read(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        generator = self.generator
        if dtype == torch.int8:
            packed = random_packed((shape[0], 2 * shape[1]), generator)
            self.scales = packed.scales
            return packed.codes.view(dtype)
        if dtype == torch.float8_e4m3fn:
            exponent = 127 - round(math.log2(_FP8_DEVIATION * math.sqrt(shape[1])))
            self.scales = torch.full([-(-side // self.block) for side in shape], exponent).byte()
            return random_normal(shape, generator, _FP8_DEVIATION).clamp(-448, 448).to(dtype)
        if dtype == torch.float8_e8m0fnu:
            return self.scales.view(dtype)
        if dtype == torch.int64:
            return random_routing(shape[0], self.config.n_routed_experts, shape[1], generator)[0]
        if len(shape) == 1:
            return (random_normal(shape, generator, 0.1) + name.endswith("norm.weight")).to(dtype)
        deviation = 1 if name.startswith("embed") else 1 / math.sqrt(shape[-1])
        return random_normal(shape, generator, deviation).to(dtype)


def packed_v4(config: Any, generator: torch.Generator) -> Any:
    """A model as `mxfour.load` gives it. The layers' experts are copies of one another."""
    first: dict[torch.device, Any] = {}

    def experts(*arguments: Any) -> Any:
        if (home := arguments[-1]) in first:
            return copy.deepcopy(first[home])
        return first.setdefault(home, experts_of(*arguments))

    homes = homes_of(config, generator.device, None, None, may_move=True)
    model = build(
        config,
        config.to_dict(),
        Weights(config, generator),
        generator.device,
        homes,
        read_experts=experts,
    )
    install_native(model)
    return model


def bf16_v4(config: Any, generator: torch.Generator) -> Any:
    """transformers' own model, with weights of the same scale."""
    with generator.device:
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    weights = Weights(config, generator)
    for name, tensor in model.state_dict().items():
        for part in tensor if tensor.dim() == 3 else [tensor]:
            part.copy_(weights.read(published(name), part.shape, part.dtype))
    return model.eval()
