"""DFlash, and DSpark as DeepSpec publishes it: Qwen3's layers."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mxfour import ops
from mxfour._native import Owned, native
from mxfour.models._view import named
from mxfour.models.deepseek_v4.loading import Source
from mxfour.models.drafters.network import Frozen, Network, Rows
from mxfour.nn import DenseLinear
from mxfour.ops._block_attention import KeysAndValues, block_attention

CONTEXT = "fc"
COPIES = "embed_tokens.weight", "lm_head.weight"  # of the target's, in DSpark

_GAINS = {  # by the native names
    "attention_gain": "input_layernorm",
    "experts_gain": "post_attention_layernorm",
    "query_gain": "self_attn.q_norm",
    "key_gain": "self_attn.k_norm",
}
_MATRICES = {
    "qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "out": ("self_attn.o_proj",),
    "up": ("mlp.gate_proj", "mlp.up_proj"),
    "down": ("mlp.down_proj",),
}


class QwenNetwork(Network):
    markov = "markov_head.markov_w1.weight", "markov_head.markov_w2.weight"
    confidence = "confidence_head.proj"

    def _read(self, source: Source) -> None:
        c = self.config
        hidden, size, inner = c.hidden_size, c.head_dim, c.intermediate_size
        queries, keys = c.num_attention_heads * size, c.num_key_value_heads * size
        sides = [(rows, hidden) for rows in (queries, keys, keys)] + [(hidden, queries)]
        sides += [(inner, hidden), (inner, hidden), (hidden, inner)]
        self.layers = [f"layers.{index}." for index in range(c.num_hidden_layers)]
        shapes = {CONTEXT: (hidden, len(self.layout.taps) * hidden)}
        for at in self.layers:
            names = [at + name for own in _MATRICES.values() for name in own]
            shapes |= zip(names, sides, strict=True)
            self.adaptable += names
            for name in _GAINS.values():
                width = size if name.startswith("self_attn") else hidden
                self._read_loose(source, f"{at}{name}.weight", width)
        for name in ("hidden_norm", "norm"):
            self._read_loose(source, f"{name}.weight", hidden)
        for name, shape in shapes.items():
            weight, bias = source.read(f"{name}.weight", shape, torch.bfloat16), None
            if c.attention_bias and ".self_attn." in name:
                bias = source.read(f"{name}.bias", shape[:1], torch.bfloat16)
            self.matrices[name] = Frozen(DenseLinear(weight, bias, device=self.device))

    def _layers(self, x: Tensor, taps: Tensor, anchors: Tensor, positions: Tensor) -> Rows:
        times = self.matrices
        context = self._norm(times[CONTEXT](taps), "hidden_norm")
        places = torch.arange(taps.shape[1], device=self.device)
        for at in self.layers:
            normed = self._norm(x, f"{at}input_layernorm")
            heads = block_attention(
                self._heads(normed, f"{at}self_attn.q", positions),
                self._keys(normed, at, positions),
                self._keys(context, at, places),
                anchors,
            )
            x = x + times[f"{at}self_attn.o_proj"](heads.flatten(-2))
            normed = self._norm(x, f"{at}post_attention_layernorm")
            gate, up = (times[at + name](normed) for name in _MATRICES["up"])
            x = x + times[f"{at}mlp.down_proj"](torch.nn.functional.silu(gate) * up)
        normed = self._norm(x, "norm")
        return Rows(normed, normed)

    def _norm(self, x: Tensor, name: str) -> Tensor:
        return ops.rms_norm(x, self.loose[f"{name}.weight"], self.config.rms_norm_eps)

    def _heads(self, x: Tensor, name: str, positions: Tensor) -> Tensor:
        heads = self.matrices[f"{name}_proj"](x).unflatten(-1, (-1, self.config.head_dim))
        heads = self._norm(heads, f"{name}_norm")
        return ops.rope(heads, positions, self.frequencies, halves=True, amplitude=self.amplitude)

    def _keys(self, x: Tensor, at: str, positions: Tensor) -> KeysAndValues:
        keys = self._heads(x, f"{at}self_attn.k", positions)
        return keys, self.matrices[f"{at}self_attn.v_proj"](x).view(keys.shape)

    def add_native_layers(self, layers: Owned) -> list[Any]:
        """An adapter is merged into these BF16 weights, and so costs no time."""
        kept = []
        for at in self.layers:
            kept.append(tensors := {name: self._gain(at + own) for name, own in _GAINS.items()})
            for name, own in _MATRICES.items():
                tensors |= self._joined(name, [at + each for each in own])
            native.add_layer(layers.number, *named(tensors))
        return kept

    def native_tensors(self) -> dict[str, Tensor]:
        keys = [at + name for at in self.layers for name in _MATRICES["qkv"][1:]]
        return {
            "gain": self._gain("norm"),
            "context_gain": self._gain("hidden_norm"),
            "key_gains": torch.stack([self._gain(at + _GAINS["key_gain"]) for at in self.layers]),
            **self._joined("context", [CONTEXT]),
            **self._joined("keys", keys),
        }

    def _gain(self, name: str) -> Tensor:
        return self.loose[f"{name}.weight"].bfloat16()

    def _joined(self, name: str, names: Sequence[str]) -> dict[str, Tensor]:
        weights, biases = zip(*(self.matrices[each].merged() for each in names), strict=True)
        bias = {} if biases[0] is None else {f"{name}.bias": torch.cat(biases)}
        return {name: torch.cat(weights), **bias}
