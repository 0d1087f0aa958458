"""DeepSeek-V4 to GGUF and back, and merged."""

import os
import shutil
import subprocess
import sys

import mxfour
import pytest
import torch
from checkpoints import edit_config, edit_tensors, prompt, with_random_adapter
from deepseek import write_small_v4
from ggufs import decoded, keys_of, stored
from routing import following, routed_logits
from safetensors.torch import load_file
from support import differ, same_bits, worst_row_error
from transformers import AutoModelForCausalLM, AutoTokenizer


@pytest.fixture(scope="module")
def v4(tmp_path_factory):
    folder = tmp_path_factory.mktemp("v4")
    return folder, write_small_v4(folder)


def test_auto_keeps_every_value_and_q8_0_says_that_it_does_not(ckpt, v4, out):
    folder, values = v4
    said = ckpt("convert", folder, "--outfile", out, "--outtype", "q8_0")
    assert "FP8 to Q8_0 is lossy" in said
    assert "1 tensors (mtp.*) are left out" in said
    types = {name: kind for name, (kind, _, _) in stored(out).items()}
    expected = {
        "attn_q_a": "Q8_0",
        "ffn_down_shexp": "Q8_0",
        "ffn_up_exps": "MXFP4",
        "ffn_gate_inp": "BF16",
        "ffn_gate_tid2eid": "I32",
        "hc_ffn_fn": "F32",
        "attn_norm": "F32",
    }
    assert {name: types[f"blk.1.{name}.weight"] for name in expected} == expected
    assert "attn_kv.weight" in ckpt("diff", folder, out, status=1)

    assert "lossy" not in ckpt("convert", folder, "--outfile", out)
    ckpt("diff", folder, out)
    assert stored(out)["blk.1.attn_q_a.weight"][0] == "BF16"
    found = decoded(out)
    for ours, theirs in {
        "attn_q_b": "attn.wq_b.weight",
        "attn_output_a": "attn.wo_a.weight",
        "ffn_up_shexp": "ffn.shared_experts.w3.weight",
        "indexer_compressor_gate": "attn.indexer.compressor.wgate.weight",
        "ffn_gate_tid2eid": "ffn.gate.tid2eid",
    }.items():
        assert torch.equal(
            found[f"blk.1.{ours}.weight"].double(), values[f"layers.1.{theirs}"].double()
        )
    for ours, theirs in {"gate": "w1", "down": "w2", "up": "w3"}.items():
        stack = [values[f"layers.2.ffn.experts.{e}.{theirs}.weight"] for e in range(12)]
        assert torch.equal(found[f"blk.2.ffn_{ours}_exps.weight"], torch.stack(stack))


def test_equals_llama_cpps_converter(ckpt, v4, out):
    if not (source := os.environ.get("MXFOUR_LLAMA_CPP_SOURCE")):
        pytest.skip("needs llama.cpp's source; set MXFOUR_LLAMA_CPP_SOURCE")
    theirs = out.with_name("theirs.gguf")
    # It knows a tokenizer by the ids of a probe text, and this vocabulary is not the real one.
    code = (
        "import conversion.base, convert_hf_to_gguf;"
        "conversion.base.TextModel.get_vocab_base_pre = lambda *_: 'deepseek-v3';"
        "convert_hf_to_gguf.main()"
    )
    subprocess.run([sys.executable, "-c", code, v4[0], "--outfile", theirs], cwd=source, check=True)
    template = out.with_name("template.jinja")
    template.write_text(keys_of(theirs)["tokenizer.chat_template"][1])
    ckpt("convert", v4[0], "--outfile", out, "--chat-template", template)
    assert stored(out) == stored(theirs)
    first, second = (
        {name: value for name, value in keys_of(path).items() if "general." not in name}
        for path in (out, theirs)
    )
    assert first == second


def test_the_way_back_gives_the_published_layout_and_the_same_model(ckpt, v4, out, tmp_path):
    ckpt("convert", v4[0], "--outfile", out)
    ckpt("convert", out, "--outfile", back := tmp_path / "back")
    ckpt("diff", v4[0], back)
    before, after = (load_file(each / "model.safetensors") for each in (v4[0], back))
    assert {name: (t.dtype, t.shape) for name, t in after.items()} == {
        name: (t.dtype, t.shape) for name, t in before.items() if not name.startswith("mtp.")
    }
    ids, text = torch.tensor([prompt(140)]), "the 1234 th\u4e00"
    expected = mxfour.load(v4[0], "cpu")(ids).logits
    assert all(same_bits(mxfour.load(each, "cpu")(ids).logits, expected) for each in (back, out))
    first, second = (AutoTokenizer.from_pretrained(each)(text).input_ids for each in (v4[0], back))
    assert first == second


@pytest.mark.parametrize("targets", [["attention", "mhc"], ["attention", "experts"]])
def test_a_merged_folder_has_the_update_and_the_drafter(ckpt, v4, tmp_path, targets):
    model, ids = mxfour.load(v4[0], "cpu", qdq=False), torch.tensor([prompt(12)])
    plain, model = model(ids).logits, with_random_adapter(model, targets=targets)
    expected, choices = routed_logits(model, ids)
    model.save_pretrained(tmp_path / "adapter")
    ckpt("merge", v4[0], tmp_path / "adapter", "--outfile", merged := tmp_path / "merged")
    tensors = load_file(merged / "model.safetensors")
    assert same_bits(tensors["mtp.0.norm.weight"], v4[1]["mtp.0.norm.weight"])
    if "experts" in targets:  # which are unpacked, and so for transformers
        stock = AutoModelForCausalLM.from_pretrained(merged, dtype=torch.float32)
        found = following(choices[2:], stock, ids)
    else:
        assert tensors["layers.0.attn.wo_a.weight"].dtype == torch.float8_e4m3fn
        found = mxfour.load(merged, "cpu", qdq=False)(ids).logits
    assert worst_row_error(found, expected) < 0.04
    assert differ(found, plain, 0.15)


def in_tensors(edit):
    return lambda folder: edit_tensors(folder, edit)


FAULTS = {
    "V4.1, whose backbone is not supported": lambda f: edit_config(f, model_type="deepseek_v41"),
    "experts.11.w2.weight: is I8, and its scales are missing": in_tensors(
        lambda t: t.pop("layers.3.ffn.experts.11.w2.scale")
    ),
    "wkv.scale: has a scale that is not finite": in_tensors(
        lambda t: t["layers.0.attn.wkv.scale"].view(torch.uint8)[0, 1].fill_(255)
    ),
    "tid2eid: holds 12, which is not from 0 to 11": in_tensors(
        lambda t: t["layers.1.ffn.gate.tid2eid"][5, 1].fill_(12)
    ),
    "in blocks of 32 x 32": lambda f: edit_config(
        f, quantization_config={"quant_method": "fp8", "weight_block_size": [32, 32]}
    ),
    "compress_ratios must be 0, 4 or 128": lambda f: edit_config(f, compress_ratios=[0, 2, 2, 1]),
    "tid2eid is missing": lambda f: edit_config(f, num_hash_layers=3),
    'scoring_func is "sigmoid"': lambda f: edit_config(f, scoring_func="sigmoid"),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_is_named(ckpt, v4, out, tmp_path, message):
    folder = shutil.copytree(v4[0], tmp_path / "model")
    FAULTS[message](folder)
    assert message in ckpt("convert", folder, "--outfile", out, status=1)
    assert not list(out.parent.iterdir())


def test_scales_that_are_no_powers_of_two_keep_their_values_too(ckpt, v4, out, tmp_path):
    folder, name = shutil.copytree(v4[0], tmp_path / "v4"), "layers.1.attn.wq_a.scale"
    edit_tensors(folder, lambda tensors: tensors.update({name: tensors[name].float() * 1.1}))
    ckpt("convert", folder, "--outfile", out)
    ckpt("diff", folder, out)
    assert [stored(out)[f"blk.{n}.attn_q_a.weight"][0] for n in (0, 1)] == ["BF16", "F32"]


def test_its_marks_are_control_tokens_as_in_llama_cpp(ckpt, v4, out, tmp_path):
    folder = shutil.copytree(v4[0], tmp_path / "v4")
    tokenizer, marks = AutoTokenizer.from_pretrained(folder), ["<\uff5cTurn\uff5c>", "<ponder>"]
    tokenizer.add_tokens(marks)
    tokenizer.save_pretrained(folder)
    ckpt("convert", folder, "--outfile", out, "--vocab-only")
    types = keys_of(out)["tokenizer.ggml.token_type"][1]
    assert [types[token] for token in tokenizer.convert_tokens_to_ids(marks)] == [3, 4]
