"""From a folder to a transformers model with packed experts."""

import json
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from mxfour._ranks import Ranks, own_device
from mxfour.models import _backbone, _compressed, _gpt_oss, _walks, deepseek_v4
from mxfour.models._checkpoint import Checkpoint
from mxfour.models._folder import readable
from mxfour.models._modules import FrozenLinear, ModelExperts, install
from mxfour.models._origin import Origin, identity_of
from mxfour.models._quantizer import Config
from mxfour.models._settings import read_config, read_generation_config
from mxfour.models._sharded import as_share, own_experts
from mxfour.models._source import Source
from mxfour.models._tokenizer import added_tokens, end_tokens
from mxfour.models.deepseek_v4 import placement


def read_model(
    source: Source,
    device: str | torch.device | None,
    *,
    quantize: bool,
    experts_device: str | torch.device | None,
    host_layers: int | None = None,
    attention: str | None = None,
    qdq: bool = True,
    expert_parallel: bool = False,
) -> Any:
    """The model without its adapter, but packed if that was trained so."""
    device = own_device(device)
    home = device if experts_device is None else own_device(experts_device)
    ranks = Ranks() if expert_parallel else None
    with readable(source.folder, "config.json") as folder:
        config, generation = read_config(folder), read_generation_config(folder)
        if config.model_type == deepseek_v4.MODEL_TYPE:
            homes = placement.homes_of(config, home, host_layers, ranks, experts_device is None)
            loaded = _load_v4(folder, config, device, homes, qdq, attention, ranks)
            loaded.generation_config = generation or loaded.generation_config
        elif host_layers:
            raise ValueError("host_layers is for DeepSeek-V4; experts_device moves all the experts")
        else:
            quantize = quantize or source.was_packed
            loaded = _load_by_transformers(folder, config, home, quantize, attention, ranks)
        added = added_tokens(folder)
        ends = end_tokens(folder, added)
        loaded.mxfour_origin = Origin(identity_of(folder), ends, added, source.revision)
    for module in loaded.modules():
        if isinstance(module, ModelExperts):
            module.is_pinned = experts_device is not None or module.device != device
    loaded._ddp_params_and_buffers_to_ignore = _packed_names(loaded)
    loaded.name_or_path = loaded.config.name_or_path = source.name
    return loaded.to(device).eval()


def _packed_names(model: Any) -> list[str]:
    """DDP would broadcast these before every pass. It knows them by name, which PEFT lengthens."""
    return [
        f"{top}{name}{'.base_layer' * wrappers}.{buffer}"
        for name, module in model.named_modules()
        if isinstance(module, ModelExperts | FrozenLinear)
        for buffer, _ in module.named_buffers()
        for top in ("", "base_model.model.")
        for wrappers in range(3)
    ]


def _load_v4(
    folder: Path,
    config: Any,
    device: torch.device,
    homes: list[torch.device],
    qdq: bool,
    attention: str | None,
    ranks: Ranks | None,
) -> Any:
    from mxfour.models.deepseek_v4 import loading

    checkpoint = Checkpoint(folder)
    if (stored := checkpoint.types.get("layers.0.ffn.experts.0.w1.weight")) != "I8":
        raise ValueError(
            "DeepSeek-V4 loads from its published layout with MXFP4 experts, and these are "
            + (stored or "named otherwise")
        )
    settings = json.loads((folder / "config.json").read_bytes())
    model = loading.build(config, settings, checkpoint, device, homes, qdq, attention, ranks)
    names = loading.drafters(checkpoint.unread, config)
    model.left_on_disk = {name: checkpoint.files[name].resolve() for name in sorted(names)}
    install_native(model)
    return model


def _load_by_transformers(
    folder: Path,
    config: Any,
    home: torch.device,
    quantize: bool,
    attention: str | None,
    ranks: Ranks | None,
) -> Any:
    checkpoint = Checkpoint(folder)
    model, report = AutoModelForCausalLM.from_pretrained(
        folder,
        config=config,
        quantization_config=_take_quantization(config, checkpoint, quantize, ranks),
        dtype=torch.bfloat16,
        attn_implementation=attention,
        use_safetensors=True,
        trust_remote_code=False,
        use_kernels=False,  # which on a GPU would fetch code, and put it in place of the layers'
        ignore_mismatched_sizes=True,  # to name them in an error of our own
        output_loading_info=True,
    )
    _check_tensors(model, checkpoint, report)
    _install_experts(model, checkpoint, home)
    if not model.hf_quantizer.quantization_config.is_packed:
        for tensor in model.parameters():  # or they would keep the whole mapped file resident
            tensor.data = tensor.data.clone()
    install_native(model)
    return model


def install_native(model: Any) -> None:
    """Has `forward` run on the native model."""
    if model.config.model_type in _backbone.FAMILIES:
        _backbone.install(model)
        model.__class__ = _backbone.extended(model.__class__, _walks.methods)


def _take_quantization(
    config: Any, checkpoint: Checkpoint, quantize: bool, ranks: Ranks | None
) -> Config:
    """Removes the config's own entry, which would select another quantizer. The tensors decide."""
    declared = vars(config).pop("quantization_config", None)
    is_compressed = bool(declared) and declared.get("format") == _compressed.FORMAT
    if declared and (method := declared.get("quant_method")) != "mxfp4" and not is_compressed:
        raise ValueError(
            f"the model is quantised with {method}; mxfour loads MXFP4 and unquantised models"
        )
    is_gpt_oss = config.model_type == _gpt_oss.MODEL_TYPE
    suffixes = _gpt_oss.PACKED_SUFFIXES if is_gpt_oss else _compressed.CODES
    is_packed = any(name.endswith(suffixes) for name in checkpoint.files)
    if not is_packed and not quantize:
        raise ValueError(
            f"this {config.model_type} model has no MXFP4 experts; "
            "quantize=True (or --quantize) packs it while loading"
        )
    return Config(declared or _gpt_oss.QUANTIZATION_CONFIG, is_packed, ranks)


def _check_tensors(model: Any, checkpoint: Checkpoint, report: dict[str, Any]) -> None:
    shapes = model.hf_quantizer.shapes
    found = {name: tensor.shape for name, tensor in model.state_dict().items()}
    found |= {name: shape for name, shape, _ in report["mismatched_keys"]}
    problems = [
        *model.hf_quantizer.errors,
        *(
            f"the checkpoint has no {name}; expected shape {list(shapes[name])}"
            for name in sorted(report["missing_keys"])
        ),
        *(
            f"the checkpoint has {name}, for which the model has no place"
            for name in sorted(report["unexpected_keys"])
        ),
        *(
            f"{name} must have shape {list(shapes[name])}, got {list(shape)}"
            for name, shape in found.items()
            if shape != shapes[name]
        ),
        *(
            f"{name} must be floating-point, got {stored}"
            for name, _ in model.named_parameters()
            if not (stored := checkpoint.types.get(name, "F32")).startswith(("F", "BF"))
        ),
    ]
    if problems:
        raise ValueError(
            "; ".join(problems[:3]) + (f"; and {len(problems) - 3} more" if problems[3:] else "")
        )


def _install_experts(model: Any, checkpoint: Checkpoint, device: torch.device) -> None:
    quantizer = model.hf_quantizer
    quantizer.owners.clear()
    while quantizer.sites:  # dropping each site frees its copy of the weights
        site = quantizer.sites.pop(0)
        ranks, count = quantizer.quantization_config.ranks, getattr(site.module, "num_experts", 1)
        experts: torch.nn.Module
        if quantizer.quantization_config.is_packed:
            experts = site.read(checkpoint, model.config, own_experts(ranks, count), device)
        else:
            experts = site.build(device)
        install(model, site.name, as_share(experts, ranks, count))
