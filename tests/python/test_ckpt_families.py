"""Qwen3-MoE, Mixtral, Granite and Llama: to a GGUF, merged, and saved packed."""

import json
import os
import re
import subprocess
import sys

import mxfour
import pytest
import torch
from checkpoints import (
    FAMILIES,
    adapt,
    edit_config,
    edit_tensors,
    logits_of,
    round_experts,
    tensors_of,
    with_random_adapter,
    write_family,
)
from ggufs import PROMPT, decoded, distance, keys_of, llama_logits, stored
from peft import PeftModel
from support import missing, same_bits
from tokenizers import Regex, Tokenizer, models, pre_tokenizers, processors, trainers
from transformers import AutoModelForCausalLM, GPT2Tokenizer, LlamaTokenizer, Qwen2Tokenizer
from transformers.convert_slow_tokenizer import TikTokenConverter, generate_merges

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")

LLAMA_3 = {"rope_type": "llama3", "rope_theta": 5e4, "factor": 8.0, "low_freq_factor": 1.0}
LLAMA_3 |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 64}
SETTINGS = {
    "qwen3_moe": {"norm_topk_prob": True},
    "mixtral": {},
    "granitemoe": {
        "hidden_size": 128,
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.5,
        "logits_scaling": 2.0,
    },
    "llama": {"rope_parameters": LLAMA_3, "attention_bias": True, "max_position_embeddings": 512},
}
BYTES = {symbol: i for i, symbol in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
IDS = torch.tensor([[BYTES[symbol] for symbol in PROMPT.replace(" ", "Ġ")]])


def write(folder, family, dtype=torch.bfloat16, **settings):
    """Returns transformers' own model in FP32."""
    stock = write_family(folder, family, dtype, **SETTINGS[family] | {"vocab_size": 257} | settings)
    GPT2Tokenizer(BYTES, []).save_pretrained(folder)
    return stock


def stock_from(folder):
    model, report = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values())
    return model


@pytest.mark.usefixtures("llama_cpp")
@pytest.mark.parametrize("family", FAMILIES)
def test_llama_cpp_predicts_as_transformers_and_we_do(ckpt, family, tmp_path, out):
    """ggml rounds the inputs of packed experts to 8 bits."""
    folder, lora = tmp_path / "model", tmp_path / "lora"
    stock = write(folder, family)
    assert "warning" not in ckpt("convert", folder, "--outfile", out, "--outtype=f32").replace(
        f"warning: {folder} has no chat template", ""
    )
    assert distance(llama_logits(out), logits_of(stock, IDS)[0, -1]) < 5e-3
    assert "0 differences" in ckpt("diff", folder, out)

    ckpt("convert", folder, "--outfile", out, "--outtype=f32", "--quantize")
    packed = {name for name, (kind, *_) in stored(out).items() if "MXFP4" in repr(kind)}
    assert len(packed) == 6
    plain = logits_of(round_experts(stock), IDS)[0, -1]
    assert distance(llama_logits(out), plain) < 3e-2

    ours = with_random_adapter(mxfour.load(folder, "cpu", quantize=True))
    ours.save_pretrained(lora)
    adapted = logits_of(PeftModel.from_pretrained(stock, lora), IDS)[0, -1]
    assert distance(plain, adapted) > 0.2
    ckpt("convert", lora, "--outfile", out.with_name("lora.gguf"))
    found = llama_logits(out, "--lora", out.with_name("lora.gguf"))
    assert distance(found, adapted) < 3e-2
    assert distance(found, logits_of(ours, IDS)[0, -1]) < 4e-2
    ckpt("merge", lora, "--outfile", out, "--outtype=f32")
    assert distance(llama_logits(out), adapted) < 5e-3


@pytest.mark.parametrize("family", FAMILIES)
def test_equals_llama_cpps_converter(ckpt, family, tmp_path, out):
    if not (source := os.environ.get("MXFOUR_LLAMA_CPP_SOURCE")):
        pytest.skip("needs llama.cpp's source; set MXFOUR_LLAMA_CPP_SOURCE")
    write(tmp_path / "model", family, head_dim=None if family == "mixtral" else 32)
    theirs = out.with_name("theirs.gguf")
    code = (  # it knows a tokenizer by the ids of a probe text
        "import conversion.base, convert_hf_to_gguf;"
        "conversion.base.TextModel.get_vocab_base_pre = lambda *_: 'gpt-2';"
        "convert_hf_to_gguf.main()"
    )
    words = [sys.executable, "-c", code, tmp_path / "model", "--outfile", theirs]
    subprocess.run(words, cwd=source, check=True)
    ckpt("convert", tmp_path / "model", "--outfile", out)
    first, second = stored(out), stored(theirs)
    assert first.keys() == second.keys()
    assert [name for name in first if first[name] != second[name]] in ([], ["rope_freqs.weight"])
    first, second = (
        {name: value for name, value in keys_of(path).items() if "general." not in name}
        for path in (out, theirs)
    )
    assert first.items() >= second.items()
    more = {name.rpartition(".")[2] for name in first.keys() - second.keys()}
    assert more <= {"merges", "add_space_prefix", "key_length", "value_length"}


@pytest.mark.parametrize("targets", [["attention"], ["attention", "experts"]], ids="+".join)
@pytest.mark.parametrize("family", FAMILIES)
def test_a_merge_is_the_packed_values_plus_the_update(ckpt, family, targets, tmp_path):
    stock = round_experts(write(tmp_path / "model", family))
    model = mxfour.load(tmp_path / "model", "cpu", quantize=True)
    with_random_adapter(model, targets=targets).save_pretrained(tmp_path / "lora")
    expected = PeftModel.from_pretrained(stock, tmp_path / "lora").merge_and_unload().state_dict()
    ckpt("merge", tmp_path / "lora", "--outfile", tmp_path / "merged", "--outtype=f32")
    assert tensors_of(tmp_path / "merged").keys() == tensors_of(tmp_path / "model").keys()
    torch.testing.assert_close(stock_from(tmp_path / "merged").state_dict(), expected)


@pytest.mark.parametrize("packs", [False, True])
def test_another_trainers_adapter_merges_on_the_values_that_it_saw(ckpt, tmp_path, packs):
    stock = write(tmp_path / "model", "mixtral")
    adapt(round_experts(stock) if packs else stock, tmp_path / "lora", target_modules=["k_proj"])
    flags = ["--outfile", tmp_path / "merged", "--outtype=f32", *["--quantize"] * packs]
    ckpt("merge", tmp_path / "model", tmp_path / "lora", *flags)
    torch.testing.assert_close(stock_from(tmp_path / "merged").state_dict(), stock.state_dict())


def test_a_small_update_gets_f16_in_a_gguf(ckpt, tmp_path, out):
    """Packed values lie on BF16's grid, to which a small update would round back."""
    stock = round_experts(write(tmp_path / "model", "llama"))
    before = stock.model.layers[0].mlp.up_proj.weight.clone()
    (update, _) = adapt(stock, tmp_path / "lora", 0.005, target_modules=["up_proj"]).values()
    ckpt("merge", tmp_path / "model", tmp_path / "lora", "--quantize", "--outfile", out)
    assert stored(out)["blk.0.ffn_up.weight"][0] == "F16"
    assert distance(decoded(out)["blk.0.ffn_up.weight"] - before, update) < 0.25


def test_an_update_of_a_tied_embedding_leaves_the_head_alone(ckpt, tmp_path, out):
    stock = write(tmp_path / "model", "llama", tie_word_embeddings=True)
    head = stock.lm_head.weight = torch.nn.Parameter(stock.lm_head.weight.clone())
    adapt(stock, tmp_path / "lora", target_modules=["embed_tokens"])
    paths = tmp_path / "model", tmp_path / "lora"
    ckpt("merge", *paths, "--outfile", tmp_path / "merged", "--outtype=f32")
    merged = stock_from(tmp_path / "merged")
    assert merged.lm_head.weight.equal(head)
    torch.testing.assert_close(merged.model.embed_tokens.weight, stock.model.embed_tokens.weight)
    assert "merge it" in ckpt("convert", paths[1], "--base", paths[0], "--outfile", out, status=1)


@pytest.mark.parametrize("writer", ["convert", "save_pretrained"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_packed_model_is_saved_and_loads_as_it_is(ckpt, family, writer, tmp_path, monkeypatch):
    folder, saved = tmp_path / "model", tmp_path / "packed"
    write(folder, family, torch.float32)
    edit_tensors(folder, lambda all: [each.mul_(1.003) for each in all.values()])  # past BF16
    model = mxfour.load(folder, "cpu", quantize=True)
    if writer == "convert":
        ckpt("convert", folder, "--quantize", "--outtype=bf16", "--outfile", saved)
    else:
        model.save_pretrained(saved)
    monkeypatch.setattr("mxfour.models._sites.quantize", None)
    again = mxfour.load(saved, "cpu")
    assert same_bits(logits_of(again), logits_of(model))
    assert again.mxfour_origin.identity == model.mxfour_origin.identity != ""

    try:
        from compressed_tensors import BaseCompressor, QuantizationConfig
    except ImportError:
        missing("compressed-tensors")
    given = json.loads((saved / "config.json").read_text())["quantization_config"]
    settings, tensors = QuantizationConfig.model_validate(given), tensors_of(saved)
    reader = BaseCompressor.get_value_from_registry(settings.format)
    expected = round_experts(AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16))
    for name in [name.removesuffix("_packed") for name in tensors if name.endswith("_packed")]:
        assert name.removesuffix(".weight") not in settings.ignore
        parts = {f"weight{end}": tensors.pop(name + end) for end in ("_packed", "_scale")}
        tensors[name] = reader.decompress(parts, settings.config_groups["group_0"])["weight"]
    assert {f"model.layers.1.self_attn.{n}_proj" for n in "qkvo"} | {"lm_head"} <= {
        *settings.ignore
    }
    block = expected.model.layers[1].get_submodule(
        "block_sparse_moe" if "gran" in family else "mlp"
    )
    up = block.up_proj.weight if family == "llama" else block.experts.gate_up_proj[2, 96:]
    (name,) = (n for n in tensors if re.search(r"layers\.1\.(mlp|.*s\.2)\.(up_proj|w3)\.weight", n))
    assert tensors[name].equal(up)

    ckpt("convert", saved, "--experts=bf16", "--outfile", tmp_path / "unpacked")
    torch.testing.assert_close(
        stock_from(tmp_path / "unpacked").bfloat16().state_dict(),
        expected.state_dict(),
        rtol=0,
        atol=0,
    )


GATE = "model.layers.1.mlp.experts.2.gate_proj.weight"
FAULTS = {
    f"{GATE}_scale": lambda all: all.pop(f"{GATE}_scale"),
    f"{GATE}_zero_point": lambda all: all.update(
        {n.replace("_scale", "_zero_point"): t.clone() for n, t in all.items() if "t_scale" in n}
    ),
    "255": lambda all: all[f"{GATE}_scale"].fill_(255),
    f"{GATE}_packed": lambda all: all.update(
        {f"{GATE}_packed": all[f"{GATE}_packed"][:, :16].clone()}
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_broken_packed_model_is_refused(ckpt, fault, tmp_path, out):
    write(tmp_path / "model", "qwen3_moe")
    ckpt("convert", tmp_path / "model", "--quantize", "--outfile", tmp_path / "packed")
    edit_tensors(tmp_path / "packed", FAULTS[fault])
    named = fault.rpartition(".")[2]
    assert named in ckpt("convert", tmp_path / "packed", "--outfile", out, status=1)
    assert not any(out.parent.iterdir())
    with pytest.raises((ValueError, RuntimeError), match=named):
        mxfour.load(tmp_path / "packed", "cpu")


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("qwen3_moe", "norm_topk_prob", False),
        ("qwen3_moe", "use_sliding_window", True),
        ("mixtral", "sliding_window", 64),
        ("granitemoe", "logits_scaling", None),
        ("llama", "hidden_act", "gelu"),
        ("llama", "num_key_value_heads", 3),
    ],
)
def test_a_setting_that_a_gguf_would_lose_is_refused(ckpt, family, key, value, tmp_path, out):
    write(tmp_path / "model", family)
    edit_config(tmp_path / "model", **{key: value})
    assert key in ckpt("convert", tmp_path / "model", "--outfile", out, status=1)


def test_heads_that_straddle_the_pieces_keep_their_rows(ckpt, tmp_path, out):
    """A piece has 2^21 values, which is 1,985 of these rows."""
    sizes = {"hidden_size": 1056, "num_attention_heads": 66, "num_hidden_layers": 1}
    rows = write(tmp_path / "model", "llama", **sizes).model.layers[0].self_attn.q_proj.weight
    ckpt("convert", tmp_path / "model", "--outfile", out)
    expected = rows.unflatten(0, (66, 2, 16)).transpose(1, 2).flatten(0, 2)
    assert decoded(out)["blk.0.attn_q.weight"].float().equal(expected)


TEXT = "It's 12345 and  67, I'LL say:\n\n  naïve 日本 thethe x=1;\tthe   8"


def trained(splitter, **options):
    """A vocabulary and merges that could join what a wrong splitter would leave together."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = splitter
    tokenizer.train_from_iterator(
        [TEXT], trainers.BpeTrainer(vocab_size=900, max_token_length=4, **options)
    )
    model = json.loads(tokenizer.to_str())["model"]
    return model["vocab"], [tuple(pair) for pair in model["merges"]]


def tokenizer_like(kind):
    if kind == "mixtral":
        specials = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
        vocabulary, _ = trained(
            pre_tokenizers.Metaspace(), special_tokens=specials, limit_alphabet=20
        )
        return LlamaTokenizer(
            vocabulary,
            generate_merges(vocabulary, {t: -i for t, i in vocabulary.items()}),
            add_bos_token=True,
        )
    plain = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    vocabulary, merges = trained(
        plain, initial_alphabet=list(BYTES), special_tokens=["<|endoftext|>"]
    )
    if kind == "qwen":
        return Qwen2Tokenizer(vocabulary, merges)
    tokenizer = GPT2Tokenizer(vocabulary, merges)
    backend = tokenizer.backend_tokenizer
    if kind == "smollm":
        steps = [pre_tokenizers.Digits(True), backend.pre_tokenizer]
    else:
        steps = [pre_tokenizers.Split(Regex(TikTokenConverter().pattern), "isolated"), plain]
        backend.model.ignore_merges = True
        first = processors.TemplateProcessing(
            "<|endoftext|> $A", special_tokens=[("<|endoftext|>", 0)]
        )
        backend.post_processor = processors.Sequence([processors.ByteLevel(), first])
    backend.pre_tokenizer = pre_tokenizers.Sequence(steps)
    return tokenizer


@pytest.mark.usefixtures("llama_cpp")
@pytest.mark.parametrize("kind", ["mixtral", "qwen", "smollm", "llama-3"])
def test_llama_cpp_tokenises_alike(ckpt, kind, tmp_path, out):
    write(tmp_path, "llama", vocab_size=900)
    tokenizer_like(kind).save_pretrained(tmp_path)
    ckpt("convert", tmp_path, "--vocab-only", "--outfile", out)
    words = ["llama-tokenize", "-m", out, "--stdin", "--ids", "--no-escape"]
    done = subprocess.run(
        words, input=TEXT, capture_output=True, check=True, encoding="utf-8", errors="replace"
    )
    expected = Tokenizer.from_file(str(tmp_path / "tokenizer.json")).encode(TEXT).ids
    assert json.loads(done.stdout.splitlines()[-1]) == expected
