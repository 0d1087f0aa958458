"""Adapters as the native model takes them: a copy of PEFT's active ones, or those in a folder."""

import threading
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mxfour._native import Owned, native
from mxfour.models._adapter_files import WHOLE, Site, as_one, expert_sites, read_factors
from mxfour.models._modules import GatedMlp, RoutedExperts
from mxfour.models._peft_layers import active_factors, expert_factors, factors_of
from mxfour.models._sharded import ShardedExperts
from mxfour.models._stock import Parts, Unsupported, base_of
from mxfour.models._view import View
from mxfour.ops._exact import split
from mxfour.ops._lora import KERNELS_MAX_RANK, Lora, join_gate_and_up


@dataclass
class _LayerFactors:
    """Pairs [1 or E, rank, K] and [1 or E, N, rank], with their scales folded in."""

    qkv: Sequence[Lora | None]
    out: Lora | None
    experts: dict[str, Lora | None]  # as the experts' keywords


class NativeAdapter:
    """It keeps its own copy of the factors."""

    def __init__(self, view: View, layers: Sequence[_LayerFactors]) -> None:
        places, factors = list[int](), list[Tensor]()
        self.outside: dict[int, dict[str, Lora]] = {}  # by layer
        for index, layer in enumerate(layers):
            parts, home = view.parts[index], view.experts[index].device
            loras = {name: _copied(lora, home) for name, lora in layer.experts.items() if lora}
            pairs = [
                _dense(layer.qkv, parts.projections, view.device),
                _dense([layer.out], [parts.out], view.device),
            ]
            if view.is_inside(index):
                pairs += [loras.get("gate_up_lora"), loras.get("down_lora")]
            else:
                self.outside[index] = {name: (a, b.mT) for name, (a, b) in loras.items()}
            for field, pair in enumerate(pairs):
                if pair:
                    places.append(4 * index + field)
                    factors += pair
        number, self.id = native.new_adapter(len(layers), places, factors)
        self.native = Owned(number)


def active_adapter(view: View) -> tuple[Hashable, list[Tensor]]:
    """Which of PEFT's factors are in use, and those. Raises `Unsupported` unless it is LoRA."""
    places, tensors = [], list[Tensor]()
    wrappers = (each for parts in view.parts for each in _wrappers(parts))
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
            tensors += [each.detach().contiguous().view(torch.uint8) for each in (a, b)]
    return tuple(places), tensors


@torch.inference_mode(False)
@torch.no_grad()
def copy_of_active(view: View) -> NativeAdapter:
    def plain(layer: Any) -> Lora | None:
        return None if getattr(layer, "merged", False) else factors_of(layer)

    def experts(mlp: Any) -> dict[str, Lora | None]:
        return mlp.loras() if isinstance(mlp, GatedMlp) else {**expert_factors(mlp)[1]}

    return NativeAdapter(
        view,
        [
            _LayerFactors([*map(plain, parts.projections)], plain(parts.out), experts(parts.mlp))
            for parts in view.parts
        ],
    )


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
    for index, experts in enumerate(view.experts):
        *qkv, out, gate, up, down = loras[7 * index : 7 * index + 7]
        gate_up = (
            as_one(gate, up) if isinstance(experts, RoutedExperts) else join_gate_and_up(gate, up)
        )
        own = {"gate_up_lora": _own_share(experts, gate_up), "down_lora": _own_share(experts, down)}
        layers.append(_LayerFactors(qkv, out, own))
    return NativeAdapter(view, layers)


def _sites(parts: Parts, names: Mapping[Any, str]) -> list[Site]:
    """q, k, v, out, gate, up and down, as the converter's reader wants them."""
    linears = [*parts.projections, parts.out]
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
    for module in (*parts.projections, parts.out, *rest):
        while "base_layer" in module._modules:
            yield module
            module = module._modules["base_layer"]


def _copied(lora: Lora, device: torch.device) -> Lora:
    """A and the transpose of B, as the experts' kernels read them."""
    a, b = (
        torch.empty(each.shape, dtype=torch.float32, device=device).copy_(each)
        for each in (lora[0], lora[1].mT)
    )
    return a, b


def _dense(
    loras: Sequence[Lora | None], layers: Sequence[Any], device: torch.device
) -> Lora | None:
    """As mxfour::DenseLora. Zeros make the ranks equal."""
    if not any(loras):
        return None
    rank, widths = max(lora[0].shape[1] for lora in loras if lora), [e.out_features for e in layers]
    a = torch.zeros((len(layers), rank, layers[0].in_features), dtype=torch.float32, device=device)
    b = a.new_zeros((rank, sum(widths)))
    for lora, own_a, own_b in zip(loras, a, b.split(widths, 1), strict=True):
        if lora:
            own_a[: lora[0].shape[1]] = lora[0][0]
            own_b[: lora[0].shape[1]] = lora[1][0].mT
    return torch.cat(split(a.flatten(0, 1))), b


_running = threading.local()


@contextmanager
def lending_experts(view: View, adapters: Mapping[int, NativeAdapter]) -> Iterator[None]:
    """Runs the experts that are on the host or on other ranks whenever the native model asks."""
    _running.view, _running.adapters, _running.error = view, adapters, None
    try:
        yield
    except RuntimeError as error:
        raise (_running.error or error) from None
    finally:
        vars(_running).clear()


def _run_experts(
    layer: int, adapter: int, x: Tensor, ids: Tensor, weights: Tensor, out: Tensor
) -> bool:
    try:
        loras = _running.adapters[adapter].outside[layer] if adapter else {}
        with torch.no_grad():
            out.copy_(_running.view.experts[layer](x, ids, weights, **loras))
    except BaseException as error:  # which cannot pass through the library
        _running.error = error
        return False
    return True


_LIBRARY = torch.library.Library("mxfour", "FRAGMENT")
_LIBRARY.define(
    "run_experts(int layer, int adapter, Tensor x, Tensor ids, Tensor weights, Tensor(a!) out)"
    " -> bool"
)
_LIBRARY.impl("run_experts", _run_experts, "CompositeExplicitAutograd")
