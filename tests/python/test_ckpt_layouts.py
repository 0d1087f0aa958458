"""gpt-oss in each layout that it comes in, and the way back from a GGUF."""

import json
import lzma
import random
import shutil

import mxfour
import pytest
import torch
from checkpoints import (
    edit_config,
    edit_tensors,
    expand_experts,
    logits_of,
    stock_gpt_oss,
    tensors_of,
)
from ggufs import decoded, keys_of, stored
from mxfour.cli import main
from mxfour.models.generated import write_gpt_oss_weights
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig

ORIGINAL_NAMES = {
    "model.embed_tokens": "embedding",
    "lm_head": "unembedding",
    "model.norm.weight": "norm.scale",
    "model.layers": "block",
    "input_layernorm.weight": "attn.norm.scale",
    "post_attention_layernorm.weight": "mlp.norm.scale",
    "self_attn": "attn",
    "o_proj": "out",
    "router": "gate",
    "experts.gate_up_proj": "mlp1",
    "experts.down_proj": "mlp2",
    "_blocks": "_weight.blocks",
    "_scales": "_weight.scales",
}


def resized(source, folder, **sizes):
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("model*"))
    edit_config(folder, **sizes)
    write_gpt_oss_weights(folder, torch.Generator().manual_seed(1))
    return folder


def assert_same_tensors(first, second):
    torch.testing.assert_close(tensors_of(first), tensors_of(second), rtol=0, atol=0)


def to_original(tensors):
    for name in [name for name in tensors if ".q_proj." in name]:
        parts = [tensors.pop(name.replace("q_proj", f"{letter}_proj")) for letter in "qkv"]
        tensors[name.replace("q_proj", "qkv")] = torch.cat(parts)
    for name in list(tensors):
        new = name
        for old, fresh in ORIGINAL_NAMES.items():
            new = new.replace(old, fresh)
        tensors[new] = tensors.pop(name)


def test_openais_original_layout(ckpt, small_gpt_oss, scratch_gpt_oss, out, tmp_path):
    edit_tensors(scratch_gpt_oss, to_original)
    folder = tmp_path / "original"
    folder.mkdir()
    shutil.move(scratch_gpt_oss / "model.safetensors", folder)
    config = json.loads((small_gpt_oss / "config.json").read_text())
    shared = "num_hidden_layers vocab_size hidden_size intermediate_size head_dim sliding_window"
    own = {key: config[key] for key in shared.split()} | {
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "num_experts": 8,
        "experts_per_token": 4,
        "initial_context_length": 4096,
        "rope_theta": 150000,
        "rope_scaling_factor": 32.0,
        "rope_ntk_alpha": 1,
        "rope_ntk_beta": 32,
    }
    (folder / "config.json").write_text(json.dumps(own))
    assert "--tokenizer DIR" in ckpt("convert", folder, "--outfile", out, status=1)
    ckpt("convert", folder, "--outfile", out, "--tokenizer", small_gpt_oss, "--model-name=m")
    ckpt("convert", small_gpt_oss, "--outfile", tmp_path / "usual.gguf", "--model-name=m")
    assert out.read_bytes() == (tmp_path / "usual.gguf").read_bytes()
    ckpt("convert", folder, "--outfile", tmp_path / "new", "--tokenizer", small_gpt_oss)
    assert torch.equal(*(logits_of(stock_gpt_oss(f)) for f in (small_gpt_oss, tmp_path / "new")))


def test_the_published_original_metadata(ckpt, data, small_gpt_oss, out, tmp_path):
    published = data / "gpt-oss-20b"
    for source, target in ((published / "original", out), (published, tmp_path / "usual.gguf")):
        ckpt("convert", source, "--outfile", target, "--vocab-only", "--tokenizer", small_gpt_oss)
    first, second = (
        {name: value for name, value in keys_of(path).items() if name.startswith("gpt-oss.")}
        for path in (out, tmp_path / "usual.gguf")
    )
    assert first == second
    index = json.loads((published / "model.safetensors.index.json").read_text())
    names = {name: torch.ones(1) for name in index["weight_map"]}
    to_original(names)
    assert set(names) == set(json.loads((published / "original" / "dtypes.json").read_text()))


@pytest.mark.parametrize("spelling", ["{e}.{name}", "{name}s.{e}", "apart"])
def test_twelve_singly_stored_experts(ckpt, small_gpt_oss, out, tmp_path, spelling):
    folder = resized(small_gpt_oss, tmp_path / "model", num_local_experts=12)
    ckpt("convert", folder, "--outfile", out, "--experts", "bf16")
    fused = stored(out)

    def take_apart(tensors):
        expand_experts(tensors)
        for key in [key for key in tensors if ".experts." in key]:
            owner, _, name = key.removesuffix("_bias").rpartition(".")
            for e, whole in enumerate(tensors.pop(key)):
                suffix, rows = ("bias", whole) if whole.dim() == 1 else ("weight", whole.T)
                parts = {name: rows}
                if spelling == "apart" and name == "gate_up_proj":
                    parts = {"gate_proj": rows[0::2], "up_proj": rows[1::2]}
                for own, part in parts.items():
                    module = spelling.replace("apart", "{e}.{name}").format(e=e, name=own)
                    tensors[f"{owner}.{module}.{suffix}"] = part.contiguous().clone()
        for key in [key for key in tensors if ".router." in key]:
            tensors[key.replace("router", "router.linear")] = tensors.pop(key)

    edit_tensors(folder, take_apart)
    ckpt("convert", folder, "--outfile", out)
    assert stored(out) == fused


@pytest.mark.parametrize(
    ("suffix", "block"), [("_scale_inv", (48, 40)), ("_scale", (1, 999)), ("_scale", (999, 999))]
)
def test_fp8_weights_are_decoded(ckpt, scratch_gpt_oss, out, suffix, block):
    generator = torch.Generator().manual_seed(0)
    names = ["model.layers.0.self_attn.k_proj.weight", "model.layers.1.mlp.experts.gate_up_proj"]
    meant = []

    def to_fp8(tensors):
        expand_experts(tensors)
        for name in names:
            *outer, rows, columns = tensors[name].shape
            grid = (*outer, -(-rows // block[0]), -(-columns // block[1]))
            scales = torch.rand(grid, generator=generator) + 0.5
            tensors[name] = (100 * tensors[name]).to(torch.float8_e4m3fn)
            tensors[name + suffix] = scales.reshape(()) if scales.numel() == 1 else scales
            spread = scales.repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)
            meant.append(tensors[name].float() * spread[..., :rows, :columns])

    edit_tensors(scratch_gpt_oss, to_fp8)
    settings = {"quant_method": "fp8", "weight_block_size": [48, 40]}
    edit_config(scratch_gpt_oss, quantization_config=settings)
    ckpt("convert", scratch_gpt_oss, "--outfile", out, "--outtype", "f32")
    assert torch.equal(decoded(out)["blk.0.attn_k.weight"], meant[0])
    assert torch.equal(decoded(out)["blk.1.ffn_up_exps.weight"], meant[1][..., 1::2].mT)


def test_shards_without_an_index_behind_links(ckpt, small_gpt_oss, out, tmp_path):
    folder = tmp_path / "models--maker--tiny" / "snapshots" / "0123"
    folder.mkdir(parents=True)
    for path in small_gpt_oss.iterdir():
        if "safetensors" not in path.name:
            (folder / path.name).symlink_to(path)
    tensors = list(tensors_of(small_gpt_oss).items())
    random.Random(0).shuffle(tensors)
    for shard in range(5):
        save_file(dict(tensors[shard::5]), folder / f"model-{shard}.safetensors")
    card = (
        "---\nlicense: 'mit' # why\ntags:\n- a\n  - b\npipeline_tag: c\nlanguage: [en, de]\n---\n"
    )
    (folder / "README.md").write_text(card + "license: other\n")
    ckpt("convert", folder, "--outfile", out.parent, "--no-tensor-first-split")
    first, second = sorted(out.parent.iterdir())
    assert (first.name, stored(first)) == ("tiny-BF16-00001-of-00002.gguf", {})
    found = [keys_of(first)[f"general.{name}"][1] for name in ("license", "tags", "languages")]
    assert found == ["mit", ["a", "b", "c"], ["en", "de"]]
    assert len(stored(second)) == 41
    ckpt("diff", first, small_gpt_oss)


def test_the_reference_gguf_becomes_its_source(ckpt, data, tmp_path):
    source, back = data / "tiny-gpt-oss", tmp_path / "back"
    ckpt("convert", source / "hf-bf16.gguf", "--outfile", back, "--split-max-size", "400K")
    assert_same_tensors(source / "hf", back)
    assert (back / "chat_template.jinja").read_text() == (
        source / "hf" / "chat_template.jinja"
    ).read_text()
    expected = load_file(source / "hf-logits.safetensors")
    ids, logits = sorted(expected.values(), key=torch.is_floating_point)
    torch.testing.assert_close(
        logits_of(stock_gpt_oss(back), ids.reshape(1, -1)).reshape(logits.shape),
        logits,
        atol=1e-4,
        rtol=1e-4,
    )
    said = ckpt("convert", source / "hf-q8_0.gguf", "--outfile", tmp_path / "rounded")
    assert "--outtype f32 keeps every value" in said
    ckpt("convert", source / "hf-q8_0.gguf", "--outfile", tmp_path / "exact", "--outtype=f32")
    ckpt("diff", source / "hf-q8_0.gguf", tmp_path / "exact")


def test_the_published_tokenizer_comes_back(ckpt, data, small_gpt_oss, out, tmp_path):
    sizes = {"vocab_size": 201088, "hidden_size": 32, "eos_token_id": None}
    folder = resized(small_gpt_oss, tmp_path / "model", **sizes)
    for name in ("tokenizer_config.json", "chat_template.jinja"):
        shutil.copyfile(data / "gpt-oss-20b" / name, folder / name)
    packed = (data / "gpt-oss-20b" / "tokenizer.json.xz").read_bytes()
    (folder / "tokenizer.json").write_bytes(lzma.decompress(packed))
    ckpt("convert", folder, "--outfile", out)
    ckpt("convert", out, "--outfile", tmp_path / "back")
    first, second = (AutoTokenizer.from_pretrained(f) for f in (folder, tmp_path / "back"))
    text = (data / "gpt-oss-20b" / "LICENSE").read_text() + "Né 🙂 日本語 12345<|call|>\r\n I'LL"
    chat = [{"role": "user", "content": text}]
    assert first.apply_chat_template(chat) == second.apply_chat_template(chat)
    assert second.decode(second.encode(text)) == text
    assert first.get_vocab() == second.get_vocab()
    assert first.special_tokens_map == second.special_tokens_map
    stops = GenerationConfig.from_pretrained(tmp_path / "back").eos_token_id
    assert stops == [200002, 199999, 200012]


def test_a_first_token_that_is_asked_for_comes_back(ckpt, scratch_gpt_oss, out, tmp_path):
    path = scratch_gpt_oss / "tokenizer_config.json"
    settings = json.loads(path.read_text()) | {"bos_token": "<|start|>", "add_bos_token": True}
    path.write_text(json.dumps(settings))
    ckpt("convert", scratch_gpt_oss, "--outfile", out)
    ckpt("convert", out, "--outfile", tmp_path / "back")
    assert AutoTokenizer.from_pretrained(tmp_path / "back").tokenize(
        "a", add_special_tokens=True
    ) == ["<|start|>", "a"]


@pytest.mark.parametrize(("hidden", "intermediate"), [(128, 96), (1504, 1440)])
def test_packed_to_bf16_to_packed(ckpt, small_gpt_oss, tmp_path, hidden, intermediate):
    sizes = {"hidden_size": hidden, "intermediate_size": intermediate, "num_local_experts": 2}
    source = resized(
        small_gpt_oss, tmp_path / "source", **sizes, num_experts_per_tok=1, swiglu_limit=5.0
    )
    ckpt("convert", source, "--outfile", tmp_path / "wide", "--experts", "bf16")
    expand_experts(expected := tensors_of(source))
    torch.testing.assert_close(tensors_of(tmp_path / "wide"), expected, rtol=0, atol=0)
    assert not hasattr(AutoConfig.from_pretrained(tmp_path / "wide"), "quantization_config")

    ckpt("convert", tmp_path / "wide", "--outfile", tmp_path / "again", "--experts", "mxfp4")
    expand_experts(again := tensors_of(tmp_path / "again"))
    torch.testing.assert_close(again, expected, rtol=0, atol=0)
    assert AutoConfig.from_pretrained(tmp_path / "again").swiglu_limit == 5


@pytest.mark.parametrize("experts", ["auto", "bf16"])
def test_transformers_loads_the_way_back(ckpt, small_gpt_oss, out, tmp_path, experts):
    ckpt("convert", small_gpt_oss, "--outfile", out)
    ckpt("convert", out, "--outfile", tmp_path / "back", "--experts", experts)
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "back", dtype=torch.float32)
    torch.testing.assert_close(logits_of(model.float()), logits_of(stock_gpt_oss(small_gpt_oss)))


def test_load_generate_and_finetune_open_a_gguf(ckpt, small_gpt_oss, out, tmp_path, capsys):
    ckpt("convert", small_gpt_oss, "--outfile", out)
    assert torch.equal(*(logits_of(mxfour.load(path, "cpu")) for path in (small_gpt_oss, out)))
    answers = []
    for path in (small_gpt_oss, out):
        flags = ["--prompt=Hi", "--max-new-tokens=6", "--temperature=0", "--device=cpu"]
        assert main(["generate", str(path), *flags]) == 0
        answers.append(capsys.readouterr().out)
    assert answers[0] == answers[1]
    (tmp_path / "data.txt").write_text("Some text to learn.")
    mxfour.finetune(out, tmp_path / "data.txt", tmp_path / "lora", steps=1, device="cpu")
    assert main(["convert", str(tmp_path / "lora")]) == 0
    assert keys_of(tmp_path / "lora" / "lora-F32.gguf")["general.type"][1] == "adapter"
    out.write_bytes(out.read_bytes()[:-100])
    with pytest.raises(ValueError, match=r"a\.gguf: output\.weight: lies beyond the end"):
        mxfour.load(out, "cpu")


def test_a_folder_is_whole_or_absent(ckpt, scratch_gpt_oss, tmp_path):
    def convert(target, *flags):
        return ckpt("convert", scratch_gpt_oss, "--outfile", target, *flags, status=1)

    assert "is not an empty folder" in convert(scratch_gpt_oss, "--to=folder")
    scales = "model.layers.1.mlp.experts.down_proj_scales"
    edit_tensors(scratch_gpt_oss, lambda tensors: tensors[scales].fill_(254))
    assert "scale byte 254 on a code that then overflows" in convert(
        tmp_path / "new", "--experts=bf16"
    )
    assert [path.name for path in tmp_path.iterdir()] == ["model"]
