"""Loading and saving gpt-oss."""

import codecs
import json
import os

import mxfour
import pytest
import torch
from checkpoints import edit_config, edit_tensors, logits_of, some_ids, stock_gpt_oss, tensors_of
from mxfour.models._checkpoint import Checkpoint
from routing import EVERY_ROW, following, matches, recording
from safetensors.torch import load_file, save_file
from support import same_bits, worst_row_error

EXPERTS = "model.layers.1.mlp.experts."


def test_logits_match_the_published_reference(data, path):
    expected = load_file(data / "tiny-gpt-oss" / "hf-logits.safetensors")
    folder, ids = data / "tiny-gpt-oss" / "hf", expected["input_ids"]
    stock = stock_gpt_oss(folder)
    assert worst_row_error(logits_of(stock, ids), expected["logits"]) < 1e-4
    assert matches(mxfour.load(folder, path), stock, ids)


def test_scales_in_another_shard(data, device):
    folder = data / "tiny-gpt-oss" / "split-shards"
    assert matches(mxfour.load(folder, device), stock_gpt_oss(folder))


def test_logits_match_transformers_on_decoded_weights(small_gpt_oss, device):
    model = mxfour.load(small_gpt_oss, device)
    assert matches(model, stock_gpt_oss(small_gpt_oss))
    assert all(
        tensor.device.type == device.type for tensor in (*model.parameters(), *model.buffers())
    )
    assert not any(".experts." in name for name, _ in model.named_parameters())


def test_generates_with_a_cache(small_gpt_oss, device):
    model = mxfour.load(small_gpt_oss, device)
    with recording() as choices:
        output = model.generate(
            some_ids(8)[:1].to(device),
            min_new_tokens=8,
            max_new_tokens=8,
            output_logits=True,
            return_dict_in_generate=True,
        )
    expected = following(choices, stock_gpt_oss(small_gpt_oss), output.sequences[:, :-1])
    assert worst_row_error(torch.cat(output.logits), expected[0, 7:]) < EVERY_ROW


def test_the_configs_clamp_is_used(scratch_gpt_oss):
    edit_config(scratch_gpt_oss, swiglu_limit=0.5)
    stock = stock_gpt_oss(scratch_gpt_oss)
    for layer in stock.model.layers:
        layer.mlp.experts.limit = 0.5
    assert matches(mxfour.load(scratch_gpt_oss, "cpu"), stock)


@pytest.mark.parametrize("name", ["generated", "hf", "split-shards"])
def test_saving_gives_back_every_byte(request, name, device, tmp_path):
    folder = (
        request.getfixturevalue("small_gpt_oss")
        if name == "generated"
        else request.getfixturevalue("data") / "tiny-gpt-oss" / name
    )
    model = mxfour.load(folder, device)
    model.save_pretrained(tmp_path, max_shard_size="300KB")
    before, after = tensors_of(folder), tensors_of(tmp_path)
    assert before.keys() == after.keys()
    assert all(
        before[key].dtype == after[key].dtype and same_bits(before[key], after[key])
        for key in before
    )
    configs = [json.loads((each / "config.json").read_text()) for each in (folder, tmp_path)]
    assert configs[0]["quantization_config"] == configs[1]["quantization_config"]
    assert same_bits(logits_of(mxfour.load(tmp_path, device)), logits_of(model))


def test_the_tensors_decide_what_is_packed(small_gpt_oss, scratch_gpt_oss):
    edit_config(scratch_gpt_oss, quantization_config=None)
    assert same_bits(
        logits_of(mxfour.load(scratch_gpt_oss, "cpu", quantize=True)),
        logits_of(mxfour.load(small_gpt_oss, "cpu")),
    )


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_settings_saved_by_a_windows_editor(small_gpt_oss, scratch_gpt_oss, encoding):
    (scratch_gpt_oss / "generation_config.json").write_text('{\n"max_new_tokens": 3}')
    for file in scratch_gpt_oss.glob("*.json"):
        file.write_text(file.read_text(), encoding, newline="\r\n")
    model = mxfour.load(scratch_gpt_oss, "cpu")
    assert model.generation_config.max_new_tokens == 3
    assert same_bits(logits_of(model), logits_of(mxfour.load(small_gpt_oss, "cpu")))
    assert (
        (scratch_gpt_oss / "config.json")
        .read_bytes()
        .startswith((codecs.BOM_UTF8, codecs.BOM_UTF16))
    )


def changed(name, change):
    return lambda tensors: tensors.update({name: change(tensors[name]).contiguous()})


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (
            lambda t: t.pop(EXPERTS + "down_proj_scales"),
            r"no .*1.mlp.experts.down_proj_scales; expected torch.uint8 with shape \[8, 128, 3\]",
        ),
        (lambda t: t.pop(EXPERTS + "gate_up_proj_bias"), "no .*1.mlp.experts.gate_up_proj_bias"),
        (
            lambda t: t.pop("model.layers.0.self_attn.sinks"),
            r"no model.layers.0.self_attn.sinks; expected shape \[4\]",
        ),
        (
            lambda t: t.update({EXPERTS + "extra": torch.ones(1)}),
            "has .*experts.extra, for which the model has no place",
        ),
        (
            changed(EXPERTS + "down_proj_blocks", lambda b: b[:, :64]),
            r"down_proj_blocks must be torch.uint8 with shape \[8, 128, 3, 16\]",
        ),
        (
            changed(EXPERTS + "down_proj_scales", lambda s: s.float()),
            "down_proj_scales must be torch.uint8 .* got torch.float32",
        ),
        (
            changed("model.norm.weight", lambda w: w[:64]),
            r"model.norm.weight must have shape \[128\], got \[64\]",
        ),
        (
            changed("model.norm.weight", lambda w: w.byte()),
            "model.norm.weight must be floating-point",
        ),
        (
            lambda t: t[EXPERTS + "gate_up_proj_scales"][5, 7].fill_(255),
            "gate_up_proj_scales, expert 5: row 7, block 0 has scale byte 255",
        ),
    ],
)
def test_a_bad_tensor_is_named(scratch_gpt_oss, edit, message):
    edit_tensors(scratch_gpt_oss, edit)
    with pytest.raises((ValueError, RuntimeError), match=message):
        mxfour.load(scratch_gpt_oss, "cpu")


def truncate(path):
    path.write_bytes(path.read_bytes()[:-9])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: (f / "config.json").unlink(), "has no config.json"),
        (lambda f: truncate(f / "config.json"), "config.json cannot be read: .* line"),
        (lambda f: (f / "config.json").write_text("[" * 100000), "config.json cannot be read"),
        (
            lambda f: (f / "generation_config.json").write_text("{,}"),
            "generation_config.json cannot be read",
        ),
        (lambda f: edit_config(f, hidden_size="wide"), "config.json cannot be used: .*hidden_size"),
        (
            lambda f: edit_config(f, intermediate_size=64),
            r"gate_up_proj_blocks must be .* \[8, 128, 4, 16\]",
        ),
        (
            lambda f: edit_config(f, quantization_config={"quant_method": "awq"}),
            "quantised with awq",
        ),
        (lambda f: edit_config(f, quantization_config="mxfp4"), "config.json cannot be used"),
        (
            lambda f: edit_config(f, model_type="own", auto_map={"AutoConfig": "own.Config"}),
            "custom code",
        ),
        (lambda f: (f / "model-00001.safetensors").unlink(), "model-00001.safetensors"),
        (
            lambda f: truncate(f / "model-00001.safetensors"),
            "model-00001.safetensors: .* beyond the end of the file",
        ),
        (
            lambda f: [own.rename(f / "pytorch_model.bin") for own in list(f.glob("model*"))],
            "pickled weights are never loaded",
        ),
        (
            lambda f: (f / "model.safetensors.index.json").write_text(
                '{"weight_map": {"a": "../b"}}'
            ),
            "outside the index's folder",
        ),
    ],
)
def test_a_bad_folder_is_explained(scratch_gpt_oss, damage, message):
    damage(scratch_gpt_oss)
    with pytest.raises((ValueError, OSError), match=message):
        mxfour.load(scratch_gpt_oss, "cpu")


def test_a_wrong_path_or_device(small_gpt_oss):
    with pytest.raises(FileNotFoundError, match="does not exist, and is not a Hub id"):
        mxfour.load(small_gpt_oss / "absent")
    with pytest.raises(NotADirectoryError, match="name the folder"):
        mxfour.load(small_gpt_oss / "config.json")
    with pytest.raises(ValueError, match="cuda:99 is not available"):
        mxfour.load(small_gpt_oss, "cuda:99")


def test_no_kernels_are_fetched_from_the_hub(device, small_gpt_oss, monkeypatch):
    monkeypatch.delenv("USE_HUB_KERNELS")
    assert not mxfour.load(small_gpt_oss, device).use_kernels


def test_a_large_tensor_is_read_in_pieces_and_a_shrunken_file_is_an_error(tmp_path):
    path, values = tmp_path / "model.safetensors", torch.arange(3 * 1_000_003).int().view(3, -1)
    save_file({"values": values}, path)
    checkpoint = Checkpoint(path)
    assert checkpoint.read("values", values.shape, torch.int32, range(1, 3)).equal(values[1:])
    os.truncate(path, 5 << 20)
    with pytest.raises(ValueError, match=path.name):
        checkpoint.as_stored("values")
