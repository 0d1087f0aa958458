"""PEFT creates, names, saves and switches the adapters. Here their arithmetic moves to our ops.

Importing PEFT takes seconds, so this file does it only once PEFT has been at the model.
"""

import sys
from collections.abc import Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor

from mxfour.models._private import before_merging
from mxfour.ops._common import wants_grad
from mxfour.ops._exact import frozen_linear
from mxfour.ops._lora import Lora, bf16_linear

_NOT_IN_PLACE = (
    "packed weights cannot be read or changed in place, so an adapter on them cannot be "
    "merged or initialised from them; leave it unmerged, or use `mxfour merge`"
)


class _AbsentWeight(torch.nn.Parameter):
    @property
    def data(self) -> Tensor:  # type: ignore[override]
        raise RuntimeError(_NOT_IN_PLACE)


class _WidenedLinear(torch.nn.Linear):
    """On a CPU without BF16 instructions, PyTorch's backward pass is tens of times as slow."""

    def forward(self, input: Tensor) -> Tensor:
        is_bf16 = input.dtype == self.weight.dtype == torch.bfloat16
        if input.is_cpu and is_bf16 and wants_grad(input) and not self.weight.requires_grad:
            return frozen_linear(input, self.weight, self.bias).bfloat16()
        return super().forward(input)


def absent_weight(shape: tuple[int, ...], device: torch.device) -> torch.nn.Parameter:
    """A packed weight's shape and device, in no memory. It is FP32 so that its adapters are."""
    if "peft.tuners.tuners_utils" in sys.modules:  # which may be what is asking
        _guard_merges()
    nothing = torch.full((), torch.nan, dtype=torch.float32, device=device)
    return _AbsentWeight(nothing.expand(shape), requires_grad=False)


def packed_layers(model: torch.nn.Module) -> Iterator[Any]:
    """PEFT's layers on packed weights."""
    for layer in model.modules():
        base = layer._modules.get("base_layer") and layer.get_base_layer()  # type: ignore[operator]
        if hasattr(base, "qweight") or isinstance(getattr(base, "weight", None), _AbsentWeight):
            yield layer


@cache
def _guard_merges() -> None:
    """PEFT merges layer by layer, so it would have dropped some when it met a packed one."""

    def check(model: torch.nn.Module) -> None:
        if any(True for _ in packed_layers(model)):
            raise RuntimeError(_NOT_IN_PLACE)

    before_merging(check)


def active_factors(layer: Any) -> list[tuple[str, Tensor, Tensor]]:
    """Each active adapter of one of PEFT's layers: its name, and A and B as they are stored."""
    if obstacle := _obstacle(layer):
        raise ValueError(f"adapters on packed weights cannot use {obstacle}")
    return [(name, layer.lora_A[name].weight, layer.lora_B[name].weight) for name in _active(layer)]


def factors_of(layer: Any, experts: int = 1) -> Lora | None:
    """The active adapters of a layer on packed weights, as one pair [E, rank, K], [E, N, rank]."""
    if not hasattr(layer, "base_layer"):
        return None
    pairs = []
    for name, stored_a, stored_b in active_factors(layer):
        # On disk A is expert-major and B rank-major.
        a = stored_a.unflatten(0, (experts, layer.r[name]))
        b = stored_b.unflatten(1, (-1, experts)).permute(2, 0, 1)
        pairs.append((a if layer.scaling[name] == 1 else a * layer.scaling[name], b))
    if len(pairs) <= 1:
        return pairs[0] if pairs else None
    return torch.cat([a for a, _ in pairs], 1), torch.cat([b for _, b in pairs], 2)


def expert_factors(layer: Any) -> tuple[Any, dict[str, Lora]]:
    """The experts inside PEFT's wrappers, if there are any, and their adapters as keywords."""
    experts, loras = layer.get_base_layer() if hasattr(layer, "base_layer") else layer, {}
    while layer is not experts:  # they nest, one for each parameter
        if lora := factors_of(layer, experts.num_experts):
            loras[layer.parameter_name.replace("_proj", "_lora")] = lora
        layer = layer.base_layer
    if "gate_up_lora" in loras and not experts.is_transposed:  # gate's rows, then up's
        a, b = loras["gate_up_lora"]
        loras["gate_up_lora"] = a, b.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)
    return experts, loras


def adopt_wrappers(parent: Any, _inputs: Any) -> None:
    """Takes over PEFT's wrappers around packed experts, which would form the dense update, and
    around FP8 linears, whose adapters must see the quantised input."""
    for layer in parent.children():
        if hasattr(layer, "parameter_name") and hasattr(layer.get_base_layer(), "qweight"):
            layer.__class__ = _experts_layer()
        elif hasattr(layer, "lora_A") and hasattr(layer.base_layer, "dense"):
            layer.__class__ = _dense_layer()


def adopt_linears(model: torch.nn.Module) -> None:
    """Takes over frozen linears, and PEFT's layers on them, which would round twice."""
    from peft.tuners.lora import Linear

    for layer in model.modules():
        if type(layer) is Linear and type(layer.base_layer) is torch.nn.Linear:
            layer.__class__ = _linear_layer()
        elif type(layer) is torch.nn.Linear and not layer.weight.requires_grad:
            layer.__class__ = _WidenedLinear


def _plain_lora(layer: Any, x: Tensor) -> Lora | None:
    """A linear's adapter, if `bf16_linear` can apply it."""
    base, names = layer.base_layer, _active(layer)
    if len(names) != 1 or layer.merged or _obstacle(layer):
        return None
    if any(p.requires_grad or p.dtype != torch.bfloat16 for p in base.parameters()):
        return None
    a, b, scale = (part[names[0]] for part in (layer.lora_A, layer.lora_B, layer.scaling))
    lora = a.weight if scale == 1 else a.weight * scale, b.weight
    return lora if x.dtype == torch.bfloat16 else None


def _active(layer: Any) -> list[str]:
    if layer.disable_adapters:
        return []
    return [name for name in layer.active_adapters if name in layer.lora_A]


def _obstacle(layer: Any) -> str | None:
    """What keeps a layer's update from being a plain B A."""
    if not hasattr(layer, "lora_A"):
        return f"another method than LoRA ({type(layer).__module__})"
    for name in _active(layer):
        if name in layer.lora_variant:
            return f"a variant of LoRA ({type(layer.lora_variant[name]).__name__})"
        if layer.lora_bias[name]:
            return "lora_bias"
        if layer.training and getattr(layer.lora_dropout[name], "p", 0):
            return "lora_dropout"
    return None


@cache
def _experts_layer() -> type:
    from peft.tuners.lora import layer

    class ParamWrapper(layer.ParamWrapper):  # PEFT knows its wrappers by this name
        def forward(self, x: Tensor, ids: Tensor, weights: Tensor, **options: Any) -> Tensor:
            experts, loras = expert_factors(self)
            return experts(x, ids, weights, **loras, **options)

    return ParamWrapper


@cache
def _dense_layer() -> type:
    from peft.tuners.lora import layer

    class Linear(layer.Linear):
        def forward(self, x: Tensor) -> Tensor:
            return self.base_layer(x, factors_of(self))

    return Linear


@cache
def _linear_layer() -> type:
    from peft.tuners.lora import layer

    class Linear(layer.Linear):
        def forward(self, x: Tensor, *more: Any, **options: Any) -> Tensor:
            if more or options or not (lora := _plain_lora(self, x)):
                return super().forward(x, *more, **options)
            return bf16_linear(x, self.base_layer.weight, self.base_layer.bias, lora)

    return Linear
