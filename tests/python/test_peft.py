"""Stock PEFT adapters on attention, trained through the packed experts."""

import mxfour
import pytest
import torch
from checkpoints import some_ids, stock_gpt_oss
from peft import LoraConfig, PeftModel, get_peft_model, prepare_model_for_kbit_training
from routing import matches
from support import relative_error, same_bits
from transformers import Trainer, TrainingArguments


def adapt(model, **settings):
    torch.manual_seed(0)
    return get_peft_model(
        model,
        LoraConfig(
            r=8,
            target_modules=["q_proj", "k_proj", "v_proj", "o_proj"],
            task_type="CAUSAL_LM",
            **settings,
        ),
    )


def loss_of(model):
    ids = some_ids().to(model.device)
    return model(input_ids=ids, labels=ids).loss


def test_gradients_match_the_decoded_model(small_gpt_oss, device):
    """All but the experts is FP32 on both sides, so only their error is measured."""
    ours = adapt(
        prepare_model_for_kbit_training(mxfour.load(small_gpt_oss, device)), init_lora_weights=False
    )
    stock = adapt(stock_gpt_oss(small_gpt_oss), init_lora_weights=False)
    stock.load_state_dict(
        {name: p for name, p in ours.named_parameters() if p.requires_grad}, strict=False
    )
    gradients = []
    for model in (ours.train(), stock):
        for layer in model.base_model.model.model.layers:  # a margin that rounding cannot cross
            layer.mlp.router.bias.data[::2] += 20
        loss_of(model).backward()
        gradients.append([p.grad for p in model.parameters() if p.requires_grad])
    assert len(gradients[0]) == 16
    assert max(relative_error(a, b) for a, b in zip(*gradients, strict=True)) <= 0.01


def test_training_lowers_the_loss_and_the_adapter_loads_in_stock_peft(
    small_gpt_oss, device, tmp_path
):
    model = adapt(mxfour.load(small_gpt_oss, device))
    frozen = {name: buffer.clone() for name, buffer in model.named_buffers()}
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=3e-3)
    before = loss_of(model).item()
    for _ in range(15):
        loss_of(model).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert loss_of(model).item() < before - 0.5
    assert all(same_bits(buffer, frozen[name]) for name, buffer in model.named_buffers())

    model.save_pretrained(tmp_path)
    stock = PeftModel.from_pretrained(stock_gpt_oss(small_gpt_oss), tmp_path, torch_device="cpu")
    assert matches(model, stock)


def test_transformers_trainer(small_gpt_oss, device, tmp_path):
    model = adapt(mxfour.load(small_gpt_oss, device))
    before = loss_of(model).item()
    arguments = TrainingArguments(
        tmp_path,
        max_steps=10,
        learning_rate=5e-3,
        bf16=True,
        gradient_checkpointing=True,
        use_cpu=device.type == "cpu",
        report_to=[],
        disable_tqdm=True,
        dataloader_pin_memory=False,
    )
    Trainer(
        model, arguments, train_dataset=[{"input_ids": row, "labels": row} for row in some_ids()]
    ).train()
    assert loss_of(model).item() < before - 0.2
    assert (tmp_path / "checkpoint-10" / "adapter_model.safetensors").exists()


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_checkpointing_changes_no_bit(small_gpt_oss, is_reentrant):
    gradients = []
    for checkpointing in (False, True):
        model = mxfour.load(small_gpt_oss, "cpu")
        if checkpointing:
            model.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
        model = adapt(model, init_lora_weights=False).train()
        loss_of(model).backward()
        gradients.append(
            torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad])
        )
    assert same_bits(*gradients)
