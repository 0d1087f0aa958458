"""Where transformers and PEFT keep a decoder's tensors, and what would make its layers do more
than the native model does."""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mxfour.models._modules import GatedMlp

_KNOWN = ("mxfour", "peft", "torch", "transformers")
_TRAINERS = ("accelerate.utils.operations", "mxfour.trl", "trl.trainer.utils")
_WRAPPED = ("base_layer", "original_module", "token_adapter")


FROZEN = "a gradient for {} (freeze it, or use torch.no_grad)"


class Unsupported(Exception):
    """Names what only transformers' own layers can do."""


class Parts(NamedTuple):
    """One layer's modules. PEFT may have wrapped the projections and `mlp`."""

    attention: Any
    sites: list[list[Any]]  # the projections that lie side by side at each mxfour::Site
    norms: list[Any]
    router: Any  # None for a dense MLP
    mlp: Any  # the experts, or a GatedMlp
    connections: Sequence[Tensor] = ()  # DeepSeek-V4's two, each as its fn, scale and base


def parts_of(layer: Any) -> Parts:
    """The families differ in their names for the experts' block and its router."""
    others = dict(layer._modules)
    attention = others.pop("self_attn")
    norms = [others.pop("input_layernorm"), others.pop("post_attention_layernorm")]
    (mlp,) = others.values()
    router = None
    if not isinstance(mlp, GatedMlp):
        (router,) = (child for name, child in mlp._modules.items() if name != "experts")
        mlp = mlp._modules["experts"]
    *qkv, out = (attention._modules[f"{name}_proj"] for name in "qkvo")
    return Parts(attention, [qkv, [out]], norms, router, mlp)


def of_layer(parts: Parts) -> dict[str, Any]:
    """Its tensors under the native model's names for them, with None for those that it lacks."""
    attention, router, out = parts.attention, parts.router, base_of(parts.sites[1][0])
    gains = {
        "attention_gain": parts.norms[0],
        "experts_gain": parts.norms[1],
        "query_gain": attention._modules.get("q_norm"),
        "key_gain": attention._modules.get("k_norm"),
    }
    return {name: norm and norm._parameters["weight"] for name, norm in gains.items()} | {
        **_joined_projections(parts.sites[0]),
        "sinks": attention._parameters.get("sinks"),
        "out": out._parameters["weight"],
        "out.bias": out._parameters["bias"],
        "router": router and router._parameters["weight"],
        "router.bias": router and router._parameters.get("bias"),
    }


def in_use(module: Any) -> Any:
    """Of the copies that PEFT keeps of a module that is trained whole."""
    if "original_module" not in module._modules:
        return module
    active = [] if module.disable_adapters else module.active_adapters
    copies = (module.modules_to_save[name] for name in active if name in module.modules_to_save)
    return next(copies, module.original_module)


def base_of(module: Any) -> Any:
    while (inner := module._modules.get("base_layer")) is not None:
        module = inner
    return module


def check_modules(module: Any, name: str) -> None:
    """Refuses a user's hooks and classes, and adapters anywhere but on attention, experts and
    hyper-connections."""
    has_hooks = module._forward_hooks or module._forward_pre_hooks or "forward" in module.__dict__
    if (
        module._backward_hooks
        or module._backward_pre_hooks
        or (has_hooks and _is_hooked(module, name))
    ):
        raise Unsupported(f"the hook on {name or 'the model'}")
    if not _is_known(module.__class__):
        raise Unsupported(f"{type(module).__name__} at {name or 'the top'}")
    children = module._modules
    if not children:
        return
    if not children.keys().isdisjoint(_WRAPPED):
        takes_lora = name.endswith(("_proj", ".experts", ".experts.base_layer"))
        is_connection = name.endswith(("_hc", "hc_head")) and "modules_to_save" in children
        if not is_connection and (not takes_lora or "lora_A" not in children):
            raise Unsupported(f"the adapter on {name}")
    for own, child in children.items():
        if child is not None:
            check_modules(child, f"{name}.{own}" if name else own)


def _is_hooked(module: Any, name: str) -> bool:
    """Trainers have the embeddings ask for gradients, and wrap the whole model's `forward`."""
    hooks = (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
    homes = {str(getattr(hook, "__module__", "")).partition(".")[0] for hook in hooks}
    if name.endswith("embed_tokens"):
        homes.discard("peft")
    if homes - {"mxfour", "transformers"}:
        return True
    forward = module.__dict__.get("forward")
    home = getattr(forward, "__globals__", {}).get("__name__")
    return forward is not None and (name != "" or home not in _TRAINERS)


@cache
def _is_known(kind: Any) -> bool:
    return str(kind.forward.__module__).partition(".")[0] in _KNOWN


def has_global_hooks() -> bool:
    hooks = torch.nn.modules.module
    return bool(
        hooks._global_forward_hooks
        or hooks._global_forward_pre_hooks
        or hooks._global_backward_hooks
        or hooks._global_backward_pre_hooks
    )


def joined(parameters: Sequence[Tensor]) -> Tensor:
    """Their rows as one tensor. They are first moved side by side, unless they lie so already."""
    first, lengths = parameters[0], [each.shape[0] for each in parameters]
    if len(parameters) == 1:
        return first
    start = int(first.storage_offset()) * first.element_size()
    room, at = first.untyped_storage().nbytes() - start, 0
    for each in parameters:
        if each.data_ptr() != first.data_ptr() + at or not each.is_contiguous():
            room = -1
        at += each.nbytes
    if at > room:
        with torch.inference_mode(False), torch.no_grad():
            for each, part in zip(parameters, torch.cat([*parameters]).split(lengths), strict=True):
                each.data = part
    return first.detach().as_strided((sum(lengths), *first.shape[1:]), first.stride())


def _joined_projections(qkv: Sequence[Any]) -> dict[str, Tensor | None]:
    """The weight and the bias of q, k and v as one projection."""
    bases = [base_of(each)._parameters for each in qkv]
    weights, biases = ([base[name] for base in bases] for name in ("weight", "bias"))
    for tensors in (weights, biases):
        if len({each if each is None else (each.dtype, each.device) for each in tensors}) > 1:
            raise Unsupported("projections that differ in type, device or bias")
    return {"qkv": joined(weights), "qkv.bias": None if biases[0] is None else joined(biases)}
