"""Packed experts and MLPs in compressed-tensors' MXFP4 layout, where each is a linear layer."""

from typing import Any

import torch
from torch import Tensor

from mxfour._native import native
from mxfour.models._checkpoint import Checkpoint
from mxfour.models._modules import GatedMlp, RoutedExperts
from mxfour.packed import BLOCK, Packed

METHOD, FORMAT = "compressed-tensors", "mxfp4-pack-quantized"
CODES, SCALES = ".weight_packed", ".weight_scale"

_PARTS = ("gate_proj", "up_proj", "down_proj")


def settings(model: Any, sites: list[str]) -> dict[str, Any]:
    """The `quantization_config` of a model whose modules `sites` are packed."""
    weights = {"num_bits": 4, "type": "float", "symmetric": True, "strategy": "group"}
    weights |= {"group_size": BLOCK, "scale_dtype": "torch.uint8"}
    within = tuple(f"{site}." for site in sites)
    return {
        "quant_method": METHOD,
        "format": FORMAT,
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
        "ignore": [
            name
            for name, module in model.named_modules()
            if isinstance(module, torch.nn.Linear) and not name.startswith(within)
        ],
    }


def layer_names(model_type: str, site: str, expert: int | None) -> list[str]:
    """Gate's, up's and down's, of one expert or of a dense MLP."""
    if model_type == "mixtral":
        return [f"{site.replace('.mlp.', '.block_sparse_moe.')}.{expert}.w{n}" for n in (1, 3, 2)]
    return [f"{site}.{part}" if expert is None else f"{site}.{expert}.{part}" for part in _PARTS]


def check_others(checkpoint: Checkpoint, layers: list[list[str]], more: tuple[str, ...]) -> None:
    """Refuses any further tensor of the module that has these layers, such as a zero point."""
    known = {name + end for own in layers for name in own for end in (CODES, SCALES, *more)}
    module = layers[0][0].rpartition(".")[0].removesuffix("0")
    for name in checkpoint.files.keys() - known:
        if name.startswith(module):
            raise ValueError(f"the checkpoint has {name}, for which the model has no place")


def read(checkpoint: Checkpoint, layers: list[str], rows: int, columns: int) -> Packed:
    """The layers' weights, each [rows, columns], along a new first axis."""
    codes = torch.empty((len(layers), rows, columns // 2), dtype=torch.uint8, device="cpu")
    scales = codes.new_empty((len(layers), rows, columns // BLOCK))
    for index, layer in enumerate(layers):
        codes[index] = checkpoint.read(layer + CODES, codes.shape[1:], torch.uint8)
        scales[index] = checkpoint.read(layer + SCALES, scales.shape[1:], torch.uint8)
        native.validate(layer + SCALES, codes[index], scales[index])
    return Packed(codes, scales)


def published_state(model: Any) -> dict[str, Tensor]:
    """The model's state dict, with its packed weights on the host."""
    state = model.state_dict()
    for site, module in model.named_modules():
        if not isinstance(module, RoutedExperts | GatedMlp):
            continue
        is_dense = isinstance(module, GatedMlp)
        experts: Any = module.expert if is_dense else module
        for name in module.state_dict():
            del state[f"{site}.{name}"]
        gate_up, down = experts.packed()
        for index in range(experts.num_experts):
            layers = layer_names(model.config.model_type, site, None if is_dense else index)
            weights = gate_up[index, 0::2], gate_up[index, 1::2], down[index]
            for layer, weight in zip(layers, weights, strict=True):
                state[layer + CODES] = weight.codes.clone(memory_format=torch.contiguous_format)
                state[layer + SCALES] = weight.scales.clone(memory_format=torch.contiguous_format)
        if experts.down_bias is not None:
            both = experts.gate_up_bias[0]
            biases = both[0::2], both[1::2], experts.down_bias[0]
            state |= {f"{n}.bias": b.bfloat16() for n, b in zip(layers, biases, strict=True)}
    return state
