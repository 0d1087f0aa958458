"""A loaded model's own tensors as the native model takes them."""

import json
import re
from collections import defaultdict
from collections.abc import Hashable, Iterable
from functools import lru_cache
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from mxfour._native import Owned, native
from mxfour._recipes import LIMITS
from mxfour.models import _stock, deepseek_v4
from mxfour.models._modules import GatedMlp, ModelExperts
from mxfour.models._sharded import ShardedExperts
from mxfour.models._stock import Parts, Unsupported, base_of, check_modules, has_global_hooks
from mxfour.models.deepseek_v4 import tensors as v4

NOISES = ("attention_dropout", "router_jitter_noise")  # of training, which the native model lacks


class View:
    """Raises `Unsupported` for what the native model lacks. It holds the tensors as they are now.

    `model` is a causal language model, or else its backbone, which has no head.
    """

    def __init__(self, model: Any) -> None:
        backbone = model.base_model
        self.config = model.config
        self.is_v4 = self.config.model_type == deepseek_v4.MODEL_TYPE
        self.settings = settings_of(self.config, not self.is_v4 or v4.quantises(backbone))
        self.windowed = describe(self.settings)
        if has_global_hooks():
            raise Unsupported("a hook on all modules")
        check_modules(model, "")
        for name in NOISES if model.training else ():
            if getattr(self.config, name, 0):
                raise Unsupported(name)
        self.dense: list[Tensor] = []  # whose values a user can change in place
        self._given: list[Tensor] = []  # those with their gradients, from the embedding on
        try:
            self.device = backbone.embed_tokens.weight.device
            head = backbone.embed_tokens if model is backbone else model.lm_head
            if getattr(head, "bias", None) is not None:
                raise Unsupported("a head with a bias")
            self.embedding = self._checked(backbone.embed_tokens._parameters["weight"])
            self.last_connection = v4.last_connection(backbone) if self.is_v4 else []
            ends = {"gain": backbone.norm._parameters["weight"]}
            ends |= v4.of_connection("last", self.last_connection) if self.is_v4 else {}
            self.ends = self._all_checked(ends) | {
                "embedding": self.embedding,
                "head": self.embedding if model is backbone else self._checked(head.weight),
            }
            family = family_of(self.config)
            self.parts = [family.parts_of(each) for each in backbone.layers[: len(self.windowed)]]
            self.layers = [self._all_checked(family.of_layer(parts)) for parts in self.parts]
            self.experts = [_experts_of(parts) for parts in self.parts]
        except (AttributeError, KeyError, ValueError) as error:
            raise Unsupported(f"layers that were rearranged ({error})") from error
        self.packed: list[list[Any]] = [
            [each._buffers[name] for name in ("gate_up", "down", "gate_up_bias", "down_bias")]
            for each in self.experts
        ]
        self.dense += [bias for own in self.packed for bias in own[2:] if bias is not None]

    def is_inside(self, layer: int) -> bool:
        """Whether the native model runs this layer's experts, or has to ask for them."""
        experts = self.experts[layer]
        return self.packed[layer][0].device == self.device and type(experts) is not ShardedExperts

    def is_frozen(self) -> bool:
        """Whether all is, but for the embedding and hyper-connections."""
        projections = (base_of(each) for parts in self.parts for each in parts.sites[0])
        own = (each for module in projections for each in module._parameters.values())
        connections = (parts.connections for parts in self.parts)
        allowed = {*map(id, chain(self._given[:1], self.last_connection, *connections))}
        return not any(
            each is not None and each.requires_grad and id(each) not in allowed
            for each in chain(self._given, own)
        )

    def fingerprint(self) -> Hashable:
        """Equal for two views that one native model can serve."""
        return (
            self.settings,
            *((each.data_ptr(), each.shape) for each in self.dense),
            *((each.recipe, each.limit) for each in self.experts),
            *((each.data_ptr(), _version(each)) for own in self.packed for each in own[:2]),
        )

    def build(self) -> Owned:
        """The native model, which is good for as long as these tensors are."""
        layers = Owned(native.new_layers())
        for index, experts in enumerate(self.experts):
            native.add_layer(layers.number, *named(self.layers[index]))
            if self.is_inside(index):
                sizes = experts.hidden_size, experts.intermediate_size
                recipe = list(LIMITS).index(experts.recipe), experts.limit
                native.add_experts(layers.number, *self.packed[index], *sizes, *recipe)
        return Owned(native.new_model(self.settings, layers.number, *named(self.ends)))

    def _all_checked(self, tensors: dict[str, Any]) -> dict[str, Tensor]:
        return {
            name: self._checked(tensor, v4.type_of(name, tensors) if self.is_v4 else torch.bfloat16)
            for name, tensor in tensors.items()
            if tensor is not None
        }

    def _checked(self, tensor: Tensor, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        if tensor.dtype != dtype:
            raise Unsupported(f"weights in {tensor.dtype}")
        if tensor.device != self.device:
            raise Unsupported(f"weights on both {self.device} and {tensor.device}")
        if not tensor.is_contiguous():
            raise Unsupported("weights that are not contiguous")
        if tensor.data_ptr() % 16:  # as in a mapped file
            with torch.inference_mode(False):
                tensor.data = tensor.data.clone()
        self._given.append(tensor)
        self.dense.append(tensor.detach())  # which outlasts an assignment to `data`
        return self.dense[-1]


def family_of(config: Any) -> Any:
    """The module whose `parts_of` and `of_layer` read its layers."""
    return v4 if config.model_type == deepseek_v4.MODEL_TYPE else _stock


@lru_cache(16)
def describe(settings: str) -> list[int]:
    """Whether each layer has a window."""
    try:
        return list(native.describe(settings))
    except RuntimeError as error:
        raise Unsupported(re.sub(r"^config: ", "a model whose ", str(error))) from error


def native_windows(config: Any) -> list[int] | None:
    """The same from a config, or None unless the native model can train it."""
    try:
        windowed = describe(settings_of(config))
    except Unsupported:
        return None
    return None if any(getattr(config, name, 0) for name in NOISES) else windowed


def checksums(tensors: Iterable[Tensor]) -> list[Tensor]:
    """One for each device. Reading them waits for it."""
    by_device = defaultdict[torch.device, list[Tensor]](list)
    for tensor in tensors:
        by_device[tensor.device].append(tensor)
    sums = [torch.zeros(1, dtype=torch.int64, device=device) for device in by_device]
    for own, total in zip(by_device.values(), sums, strict=True):
        native.checksum(own, total)
    return sums


def named(tensors: dict[str, Tensor]) -> tuple[str, list[Tensor]]:
    return " ".join(tensors), list(tensors.values())


def settings_of(config: Any, qdq: bool = True) -> str:
    own = {name: value for name, value in vars(config).items() if not name.startswith("_")}
    own |= {"model_type": config.model_type, "use_cache": None, "qdq": qdq}
    return json.dumps(own, skipkeys=True, default=lambda _: None)


def _experts_of(parts: Parts) -> ModelExperts:
    experts = parts.mlp.expert if isinstance(parts.mlp, GatedMlp) else base_of(parts.mlp)
    if not isinstance(experts, ModelExperts):
        raise Unsupported("experts that are not packed")
    return experts


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version
