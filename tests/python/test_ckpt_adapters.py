"""Adapters to GGUF and into weights, against the updates that PEFT itself computes."""

import json
import re

import mxfour
import pytest
import torch
from checkpoints import adapt, edit_settings, stock_gpt_oss, tensors_of, write_single_experts
from deepseek import CONFIG, write_small_v4
from ggufs import decoded, keys_of
from mxfour.cli import main
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, DeepseekV4Config, GenerationConfig

EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
CASES = {
    "attention": {"target_modules": ["q_proj", "o_proj"]},
    "all": {"target_modules": ["k_proj"], "target_parameters": EXPERTS},
    "gate and up": {"target_modules": [], "target_parameters": EXPERTS[:1], "use_rslora": True},
    "one down": {"target_modules": [], "target_parameters": ["1.mlp.experts.down_proj"]},
    "patterns": {
        "target_modules": ["q_proj", "v_proj"],
        "target_parameters": [*EXPERTS, "mlp.router.weight"],
        "rank_pattern": {"v_proj": 2, "down_proj": 5},
        "alpha_pattern": {
            r"^model\.layers\.[1-9]\d*\..*v_proj": 1,
            "v_proj": 20,
            "proj": 99,
            "experts.down_proj": 2,
            "router.weight": 4,
        },
        "use_rslora": True,
    },
    "tables": {"target_modules": ["embed_tokens", "lm_head"]},
}
GGUF_NAMES = {
    "model.layers": "blk",
    "self_attn.o_proj": "attn_output",
    r"self_attn.(\w)_proj": r"attn_\1",
    "mlp.router": "ffn_gate_inp",
    "mlp.experts.down_proj": "ffn_down_exps.weight",
    "model.embed_tokens": "token_embd",
    "lm_head": "output",
}

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")


def in_gguf_form(changes):
    named = {}
    for name, change in changes.items():
        new = name
        for pattern, fresh in GGUF_NAMES.items():
            new = re.sub(pattern, fresh, new)
        if "gate_up" in new:
            for side, part in enumerate(("gate", "up")):
                named[new.replace(EXPERTS[0], f"ffn_{part}_exps.weight")] = change.mT[:, side::2]
        else:
            named[new] = change.mT if change.dim() == 3 else change
    return named


def updates_in(path):
    """As llama.cpp applies them."""
    factors, alpha = decoded(path), keys_of(path)["adapter.lora.alpha"][1]
    updates = {}
    for name in {name.rpartition(".")[0] for name in factors}:
        a, b = factors[f"{name}.lora_a"], factors[f"{name}.lora_b"]
        updates[name] = alpha / b.shape[-1] * (a @ b.T if "token_embd" in name else b @ a)
    return updates


@pytest.mark.parametrize("case", CASES)
def test_to_gguf_and_merged(ckpt, small_gpt_oss, out, tmp_path, case):
    adapter = tmp_path / "adapter"
    changes = adapt(stock_gpt_oss(small_gpt_oss), adapter, **CASES[case])
    ckpt("convert", adapter, "--base", small_gpt_oss, "--outfile", out)
    expected = in_gguf_form(changes)
    torch.testing.assert_close(updates_in(out), expected, atol=1e-6, rtol=1e-4)

    ckpt("convert", small_gpt_oss, "--outfile", base := tmp_path / "base.gguf")
    ckpt("merge", base, adapter, "--outfile", out, "--outtype=f32", "--experts=bf16")
    ckpt("merge", small_gpt_oss, adapter, "--outfile", tmp_path / "merged", "--experts=bf16")
    before, after = decoded(base), decoded(out)
    for name, old in before.items():
        rounding = 2**-8 if "_exps.weight" in name else 1e-5
        torch.testing.assert_close(
            after[name], old + expected.get(name, 0), atol=1e-6, rtol=rounding
        )
    merged = tensors_of(tmp_path / "merged")
    for name, old in stock_gpt_oss(small_gpt_oss).state_dict().items():
        torch.testing.assert_close(
            merged[name].float(), old + changes.get(name, 0), atol=1e-6, rtol=2**-8
        )


def test_the_release_of_peft_that_swapped_the_factors(ckpt, small_gpt_oss, out, tmp_path):
    changes = adapt(stock_gpt_oss(small_gpt_oss), tmp_path, **CASES["all"])
    tensors = load_file(tmp_path / "adapter_model.safetensors")
    for a in [name for name in tensors if "experts" in name and "lora_A" in name]:
        b = a.replace("lora_A", "lora_B")
        tensors[a], tensors[b] = (
            tensors[b].unflatten(1, (3, 8)).permute(2, 1, 0).flatten(0, 1).contiguous(),
            tensors[a].unflatten(0, (8, 3)).permute(2, 1, 0).flatten(1).contiguous(),
        )
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    edit_settings(tmp_path, peft_version="0.19.0")
    ckpt("convert", tmp_path, "--base", small_gpt_oss, "--outfile", out)
    torch.testing.assert_close(updates_in(out), in_gguf_form(changes), atol=1e-6, rtol=1e-4)


def test_deepseek_v4(ckpt, out, tmp_path):
    write_small_v4(tmp_path)
    config = DeepseekV4Config(**{k: v for k, v in CONFIG.items() if k != "quantization_config"})
    modules = ["q_a_proj", "q_b_proj", "kv_proj", "o_b_proj", "weights_proj", "up_proj"]
    model = AutoModelForCausalLM.from_config(config)
    config.model_type = "other"  # or PEFT would take up_proj for the routed experts'
    changes = adapt(model, tmp_path / "lora", target_modules=modules, target_parameters=EXPERTS)
    ckpt("convert", tmp_path / "lora", "--base", tmp_path, "--outfile", out)
    found = updates_in(out)
    assert len(found) == len(changes) + 4
    layer = {name.removeprefix("model.layers.1."): change for name, change in changes.items()}
    for name, change in {
        "ffn_gate_exps": layer[EXPERTS[0]][:, :96],
        "ffn_up_exps": layer[EXPERTS[0]][:, 96:],
        "ffn_down_exps": layer[EXPERTS[1]],
        "attn_compressor_kv": layer["self_attn.compressor.kv_proj.weight"],
        "indexer_compressor_kv": layer["self_attn.compressor.indexer.kv_proj.weight"],
    }.items():
        torch.testing.assert_close(found[f"blk.1.{name}.weight"], change, atol=1e-6, rtol=1e-4)


@pytest.mark.parametrize(("size", "is_lost"), [(0.015, True), (0.15, False)])
def test_merge_reports_what_survives(ckpt, small_gpt_oss, tmp_path, size, is_lost):
    settings = {"target_modules": [], "target_parameters": EXPERTS}
    changes = adapt(stock_gpt_oss(small_gpt_oss), tmp_path / "lora", size, **settings)
    said = ckpt(
        "merge",
        small_gpt_oss,
        tmp_path / "lora",
        "--outfile",
        tmp_path / "merged",
        "--experts=mxfp4",
    )
    old, new = (stock_gpt_oss(f).state_dict() for f in (small_gpt_oss, tmp_path / "merged"))
    meant = torch.cat([change.flatten() for change in changes.values()]).double()
    made = torch.cat([(new[name] - old[name]).flatten() for name in changes]).double()
    survived = made @ meant / (meant @ meant)
    noise = (made - survived * meant).norm() / meant.norm()
    reported = re.search(r"experts in MXFP4: (\S+)% .* noise of (\S+)% .* is (\S+)%", said)
    assert [float(reported[1]), float(reported[2])] == pytest.approx(
        [100 * survived.item(), 100 * noise.item()], abs=0.1
    )
    assert ("most of the update to the experts in MXFP4 is lost" in said) == is_lost
    assert (float(reported[3]) < 1.2 and survived < 0.1) == is_lost


@pytest.mark.parametrize(("size", "kind"), [(0.015, torch.bfloat16), (0.001, torch.float32)])
def test_a_merge_keeps_the_update_by_default(ckpt, small_gpt_oss, tmp_path, size, kind):
    changes = adapt(stock_gpt_oss(small_gpt_oss), tmp_path / "lora", size, **CASES["all"])
    assert "is lost" not in ckpt(
        "merge", small_gpt_oss, tmp_path / "lora", "--outfile", tmp_path / "merged"
    )
    old, new = stock_gpt_oss(small_gpt_oss).state_dict(), tensors_of(tmp_path / "merged")
    for name, change in changes.items():
        assert new[name].dtype == kind
        assert (new[name] - old[name] - change).norm() < 0.4 * change.norm()


def test_whole_saved_modules_merge(ckpt, small_gpt_oss, out, tmp_path):
    config = LoraConfig(
        target_modules=["q_proj", "embed_tokens"],
        modules_to_save=["lm_head", "norm"],
        bias="lora_only",
    )
    adapted = get_peft_model(stock_gpt_oss(small_gpt_oss), config)
    adapted.base_model.model.model.embed_tokens.base_layer.weight.data.mul_(1.5)
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.data.add_(0.05 * torch.randn_like(parameter))
    adapted.save_pretrained(tmp_path / "lora")
    ckpt("merge", small_gpt_oss, tmp_path / "lora", "--outfile", tmp_path / "merged")
    merged = tensors_of(tmp_path / "merged")
    for name, value in adapted.merge_and_unload().state_dict().items():
        if not name.endswith("_proj"):
            torch.testing.assert_close(merged[name].float(), value, atol=1e-6, rtol=2**-8)
    said = ckpt("convert", tmp_path / "lora", "--base", small_gpt_oss, "--outfile", out, status=1)
    assert "only `merge` can carry" in said


def test_deepseek_v4s_trained_connections_merge(ckpt, out, tmp_path):
    write_small_v4(tmp_path)
    adapted = mxfour.add_lora(mxfour.load(tmp_path, "cpu"), 2, ["attention", "mhc"])
    trained = {
        name: own.data.add_(0.25) for name, own in adapted.named_parameters() if "to_save" in name
    }
    adapted.save_pretrained(tmp_path / "lora")
    ckpt("merge", tmp_path, tmp_path / "lora", "--outfile", out)
    found, stem = decoded(out), "base_model.model.model.{}.modules_to_save.default.{}"
    assert found["blk.2.hc_ffn_fn.weight"].equal(trained[stem.format("layers.2.ffn_hc", "fn")])
    assert found["output_hc_base.weight"].equal(trained[stem.format("hc_head", "hc_base")])


@pytest.mark.parametrize(
    "names",
    [("{}.gate_proj", "{}.up_proj", "{}.down_proj"), ("gate_up_projs.{}", None, "down_projs.{}")],
)
def test_a_pair_of_factors_for_each_expert(ckpt, small_gpt_oss, out, tmp_path, names):
    changes = write_single_experts(stock := stock_gpt_oss(small_gpt_oss), tmp_path / "lora", names)
    ckpt("convert", tmp_path / "lora", "--base", small_gpt_oss, "--outfile", out)
    torch.testing.assert_close(updates_in(out), in_gguf_form(changes), atol=1e-6, rtol=1e-4)
    ckpt(
        "merge", small_gpt_oss, tmp_path / "lora", "--outfile", tmp_path / "merged", "--outtype=f32"
    )
    ckpt(
        "convert",
        tmp_path / "lora",
        "--base",
        small_gpt_oss,
        "--for",
        "vllm",
        "--outfile",
        tmp_path / "vllm",
    )
    served = PeftModel.from_pretrained(
        stock_gpt_oss(small_gpt_oss), tmp_path / "vllm"
    ).merge_and_unload()
    for found in (tensors_of(tmp_path / "merged"), served.state_dict()):
        for name, change in changes.items():
            torch.testing.assert_close(
                found[name], stock.state_dict()[name] + change, atol=1e-6, rtol=1e-4
            )


@pytest.mark.parametrize("server", ["vllm", "sglang"])
def test_for_a_server(ckpt, small_gpt_oss, tmp_path, server):
    """Read as its loader does: one rank and one scale, whatever else the settings say."""
    changes = adapt(
        stock_gpt_oss(small_gpt_oss),
        tmp_path / "lora",
        **CASES["patterns"] | {"target_parameters": EXPERTS},
    )
    words = [
        "convert",
        tmp_path / "lora",
        "--base",
        small_gpt_oss,
        "--for",
        server,
        "--outfile",
        out := tmp_path / server,
    ]
    if server == "sglang":
        assert "adapts MXFP4 experts, which SGLang cannot" in ckpt(*words, status=1)
        words.append("--experts=bf16")
    ckpt(*words)
    settings = json.loads((out / "adapter_config.json").read_text())
    assert settings["r"] == settings["lora_alpha"] == 5
    assert not settings.keys() & {"rank_pattern", "alpha_pattern", "use_rslora"}
    assert (server == "sglang") == ({"gate_up_proj", "down_proj"} < set(settings["target_modules"]))
    factors, found = load_file(out / "adapter_model.safetensors"), {}
    for key in [key for key in factors if "lora_A" in key]:
        a, b, module = (
            factors[key],
            factors[key.replace("lora_A", "lora_B")],
            key[len("base_model.model.") : -len(".lora_A.weight")],
        )
        if "experts" not in module:
            assert len(a) == 5
            found[f"{module}.weight"] = b @ a
        elif server == "vllm":
            name = (
                module.replace("base_layer", "gate_up_proj")
                if "base_layer" in module
                else f"{module}.down_proj"
            )
            found[name] = torch.einsum(
                "eri,ore->eio", a.unflatten(0, (8, 5)), b.unflatten(1, (5, 8))
            )
        else:
            rows = (
                (b @ a).unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)
                if "gate_up" in module
                else b @ a
            )
            found[module] = rows.mT
    torch.testing.assert_close(
        {n: u for n, u in found.items() if u.any()}, changes, atol=1e-5, rtol=1e-4
    )

    adapt(stock_gpt_oss(small_gpt_oss), tmp_path / "lora", **CASES["patterns"])
    assert "adapts model.layers.0.mlp.router.weight, which" in ckpt(*words, status=1)


@pytest.mark.parametrize("is_gguf", [False, True])
def test_a_merge_takes_the_adapters_template_and_end_token(
    ckpt, small_gpt_oss, out, tmp_path, is_gguf
):
    adapt(stock_gpt_oss(small_gpt_oss), tmp_path / "lora", **CASES["attention"])
    own = {"chat_template": "its own", "eos_token": "<|start|>"}
    (tmp_path / "lora/tokenizer_config.json").write_text(json.dumps(own))
    ckpt("convert", small_gpt_oss, "--outfile", base := tmp_path / "base.gguf")
    for target in (out, tmp_path / "merged"):
        ckpt("merge", base if is_gguf else small_gpt_oss, tmp_path / "lora", "--outfile", target)
    tokenizer, keys = AutoTokenizer.from_pretrained(tmp_path / "merged"), keys_of(out)
    assert (tokenizer.chat_template, tokenizer.eos_token) == tuple(own.values())
    assert keys["tokenizer.chat_template"][1] == "its own"
    assert keys["tokenizer.ggml.eos_token_id"][1] == tokenizer.eos_token_id
    assert (
        tokenizer.eos_token_id in GenerationConfig.from_pretrained(tmp_path / "merged").eos_token_id
    )


def test_an_adapter_in_the_models_folder_is_merged(
    ckpt, scratch_gpt_oss, small_gpt_oss, out, tmp_path
):
    for folder in (scratch_gpt_oss, tmp_path / "lora"):
        adapt(stock_gpt_oss(small_gpt_oss), folder, **CASES["attention"])
    ckpt("convert", scratch_gpt_oss, "--outfile", out)
    ckpt("merge", small_gpt_oss, tmp_path / "lora", "--outfile", tmp_path / "merged.gguf")
    ckpt("diff", out, tmp_path / "merged.gguf")
    assert "holds an adapter of its own" in ckpt(
        "merge", scratch_gpt_oss, tmp_path / "lora", "--outfile", out, status=1
    )


def in_factors(edit):
    def apply(folder):
        path = folder / "adapter_model.safetensors"
        edit(tensors := {name: value.clone() for name, value in load_file(path).items()})
        path.unlink()
        save_file(tensors, path)

    return apply


K_PROJ = "base_model.model.model.layers.1.self_attn.k_proj"
FAULTS = {
    "k_proj.lora_B.weight is missing": in_factors(lambda t: t.pop(f"{K_PROJ}.lora_B.weight")),
    "k_proj.lora_B.weight: is neither a LoRA factor": in_factors(
        lambda t: t.pop(f"{K_PROJ}.lora_A.weight")
    ),
    "lora_A.weight: holds a value that is not finite": in_factors(
        lambda t: t[f"{K_PROJ}.lora_A.weight"][1, 1].fill_(torch.nan)
    ),
    "has shape [64, 4], and the config implies [64, 3]": in_factors(
        lambda t: t.update({f"{K_PROJ}.lora_B.weight": torch.ones(64, 4)})
    ),
    "use_dora is set": lambda f: edit_settings(f, use_dora=True),
    **{
        f'init_lora_weights is "{way}"': lambda f, way=way: edit_settings(f, init_lora_weights=way)
        for way in ("pissa_niter_4", "OLoRA", "astra", "mica")
    },
    "future_config is set": lambda f: edit_settings(f, future_config={"on": 1}, unset_config=None),
    'use_rslora is "yes"': lambda f: edit_settings(f, use_rslora="yes"),
    "not a simple regular expression": lambda f: edit_settings(f, alpha_pattern={"(a{99}){99}": 1}),
    "pickled adapters are never read": lambda f: (f / "adapter_model.safetensors").unlink(),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_is_named(ckpt, small_gpt_oss, out, tmp_path, message):
    adapt(stock_gpt_oss(small_gpt_oss), tmp_path, **CASES["all"])
    FAULTS[message](tmp_path)
    assert message in ckpt("convert", tmp_path, "--base", small_gpt_oss, "--outfile", out, status=1)
    assert message in ckpt("merge", small_gpt_oss, tmp_path, "--outfile", out, status=1)
    assert not list(out.parent.iterdir())


def test_hub_ids_become_folders(ckpt, small_gpt_oss, tmp_path, monkeypatch):
    adapt(stock_gpt_oss(small_gpt_oss), tmp_path / "lora", **CASES["attention"])
    edit_settings(tmp_path / "lora", base_model_name_or_path="maker/model")
    with_weights = []

    def download(name, allow_patterns, **_):
        with_weights.append("model*.safetensors" in allow_patterns)
        return {"maker/model": small_gpt_oss, "maker/lora": tmp_path / "lora"}[name]

    monkeypatch.setattr("mxfour._hub.snapshot_download", download)
    monkeypatch.chdir(tmp_path)
    for wrong in (["--outtyp", "f16"], ["--outtype", "f17"], ["maker/lora"]):
        assert main(["convert", "maker/model", *wrong]) == 2
    assert not with_weights
    assert main(["convert", "--remote", "maker/model"]) == 0
    assert main(["convert", "maker/lora"]) == 0
    assert main(["convert", "lora", "--base-model-id=maker/model", "--outfile", "a.gguf"]) == 0
    assert main(["merge", "maker/model", "--outfile", "merged.gguf", "maker/lora"]) == 0
    assert main(["convert", "--outfile", "b=\udcff.gguf", "--vocab-only", "maker/model"]) == 0
    assert with_weights == [True, True, False, False, True, True, False]
    written = {f"{small_gpt_oss.name}-BF16", "lora-F32", "a", "merged", "b=\udcff"}
    assert {path.stem for path in tmp_path.glob("*.gguf")} == written
