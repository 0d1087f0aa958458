"""DSpark in DeepSeek's form: the stages mtp.N of a V4 or V4.1 checkpoint."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mxfour import ops
from mxfour._native import Owned, native
from mxfour._recipes import LIMITS, QDQ_BLOCKS
from mxfour.models._view import named
from mxfour.models.deepseek_v4 import loading
from mxfour.models.deepseek_v4.layers import gated
from mxfour.models.deepseek_v4.names import fp8_block
from mxfour.models.drafters.layout import V41
from mxfour.models.drafters.network import Frozen, Network, Rows
from mxfour.nn import Experts
from mxfour.ops._block_attention import block_attention

ENDS = "embed.weight", "head.weight"

_KEY_BLOCK = 64  # V4's, of the values that do not turn
_PARTS = ("fn", "scale", "base")  # of a hyper-connection
_SITES = {  # by the native names, in the order of mxfour::Site
    "qkv": ("attn.wq_a", "attn.wkv"),
    "out": ("attn.wo_b",),
    "query": ("attn.wq_b",),
    "shared_up": ("ffn.shared_experts.w1", "ffn.shared_experts.w3"),
    "shared_down": ("ffn.shared_experts.w2",),
}
_LOOSE = {
    "attention_gain": "attn_norm.weight",
    "experts_gain": "ffn_norm.weight",
    "query_gain": "attn.q_norm.weight",
    "key_gain": "attn.kv_norm.weight",
    "sinks": "attn.attn_sink",
    "router_bias": "ffn.gate.bias",
    **{f"attention.{part}": f"hc_attn_{part}" for part in _PARTS},
    **{f"experts.{part}": f"hc_ffn_{part}" for part in _PARTS},
}


class DeepseekNetwork(Network):
    matrices: dict[str, Frozen]  # type: ignore[assignment]

    def _read(self, source: loading.Source) -> None:
        c, self.is_v41 = self.config, self.layout.kind == V41
        loading.check(c)
        self.recipe = "deepseek-v4.1" if self.is_v41 else "deepseek-v4"
        self.stages = [f"mtp.{index}." for index in range(c.num_hidden_layers)]
        last, hidden, n = self.stages[-1], c.hidden_size, c.hc_mult
        first, second = ("embed", "head") if self.is_v41 else ("markov_w1", "markov_w2")
        self.markov = f"{last}markov_head.{first}.weight", f"{last}markov_head.{second}.weight"
        self.confidence = f"{last}confidence_head.proj"

        self.experts = {at: self._read_experts(source, at) for at in self.stages}
        for at in self.stages:
            self._read_stage(source, at)
        self._read_matrix(source, "mtp.0.main_proj", hidden, len(self.layout.taps) * hidden)
        for name in ("mtp.0.main_norm", f"{last}norm"):
            self._read_loose(source, f"{name}.weight", hidden)
        for part, shape in zip(_PARTS, [(n, n * hidden), (1,), (n,)], strict=True):
            if not self.is_v41:
                self._read_loose(source, f"{last}hc_head_{part}", *shape)

    def _read_experts(self, source: loading.Source, at: str) -> Experts:
        own = range(self.config.n_routed_experts)
        name = f"{at}ffn.experts"
        return loading.experts_of(source, name, self.config, own, self.recipe, self.device)

    def _read_stage(self, source: loading.Source, at: str) -> None:
        c = self.config
        hidden, inner, low, size = c.hidden_size, c.moe_intermediate_size, c.q_lora_rank, c.head_dim
        heads, narrow = c.num_attention_heads, c.o_groups * c.o_lora_rank
        names = [at + name for own in _SITES.values() for name in own]
        sides = [(low, hidden), (size, hidden), (hidden, narrow), (heads * size, low)]
        sides += [(inner, hidden), (inner, hidden), (hidden, inner)]
        for name, shape in zip(names, sides, strict=True):
            self._read_matrix(source, name, *shape)
        self.adaptable += names
        self._read_matrix(source, f"{at}attn.wo_a", narrow, heads * size // c.o_groups, c.o_groups)
        router = source.read(f"{at}ffn.gate.weight", (c.n_routed_experts, hidden), torch.bfloat16)
        self.loose[f"{at}ffn.gate.weight"] = router.to(self.device)
        mixes = c.hc_mult * (c.hc_mult + 2)
        shapes: list[tuple[int, ...]] = [(n,) for n in (hidden, hidden, low, size, heads)]
        shapes += [(c.n_routed_experts,), *[(mixes, c.hc_mult * hidden), (3,), (mixes,)] * 2]
        for name, own in zip(_LOOSE.values(), shapes, strict=True):
            self._read_loose(source, at + name, *own)

    def _read_matrix(
        self, source: loading.Source, name: str, rows: int, columns: int, groups: int = 0
    ) -> None:
        block = fp8_block(dict(self.layout.published))
        qdq = QDQ_BLOCKS[self.recipe] if self.is_v41 or not groups else None
        sizes = (rows, columns), groups, block, qdq
        self.matrices[name] = Frozen(loading.fp8_of(source, name, *sizes, self.device, self.config))

    def _layers(self, x: Tensor, taps: Tensor, anchors: Tensor, positions: Tensor) -> Rows:
        c, last = self.config, self.stages[-1]
        context = self._norm(self.matrices["mtp.0.main_proj"](taps), "mtp.0.main_norm")
        x = x[..., None, :].expand(*x.shape[:-1], c.hc_mult, -1)
        pre = None
        if self.is_v41:
            pre = torch.eye(c.hc_mult, device=self.device)[0].expand(x.shape[:-1])
        for at in self.stages:
            for name in ("attn", "ffn"):
                site = ops.mhc_mix_collapse(
                    x,
                    *self._connection(f"{at}hc_{name}"),
                    c.hc_sinkhorn_iters,
                    c.rms_norm_eps,
                    c.hc_eps,
                    pre=pre,
                    norm=self.loose[f"{at}{name}_norm.weight"],
                )
                if name == "attn":
                    x = site.expand(self._attend(at, site.row, context, anchors, positions))
                else:
                    x = site.expand(self._feed(at, site.row.flatten(0, -2)).view(site.row.shape))
                pre = site.pre if self.is_v41 else None
        if pre is not None:
            row = ops.mhc_collapse(x, pre)
        else:
            head = self._connection(f"{last}hc_head")
            row = ops.mhc_head(x, *head, norm_eps=c.rms_norm_eps, eps=c.hc_eps)[0]
        return Rows(self._norm(row, f"{last}norm"), row)

    def _connection(self, name: str) -> tuple[Tensor, Tensor, Tensor]:
        fn, scale, base = (self.loose[f"{name}_{part}"] for part in _PARTS)
        return fn, scale, base

    def _norm(self, x: Tensor, name: str) -> Tensor:
        return ops.rms_norm(x, self.loose[f"{name}.weight"], self.config.rms_norm_eps)

    def _attend(
        self, at: str, x: Tensor, context: Tensor, anchors: Tensor, positions: Tensor
    ) -> Tensor:
        c, times = self.config, self.matrices
        low = self._norm(times[f"{at}attn.wq_a"](x), f"{at}attn.q_norm")
        q = times[f"{at}attn.wq_b"](low).unflatten(-1, (-1, c.head_dim))
        q = q if self.is_v41 else ops.rms_norm(q, None, c.rms_norm_eps)
        own = self._keys(at, x, positions)
        before = self._keys(at, context, torch.arange(context.shape[1], device=self.device))
        heads = block_attention(
            ops.rope(q, positions, self.frequencies),
            (own, own),
            (before, before),
            anchors,
            c.sliding_window,
            self.loose[f"{at}attn.attn_sink"],
        )
        heads = ops.rope(heads, positions, self.frequencies, inverse=True)
        narrow = times[f"{at}attn.wo_a"](heads.view(*x.shape[:-1], c.o_groups, -1))
        return times[f"{at}attn.wo_b"](narrow.flatten(-2))

    def _keys(self, at: str, x: Tensor, positions: Tensor) -> Tensor:
        keys = self._norm(self.matrices[f"{at}attn.wkv"](x), f"{at}attn.kv_norm")
        keys = ops.rope(keys[..., None, :], positions, self.frequencies)
        if self.is_v41:
            return ops.qdq(keys, QDQ_BLOCKS[self.recipe])
        plain = keys.shape[-1] - self.config.qk_rope_head_dim
        return torch.cat([ops.qdq(keys[..., :plain], _KEY_BLOCK), keys[..., plain:]], -1)

    def _feed(self, at: str, x: Tensor) -> Tensor:
        c, times = self.config, self.matrices
        ids, weights = ops.route(
            ops.linear(x, self.loose[f"{at}ffn.gate.weight"], out_dtype=torch.float32),
            c.num_experts_per_tok,
            bias=self.loose[f"{at}ffn.gate.bias"],
            scale=c.routed_scaling_factor,
        )
        gate, up = (times[at + name](x) for name in _SITES["shared_up"])
        shared = times[f"{at}ffn.shared_experts.w2"](gated(gate, up, c.swiglu_limit))
        out: Tensor = self.experts[at](x, ids, weights, addend=shared)
        return out

    def add_native_layers(self, layers: Owned) -> list[Any]:
        kept: list[Any] = []
        for at, experts in self.experts.items():
            tensors = {name: self.loose[at + own] for name, own in _LOOSE.items()}
            tensors["router"] = self.loose[f"{at}ffn.gate.weight"]
            for name, own in (_SITES | {"narrow": ("attn.wo_a",)}).items():
                tensors |= self._joined(name, [at + each for each in own])
            native.add_layer(layers.number, *named(tensors))
            sizes = experts.hidden_size, experts.intermediate_size
            recipe = list(LIMITS).index(experts.recipe), experts.limit
            packed = experts.gate_up, experts.down, None, None
            native.add_experts(layers.number, *packed, *sizes, *recipe)
            kept += tensors, packed
        return kept

    def native_tensors(self) -> dict[str, Tensor]:
        """The context's keys take one product, with a BF16 copy of every stage's matrix."""
        last, loose = self.stages[-1], self.loose
        return {
            "gain": loose[f"{last}norm.weight"],
            "context_gain": loose["mtp.0.main_norm.weight"],
            "keys": torch.cat([self.matrices[f"{at}attn.wkv"].merged()[0] for at in self.stages]),
            "key_gains": torch.stack([loose[at + _LOOSE["key_gain"]] for at in self.stages]),
            **self._joined("context", ["mtp.0.main_proj"]),
            **{f"last.{p}": loose[f"{last}hc_head_{p}"] for p in _PARTS if not self.is_v41},
        }

    def native_factors(self) -> list[list[Sequence[Frozen]]]:
        return [
            [[self.matrices[at + name] for name in site] for site in _SITES.values()]
            for at in self.stages
        ]

    def _joined(self, name: str, names: Sequence[str]) -> dict[str, Tensor]:
        own: list[Any] = [self.matrices[each].dense for each in names]
        if any(each.scales is None for each in own):
            return {name: torch.cat([each.dequantize().bfloat16() for each in own])}
        scales = torch.cat([each.scales for each in own])
        return {name: torch.cat([each.weight for each in own]), f"{name}.scales": scales}
