"""A small DeepSeek-V4 in the published layout, against transformers in FP32 and against FP64."""

import json
import re
import shutil

import mxfour
import pytest
import torch
from deepseek import CONFIG, write_small_v4
from deepseek_reference import Reference, hadamard, to_fp4
from mxfour.cli import main
from mxfour.models._backbone import on_stock_layers
from mxfour.models.deepseek_v4 import attention
from mxfour.models.deepseek_v4.names import published
from mxfour.ops import _shared_kv
from peft import LoraConfig, PeftModel, get_peft_model, get_peft_model_state_dict
from routing import EVERY_ROW, Following, following, recording, routed_logits
from safetensors.torch import load_file, save_file
from support import differ, relative_error, row_errors, same_bits, seeded, worst_row_error
from transformers import AutoModelForCausalLM

IDS = torch.randint(256, (1, 300), generator=seeded())
HASHED = CONFIG["num_hash_layers"]

# For the median row, the worst row, the loss and the gradients.
FREE, ON_EQUAL_INPUTS = (0.08, 0.16, 3e-3, 0.25), (5e-3, 0.02, 1e-4, 0.02)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    folder = tmp_path_factory.mktemp("v4")
    return folder, write_small_v4(folder)


@pytest.fixture
def scratch(small, tmp_path):
    return shutil.copytree(small[0], tmp_path / "model")


def stock(values, folder):
    """transformers' own model, which finds the published names by itself."""
    folder.mkdir()
    save_file(values, folder / "model.safetensors", {"format": "pt"})
    plain = {name: value for name, value in CONFIG.items() if name != "quantization_config"}
    (folder / "config.json").write_text(json.dumps(plain))
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def adapted(model, targets=("attention", "experts", "mhc")):
    torch.manual_seed(0)
    model = mxfour.add_lora(model, 4, targets)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data.copy_(0.1 * torch.randn(parameter.shape))
    return model


def gradients(model):
    return {name: p.grad for name, p in model.named_parameters() if p.requires_grad}


def worst_kind(found, expected):
    """The largest error of one kind of parameter, over all layers together."""
    kinds = {}
    for name in expected:
        kinds.setdefault(re.sub(r"\d+", "", name) if "lora" in name else "mhc", []).append(name)

    def joined(tensors, names):
        return torch.cat([tensors[name].flatten().cpu() for name in names])

    return max((relative_error(joined(found, n), joined(expected, n)), k) for k, n in kinds.items())


def test_without_qdq_it_matches_transformers(device, small, tmp_path):
    model, plain = mxfour.load(small[0], device, qdq=False), stock(small[1], tmp_path / "plain")
    ids = IDS.to(device)
    logits, choices = routed_logits(model, IDS)
    assert worst_row_error(logits, following(choices[HASHED:], plain, IDS)) < EVERY_ROW

    model = adapted(model)
    model.save_pretrained(tmp_path / "adapter")
    plain = PeftModel.from_pretrained(plain, tmp_path / "adapter", is_trainable=True)
    with recording() as choices:
        ours = model(input_ids=ids, labels=ids)
    with Following(choices[HASHED:]):
        theirs = plain(input_ids=IDS, labels=IDS)
    assert worst_row_error(ours.logits, theirs.logits) < EVERY_ROW
    assert relative_error(ours.loss, theirs.loss) < 1e-3
    ours.loss.backward()
    theirs.loss.backward()
    assert gradients(model).keys() == gradients(plain).keys()
    assert worst_kind(gradients(model), gradients(plain)) < (0.03, "")


def updates_of(factors):
    """By the published names, from PEFT's."""
    for name, a in factors.items():
        if "lora_A" not in name:
            continue
        b = factors[name.replace("lora_A", "lora_B")]
        at = published(re.sub(r"^base_model\.model\.|\.(base_layer|lora_A).*", "", name))
        if not at.endswith(".experts"):
            yield f"{at}.weight", b @ a
            continue
        each = torch.einsum("nre,erk->enk", b.unflatten(1, (-1, 12)), a.unflatten(0, (12, -1)))
        matrices = ("w1", "w3") if "base_layer" in name else ("w2",)
        for expert, update in enumerate(each):
            for matrix, part in zip(matrices, update.chunk(len(matrices)), strict=True):
                yield f"{at}.{expert}.{matrix}.weight", part


def test_with_qdq_it_matches_fp64(device, small):
    model = adapted(mxfour.load(small[0], device), ("attention", "experts"))
    factors = {
        name: p.detach().double().cpu().requires_grad_()
        for name, p in model.named_parameters()
        if p.requires_grad
    }
    inputs = []
    for layer in model.model.model.layers:
        for module in (layer.self_attn, layer.mlp):
            module.register_forward_pre_hook(
                lambda _, x: inputs.append(x[0][0].detach().double().cpu())
            )
    with recording() as choices:
        out = model(input_ids=IDS.to(device), labels=IDS.to(device))
    out.loss.backward()

    # Quantising turns a last bit into a whole step, so two free runs soon have separate noise.
    for given, (of_median, of_worst, of_loss, of_gradients) in (
        ((), FREE),
        (inputs, ON_EQUAL_INPUTS),
    ):
        exact = Reference(
            small[1],
            updates=updates_of(factors),
            inputs=given,
            choices=choices if not given else (),
        ).logits(IDS[0])
        loss = torch.nn.functional.cross_entropy(exact[:-1], IDS[0, 1:])
        grads = dict(zip(factors, torch.autograd.grad(loss, [*factors.values()]), strict=True))
        assert row_errors(out.logits[0], exact).median() < of_median
        assert worst_row_error(out.logits[0], exact) < of_worst
        assert relative_error(out.loss, loss) < of_loss
        assert worst_kind(gradients(model), grads) < (of_gradients, "")


@pytest.mark.parametrize("layer", range(4))
def test_each_sublayer_has_the_references_arithmetic(device, small, scratch, layer):
    """On equal inputs, so that no earlier rounding is amplified by the quantisation."""
    (scratch / "config.json").write_text(json.dumps(CONFIG | {"index_topk": 20}))
    model, seen = mxfour.load(scratch, device), {}
    for name in ("self_attn", "mlp"):
        getattr(model.model.layers[layer], name).register_forward_hook(
            lambda _, inputs, out, name=name: seen.update({name: (inputs[0][0].cpu(), out[0])})
        )
    model(IDS.to(device))
    (x, attended), (rows, mixed) = seen["self_attn"], seen["mlp"]

    def errors(qdq):
        exact, ratio = Reference(small[1], qdq, 20), CONFIG["compress_ratios"][layer]
        own = row_errors(attended[0], exact.attention(f"layers.{layer}.attn", x.double(), ratio))
        assert exact.tied is None or exact.tied.float().mean() < 0.25
        yield own if exact.tied is None else own[~exact.tied]
        yield row_errors(mixed, exact.moe(f"layers.{layer}.ffn", rows.double(), IDS[0]))

    for own, without in zip(errors(True), errors(False), strict=True):
        assert own.median() < 5e-3
        assert own.max() < 0.03  # a last bit may still move an inner value by a whole step
        assert without.median() > 2e-2


def test_the_indexers_quantisation(device):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16)
    for largest in (1e-3, 6.0, 6.5, 3e4):
        some = values[values.abs() <= largest]
        x = torch.cat([some[: len(some) // 31 * 31].view(-1, 31)] * 2, 1)[:, :32]
        x[:, 31] = largest
        assert torch.equal(attention._to_fp4(x.to(device)).double().cpu(), to_fp4(x.double()))
    x = torch.randn(50, 128, generator=seeded()).bfloat16()
    assert relative_error(attention._hadamard(x.to(device)), hadamard(x.double())) < 1e-4


def test_attention_in_chunks(device, monkeypatch):
    monkeypatch.setattr(_shared_kv, "CHUNK_SCORES", 3 * 56 * 10)
    q, kv, sinks = (torch.randn(s, generator=seeded()) for s in ((2, 45, 3, 64), (2, 56, 64), (3,)))
    visible = torch.ones(2, 45, 56, dtype=torch.bool).tril().triu(-9)
    visible[0, 20:, 50], visible[1, :12] = True, False
    bias = torch.zeros(visible.shape).masked_fill(~visible, -torch.inf).bfloat16()
    ours = [t.to(device).requires_grad_() for t in (q.bfloat16(), kv.bfloat16(), sinks)]
    q, kv, sinks = exact = [t.detach().double().cpu().requires_grad_() for t in ours]
    out = _shared_kv.shared_kv_attention(*ours[:2], bias.to(device), ours[2], 0.125)
    shares = (torch.einsum("bthd,bsd->bths", q, kv) / 8 + bias[:, :, None]).exp()
    expected = shares @ kv[:, None] / (shares.sum(-1) + sinks.exp())[..., None]
    grad = torch.randn(q.shape, generator=seeded(1)).bfloat16()
    found = out, *torch.autograd.grad(out, ours, grad.to(device))
    wanted = expected, *torch.autograd.grad(expected, exact, grad.double())
    assert max(map(relative_error, found, wanted)) < 6e-3


@pytest.mark.parametrize("implementation", [None, "eager"])
def test_decoding_follows_the_whole_sequence(device, small, implementation):
    model = mxfour.load(small[0], device, qdq=False, attn_implementation=implementation)
    out = model.generate(
        IDS[:, :120].to(device),
        min_new_tokens=14,
        max_new_tokens=14,
        return_dict_in_generate=True,
        output_logits=True,
    )
    with on_stock_layers():  # as these options are
        whole = model(out.sequences).logits[0, 119:-1]
    assert worst_row_error(torch.cat(out.logits), whole) < 0.015


def test_v4_1_is_refused_by_name(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "deepseek_v41", "text_config": {}}')
    with pytest.raises(ValueError, match=r"V4\.1, whose backbone is not supported"):
        mxfour.load(tmp_path)


def test_everything_stays_packed_and_is_saved_as_it_came(device, small, tmp_path):
    model = mxfour.load(small[0], device)
    stored = load_file(small[0] / "model.safetensors")
    held = sum(tensor.nbytes for tensor in model.state_dict().values())
    assert held < 1.2 * sum(tensor.nbytes for tensor in stored.values())  # tiles pad 96 to 128
    model.save_pretrained(tmp_path)
    saved = {k: v for path in tmp_path.glob("*.safetensors") for k, v in load_file(path).items()}
    assert saved.keys() == stored.keys()
    assert all(v.dtype == stored[k].dtype and same_bits(v, stored[k]) for k, v in saved.items())
    assert json.loads((tmp_path / "config.json").read_text()) == CONFIG
    ids = IDS[:, :40].to(device)
    assert same_bits(mxfour.load(tmp_path, device)(ids).logits, model(ids).logits)
    with pytest.raises(FileExistsError, match="holds a model already"):
        model.save_pretrained(tmp_path)


def test_stock_peft_on_the_grouped_projection(small):
    config = LoraConfig(r=4, target_modules=["o_a_proj"], init_lora_weights=False)
    torch.manual_seed(0)
    model = get_peft_model(mxfour.load(small[0], "cpu", qdq=False), config)
    factors = {
        k: v.double() * (2 if "_B" in k else 1) for k, v in get_peft_model_state_dict(model).items()
    }
    logits, choices = routed_logits(model, IDS)
    exact = Reference(small[1], False, updates=updates_of(factors), choices=choices).logits(IDS[0])
    assert worst_row_error(logits[0], exact) < EVERY_ROW
    assert differ(Reference(small[1], False).logits(IDS[0]), exact, 0.1)


def test_the_commands(device, small, tmp_path, capsys):
    data, out = tmp_path / "data.jsonl", tmp_path / "adapter"
    data.write_text(
        "".join(json.dumps({"text": f"{n} is a number. " * 9}) + "\n" for n in range(4))
    )
    common = [str(small[0]), "--device", str(device)]
    train = ["finetune", *common, "--data", str(data), "--out", str(out), "--rank", "4"]
    train += ["--steps", "8", "--learning-rate", "5e-3", "--targets", "attention", "experts", "mhc"]
    assert main(train) == 0
    losses = [json.loads(line)["loss"] for line in (out / "log.jsonl").read_text().splitlines()]
    assert losses[-1] < 0.7 * losses[0]
    trained = load_file(out / "adapter_model.safetensors")
    fn = trained["base_model.model.model.layers.1.ffn_hc.fn"]
    assert 0 < relative_error(fn, small[1]["layers.1.hc_ffn_fn"]) < 10
    assert main([*train, "--resume"]) == 0

    model = mxfour.load_adapter(mxfour.load(small[0], device), out)
    assert same_bits(model.model.model.layers[1].ffn_hc.fn, fn)
    generate = ["generate", *common, "--prompt", "2 is", "--max-new-tokens", "4"]
    assert main([*generate, "--adapter", str(out)]) == 0
    assert "4 prompt tokens" in capsys.readouterr().err


def test_the_adapter_converts(small, tmp_path, ckpt):
    adapted(mxfour.load(small[0], "cpu"), ("attention", "experts")).save_pretrained(tmp_path / "a")
    ckpt("convert", tmp_path / "a", "--base", small[0], "--outfile", tmp_path / "a.gguf")
    assert "blk.3.ffn_up_shexp.weight.lora_b" in ckpt("inspect", tmp_path / "a.gguf")


def filled(value):
    return lambda t: torch.full_like(t.view(torch.uint8), value).view(t.dtype)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("layers.1.attn.wq_a.scale", None, "has no layers.1.attn.wq_a.scale"),
        ("layers.2.hc_ffn_fn", lambda t: t[:4], r"hc_ffn_fn must be .* \[24, 1024\]"),
        ("layers.0.attn.wkv.weight", torch.Tensor.bfloat16, "wkv.weight must be torch.float8"),
        ("layers.0.attn.wo_a.weight", filled(0x7F), "wo_a: codes is not finite"),
        ("layers.3.ffn.experts.7.w2.scale", filled(255), r"experts\.7\.w2\.scale"),
        ("layers.0.ffn.gate.tid2eid", lambda t: t + 1, "expert ids from 0 to 11"),
        ("layers.0.ffn.experts.0.w1.weight", torch.Tensor.bfloat16, "these are BF16"),
        ("layers.4.attn_norm.weight", lambda _: torch.ones(3), "4.attn_norm.weight, for which"),
    ],
)
def test_a_bad_tensor_is_named(scratch, name, change, message):
    tensors = {k: v.clone() for k, v in load_file(scratch / "model.safetensors").items()}
    old = tensors.pop(name, None)
    save_file(tensors | ({name: change(old)} if change else {}), scratch / "model.safetensors")
    with pytest.raises((ValueError, RuntimeError), match=message):
        mxfour.load(scratch, "cpu")


@pytest.mark.parametrize(
    "change",
    [
        {"scoring_func": "sigmoid"},
        {"index_head_dim": 96},
        {"quantization_config": {"weight_block_size": [1, 128]}},
    ],
)
def test_a_setting_that_cannot_be_honoured_is_named(scratch, change):
    (scratch / "config.json").write_text(json.dumps(CONFIG | change))
    with pytest.raises(ValueError, match=r"config\.json's \w+ must be"):
        mxfour.load(scratch, "cpu")
