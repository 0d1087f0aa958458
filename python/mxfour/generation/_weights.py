"""A gpt-oss's tensors as the decoder takes them, or the reason why it cannot."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mxfour.models._modules import RoutedExperts
from mxfour.models._peft_layers import expert_factors, factors_of
from mxfour.models._sharded import ShardedExperts
from mxfour.ops._lora import Lora

_HEAD_SIZES = (32, 64)
_MOST_HEADS_A_KEY = 16


class Unsupported(Exception):
    """Names what only transformers' own loop can do."""


class Linear(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    lora: Lora | None  # with B twice, side by side, for both parts of A x


class Layer(NamedTuple):
    gains: list[Tensor]  # of both norms
    sinks: Tensor
    window: int
    qkv: Linear
    out: Linear
    router: Linear
    experts: RoutedExperts
    expert_loras: dict[str, Lora]


class Weights:
    """The large tensors are the model's own. Those that have to be derived are written afresh into
    `copies`, so that an earlier call's graph sees any change."""

    def __init__(self, model: Any, copies: dict[Hashable, Tensor]) -> None:
        self.config, self.rotary, self._copies = model.config, model.model.rotary_emb, copies
        self._used: list[Tensor] = []
        self._pending: list[tuple[Tensor, Tensor]] = []
        self._check(model)
        self.embedding = self._own(model.model.embed_tokens.weight)
        self.head = self._own(model.lm_head.weight)
        self.gain = self._copy(model.model.norm.weight)
        self.layers = [
            self._layer(layer, kind)
            for layer, kind in zip(model.model.layers, self.config.layer_types, strict=True)
        ]
        torch._foreach_copy_([to for to, _ in self._pending], [own for _, own in self._pending])
        self._pending.clear()

    @property
    def can_capture(self) -> bool:
        return all(
            layer.experts.device.type == "cuda" and not isinstance(layer.experts, ShardedExperts)
            for layer in self.layers
        )

    def fingerprint(self) -> Hashable:
        """Equal for two calls if one's graph can serve the other."""
        settings = [
            (each.window, each.experts.limit, each.qkv.lora is None, *each.expert_loras)
            for each in self.layers
        ]
        places = [(tensor.data_ptr(), tensor.shape) for tensor in self._used]
        return self.config.rms_norm_eps, *settings, *places

    def _check(self, model: Any) -> None:
        config = self.config
        group = config.num_attention_heads // config.num_key_value_heads
        if config.head_dim not in _HEAD_SIZES or group > _MOST_HEADS_A_KEY:
            raise Unsupported(f"heads of {config.head_dim}, {group} to a key")
        if config.rope_parameters.get("rope_type") in ("dynamic", "longrope"):
            raise Unsupported("frequencies that depend on the length")
        if model.training and config.attention_dropout:
            raise Unsupported("attention_dropout")
        for name, module in model.named_modules():
            hooks = (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
            homes = {str(getattr(hook, "__module__", "")).partition(".")[0] for hook in hooks}
            if homes - {"mxfour", "transformers"} or "forward" in vars(module):
                raise Unsupported(f"the hook on {name or 'the model'}")
            is_wrapper = not module._modules.keys().isdisjoint(
                ("base_layer", "original_module", "token_adapter")
            )
            takes_lora = ".self_attn." in name or ".experts" in name
            if is_wrapper and not (takes_lora and hasattr(module, "lora_A")):
                raise Unsupported(f"the adapter on {name}")

    def _own(self, tensor: Tensor) -> Tensor:
        if tensor.dtype != torch.bfloat16:
            raise Unsupported(f"weights in {tensor.dtype}")
        self._used.append(tensor)
        return tensor

    def _copy(self, tensor: Tensor) -> Tensor:
        key = len(self._used), tensor.shape, tensor.device
        if key not in self._copies:
            self._copies[key] = tensor.new_empty(tensor.shape, dtype=torch.float32)
        self._pending.append((self._copies[key], tensor))
        self._used.append(self._copies[key])
        return self._used[-1]

    def _layer(self, layer: Any, kind: str) -> Layer:
        attention, router = layer.self_attn, layer.mlp.router
        try:
            experts, loras = expert_factors(layer.mlp.experts)
            qkv = self._linear([attention.q_proj, attention.k_proj, attention.v_proj])
            out = self._linear([attention.o_proj])
        except ValueError as error:
            raise Unsupported(f"this adapter ({error})") from error
        self._used += experts.buffers()
        norms = layer.input_layernorm, layer.post_attention_layernorm
        return Layer(
            gains=[self._copy(norm.weight) for norm in norms],
            sinks=self._copy(attention.sinks),
            window=self.config.sliding_window if kind == "sliding_attention" else 0,
            qkv=qkv,
            out=out,
            router=Linear(self._own(router.weight), self._own(router.bias), None),
            experts=experts,
            # The kernels read B transposed.
            expert_loras={
                name: (self._copy(a), self._copy(b.mT).mT) for name, (a, b) in loras.items()
            },
        )

    def _linear(self, layers: Sequence[Any]) -> Linear:
        """Several on one input, as one."""
        bases = [layer._modules.get("base_layer", layer) for layer in layers]
        if len({base.bias is None for base in bases}) > 1:
            raise Unsupported("projections of which only some have a bias")
        weight = self._own(_joined([base.weight for base in bases]))
        bias = None if bases[0].bias is None else self._own(_joined([base.bias for base in bases]))
        loras = [None if getattr(each, "merged", False) else factors_of(each) for each in layers]
        if not any(loras):
            return Linear(weight, bias, None)
        a = torch.cat([lora[0][0] for lora in loras if lora])
        blocks = (
            lora[1][0] if lora else a.new_zeros((base.out_features, 0))
            for lora, base in zip(loras, bases, strict=True)
        )
        b = torch.block_diag(*blocks)
        return Linear(weight, bias, (self._copy(a), self._copy(torch.cat([b, b], 1))))


def _joined(parameters: Sequence[Tensor]) -> Tensor:
    """Their rows as one tensor. They are first moved side by side, unless they lie so already."""
    if len(parameters) == 1 and parameters[0].is_contiguous():
        return parameters[0]
    first, lengths = parameters[0], [len(each) for each in parameters]
    start = int(first.storage_offset()) * first.element_size()
    room, at = first.untyped_storage().nbytes() - start, 0
    for each in parameters:
        if each.data_ptr() != first.data_ptr() + at or not each.is_contiguous():
            room = -1
        at += each.nbytes
    if at > room:
        for each, part in zip(parameters, torch.cat([*parameters]).split(lengths), strict=True):
            each.data = part
    return first.detach().as_strided((sum(lengths), *first.shape[1:]), first.stride())
