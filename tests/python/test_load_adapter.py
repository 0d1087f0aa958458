"""An adapter is applied whole, or leaves the model as it was."""

import mxfour
import pytest
import torch
from checkpoints import (
    adapt,
    edit_settings,
    logits_of,
    round_experts,
    some_ids,
    stock_gpt_oss,
    with_random_adapter,
    write_family,
    write_single_experts,
)
from deepseek import write_small_v4
from peft import LoraConfig, get_peft_model
from routing import matches
from safetensors.torch import load_file, save_file
from support import differ, same_bits

EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
WEIGHTS = "adapter_model.safetensors"

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")


def picture(model):
    modules = [
        (name, type(own), sorted(vars(own)), len(own._forward_pre_hooks))
        for name, own in model.named_modules()
    ]
    return modules, [
        (n, p.requires_grad, p.float().sum().item()) for n, p in model.named_parameters()
    ]


def with_tensor(name, value):
    def edit(folder):
        tensors = {key: own.clone() for key, own in load_file(folder / WEIGHTS).items()}
        tensors[f"base_model.model.{name}"] = value
        save_file({key: own for key, own in tensors.items() if own is not None}, folder / WEIGHTS)

    return edit


Q_PROJ = "model.layers.1.self_attn.q_proj"
FAULTS = {
    "has no place in the model": with_tensor("extra.weight", torch.ones(1)),
    "the adapter has no": with_tensor(f"{Q_PROJ}.lora_B.weight", None),
    "size mismatch": with_tensor(f"{Q_PROJ}.lora_B.weight", torch.ones(128, 9)),
    'init_lora_weights is "OLoRA"': lambda folder: edit_settings(folder, init_lora_weights="OLoRA"),
    "future_config is set": lambda folder: edit_settings(folder, future_config={"on": 1}),
    "alora_invocation_tokens is set": lambda folder: edit_settings(
        folder, alora_invocation_tokens=[1]
    ),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_refusal_changes_nothing(small_gpt_oss, tmp_path, message):
    for name in ("good", "bad"):
        adapt(
            stock_gpt_oss(small_gpt_oss),
            tmp_path / name,
            target_modules=["q_proj", "embed_tokens"],
            target_parameters=EXPERTS,
        )
    with_tensor("model.embed_tokens.base_layer.weight", torch.ones(259, 128))(tmp_path / "bad")
    FAULTS[message](tmp_path / "bad")
    model = mxfour.load(small_gpt_oss, "cpu")
    before, logits = picture(model), logits_of(model, some_ids())
    with pytest.raises(ValueError, match=message):
        mxfour.load_adapter(model, tmp_path / "bad")
    assert picture(model) == before
    assert same_bits(logits_of(model, some_ids()), logits)
    late, fresh = (
        mxfour.load_adapter(own, tmp_path / "good")
        for own in (model, mxfour.load(small_gpt_oss, "cpu"))
    )
    assert same_bits(logits_of(late, some_ids()), logits_of(fresh, some_ids()))


def test_a_second_adapter_on_one_base_is_refused(small_gpt_oss, tmp_path):
    adapt(stock_gpt_oss(small_gpt_oss), tmp_path, target_modules=["q_proj"])
    base = mxfour.load(small_gpt_oss, "cpu")
    first = with_random_adapter(base)
    logits = logits_of(first, some_ids())
    for model in (base, first):
        with pytest.raises(ValueError, match="has an adapter already"):
            mxfour.load_adapter(model, tmp_path)
    assert same_bits(logits_of(first, some_ids()), logits)


@pytest.mark.parametrize("is_ours", [True, False])
def test_a_refused_merge_leaves_the_adapter_whole(small_gpt_oss, is_ours):
    base = mxfour.load(small_gpt_oss, "cpu")
    config = LoraConfig(
        target_modules=["q_proj"], target_parameters=EXPERTS, init_lora_weights=False
    )
    model = with_random_adapter(base) if is_ours else get_peft_model(base, config)
    logits, before = logits_of(model, some_ids()), picture(model)
    for merge in (model.merge_and_unload, model.merge_adapter):
        with pytest.raises(RuntimeError, match="cannot be merged"):
            merge()
    assert picture(model) == before
    assert same_bits(logits_of(model, some_ids()), logits)


@pytest.mark.parametrize(
    ("family", "names", "block"),
    [
        ("gpt_oss", ("{}.gate_up_proj", None, "{}.down_proj"), "mlp"),
        ("qwen3_moe", ("{}.gate_proj", "{}.up_proj", "{}.down_proj"), "mlp"),
        ("mixtral", ("{}.w1", "{}.w3", "{}.w2"), "block_sparse_moe"),
    ],
)
def test_a_pair_of_factors_for_each_expert(tmp_path, family, names, block):
    stock = round_experts(write_family(tmp_path / "model", family, num_local_experts=6))
    for name, change in write_single_experts(stock, tmp_path / "lora", names, block).items():
        stock.get_parameter(name).data.add_(change)
    model = mxfour.load(tmp_path / "model", "cpu", quantize=True)
    engine, plain = mxfour.Engine(model, 64), logits_of(model, some_ids())
    engine.load_adapter("read", tmp_path / "lora")
    (read,) = engine.generate([mxfour.Request(range(9), 9, seed=0, adapter="read")])
    adapted = mxfour.load_adapter(model, tmp_path / "lora")
    assert differ(logits_of(adapted, some_ids()), plain, 0.1)
    assert matches(adapted, stock)
    assert engine.generate([mxfour.Request(range(9), 9, seed=0)]) == [read]


@pytest.mark.parametrize("family", ["gpt_oss", "llama", "deepseek_v4"])
@pytest.mark.parametrize("is_training", [False, True])
def test_a_disabled_adapter_does_nothing(tmp_path, family, is_training):
    write_small_v4(tmp_path) if family == "deepseek_v4" else write_family(
        tmp_path, family, num_local_experts=4
    )
    targets = ["attention", "experts", "mhc"][: 3 if family == "deepseek_v4" else 2]
    model = mxfour.add_lora(mxfour.load(tmp_path, "cpu", quantize=True), 4, targets).train(
        is_training
    )

    def results():
        with torch.set_grad_enabled(is_training):
            logits = model(some_ids()).logits + 0
        return logits, mxfour.generate(model, [[5, 6, 7]], 4, temperature=0)[0].tokens

    with model.disable_adapter():
        plain, tokens = results()
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data.add_(0.05 * torch.randn_like(parameter))
    assert differ(results()[0], plain, 0.05)
    with model.disable_adapter():
        assert same_bits(results()[0], plain)
        assert results()[1] == tokens


def test_values_that_are_narrower_than_keys_train(tmp_path):
    sizes = {
        "qk_nope_head_dim": 16,
        "qk_rope_head_dim": 16,
        "v_head_dim": 8,
        "head_dim": 16,
        "q_lora_rank": 32,
        "kv_lora_rank": 32,
    }
    routing = {
        "n_routed_experts": 4,
        "num_experts_per_tok": 4,
        "n_group": 1,
        "topk_group": 1,
        "first_k_dense_replace": 0,
    }
    stock = round_experts(
        write_family(
            tmp_path,
            "deepseek_v3",
            num_key_value_heads=4,
            moe_intermediate_size=32,
            **sizes,
            **routing,
        )
    )
    model = mxfour.add_lora(mxfour.load(tmp_path, "cpu", quantize=True), 4).train()
    loss = model(some_ids(), labels=some_ids()).loss
    assert loss.item() == pytest.approx(stock(some_ids(), labels=some_ids()).loss.item(), rel=5e-3)
    loss.backward()
    assert all(own.grad.any() for name, own in model.named_parameters() if "lora_B" in name)


def test_linear_attention_is_refused_by_name(tmp_path):
    sizes = {
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "shared_expert_intermediate_size": 32,
    }
    write_family(
        tmp_path, "qwen3_next", layer_types=["linear_attention", "full_attention"], **sizes
    )
    model = mxfour.load(tmp_path, "cpu", quantize=True)
    with pytest.raises(ValueError, match=r"layers of linear_attention, .* --targets experts"):
        mxfour.add_lora(model, 4)
    assert mxfour.add_lora(model, 4, ["experts"]).peft_config["default"].r == 4
