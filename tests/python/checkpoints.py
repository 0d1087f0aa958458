"""Reading and editing checkpoints with safetensors and transformers alone."""

import json

import mxfour
import torch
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


def some_ids(length=48):
    return torch.randint(250, (2, length), generator=torch.Generator().manual_seed(0))


@torch.no_grad()
def logits_of(model, ids=None):
    return model((some_ids() if ids is None else ids).to(model.device)).logits.cpu()
