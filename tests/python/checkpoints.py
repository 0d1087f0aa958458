"""Reading and editing checkpoints with safetensors and transformers alone."""

import copy
import json

import mxfour
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM


def tensors_of(folder):
    return {
        name: tensor
        for path in folder.glob("model*.safetensors")
        for name, tensor in load_file(path).items()
    }


def edit_tensors(folder, edit):
    tensors = {name: tensor.clone() for name, tensor in tensors_of(folder).items()}
    edit(tensors)
    for path in folder.glob("model*.safetensors*"):
        path.unlink()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_settings(folder, **changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def expand_experts(tensors):
    for name in [name.removesuffix("_blocks") for name in tensors if name.endswith("_blocks")]:
        packed = mxfour.Packed(
            tensors.pop(f"{name}_blocks").flatten(-2), tensors.pop(f"{name}_scales")
        )
        tensors[name] = mxfour.reference.dequantize(packed).mT.bfloat16().contiguous()


def stock_gpt_oss(folder):
    """transformers' own model in FP32, on exactly decoded weights."""
    tensors = tensors_of(folder)
    for name in [name.removesuffix("_blocks") for name in tensors if name.endswith("_blocks")]:
        packed = mxfour.Packed(
            tensors.pop(f"{name}_blocks").flatten(-2), tensors.pop(f"{name}_scales")
        )
        tensors[name] = mxfour.reference.dequantize(packed).mT
    config = AutoConfig.from_pretrained(folder)
    del config.quantization_config
    model = AutoModelForCausalLM.from_config(
        config, dtype=torch.float32, experts_implementation="eager"
    )
    model.load_state_dict(tensors)
    return model.eval()


def adapt(model, folder, size=0.05, **settings):
    """Saves a random adapter, and returns PEFT's change to each parameter that has one."""
    before = {name: value.clone() for name, value in model.state_dict().items()}
    torch.manual_seed(0)
    adapted = get_peft_model(model, LoraConfig(r=3, lora_alpha=6, **settings))
    for name, parameter in adapted.named_parameters():
        if "lora_" in name:
            torch.nn.init.normal_(parameter, std=size)
    adapted.save_pretrained(folder)
    after = adapted.merge_and_unload().state_dict()
    return {name: after[name] - old for name, old in before.items() if (after[name] != old).any()}


def write_single_experts(model, folder, names, block="mlp"):
    """An adapter with a pair of factors for most experts, with `names` for gate, up and down.
    Without a name for up, the first is for both. Returns its change to each parameter."""
    changes = adapt(copy.deepcopy(model), folder, target_modules=["q_proj"])
    tensors, is_gpt_oss = (
        load_file(folder / "adapter_model.safetensors"),
        model.config.model_type == "gpt_oss",
    )
    for name, parameter in model.named_parameters():
        if parameter.dim() != 3:
            continue
        changes[name] = torch.zeros_like(parameter)
        rows = changes[name].mT if is_gpt_oss else changes[name]
        halves = (rows[:, ::2], rows[:, 1::2]) if is_gpt_oss else rows.chunk(2, 1)
        parts = (
            [(names[2], rows)]
            if "down" in name
            else zip(names, halves, strict=False)
            if names[1]
            else [(names[0], rows)]
        )
        for pattern, part in parts:
            for expert in range(1, len(part)):
                rank, stem = (
                    2 if expert == 2 else 3,
                    f"base_model.model.{name.rpartition('.')[0]}.{pattern.format(expert)}",
                )
                a, b = (
                    0.1 * torch.randn(rank, part.shape[2]),
                    0.1 * torch.randn(part.shape[1], rank),
                )
                tensors |= {
                    f"{stem}.lora_{side}.weight".replace("mlp", block): own
                    for side, own in zip("AB", (a, b), strict=True)
                }
                part[expert] = 6 / rank * b @ a
    save_file(
        {name: own.clone() for name, own in tensors.items()}, folder / "adapter_model.safetensors"
    )
    modules = [f".*experts.{name.format('[0-9]+')}" for name in names if name]
    edit_settings(folder, target_modules="|".join([".*q_proj", *modules]))
    return changes


SMALL = {
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "initializer_range": 0.08,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
FAMILIES = {
    "qwen3_moe": {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 96},
    "mixtral": {"num_local_experts": 4},
    "granitemoe": {
        "num_local_experts": 5,
        "tie_word_embeddings": True,
        "attention_multiplier": 0.25,
    },
    "llama": {"mlp_bias": True},
}


def write_family(folder, family, dtype=torch.bfloat16, **settings):
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **SMALL | FAMILIES.get(family, {}) | settings)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter, std=0.2)
        if name.endswith("norm.weight"):  # BF16 errs widely on sharp attention
            torch.nn.init.uniform_(parameter, *((0.4, 0.9) if "self_attn" in name else (0.8, 1.2)))
    frequencies = dict(model.base_model.rotary_emb.named_buffers())
    model.to(dtype).save_pretrained(folder)
    model.float().base_model.rotary_emb._buffers.update(frequencies)  # which the cast has rounded
    return model.eval()


def round_experts(stock):
    """Gives a stock model the weights that `quantize=True` packs."""
    for name, parameter in stock.named_parameters():
        if parameter.dim() == 3 or (".mlp." in name and name.endswith("_proj.weight")):
            rows = parameter.data.mT if stock.config.model_type == "gpt_oss" else parameter.data
            rows.copy_(mxfour.reference.dequantize(mxfour.quantize(rows)))
    return stock


def with_random_adapter(model, rank=4, seed=0, **options):
    model = mxfour.add_lora(model, rank, **options)
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        if "lora_" in name:
            parameter.data.copy_(0.08 * torch.randn(parameter.shape, generator=generator))
    return model


def prompt(length, seed=0):
    return torch.randint(256, (length,), generator=torch.Generator().manual_seed(seed)).tolist()


def some_ids(length=48):
    return torch.randint(250, (2, length), generator=torch.Generator().manual_seed(0))


@torch.no_grad()
def logits_of(model, ids=None):
    return model((some_ids() if ids is None else ids).to(model.device)).logits.cpu()
