"""A saved adapter's factors, by the converter's reader, and as today's PEFT wants them stored."""

import json
import math
import re
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from mxfour._native import native, refusals
from mxfour.models._checkpoint import Checkpoint
from mxfour.models._folder import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from mxfour.models._modules import RoutedExperts
from mxfour.ops._lora import Lora, join_gate_and_up

PREFIX = "base_model.model."
WHOLE, _GATE, _UP = range(3)  # as convert::Part

Site = tuple[str, int, list[int]]  # transformers' name for a parameter, a part of it, and its shape

_SINGLY = re.compile(r"\.experts\.(\w+\.)?\d+\.")


def expert_sites(name: str, experts: RoutedExperts) -> list[Site]:
    count, hidden, intermediate = (
        experts.all_experts,
        experts.hidden_size,
        experts.intermediate_size,
    )
    return [
        (f"{name}.gate_up_proj", _GATE, [count, intermediate, hidden]),
        (f"{name}.gate_up_proj", _UP, [count, intermediate, hidden]),
        (f"{name}.down_proj", WHOLE, [count, hidden, intermediate]),
    ]


def read_factors(
    folder: Path, sites: list[Site], is_transposed: bool, only_experts: bool
) -> list[Lora | None]:
    """For each site [1 or E, rank, K] and [1 or E, N, rank], with the scale in the first."""
    like = torch.empty(0, device="cpu")
    with refusals():
        found, scales, tensors = native.read_adapter(
            str(folder), json.dumps(sites), is_transposed, only_experts, like
        )
    loras: list[Lora | None] = [None] * len(sites)
    for index, scale, a, b in zip(found, scales, tensors[::2], tensors[1::2], strict=True):
        a = a if scale == 1 else a * scale
        loras[index] = (a, b) if a.dim() == 3 else (a[None], b[None])
    return loras


def as_one(gate: Lora | None, up: Lora | None) -> Lora | None:
    """With their rows alternating. If they share A, as those of one parameter do, so does this."""
    if gate and up and gate[0].equal(up[0]):
        return gate[0], torch.stack([gate[1], up[1]], 2).flatten(1, 2)
    return join_gate_and_up(gate, up)


def in_todays_layout(model: Any, folder: Path, scratch: Path) -> Path:
    """`folder`, or a copy of one whose experts have a pair of factors each, or swapped ones."""
    settings = json.loads((folder / ADAPTER_CONFIG).read_bytes())
    names = [name for name in Checkpoint(folder / ADAPTER_WEIGHTS).files if ".experts." in name]
    blocks = {name: own for name, own in model.named_modules() if isinstance(own, RoutedExperts)}
    if not (names and blocks) or settings["peft_type"] != "LORA":
        return folder
    is_transposed = any(own.is_transposed for own in blocks.values())
    if not any(map(_SINGLY.search, names)) and not native.swaps_experts(str(folder), is_transposed):
        return folder

    sites = [site for name, own in blocks.items() for site in expert_sites(name, own)]
    loras = iter(read_factors(folder, sites, is_transposed, True))
    tensors = {
        name: own for name, own in load_file(folder / ADAPTER_WEIGHTS).items() if name not in names
    }
    modules = {found[1] for name in tensors if (found := re.match(rf"{PREFIX}(.*)\.lora_", name))}
    routers = {
        name
        for name in modules
        if not isinstance(_module(model, name), torch.nn.Linear | torch.nn.Embedding | None)
    }
    ranks = {}
    for name in blocks:
        gate_up, down = as_one(next(loras), next(loras)), next(loras)
        if gate_up and not is_transposed:  # gate's rows, then up's
            gate_up = gate_up[0], gate_up[1].unflatten(1, (-1, 2)).transpose(1, 2).flatten(1, 2)
        for parameter, lora, nesting in (
            ("gate_up", gate_up, ".base_layer" if down else ""),
            ("down", down, ""),
        ):
            if lora:
                ranks[f"{name}.{parameter}_proj"] = lora[0].shape[1]
                tensors[f"{PREFIX}{name}{nesting}.lora_A.weight"] = lora[0].flatten(0, 1)
                tensors[f"{PREFIX}{name}{nesting}.lora_B.weight"] = (
                    lora[1].permute(1, 2, 0).flatten(1).contiguous()
                )

    def with_first(own: dict[str, Any], key: str) -> dict[str, Any]:
        return own | {
            name: value for name, value in (settings.get(key) or {}).items() if name not in own
        }

    alphas = {
        name: math.sqrt(rank) if settings.get("use_rslora") else rank
        for name, rank in ranks.items()
    }
    settings |= dict.fromkeys(
        ("layers_to_transform", "layers_pattern", "exclude_modules", "peft_version")
    )
    settings |= {
        "target_modules": sorted(modules - routers),
        "target_parameters": [*ranks, *(f"{name}.weight" for name in sorted(routers))],
        "rank_pattern": with_first(ranks, "rank_pattern"),
        "alpha_pattern": with_first(alphas, "alpha_pattern"),
        "lora_dropout": 0.0,
    }
    save_file(tensors, scratch / ADAPTER_WEIGHTS)
    (scratch / ADAPTER_CONFIG).write_text(json.dumps(settings), encoding="utf-8")
    return scratch


def _module(model: Any, name: str) -> Any:
    try:
        return model.get_submodule(name)
    except AttributeError:  # which is refused later, by name
        return None
