"""`quantize=True`, against transformers' own model on the decoded weights."""

import mxfour
import pytest
import torch
from checkpoints import edit_tensors, logits_of, stock_gpt_oss, tensors_of
from support import median_row_error, same_bits
from transformers import AutoConfig, AutoModelForCausalLM

SMALL = {
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "initializer_range": 0.08,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
FAMILIES = {
    "qwen3_moe": {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 96},
    "mixtral": {"num_local_experts": 4},
    "granitemoe": {
        "num_local_experts": 5,
        "tie_word_embeddings": True,
        "attention_multiplier": 0.25,
    },
    "llama": {"mlp_bias": True},
}


def write(folder, family, dtype=torch.bfloat16, **settings):
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **SMALL | FAMILIES.get(family, {}) | settings)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter, std=0.2)
    model.to(dtype).save_pretrained(folder)
    return model.float().eval()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("family", FAMILIES)
def test_matches_transformers(tmp_path, device, family, dtype):
    stock = write(tmp_path, family, dtype)
    unrounded = logits_of(stock)
    for name, parameter in stock.named_parameters():
        if parameter.dim() == 3 or (".mlp." in name and name.endswith("_proj.weight")):
            parameter.data = mxfour.reference.dequantize(mxfour.quantize(parameter)).float()

    model = mxfour.load(tmp_path, device, quantize=True)
    assert sum(isinstance(module, mxfour.nn.Experts) for module in model.modules()) == 2
    assert median_row_error(logits_of(model), logits_of(stock)) <= 0.015
    assert median_row_error(logits_of(model), unrounded) > 0.03, (
        "the experts hardly count in this model"
    )


def test_bf16_gpt_oss_packs_to_the_published_layout(small_gpt_oss, tmp_path, device):
    stock_gpt_oss(small_gpt_oss).bfloat16().save_pretrained(tmp_path / "bf16")
    model = mxfour.load(tmp_path / "bf16", device, quantize=True)
    expected = logits_of(mxfour.load(small_gpt_oss, device))
    assert same_bits(logits_of(model), expected)

    model.save_pretrained(tmp_path / "packed")
    assert tensors_of(tmp_path / "packed").keys() == tensors_of(small_gpt_oss).keys()
    assert (
        AutoConfig.from_pretrained(tmp_path / "packed").quantization_config["quant_method"]
        == "mxfp4"
    )
    assert same_bits(logits_of(mxfour.load(tmp_path / "packed", device)), expected)


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("mixtral", {"hidden_act": "gelu"}, "experts .* cannot be packed"),
        ("llama", {"hidden_act": "gelu"}, "mlp .* cannot be packed"),
        ("llama", {"intermediate_size": 80}, "mlp.* multiples? of 32"),
        ("gpt_neox", {}, "neither transformers' standard experts nor a gated MLP"),
    ],
)
def test_what_cannot_be_packed_is_refused(tmp_path, family, settings, message):
    write(tmp_path, family, **settings)
    with pytest.raises(ValueError, match=message):
        mxfour.load(tmp_path, "cpu", quantize=True)


@pytest.mark.parametrize(
    ("family", "name", "change", "message"),
    [
        ("llama", "mlp.up_proj.weight", None, "no model.layers.1.mlp.up_proj.weight"),
        ("llama", "mlp.up_proj.weight", lambda w: w / 0, "1.mlp.up_proj.weight: .* finite"),
        (
            "llama",
            "mlp.up_proj.weight",
            lambda w: w[:32],
            r"1.mlp.up_proj.weight: must have shape \[96, 64\]",
        ),
        (
            "mixtral",
            "block_sparse_moe.experts.2.w2.weight",
            None,
            "no model.layers.1.block_sparse_moe.experts.2.w2.weight",
        ),
        (
            "qwen3_moe",
            "mlp.experts.0.up_proj.weight",
            None,
            "no model.layers.1.mlp.experts.0.up_proj.weight",
        ),
    ],
)
def test_a_bad_weight_is_named(tmp_path, family, name, change, message):
    def edit(tensors):
        weight = tensors.pop(f"model.layers.1.{name}")
        if change:
            tensors[f"model.layers.1.{name}"] = change(weight)

    write(tmp_path, family)
    edit_tensors(tmp_path, edit)
    with pytest.raises(ValueError, match=message):
        mxfour.load(tmp_path, "cpu", quantize=True)


def test_nothing_is_quantised_unasked_or_saved_in_a_private_layout(tmp_path):
    write(tmp_path, "mixtral")
    with pytest.raises(ValueError, match="quantize=True"):
        mxfour.load(tmp_path, "cpu")
    with pytest.raises(ValueError, match="no published MXFP4 layout"):
        mxfour.load(tmp_path, "cpu", quantize=True).save_pretrained(tmp_path / "out")
    assert not any((tmp_path / "out").glob("*"))
