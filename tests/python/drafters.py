"""Small drafters in the published layouts, and each in FP64 for one anchor."""

import json

import torch
from deepseek import CONFIG, Weights, add_attention, add_experts, write_small_v4
from mxfour import ops, reference
from mxfour.reference import _bf16 as bf
from mxfour.reference import _clamp
from safetensors.torch import load_file, save_file

KINDS = ("dflash", "dspark", "v4", "v4.1")
RANK, MASK = 16, 7


def write_drafter(folder, kind, vocabulary=264, hidden=256, layers=4):
    """For a target of these sizes, which DeepSeek's forms hold too. Returns the reference."""
    folder.mkdir(exist_ok=True)
    if kind.startswith("v4"):
        return _write_deepseek(folder, kind == "v4.1")
    weights, is_dflash = Weights(), kind == "dflash"
    block = {"mask_token_id": MASK, "target_layer_ids": [0 if is_dflash else -1, layers - 1]}
    config = {
        "architectures": ["DFlashDraftModel" if is_dflash else "Qwen3DSparkModel"],
        "model_type": "gpt_oss" if is_dflash else "qwen3",
        "vocab_size": vocabulary,
        "hidden_size": hidden,
        "intermediate_size": 200,
        "num_hidden_layers": 2,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "head_dim": 64 if is_dflash else 128,
        "attention_bias": is_dflash,
        "rms_norm_eps": 1e-5,
        "rope_theta": 150000,
        "max_position_embeddings": 131072,
        "num_target_layers": layers,
        "block_size": 12 if is_dflash else 5,
    }
    if is_dflash:
        yarn = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096}
        config |= {"dflash_config": block, "rope_scaling": yarn}
    else:
        config |= block | {"markov_rank": RANK, "markov_head_type": "vanilla"}
        config |= {"enable_confidence_head": True, "confidence_head_with_markov": True}
        _add_heads(weights, "", ("markov_w1", "markov_w2"), vocabulary, hidden)
        weights.f32("confidence_head.proj.bias", 1)
        weights.put("embed_tokens.weight", (8 * weights.normal(vocabulary, hidden)).bfloat16())
        weights.bf16("lm_head", vocabulary, hidden)
    size = config["head_dim"]
    for name, shape in {
        "fc": (hidden, 2 * hidden),
        "hidden_norm": (hidden,),
        "norm": (hidden,),
    }.items():
        weights.bf16(name, *shape)
    shapes = {
        f"self_attn.{n}_proj": (h * size, hidden) for n, h in {"q": 6, "k": 2, "v": 2}.items()
    }
    shapes |= {"self_attn.o_proj": (hidden, 6 * size), "mlp.down_proj": (hidden, 200)}
    shapes |= dict.fromkeys(("mlp.gate_proj", "mlp.up_proj"), (200, hidden))
    shapes |= dict.fromkeys(("self_attn.q_norm", "self_attn.k_norm"), (size,))
    shapes |= dict.fromkeys(("input_layernorm", "post_attention_layernorm"), (hidden,))
    for layer in range(2):
        for name, shape in shapes.items():
            weights.bf16(f"layers.{layer}.{name}", *shape)
            if is_dflash and name.startswith("self_attn") and name.endswith("proj"):
                weights.put(f"layers.{layer}.{name}.bias", weights.normal(shape[0]).bfloat16())
    _save(folder, weights.stored, config)
    return Qwen(weights.values, is_dflash, config)


def _add_heads(weights, at, names, vocabulary, hidden):
    for name in names:
        weights.put(
            f"{at}markov_head.{name}.weight", (2 * weights.normal(vocabulary, RANK)).bfloat16()
        )
    weights.put(f"{at}confidence_head.proj.weight", weights.normal(1, hidden + RANK).bfloat16())


def _save(folder, tensors, config):
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))


def _write_deepseek(folder, is_v41):
    values, weights = write_small_v4(folder), Weights()
    weights.generator.manual_seed(1)
    for at in ("mtp.0", "mtp.1"):
        for site in ("attn", "ffn"):
            weights.bf16(f"{at}.{site}_norm", 256)
            for name, shape in {"fn": (24, 1024), "base": (24,), "scale": (3,)}.items():
                weights.put(
                    f"{at}.hc_{site}_{name}", weights.normal(*shape) * (1 + 4 * (name != "fn"))
                )
        add_attention(weights, f"{at}.attn", 0)
        add_experts(weights, f"{at}.ffn", False)
        weights.put(f"{at}.attn.attn_sink", 3 + weights.normal(4))
        weights.put(f"{at}.ffn.gate.bias", 9.0 * torch.randperm(12, generator=weights.generator))
    weights.fp8("mtp.0.main_proj", 256, 512)
    weights.bf16("mtp.0.main_norm", 256)
    weights.bf16("mtp.1.norm", 256)
    for name, shape in {} if is_v41 else {"fn": (4, 1024), "base": (4,), "scale": (1,)}.items():
        weights.f32(f"mtp.1.hc_head_{name}", *shape)
    _add_heads(
        weights, "mtp.1.", ("embed", "head") if is_v41 else ("markov_w1", "markov_w2"), 264, 256
    )
    config = CONFIG | {"dspark_block_size": 5, "dspark_noise_token_id": MASK}
    config |= {"dspark_target_layer_ids": [1, 3], "dspark_markov_rank": RANK}
    tensors = load_file(folder / "model.safetensors") | weights.stored
    del tensors["mtp.0.norm.weight"]
    if is_v41:
        for name in weights.stored:
            if name.endswith(".scale") and ".experts." not in name:
                rows, columns = tensors[name.removesuffix("scale") + "weight"].shape
                scales = (
                    tensors[name].view(torch.uint8).repeat_interleave(4, 0).repeat_interleave(4, 1)
                )
                scales = scales[: rows // 32, : columns // 32].contiguous()
                tensors[name] = scales.view(torch.float8_e8m0fnu)
        text = config | {"model_type": "deepseek_v41_text", "rms_norm_eps": 1e-20}
        text |= {
            "n_routed_experts": 48,
            "dspark_n_routed_experts": 12,
            "dspark_num_experts_per_tok": 2,
        }
        text |= {"compress_ratios": [0, 0, 2, 1, 0, 0]}
        del text["quantization_config"]
        config = {"model_type": "deepseek_v41", "text_config": text}
        config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [32, 32]}
    _save(folder, {name: tensor.clone() for name, tensor in tensors.items()}, config)
    return Deepseek(values | weights.values, is_v41)


class Reference:
    """`w` may be given an adapter's factors, and other ends."""

    eps = 1e-6

    def __init__(self, values):
        self.w = {name: value.double() for name, value in values.items()}

    def weight(self, name):
        a, b = (self.w.get(f"{name}.lora_{side}.weight") for side in "AB")
        return self.w[f"{name}.weight"] + (0 if a is None else b @ a)

    def norm(self, name, x):
        return bf(reference.rms_norm(x, self.w[f"{name}.weight"], self.eps))

    def __call__(self, states, anchor, following):
        """The logits and confidences after `states` [T, taps, H], given the tokens that follow."""
        ids = torch.tensor([anchor] + [MASK] * (self.rows - 1))
        positions = torch.arange(len(states) + self.rows)
        x = self.w[self.ends[0]][ids]
        normed, for_confidence = self.layers(x, states.double().flatten(1), positions)
        logits = normed @ self.w[self.ends[1]].T
        if not self.heads:
            return logits[1:], None
        previous = bf(self.w[self.heads[0]][[anchor, *following[: self.rows - 1]]])
        inputs = torch.cat([for_confidence, previous], 1)
        confidence = inputs @ self.w[f"{self.heads[2]}.weight"][0]
        confidence = confidence + self.w.get(f"{self.heads[2]}.bias", 0)
        return logits + previous @ bf(self.w[self.heads[1]]).T, confidence.sigmoid()


class Qwen(Reference):
    eps, ends = 1e-5, ("embed_tokens.weight", "lm_head.weight")

    def __init__(self, values, is_dflash, config):
        super().__init__(values)
        self.rows, self.size = config["block_size"], config["head_dim"]
        names = *(f"markov_head.markov_w{n}.weight" for n in "12"), "confidence_head.proj"
        self.heads = () if is_dflash else names
        yarn = ops.Yarn(32, 4096) if is_dflash else None
        self.frequencies = ops.rope_frequencies(self.size, 150000, yarn)
        self.amplitude = 1 + 0.1 * float(torch.tensor(32).log()) * is_dflash

    def linear(self, name, x):
        return bf(x @ self.weight(name).T + self.w.get(f"{name}.bias", 0))

    def turned(self, name, x, positions):
        heads = self.norm(
            f"{name}_norm", self.linear(f"{name}_proj", x).unflatten(1, (-1, self.size))
        )
        return reference.rope(
            heads, positions, self.frequencies, halves=True, amplitude=self.amplitude
        )

    def layers(self, x, taps, positions):
        context = self.norm("hidden_norm", self.linear("fc", taps))
        for at in ("layers.0.", "layers.1."):
            normed = self.norm(f"{at}input_layernorm", x)
            both = torch.cat([context, normed])
            q = self.turned(f"{at}self_attn.q", normed, positions[-self.rows :])
            k = self.turned(f"{at}self_attn.k", both, positions).repeat_interleave(3, 1)
            v = (
                self.linear(f"{at}self_attn.v_proj", both)
                .unflatten(1, (2, -1))
                .repeat_interleave(3, 1)
            )
            shares = (torch.einsum("qhd,khd->hqk", q, k) / self.size**0.5).softmax(-1)
            heads = torch.einsum("hqk,khd->qhd", shares, v).flatten(1)
            x = bf(x + self.linear(f"{at}self_attn.o_proj", bf(heads)))
            normed = self.norm(f"{at}post_attention_layernorm", x)
            gate, up = (self.linear(f"{at}mlp.{name}_proj", normed) for name in ("gate", "up"))
            x = bf(x + self.linear(f"{at}mlp.down_proj", bf(gate * gate.sigmoid() * up)))
        return self.norm("norm", x), self.norm("norm", x)


class Deepseek(Reference):
    rows, ends = 5, ("embed.weight", "head.weight")

    def __init__(self, values, is_v41):
        super().__init__(values)
        self.is_v41, self.block, self.top_k = is_v41, 32 if is_v41 else 128, 2 if is_v41 else 3
        self.eps = 1e-20 if is_v41 else 1e-6
        names = ("embed", "head") if is_v41 else ("markov_w1", "markov_w2")
        self.heads = *(f"mtp.1.markov_head.{n}.weight" for n in names), "mtp.1.confidence_head.proj"

    def linear(self, name, x):
        return bf(reference.qdq(x, self.block) @ self.weight(name).T)

    def site(self, name):
        return [self.w[f"{name}_{part}"] for part in ("fn", "scale", "base")]

    def layers(self, x, taps, positions):
        context = self.norm("mtp.0.main_norm", self.linear("mtp.0.main_proj", taps))
        x, earlier = x[:, None].expand(-1, 4, -1), x.new_tensor([1, 0, 0, 0])
        for at in ("mtp.0.", "mtp.1."):
            for name in ("attn", "ffn"):
                pre, post, comb = reference.mhc_mix(
                    x, *self.site(f"{at}hc_{name}"), norm_eps=self.eps
                )
                row = bf(reference.mhc_collapse(x, earlier if self.is_v41 else pre))
                row, earlier = self.norm(f"{at}{name}_norm", row), pre
                y = (
                    self.moe(at, row)
                    if name == "ffn"
                    else self.attention(at, row, context, positions)
                )
                x = bf(reference.mhc_expand(y, x, post, comb))
        pre = earlier if self.is_v41 else reference.mhc_head(x, *self.site("mtp.1.hc_head"))[1]
        row = bf(reference.mhc_collapse(x, pre))
        return self.norm("mtp.1.norm", row), row

    def attention(self, at, x, context, positions):
        def turned(heads, **how):
            return bf(
                reference.rope(heads, positions[-len(heads) :], ops.rope_frequencies(64), **how)
            )

        low = self.norm(f"{at}attn.q_norm", self.linear(f"{at}attn.wq_a", x))
        q = self.linear(f"{at}attn.wq_b", low).unflatten(1, (-1, 128))
        if not self.is_v41:
            q = bf(q * bf(bf(bf(bf(q * q).mean(-1, keepdim=True)) + 1e-6).rsqrt()))
        kv = self.linear(f"{at}attn.wkv", torch.cat([context[-128:], x]))
        kv = turned(self.norm(f"{at}attn.kv_norm", kv)[:, None])[:, 0]
        plain = torch.cat([reference.qdq(kv[:, :64], 64), kv[:, 64:]], 1)
        kv = reference.qdq(kv, 32) if self.is_v41 else plain
        scores = turned(q) @ kv.T / 128**0.5
        total = scores.logsumexp(-1).logaddexp(self.w[f"{at}attn.attn_sink"])
        out = turned(bf((scores - total[..., None]).exp() @ kv), inverse=True).reshape(
            len(x), 2, -1
        )
        groups = self.w[f"{at}attn.wo_a.weight"].unflatten(0, (2, -1))
        narrow = bf(reference.linear(reference.qdq(out, 32) if self.is_v41 else out, groups))
        return self.linear(f"{at}attn.wo_b", narrow.flatten(1))

    def expert(self, at, x, weight):
        gate = _clamp(self.linear(f"{at}.w1", x), -torch.inf, 10)
        up = _clamp(self.linear(f"{at}.w3", x), -10, 10)
        return self.linear(f"{at}.w2", bf(weight * gate * gate.sigmoid() * up))

    def moe(self, at, x):
        logits, bias = x @ self.w[f"{at}ffn.gate.weight"].T, self.w[f"{at}ffn.gate.bias"]
        ids, weights = reference.route(logits, self.top_k, scale=1.5, bias=bias)
        total = self.expert(f"{at}ffn.shared_experts", x, 1)
        for expert in ids.unique().tolist():
            weight = (weights * (ids == expert)).sum(1, keepdim=True)
            total = total + self.expert(f"{at}ffn.experts.{expert}", x, weight)
        return bf(total)
