"""Adapters on whole models, against stock PEFT on the decoded weights."""

import json
import runpy
import sys
from pathlib import Path

import mxfour
import pytest
import torch
from checkpoints import FAMILIES, logits_of, round_experts, some_ids, stock_gpt_oss, write_family
from mxfour.models._head import DeferredLogits
from peft import LoraConfig, PeftModel, get_peft_model
from routing import EVERY_ROW, following, matches, recording
from safetensors.torch import load_file, save_file
from support import differ, relative_error, same_bits, seeded, worst_row_error

WEIGHTS = "adapter_model.safetensors"
USUAL_NAMES = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]


def trained(model):
    return {name: p for name, p in model.named_parameters() if p.requires_grad}


def randomise(model, deviation=0.05):
    generator = seeded()
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data.copy_(torch.randn(parameter.shape, generator=generator) * deviation)
    return model


def loss_of(model, **options):
    ids = some_ids().to(model.device)
    return model(input_ids=ids, labels=ids, **options).loss


@pytest.fixture(params=["gpt_oss", *FAMILIES])
def pair(request, small_gpt_oss, tmp_path):
    """(a checkpoint's folder, transformers' FP32 model on the weights that it has once packed)"""
    if request.param == "gpt_oss":
        return small_gpt_oss, stock_gpt_oss(small_gpt_oss)
    scaling = {"logits_scaling": 3.0} if request.param == "granitemoe" else {}
    folder = tmp_path / "model"
    return folder, round_experts(write_family(folder, request.param, **scaling))


def test_ours_load_in_stock_peft_and_back(pair, device, tmp_path):
    folder, stock = pair
    plain = logits_of(stock)
    model = mxfour.add_lora(mxfour.load(folder, device, quantize=True), 8, alpha=16, expert_rank=3)
    assert all(p.dtype == torch.float32 and "lora_" in n for n, p in trained(model).items())
    assert matches(model, stock)
    randomise(model).save_pretrained(tmp_path)

    stock = PeftModel.from_pretrained(stock, tmp_path, torch_device="cpu")
    assert matches(model, stock)
    assert differ(logits_of(stock), plain, 0.1)
    assert loss_of(model.train()).item() == pytest.approx(loss_of(stock).item(), rel=3e-3)
    with model.disable_adapter(), stock.disable_adapter():
        assert matches(model.eval(), stock)

    stock.save_pretrained(tmp_path / "stock")
    again = mxfour.load_adapter(mxfour.load(folder, device, quantize=True), tmp_path / "stock")
    assert same_bits(logits_of(again), logits_of(model))
    assert not trained(again)


def test_gradients_follow_the_decoded_model(small_gpt_oss, device, tmp_path):
    """The whole model's activations are BF16 on our side, so this is looser than each op's test."""
    ours = randomise(mxfour.add_lora(mxfour.load(small_gpt_oss, device), 4))
    ours.save_pretrained(tmp_path)
    stock = PeftModel.from_pretrained(
        stock_gpt_oss(small_gpt_oss), tmp_path, is_trainable=True, torch_device="cpu"
    )
    frozen = {name: t.clone() for name, t in ours.state_dict().items() if "lora_" not in name}
    loss_of(ours.train()).backward()
    torch.optim.SGD(trained(ours).values(), lr=1.0).step()
    assert all(same_bits(ours.state_dict()[name], before) for name, before in frozen.items())

    ours = mxfour.load_adapter(mxfour.load(small_gpt_oss, device), tmp_path, trainable=True)
    for model in (ours.train(), stock):
        for layer in model.base_model.model.model.layers:  # a margin that rounding cannot cross
            layer.mlp.router.weight.data.zero_()
            layer.mlp.router.bias.data.copy_(torch.arange(8) % 2)
        loss_of(model, use_cache=False).backward()
    assert len(trained(ours)) == 24
    errors = [
        relative_error(p.grad, trained(stock)[name].grad) for name, p in trained(ours).items()
    ]
    assert max(errors) <= 0.03


@pytest.mark.parametrize(("parameter", "output"), [("gate_up_proj", 7), ("down_proj", 90)])
def test_one_entry_in_each_factor_changes_one_weight(tmp_path, parameter, output):
    stock = write_family(
        tmp_path, "gpt_oss", num_local_experts=4, num_experts_per_tok=4, hidden_size=96
    )
    model = mxfour.add_lora(mxfour.load(tmp_path, "cpu", quantize=True), 3, "experts")
    layer = model.base_model.model.model.layers[1].mlp.experts
    layer = layer if layer.parameter_name == parameter else layer.base_layer
    for each in trained(model).values():
        each.data.zero_()
    layer.lora_A.default.weight.data[2 * 3 + 1, 40] = 0.5  # expert 2, rank 1
    layer.lora_B.default.weight.data[output, 1 * 4 + 2] = 8.0
    model.save_pretrained(tmp_path / "adapter")

    before = {name: p.clone() for name, p in round_experts(stock).named_parameters()}
    merged = PeftModel.from_pretrained(
        stock, tmp_path / "adapter", torch_device="cpu"
    ).merge_and_unload()
    changes = {n: (p - before[n]).nonzero().tolist() for n, p in merged.named_parameters()}
    expected = {f"model.layers.1.mlp.experts.{parameter}": [[2, 40, output]]}
    assert {name: places for name, places in changes.items() if places} == expected

    # Our kernels put the change in that same place.
    x = torch.randn((1, 30, 96), generator=seeded()).bfloat16()
    with torch.no_grad():
        ours = model.base_model.model.model.layers[1].mlp(x)[0]
        with model.disable_adapter():
            plain = model.base_model.model.model.layers[1].mlp(x)[0]
        theirs = merged.model.layers[1].mlp(x.float())[0]
    assert relative_error(ours, theirs) < 0.015 < relative_error(plain, theirs) / 3


@pytest.mark.parametrize("names", [USUAL_NAMES, ["1.mlp.experts.down_proj"]])
def test_pefts_own_target_parameters_train(small_gpt_oss, device, names):
    config = LoraConfig(r=4, target_modules="all-linear", target_parameters=names, use_rslora=True)
    ours, stock = (
        randomise(get_peft_model(base, config))
        for base in (mxfour.load(small_gpt_oss, device), stock_gpt_oss(small_gpt_oss))
    )
    assert trained(ours).keys() == trained(stock).keys()
    stock.load_state_dict(trained(ours), strict=False)
    assert matches(ours, stock)
    loss_of(ours).backward()
    assert all(p.grad.any() for p in trained(ours).values())


def test_what_packed_weights_cannot_do_raises(small_gpt_oss, tmp_path):
    for safe_merge in (False, True):
        model = mxfour.add_lora(mxfour.load(small_gpt_oss, "cpu"), 4, "experts")
        with pytest.raises(RuntimeError, match="cannot be merged"):
            model.merge_and_unload(safe_merge=safe_merge)
    with pytest.raises(ValueError, match="has adapters already"):
        mxfour.add_lora(model)
    with pytest.raises(
        ValueError, match=r"targets must be attention, experts or both.*got \['mlp'"
    ):
        mxfour.add_lora(mxfour.load(small_gpt_oss, "cpu"), targets=["mlp"])
    with pytest.raises(ValueError, match="no packed experts"):
        mxfour.add_lora(stock_gpt_oss(small_gpt_oss))
    write_family(tmp_path, "llama")
    config = LoraConfig(target_modules=["up_proj"], lora_dropout=0.1)
    model = get_peft_model(mxfour.load(tmp_path, "cpu", quantize=True), config).train()
    with pytest.raises(ValueError, match="cannot use lora_dropout"):
        loss_of(model)


def test_an_adapter_from_the_peft_that_swapped_sides(small_gpt_oss, tmp_path):
    model = randomise(mxfour.add_lora(mxfour.load(small_gpt_oss, "cpu"), 3, "experts"))
    model.save_pretrained(tmp_path)
    tensors = load_file(tmp_path / WEIGHTS)
    for name in [name for name in tensors if "lora_A" in name]:
        a, b = tensors[name], tensors[other := name.replace("lora_A", "lora_B")]
        tensors[name] = torch.stack([b[:, k * 8 + e] for e in range(8) for k in range(3)])
        tensors[other] = torch.stack([a[e * 3 + k] for k in range(3) for e in range(8)], 1)
    save_file(tensors, tmp_path / WEIGHTS)
    config = tmp_path / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"peft_version": "0.19.0"}))
    again = mxfour.load_adapter(mxfour.load(small_gpt_oss, "cpu"), tmp_path)
    assert same_bits(logits_of(again), logits_of(model))


def test_packed_documents_and_padding_stay_apart(pair, device):
    model = randomise(mxfour.add_lora(mxfour.load(pair[0], device, quantize=True), 4))
    first, second = (row[None].to(device) for row in some_ids(150))
    both, positions = torch.cat([first, second], 1), torch.arange(300, device=device)[None] % 150
    backbone = model.get_base_model().model
    with torch.no_grad():
        alone = backbone(second)[0]
        packed = backbone(both, position_ids=positions, use_cache=False)[0]
        padding = (torch.arange(300, device=device) >= 150)[None]
        padded = backbone(both, position_ids=positions, attention_mask=padding)[0]
        joined = backbone(both)[0]
    assert same_bits(packed[:, 150:], alone)
    assert same_bits(padded[:, 150:], alone)
    assert differ(joined[:, 150:], alone, 0.05)


def test_training_and_generating_see_the_same_model(pair, device, tmp_path):
    model = randomise(mxfour.add_lora(mxfour.load(pair[0], device, quantize=True), 4))
    model.save_pretrained(tmp_path / "adapter")
    stock = PeftModel.from_pretrained(pair[1], tmp_path / "adapter", torch_device="cpu")
    ids = some_ids(200)
    with recording(2) as choices:
        training = model.train()(input_ids=ids.to(device), use_cache=False).logits
    assert worst_row_error(training, following(choices, stock, ids)) < EVERY_ROW
    assert matches(model.eval(), stock, ids)


def test_the_window_and_the_cache_match_transformers(small_gpt_oss, device):
    model, stock = (
        mxfour.add_lora(mxfour.load(small_gpt_oss, device), 4),
        stock_gpt_oss(small_gpt_oss),
    )
    ids = some_ids(300).to(device)
    assert matches(model, stock, ids)
    for cache in ("dynamic", "static"):
        with recording(2) as choices:
            out = model.generate(
                input_ids=ids,
                max_new_tokens=8,
                min_new_tokens=8,
                cache_implementation=cache,
                disable_compile=True,
                output_logits=True,
                return_dict_in_generate=True,
            )
        whole = following(choices, stock, out.sequences[:, :-1])
        assert worst_row_error(torch.stack(out.logits, 1), whole[:, 299:]) < EVERY_ROW


def test_training_computes_logits_only_if_they_are_read(pair):
    model = mxfour.add_lora(mxfour.load(pair[0], "cpu", quantize=True), 4).train()
    out = model(input_ids=some_ids(), labels=some_ids())
    assert isinstance(out.logits, DeferredLogits)
    assert out.logits.shape[:2] == (2, 48)
    assert out.logits.computed is None
    loss = torch.nn.functional.cross_entropy(out.logits[:, :-1].mT, some_ids()[:, 1:])
    assert loss.requires_grad
    assert loss.item() == pytest.approx(out.loss.item(), rel=1e-5)


@pytest.mark.gpu
def test_experts_on_the_host(small_gpt_oss, tmp_path):
    together = randomise(mxfour.add_lora(mxfour.load(small_gpt_oss, "cuda"), 4))
    together.save_pretrained(tmp_path)
    base = mxfour.load(small_gpt_oss, "cuda", experts_device="cpu")
    apart = mxfour.load_adapter(base, tmp_path, trainable=True).to("cuda")
    homes = {m.device.type for m in apart.modules() if isinstance(m, mxfour.nn.Experts)}
    assert homes == {"cpu"}
    assert matches(
        apart, PeftModel.from_pretrained(stock_gpt_oss(small_gpt_oss), tmp_path, torch_device="cpu")
    )
    assert apart.generate(input_ids=some_ids().cuda(), max_new_tokens=3).shape == (2, 51)
    for model in (apart, together):
        loss_of(model.train()).backward()
    gradients = [
        torch.cat([p.grad.flatten() for p in trained(m).values()]) for m in (apart, together)
    ]
    assert relative_error(*gradients) < 0.05


@pytest.mark.parametrize("example", ["trainer.py", "sft_trainer.py"])
def test_the_examples_train_experts_too(small_gpt_oss, tmp_path, monkeypatch, example):
    if example == "sft_trainer.py":
        pytest.importorskip("trl")
    monkeypatch.setattr(sys, "argv", [example, str(small_gpt_oss), str(tmp_path)])
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / example))
    state = json.loads((tmp_path / "checkpoint-12" / "trainer_state.json").read_text())
    losses = [entry["loss"] for entry in state["log_history"] if "loss" in entry]
    assert losses[-1] < losses[0] - 0.1
    tensors = load_file(tmp_path / WEIGHTS)
    assert len(tensors) == 24
    assert all(tensor.any() for tensor in tensors.values())
