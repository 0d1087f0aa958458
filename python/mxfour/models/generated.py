"""Models of any size with random weights, and a gpt-oss in the published layout."""

import copy
import json
import math
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch import Tensor
from transformers import AutoModelForCausalLM, GptOssConfig, PreTrainedTokenizerFast

from mxfour.generated import random_normal, random_packed
from mxfour.models import _gpt_oss
from mxfour.models._load import install_native
from mxfour.models._modules import RoutedExperts, install
from mxfour.packed import Packed

_SPECIAL_TOKENS = ["<|start|>", "<|message|>", "<|end|>"]
_CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "<|start|>{{ message.role }}<|message|>{{ message.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant<|message|>{% endif %}"
)


def write_small_gpt_oss(folder: Path, seed: int = 0) -> None:
    """Two small layers, and a tokenizer of single bytes."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(_SPECIAL_TOKENS)
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=_SPECIAL_TOKENS[-1], chat_template=_CHAT_TEMPLATE
    )
    tokenizer.save_pretrained(folder)
    config = GptOssConfig(
        num_hidden_layers=2,
        num_local_experts=8,
        hidden_size=128,
        intermediate_size=96,
        head_dim=32,
        num_attention_heads=4,
        num_key_value_heads=2,
        vocab_size=len(tokenizer),
        eos_token_id=tokenizer.eos_token_id,
        architectures=["GptOssForCausalLM"],
        quantization_config=_gpt_oss.QUANTIZATION_CONFIG,
    )
    config.save_pretrained(folder)
    write_gpt_oss_weights(folder, torch.Generator().manual_seed(seed))


def write_gpt_oss_weights(folder: Path, generator: torch.Generator) -> None:
    """Weights for the config.json in `folder`: a shard of experts a layer, and one of the rest."""
    config = GptOssConfig.from_pretrained(folder)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    files: dict[str, str] = {}
    size = 0
    for shard in range(config.num_hidden_layers + 1):
        tensors = (
            _gpt_oss.publish(
                f"model.layers.{shard}.mlp.experts", *_random_experts(config, generator)
            )
            if shard < config.num_hidden_layers
            else _random_dense(model, generator)
        )
        name = f"model-{shard:05}.safetensors"
        save_file(tensors, folder / name, {"format": "pt"})
        files |= dict.fromkeys(tensors, name)
        size += sum(tensor.nbytes for tensor in tensors.values())
    index = {"metadata": {"total_size": size}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))


def packed_moe(config: Any, generator: torch.Generator) -> Any:
    """A packed model, built on the generator's device without a file.

    The layers' experts are copies of one another, which costs the same time and memory.
    """
    if config.model_type == _gpt_oss.MODEL_TYPE:
        experts = _gpt_oss.build(config, *_random_experts(config, generator), generator.device)
    else:  # Qwen3-MoE
        shape = config.num_experts, config.moe_intermediate_size, config.hidden_size
        gate, up = random_packed(shape, generator), random_packed(shape, generator)
        down = random_packed((shape[0], shape[2], shape[1]), generator)
        experts = RoutedExperts(gate, up, down, "silu", device=generator.device)
    model = _without_experts(config, generator)
    for layer in range(config.num_hidden_layers):
        install(
            model, f"model.layers.{layer}.mlp.experts", copy.deepcopy(experts) if layer else experts
        )
    install_native(model)
    return model.eval()


def bf16_gpt_oss(config: Any, generator: torch.Generator) -> Any:
    """transformers' own model, with weights of the same scale."""
    model = _without_experts(config, generator)
    for name, parameter in list(model.named_parameters()):
        if parameter.is_meta:
            owner, _, own = name.rpartition(".")
            deviation = 1 / math.sqrt(parameter.shape[1]) if parameter.dim() == 3 else 0.1
            values = random_normal(parameter.shape, generator, deviation)
            model.get_submodule(owner).register_parameter(own, torch.nn.Parameter(values))
    return model.eval()


def _without_experts(config: Any, generator: torch.Generator) -> Any:
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.load_state_dict(_random_dense(model, generator), strict=False, assign=True)
    model.model.rotary_emb = type(model.model.rotary_emb)(model.config).to(generator.device)
    return model


def _random_experts(
    config: Any, generator: torch.Generator
) -> tuple[Packed, Tensor, Packed, Tensor]:
    """Gate and up, their bias, down and its bias."""
    count, hidden, intermediate = (
        config.num_local_experts,
        config.hidden_size,
        config.intermediate_size,
    )
    gate_up, down = (count, 2 * intermediate, hidden), (count, hidden, intermediate)
    return (
        random_packed(gate_up, generator),
        random_normal(gate_up[:2], generator, 0.1),
        random_packed(down, generator),
        random_normal(down[:2], generator, 0.1),
    )


def _random_dense(model: Any, generator: torch.Generator) -> dict[str, Tensor]:
    def draw(name: str, shape: torch.Size) -> Tensor:
        if name.endswith("norm.weight"):
            return 1 + random_normal(shape, generator, 0.1)
        if "embed_tokens" in name:
            return random_normal(shape, generator)
        return random_normal(shape, generator, 1 / math.sqrt(shape[1]) if len(shape) == 2 else 0.1)

    return {
        name: draw(name, tensor.shape)
        for name, tensor in model.state_dict().items()
        if ".experts." not in name
    }
