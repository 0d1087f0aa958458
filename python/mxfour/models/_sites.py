"""Finds the modules of a model that can be packed, and rebuilds them from packed weights."""

import inspect
from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu

from mxfour._ranks import Ranks
from mxfour.models import _compressed, _gpt_oss
from mxfour.models._attention import LAYER_TYPES
from mxfour.models._checkpoint import Checkpoint
from mxfour.models._modules import GatedMlp, ModelExperts, RoutedExperts
from mxfour.models._private import gate_of
from mxfour.models._sharded import own_experts
from mxfour.packed import Packed, quantize


class Site(ABC):
    """One module to replace. Its weights are packed one by one as they arrive."""

    weights: tuple[str, ...]

    def __init__(self, name: str, module: Any) -> None:
        self.name, self.module = name, module
        self.packed: dict[str, Packed] = {}
        self.own = slice(None)  # of its experts

    def share_among(self, ranks: Ranks | None) -> None:
        if ranks is not None:
            if isinstance(self, MlpSite):
                raise ValueError("this model has no routed experts for the ranks to share")
            own = own_experts(ranks, self.module.num_experts)
            self.own = slice(own.start, own.stop)

    def pack(self, weight: str, values: Tensor) -> None:
        expected = self.module.get_parameter(weight).shape
        if values.shape != expected:
            raise ValueError(f"must have shape {list(expected)}, got {list(values.shape)}")
        values = values[self.own]
        self.packed[weight] = quantize(
            values.mT if getattr(self.module, "is_transposed", False) else values
        )

    @abstractmethod
    def build(self, device: torch.device) -> torch.nn.Module: ...

    @abstractmethod
    def read(
        self, checkpoint: Checkpoint, config: Any, own: range, device: torch.device
    ) -> torch.nn.Module:
        """As `build`, from a checkpoint that is packed already."""

    def _refuse(self) -> ValueError:
        return ValueError(
            f"{self.name} ({type(self.module).__name__}) cannot be packed: "
            "it does not compute down(silu(gate) * up)"
        )


class GptOssSite(Site):
    weights = ("gate_up_proj", "down_proj")

    def build(self, device: torch.device) -> torch.nn.Module:
        gate_up, down = (self.packed[weight] for weight in self.weights)
        module = self.module
        gate_up_bias, down_bias = (
            module.gate_up_proj_bias[self.own],
            module.down_proj_bias[self.own],
        )
        return _gpt_oss.build(module.config, gate_up, gate_up_bias, down, down_bias, device)

    def read(
        self, checkpoint: Checkpoint, config: Any, own: range, device: torch.device
    ) -> torch.nn.Module:
        return _gpt_oss.read(checkpoint, self.name, config, own, device)


class ExpertsSite(Site):
    """transformers' standard experts: gate's rows, then up's."""

    weights = ("gate_up_proj", "down_proj")

    def __init__(self, name: str, module: Any) -> None:
        super().__init__(name, module)
        gate, up = _probe(2, 8, 8)
        if module.has_bias or not torch.allclose(
            gate_of(module)(torch.cat([gate, up], -1)), silu(gate) * up
        ):
            raise self._refuse()

    def build(self, device: torch.device) -> torch.nn.Module:
        gate_up, down = (self.packed[weight] for weight in self.weights)
        half = down.shape[-1]
        return RoutedExperts(gate_up[:, :half], gate_up[:, half:], down, "silu", device=device)

    def read(
        self, checkpoint: Checkpoint, config: Any, own: range, device: torch.device
    ) -> torch.nn.Module:
        count, hidden, width = self.module.down_proj.shape
        layers = [_compressed.layer_names(config.model_type, self.name, e) for e in range(count)]
        _compressed.check_others(checkpoint, layers, ())
        gates, ups, downs = ([layers[expert][part] for expert in own] for part in range(3))
        gate, up = (_compressed.read(checkpoint, each, width, hidden) for each in (gates, ups))
        down = _compressed.read(checkpoint, downs, hidden, width)
        return RoutedExperts(gate, up, down, "silu", device=device)


class MlpSite(Site):
    layers = ("gate_proj", "up_proj", "down_proj")
    weights = tuple(f"{layer}.weight" for layer in layers)

    def __init__(self, name: str, module: Any) -> None:
        super().__init__(name, module)
        # The names say little: some such modules add a clamp, a multiplier or another activation.
        x, gate, up, down = _probe(4, 8, 8)
        stand_ins = {key: x.new_zeros(8) for key, _ in module.named_parameters()}
        stand_ins.update(zip(self.weights, (gate, up, down), strict=True))
        if (
            len(inspect.signature(module.forward).parameters) != 1
            or any(not key.startswith(self.layers) for key in stand_ins)
            or not torch.allclose(
                torch.func.functional_call(module, stand_ins, x),
                (silu(x @ gate.T) * (x @ up.T)) @ down.T,
            )
        ):
            raise self._refuse()

    def build(self, device: torch.device) -> torch.nn.Module:
        gate, up, down = (self.packed[weight][None] for weight in self.weights)
        biases = (getattr(self.module, layer).bias for layer in self.layers)
        gate_bias, up_bias, down_bias = (None if bias is None else bias[None] for bias in biases)
        return GatedMlp(
            ModelExperts(
                gate,
                up,
                down,
                "silu",
                gate_bias=gate_bias,
                up_bias=up_bias,
                down_bias=down_bias,
                device=device,
            )
        )

    def read(
        self, checkpoint: Checkpoint, config: Any, own: range, device: torch.device
    ) -> torch.nn.Module:
        names = _compressed.layer_names(config.model_type, self.name, None)
        _compressed.check_others(
            checkpoint, [names], () if self.module.up_proj.bias is None else (".bias",)
        )
        for name, layer, weight in zip(
            names, map(self.module.get_submodule, self.layers), self.weights, strict=True
        ):
            self.packed[weight] = _compressed.read(checkpoint, [name], *layer.weight.shape)[0]
            if layer.bias is not None:
                bias = checkpoint.read(f"{name}.bias", layer.bias.shape, torch.bfloat16)
                layer.bias = torch.nn.Parameter(bias)
        return self.build(device)


def find_sites(model: Any) -> list[Site]:
    """The model's experts or, if it has none, its gated MLPs."""
    modules = list(model.named_modules())
    kind = GptOssSite if model.config.model_type == _gpt_oss.MODEL_TYPE else ExpertsSite
    sites: list[Site] = [
        kind(name, module) for name, module in modules if getattr(module, "has_gate", False)
    ]
    sites = sites or [
        MlpSite(name, module)
        for name, module in modules
        if all(
            isinstance(getattr(module, layer, None), torch.nn.Linear) for layer in MlpSite.layers
        )
    ]
    if not sites:
        raise ValueError(
            f"{type(model).__name__} has neither transformers' standard experts "
            "nor a gated MLP to pack"
        )
    return sites


def attention_linears(model: torch.nn.Module) -> list[tuple[str, torch.nn.Linear]]:
    """The projections of every attention layer, each with its name within that layer."""
    return [
        (name, child)
        for module in model.modules()
        if type(module).__name__.endswith("Attention")
        for name, child in module.named_children()
        if isinstance(child, torch.nn.Linear)
    ]


def check_attention(model: Any) -> None:
    """Refuses a model in which the target "attention" would pass over some layers."""
    count = sum(type(module).__name__.endswith("Attention") for module in model.modules())
    if not attention_linears(model):
        raise ValueError(f"{type(model).__name__} has no attention projections to adapt")
    if count < model.config.num_hidden_layers:
        kinds = set(getattr(model.config, "layer_types", None) or ()) - LAYER_TYPES
        others = " and ".join(sorted(kinds)) or "another kind"
        raise ValueError(
            f"{model.config.model_type} has layers of {others}, which "
            "the target attention cannot adapt; train the experts alone, with --targets experts"
        )


def _probe(*shape: int) -> Tensor:
    """Values large enough to meet any clamp."""
    return 30 * torch.randn(
        shape, dtype=torch.float64, device="cpu", generator=torch.Generator().manual_seed(0)
    )
