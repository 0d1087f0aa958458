"""The small DeepSeek-V4 in FP64, by its published names, with the reference's rounding points."""

import torch
from deepseek import CONFIG
from mxfour import ops, reference
from mxfour.reference import _bf16 as bf
from mxfour.reference import _clamp, _straight_through

FP4 = torch.tensor([0, 1, 2, 4, 0.5, 1.5, 3, 6], dtype=torch.float64)  # even codes first, for ties


def to_fp4(x):
    blocks = x.unflatten(-1, (-1, 32))
    scale = (blocks.abs().amax(-1, keepdim=True) / 6).clamp(min=2.0**-126).log2().ceil().exp2()
    nearest = ((blocks.abs() / scale)[..., None] - FP4).abs().argmin(-1)
    return (FP4[nearest] * scale * blocks.sign()).flatten(-2)


def hadamard(x):
    size = x.shape[-1]
    signs = [[(-1) ** (i & j).bit_count() for i in range(size)] for j in range(size)]
    return bf(x @ x.new_tensor(signs) / size**0.5)


class Reference:
    """One sequence. `updates` holds an adapter's B A for any weight. `inputs` replace the values,
    but not the gradients, of what goes into each sublayer."""

    def __init__(self, values, qdq=True, index_topk=512, updates=(), inputs=(), choices=()):
        self.w = {k: v.double() if v.is_floating_point() else v for k, v in values.items()}
        self.w |= {name: self.w[name] + update for name, update in dict(updates).items()}
        self.qdq, self.index_topk, self.inputs = qdq, index_topk, list(inputs)
        self.choices = list(choices)  # of experts, for each layer, in place of its own

    tied = None  # the latest indexer's rows in which topk may choose either way

    def logits(self, ids):
        x = self.w["embed.weight"][ids][:, None].expand(-1, 4, -1)
        for layer in range(CONFIG["num_hidden_layers"]):
            x = self.layer(layer, x, ids)
        site = (self.w[f"hc_head_{part}"] for part in ("fn", "scale", "base"))
        return self.norm("norm", bf(reference.mhc_head(x, *site)[0])) @ self.w["head.weight"].T

    def layer(self, layer, x, ids):
        at, ratio = f"layers.{layer}", CONFIG["compress_ratios"][layer]
        for name, sublayer, more in (("attn", self.attention, ratio), ("ffn", self.moe, ids)):
            site = (self.w[f"{at}.hc_{name}_{part}"] for part in ("fn", "scale", "base"))
            pre, post, comb = reference.mhc_mix(x, *site)
            row = self.norm(f"{at}.{name}_norm", bf(reference.mhc_collapse(x, pre)))
            row = _straight_through(row, self.inputs.pop(0)) if self.inputs else row
            x = bf(reference.mhc_expand(sublayer(f"{at}.{name}", row, more), x, post, comb))
        return x

    def norm(self, name, x):
        return bf(reference.rms_norm(x, self.w[f"{name}.weight"]))

    def linear(self, name, x):
        return bf((reference.qdq(x, 128) if self.qdq else x) @ self.w[f"{name}.weight"].T)

    def rotate(self, x, ratio, step=1, inverse=False):
        compressed = 160000, ops.Yarn(16, 65536)
        frequencies = ops.rope_frequencies(64, *(compressed if ratio else ()))
        return bf(reference.rope(x, step * torch.arange(len(x)), frequencies, inverse=inverse))

    def as_cached(self, kv):
        return torch.cat([reference.qdq(kv[:, :-64], 64), kv[:, -64:]], 1) if self.qdq else kv

    def compress(self, at, x, ratio):
        whole = x[: len(x) // ratio * ratio].unflatten(0, (-1, ratio))
        kv = whole @ self.w[f"{at}.wkv.weight"].T
        gate = whole @ self.w[f"{at}.wgate.weight"].T + self.w[f"{at}.ape"]
        if ratio == 4:  # the first half of the values belongs to the next entry

            def overlapped(values, filler):
                early, late = values.chunk(2, -1)
                return torch.cat([torch.cat([early[:1] * 0 + filler, early[:-1]]), late], 1)

            kv, gate = overlapped(kv, 0), overlapped(gate, -torch.inf)
        entries = self.norm(f"{at}.norm", bf((kv * gate.softmax(1)).sum(1)))
        return self.rotate(entries[:, None], ratio, ratio)[:, 0]

    @torch.no_grad()
    def choose(self, at, x, low, closed):
        q = self.rotate(self.linear(f"{at}.wq_b", low).unflatten(1, (-1, 128)), 4)
        keys = self.compress(f"{at}.compressor", x, 4)
        if self.qdq:
            q, keys = to_fp4(hadamard(q)), to_fp4(hadamard(keys))
        weights = bf(x @ self.w[f"{at}.weights_proj.weight"].T)
        scores = ((q @ keys.T).relu() * weights[..., None]).sum(1).masked_fill(~closed, -torch.inf)
        best = scores.topk(min(self.index_topk, len(keys))).indices
        chosen = torch.zeros_like(closed).scatter(1, best, True) & closed
        self.tied = (closed & ~chosen & (scores == scores.gather(1, best[:, -1:]))).any(1)
        return chosen

    def attention(self, at, x, ratio):
        low = self.norm(f"{at}.q_norm", self.linear(f"{at}.wq_a", x))
        q = self.linear(f"{at}.wq_b", low).unflatten(1, (-1, 128))
        q = self.rotate(bf(q * bf(bf(bf(bf(q * q).mean(-1, keepdim=True)) + 1e-6).rsqrt())), ratio)
        kv = self.norm(f"{at}.kv_norm", self.linear(f"{at}.wkv", x))
        kv = self.as_cached(self.rotate(kv[:, None], ratio)[:, 0])
        visible = torch.ones(len(x), len(x), dtype=torch.bool).tril().triu(-127)
        if ratio:
            entries = self.as_cached(self.compress(f"{at}.compressor", x, ratio))
            closed = (torch.arange(len(entries)) + 1) * ratio <= torch.arange(len(x))[:, None] + 1
            chosen = self.choose(f"{at}.indexer", x, low, closed) if ratio == 4 else closed
            kv, visible = torch.cat([kv, entries]), torch.cat([visible, chosen], 1)
        scores = (q @ kv.T / 128**0.5).masked_fill(~visible[:, None], -torch.inf)
        total = scores.logsumexp(-1).logaddexp(self.w[f"{at}.attn_sink"])
        out = self.rotate(bf(bf((scores - total[..., None]).exp()) @ kv), ratio, inverse=True)
        groups = self.w[f"{at}.wo_a.weight"].unflatten(0, (2, -1))
        narrow = bf(reference.linear(out.reshape(len(x), 2, -1), groups))
        return self.linear(f"{at}.wo_b", narrow.flatten(1))

    def expert(self, at, x, weight):
        gate = _clamp(self.linear(f"{at}.w1", x), -torch.inf, 10)
        up = _clamp(self.linear(f"{at}.w3", x), -10, 10)
        return self.linear(f"{at}.w2", bf(weight * gate * gate.sigmoid() * up))

    def moe(self, at, x, tokens):
        table = self.w.get(f"{at}.gate.tid2eid")
        choice = {"bias": self.w[f"{at}.gate.bias"]} if table is None else {"ids": table[tokens]}
        if self.choices:
            chosen = self.choices.pop(0)
            choice = {"ids": chosen} if table is None else choice
        ids, weights = reference.route(x @ self.w[f"{at}.gate.weight"].T, 3, scale=1.5, **choice)
        total = self.expert(f"{at}.shared_experts", x, 1)
        for expert in range(CONFIG["n_routed_experts"]):
            weight = (weights * (ids == expert)).sum(1, keepdim=True)
            total = total + self.expert(f"{at}.experts.{expert}", x, weight)
        return bf(total)
