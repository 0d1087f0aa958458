"""gpt-oss's experts, to and from the published layout."""

from typing import Any

import torch
from torch import Tensor

from mxfour._native import native
from mxfour.models._checkpoint import Checkpoint
from mxfour.models._modules import RoutedExperts
from mxfour.packed import BLOCK, Packed

MODEL_TYPE = "gpt_oss"
PACKED_SUFFIXES = ("_proj_blocks", "_proj_scales")

QUANTIZATION_CONFIG = {
    "modules_to_not_convert": [
        "model.layers.*.self_attn",
        "model.layers.*.mlp.router",
        "model.embed_tokens",
        "lm_head",
    ],
    "quant_method": "mxfp4",
}

_PROJECTIONS = ("gate_up_proj", "down_proj")


def tensor_names(prefix: str) -> list[str]:
    return [
        f"{prefix}.{projection}_{part}"
        for projection in _PROJECTIONS
        for part in ("blocks", "scales", "bias")
    ]


def build(
    config: Any,
    gate_up: Packed,
    gate_up_bias: Tensor,
    down: Packed,
    down_bias: Tensor,
    device: torch.device,
) -> RoutedExperts:
    """Gate and up alternate in the rows of `gate_up`."""
    return RoutedExperts(
        gate_up[:, 0::2],
        gate_up[:, 1::2],
        down,
        "gpt-oss",
        gate_bias=gate_up_bias[:, 0::2],
        up_bias=gate_up_bias[:, 1::2],
        down_bias=down_bias,
        limit=getattr(config, "swiglu_limit", None),
        device=device,
    )


def read(
    checkpoint: Checkpoint, prefix: str, config: Any, own: range, device: torch.device
) -> RoutedExperts:
    count, hidden, intermediate = (
        config.num_local_experts,
        config.hidden_size,
        config.intermediate_size,
    )

    def projection(name: str, rows: int, columns: int) -> tuple[Packed, Tensor]:
        shape = (count, rows, columns // BLOCK)
        codes = checkpoint.read(f"{name}_blocks", (*shape, BLOCK // 2), torch.uint8, own).flatten(
            -2
        )
        scales = checkpoint.read(f"{name}_scales", shape, torch.uint8, own)
        for index, expert in enumerate(own):  # here, so that an error has the checkpoint's name
            native.validate(f"{name}_scales, expert {expert}", codes[index], scales[index])
        return Packed(codes, scales), checkpoint.read(
            f"{name}_bias", shape[:2], torch.bfloat16, own
        )

    return build(
        config,
        *projection(f"{prefix}.gate_up_proj", 2 * intermediate, hidden),
        *projection(f"{prefix}.down_proj", hidden, intermediate),
        device,
    )


def publish(
    prefix: str, gate_up: Packed, gate_up_bias: Tensor, down: Packed, down_bias: Tensor
) -> dict[str, Tensor]:
    tensors = []
    for packed, bias in ((gate_up, gate_up_bias), (down, down_bias)):
        tensors += [
            packed.codes.unflatten(-1, (-1, BLOCK // 2)),
            packed.scales,
            bias.to(torch.bfloat16),
        ]
    return dict(zip(tensor_names(prefix), tensors, strict=True))


def published_state(model: torch.nn.Module) -> dict[str, Tensor]:
    """The model's state dict, with its experts on the host in the published layout."""
    state = model.state_dict()
    for prefix, module in model.named_modules():
        if isinstance(module, RoutedExperts):
            own = {name: state.pop(f"{prefix}.{name}") for name in module.state_dict()}
            gate_up, down = module.packed()
            state.update(publish(prefix, gate_up, own["gate_up_bias"], down, own["down_bias"]))
    return state
