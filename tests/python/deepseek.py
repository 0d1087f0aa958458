"""A small DeepSeek-V4 in the published layout, with random weights."""

import json

import mxfour
import torch
from safetensors.torch import save_file
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerFast

CONFIG = {
    "architectures": ["DeepseekV4ForCausalLM"],
    "model_type": "deepseek_v4",
    "bos_token_id": 256,
    "eos_token_id": 257,
    "vocab_size": 264,
    "hidden_size": 256,
    "num_hidden_layers": 4,
    "num_hash_layers": 2,
    "compress_ratios": [0, 4, 128, 4, 0],
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 128,
    "qk_rope_head_dim": 64,
    "q_lora_rank": 160,
    "o_groups": 2,
    "o_lora_rank": 64,
    "index_head_dim": 128,
    "index_n_heads": 2,
    "index_topk": 512,
    "sliding_window": 128,
    "n_routed_experts": 12,
    "n_shared_experts": 1,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 96,
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.5,
    "scoring_func": "sqrtsoftplus",
    "swiglu_limit": 10.0,
    "hc_mult": 4,
    "hc_eps": 1e-6,
    "hc_sinkhorn_iters": 20,
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 1048576,
    "rope_theta": 10000,
    "compress_rope_theta": 160000,
    "rope_scaling": {
        "type": "yarn",
        "factor": 16,
        "original_max_position_embeddings": 65536,
        "beta_fast": 32,
        "beta_slow": 1,
    },
    "tie_word_embeddings": False,
    "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
}
SPLITS = [
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+|[^\r\n\\p{L}\\p{P}\\p{S}]?"
    "[\\p{L}\\p{M}]+| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+",
]


class Weights:
    """What the checkpoint stores, and in `values` what each weight means."""

    def __init__(self):
        self.stored, self.values = {}, {}
        self.generator = torch.Generator().manual_seed(0)

    def normal(self, *shape):
        deviation = shape[1] ** -0.5 if len(shape) == 2 else 0.2
        return torch.randn(shape, generator=self.generator) * deviation

    def put(self, name, tensor):
        self.stored[name] = self.values[name] = tensor

    def f32(self, name, *shape):
        self.put(name, self.normal(*shape))

    def bf16(self, name, *shape):
        self.put(f"{name}.weight", (self.normal(*shape) + (len(shape) == 1)).bfloat16())

    def fp8(self, name, rows, columns):
        grid = (-(-rows // 128), -(-columns // 128))
        exponents = torch.randint(-10, -7, grid, generator=self.generator)
        scales = (2.0**exponents).repeat_interleave(128, 0).repeat_interleave(128, 1)
        scales = scales[:rows, :columns]
        codes = (self.normal(rows, columns) / scales).clamp(-448, 448).to(torch.float8_e4m3fn)
        self.coded(name, codes, (exponents + 127).byte(), codes.float() * scales)

    def fp4(self, name, *shape):
        packed = mxfour.quantize(self.normal(*shape))
        values = mxfour.reference.dequantize(packed).float()
        self.coded(name, packed.codes.view(torch.int8), packed.scales, values)

    def coded(self, name, codes, scales, values):
        self.stored[f"{name}.weight"] = codes
        self.stored[f"{name}.scale"] = scales.view(torch.float8_e8m0fnu)
        self.values[f"{name}.weight"] = values


def add_attention(weights, at, ratio):
    weights.f32(f"{at}.attn_sink", 4)
    weights.bf16(f"{at}.q_norm", 160)
    weights.bf16(f"{at}.kv_norm", 128)
    shapes = {"q_a": (160, 256), "q_b": (512, 160), "kv": (128, 256), "o_a": (128, 256)}
    for name, shape in (shapes | {"o_b": (256, 128)}).items():
        weights.fp8(f"{at}.w{name}", *shape)
    if ratio == 4:
        weights.fp8(f"{at}.indexer.wq_b", 256, 160)
        weights.bf16(f"{at}.indexer.weights_proj", 2, 256)
    for owner in {0: [], 4: [at, f"{at}.indexer"], 128: [at]}[ratio]:
        width = 256 if ratio == 4 else 128
        weights.f32(f"{owner}.compressor.ape", ratio, width)
        weights.bf16(f"{owner}.compressor.wkv", width, 256)
        weights.bf16(f"{owner}.compressor.wgate", width, 256)
        weights.bf16(f"{owner}.compressor.norm", 128)


def add_experts(weights, at, is_hashed):
    weights.bf16(f"{at}.gate", 12, 256)
    if is_hashed:
        weights.put(f"{at}.gate.tid2eid", weights.normal(264, 12).topk(3).indices)
    else:
        weights.f32(f"{at}.gate.bias", 12)
    for name, shape in {"w1": (96, 256), "w2": (256, 96), "w3": (96, 256)}.items():
        weights.fp8(f"{at}.shared_experts.{name}", *shape)
        for expert in range(12):
            weights.fp4(f"{at}.experts.{expert}.{name}", *shape)


def write_tokenizer(folder):
    symbols = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "<bos>", "<eos>", "th"]
    backend = Tokenizer(models.BPE({s: i for i, s in enumerate(symbols)}, [("t", "h")]))
    backend.normalizer = normalizers.Sequence([])
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in SPLITS]
        + [pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    )
    backend.decoder = decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<bos>", eos_token="<eos>"
    )
    tokenizer.save_pretrained(folder)


def write_small_v4(folder):
    """Returns the weights' values by name."""
    weights = Weights()
    weights.put("embed.weight", (16 * weights.normal(264, 256)).bfloat16())
    weights.bf16("head", 264, 256)
    weights.bf16("norm", 256)
    weights.bf16("mtp.0.norm", 256)
    for name, shape in {"fn": (4, 1024), "base": (4,), "scale": (1,)}.items():
        weights.f32(f"hc_head_{name}", *shape)
    for layer, ratio in enumerate(CONFIG["compress_ratios"][:4]):
        at = f"layers.{layer}"
        for site in ("attn", "ffn"):
            weights.bf16(f"{at}.{site}_norm", 256)
            for name, shape in {"fn": (24, 1024), "base": (24,), "scale": (3,)}.items():
                weights.f32(f"{at}.hc_{site}_{name}", *shape)
        add_attention(weights, f"{at}.attn", ratio)
        add_experts(weights, f"{at}.ffn", layer < CONFIG["num_hash_layers"])
    save_file(weights.stored, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(CONFIG))
    write_tokenizer(folder)
    return weights.values
