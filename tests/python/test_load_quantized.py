"""`quantize=True`, against transformers' own model on the decoded weights."""

import mxfour
import pytest
import torch
from checkpoints import (
    FAMILIES,
    edit_tensors,
    logits_of,
    round_experts,
    stock_gpt_oss,
    tensors_of,
    write_family,
)
from routing import matches
from support import differ, same_bits
from transformers import AutoConfig


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("family", FAMILIES)
def test_matches_transformers(tmp_path, device, family, dtype):
    stock = write_family(tmp_path, family, dtype)
    unrounded = logits_of(stock)
    round_experts(stock)

    model = mxfour.load(tmp_path, device, quantize=True)
    assert sum(isinstance(module, mxfour.nn.Experts) for module in model.modules()) == 2
    assert matches(model, stock)
    assert differ(logits_of(model), unrounded, 0.03), "the experts hardly count in this model"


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
    write_family(tmp_path, family, **settings)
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

    write_family(tmp_path, family)
    edit_tensors(tmp_path, edit)
    with pytest.raises(ValueError, match=message):
        mxfour.load(tmp_path, "cpu", quantize=True)


def test_nothing_is_quantised_unasked(tmp_path):
    write_family(tmp_path, "mixtral")
    with pytest.raises(ValueError, match="quantize=True"):
        mxfour.load(tmp_path, "cpu")
