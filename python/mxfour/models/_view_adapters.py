"""Adapters as the native model takes them: a copy of PEFT's active ones, or those in a folder."""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mxfour._native import Owned, native
from mxfour.models._adapter_files import WHOLE, Site, as_one, expert_sites, read_factors
from mxfour.models._modules import GatedMlp, RoutedExperts
from mxfour.models._outside import answering
from mxfour.models._peft_layers import active_factors, expert_factors, factors_of
from mxfour.models._sharded import ShardedExperts
from mxfour.models._stock import Parts, Unsupported, base_of
from mxfour.models._view import View
from mxfour.ops._lora import KERNELS_MAX_RANK, Lora, join_gate_and_up

EXPERT_SITES = ("gate_up_lora", "down_lora")  # the experts' keywords
DENSE_FIELDS, FIELDS = 5, 7  # of mxfour::LayerAdapter, whose last two are the experts'


@dataclass
class LayerFactors:
    """Pairs [1 or E, rank, K] and [1 or E, N, rank], with their scales folded in."""

    dense: Sequence[Sequence[Lora | None]]  # as Parts.sites
    experts: Mapping[str, Lora | None]

    @classmethod
    def of(cls, parts: Parts) -> "LayerFactors":
        """PEFT's active ones, with their gradients."""

        def plain(layer: Any) -> Lora | None:
            return None if getattr(layer, "merged", False) else factors_of(layer)

        mlp = parts.mlp
        experts = mlp.loras() if isinstance(mlp, GatedMlp) else expert_factors(mlp)[1]
        return cls([[*map(plain, site)] for site in parts.sites], experts)

    @classmethod
    def from_order(cls, parts: Parts, loras: Iterable[Any]) -> "LayerFactors":
        left = iter(loras)
        dense = [[next(left) for _ in site] for site in parts.sites]
        return cls(dense, {name: lora for name in EXPERT_SITES if (lora := next(left))})

    def in_order(self) -> list[Lora | None]:
        return [*chain(*self.dense), *map(self.experts.get, EXPERT_SITES)]

    def for_native(self, view: View, index: int, trains: bool) -> dict[int, Sequence[Tensor]]:
        """By their fields. Unless it `trains`, they are copies."""
        sites = zip(self.dense, view.parts[index].sites, strict=True)
        fields: dict[int, Sequence[Tensor]] = {
            field: joined_factors(loras, layers, view.device, trains)
            for field, (loras, layers) in enumerate(sites)
            if any(loras)
        }
        for field, name in enumerate(EXPERT_SITES, DENSE_FIELDS):
            if view.is_inside(index) and (lora := self.experts.get(name)):
                fields[field] = _for_experts(lora, view.device, copy=not trains)
        return fields


class NativeAdapter:
    """It keeps its own copy of the factors."""

    def __init__(self, view: View, layers: Sequence[LayerFactors]) -> None:
        places, factors = list[int](), list[Tensor]()
        self.outside: dict[int, dict[str, Lora]] = {}  # by layer
        for index, layer in enumerate(layers):
            for field, pair in layer.for_native(view, index, trains=False).items():
                places.append(FIELDS * index + field)
                factors += pair
            if not view.is_inside(index):
                home = view.experts[index].device
                copies = {
                    n: _for_experts(f, home, copy=True) for n, f in layer.experts.items() if f
                }
                self.outside[index] = {name: (a, b.mT) for name, (a, b) in copies.items()}
        number, self.id = native.new_adapter(len(layers), places, factors)
        self.native = Owned(number)


def active_adapter(layers: Sequence[Parts]) -> tuple[Hashable, list[Tensor]]:
    """Which of PEFT's factors are in use, and those. Raises `Unsupported` unless it is LoRA."""
    places, tensors = [], list[Tensor]()
    wrappers = (each for parts in layers for each in _wrappers(parts))
    for place, wrapper in enumerate(wrappers):
        if wrapper.merged and wrapper.disable_adapters:
            raise Unsupported("an adapter that is both merged and disabled")
        try:
            found = [] if wrapper.merged else active_factors(wrapper)
        except ValueError as error:
            raise Unsupported(f"this adapter ({error})") from error
        if sum(wrapper.r[name] for name, _, _ in found) > KERNELS_MAX_RANK:
            raise Unsupported(f"an adapter of a rank above {KERNELS_MAX_RANK}")
        for name, a, b in found:
            places.append((place, id(wrapper), a.shape, a.dtype, wrapper.scaling[name]))
            tensors += a, b
    return tuple(places), tensors


@torch.inference_mode(False)
@torch.no_grad()
def copy_of_active(view: View) -> NativeAdapter:
    return NativeAdapter(view, [*map(LayerFactors.of, view.parts)])


@torch.inference_mode(False)
def read_adapter(view: View, model: Any, folder: Path) -> NativeAdapter:
    """Every tensor in it is used or refused."""
    names = {module: name for name, module in model.named_modules()}
    sites = [_sites(parts, names) for parts in view.parts]
    is_transposed = any(isinstance(e, RoutedExperts) and e.is_transposed for e in view.experts)
    loras = read_factors(folder, [site for own in sites for site in own], is_transposed, False)
    if (rank := max(lora[0].shape[1] for lora in loras if lora)) > KERNELS_MAX_RANK:
        raise ValueError(f"{folder} has a rank of {rank}, and the most is {KERNELS_MAX_RANK}")
    layers = []
    left = iter(loras)
    for parts, experts in zip(view.parts, view.experts, strict=True):
        dense = [[next(left) for _ in site] for site in parts.sites]
        gate, up, down = next(left), next(left), next(left)
        gate_up = (
            as_one(gate, up) if isinstance(experts, RoutedExperts) else join_gate_and_up(gate, up)
        )
        own = {"gate_up_lora": _own_share(experts, gate_up), "down_lora": _own_share(experts, down)}
        layers.append(LayerFactors(dense, own))
    return NativeAdapter(view, layers)


def _sites(parts: Parts, names: Mapping[Any, str]) -> list[Site]:
    """The dense ones, and then gate, up and down, as the converter's reader wants them."""
    linears = [*chain(*parts.sites)]
    if isinstance(mlp := parts.mlp, GatedMlp):
        linears += [mlp.gate_proj, mlp.up_proj, mlp.down_proj]
    sites = [
        (f"{names[each]}.weight", WHOLE, [each.out_features, each.in_features]) for each in linears
    ]
    if not isinstance(mlp, GatedMlp):
        sites += expert_sites(names[mlp], base_of(mlp))
    return sites


def _own_share(experts: Any, lora: Lora | None) -> Lora | None:
    if lora is None or not isinstance(experts, ShardedExperts):
        return lora
    own = experts.shares[experts.ranks.rank]
    return lora[0][own.start : own.stop], lora[1][own.start : own.stop]


def _wrappers(parts: Parts) -> Iterator[Any]:
    mlp = parts.mlp
    rest = [mlp.gate_proj, mlp.up_proj, mlp.down_proj] if isinstance(mlp, GatedMlp) else [mlp]
    for module in chain(*parts.sites, rest):
        while "base_layer" in module._modules:
            yield module
            module = module._modules["base_layer"]


def _for_experts(lora: Lora, device: torch.device, copy: bool = False) -> Lora:
    """A and the transpose of B, as the experts' kernels read them."""
    a, b = (
        each.to(
            device, torch.float32, copy=copy, memory_format=torch.contiguous_format
        ).contiguous()
        for each in (lora[0], lora[1].mT)
    )
    return a, b


def joined_factors(
    loras: Sequence[Lora | None], layers: Sequence[Any], device: torch.device, spreads: bool
) -> list[Tensor]:
    """As mxfour::DenseLora."""
    empty = partial(torch.empty, dtype=torch.float32, device=device)
    inputs, factors = layers[0].in_features, list[Tensor]()
    for lora, layer in zip(loras, layers, strict=True):
        own = (
            (each[0] for each in lora) if lora else (empty(0, inputs), empty(layer.out_features, 0))
        )
        factors += (each.to(device, torch.float32).contiguous() for each in own)
    rank, outputs = max(map(len, factors[::2])), sum(map(len, factors[1::2]))
    a, b = empty((2 * len(layers) * rank, inputs), dtype=torch.bfloat16), empty((rank, outputs))
    spread = a.new_empty((len(layers) * rank, outputs)) if spreads else None
    native.join_factors(factors, a, b, spread)
    return [a, b] if spread is None else [a, b, spread]


def lending_experts(
    view: View, adapters: Mapping[int, NativeAdapter]
) -> AbstractContextManager[None]:
    """For passes without gradients."""

    @torch.no_grad()
    def answer(
        layer: int, adapter: int, x: Tensor, ids: Tensor, weights: Tensor, out: Tensor
    ) -> None:
        loras = adapters[adapter].outside[layer] if adapter else {}
        out.copy_(view.experts[layer](x, ids, weights, out if view.is_v4 else None, **loras))

    return answering(answer)
