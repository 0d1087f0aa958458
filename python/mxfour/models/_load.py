import json
import os
import warnings
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig, PreTrainedModel

from mxfour._hub import opened
from mxfour._ranks import Ranks
from mxfour.kernels import choose_device
from mxfour.models import _backbone, _gpt_oss, deepseek_v4
from mxfour.models._checkpoint import Checkpoint
from mxfour.models._folder import ADAPTER_CONFIG, blaming, readable
from mxfour.models._modules import ModelExperts, install
from mxfour.models._quantizer import Config
from mxfour.models._sharded import as_share, own_experts


def load(
    model: str | os.PathLike[str],
    device: str | torch.device | None = None,
    *,
    quantize: bool = False,
    experts_device: str | torch.device | None = None,
    attn_implementation: str | None = None,
    qdq: bool = True,
    expert_parallel: bool = False,
) -> PreTrainedModel:
    """Loads a folder, a Hub id or a gpt-oss GGUF as a BF16 transformers model with packed experts.

    `device` defaults to a GPU if there is one. With `quantize`, the experts of an unquantised
    model, or else its gated MLPs, are packed on the way in. `experts_device="cpu"` keeps them in
    host memory and runs them there, wherever the rest of the model goes. `qdq=False` leaves out
    DeepSeek-V4's quantisation of activations. With `expert_parallel`, each rank of
    torch.distributed holds a share of the experts, and all must give the model the same inputs.
    Pickles are never read, and a model's own code is never run.
    """
    device = choose_device(device)
    home = device if experts_device is None else choose_device(experts_device)
    ranks = Ranks() if expert_parallel else None
    with opened(model) as source, readable(source, "config.json", hides=ADAPTER_CONFIG) as folder:
        if (source / ADAPTER_CONFIG).exists():  # transformers would attach it half way through
            warnings.warn(
                f"{model} also holds an adapter, which load() does not apply", stacklevel=2
            )
        config = read_config(folder)
        generation = None
        if (folder / "generation_config.json").exists():
            with blaming("generation_config.json"):
                generation = GenerationConfig.from_pretrained(folder)
        if config.model_type == deepseek_v4.MODEL_TYPE:
            loaded = _load_v4(folder, config, (device, home), qdq, attn_implementation, ranks)
            loaded.generation_config = generation or loaded.generation_config
        else:
            loaded = _load_by_transformers(
                folder, config, home, quantize, attn_implementation, ranks
            )
    for module in loaded.modules():
        if isinstance(module, ModelExperts):
            module.is_pinned = experts_device is not None
    loaded.name_or_path = loaded.config.name_or_path = str(model)
    return loaded.to(device).eval()


def read_config(folder: Path) -> Any:
    with blaming("config.json"):
        return AutoConfig.from_pretrained(folder, trust_remote_code=False)


def _load_v4(
    folder: Path,
    config: Any,
    devices: tuple[torch.device, torch.device],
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
    model = loading.build(config, settings, checkpoint, devices, qdq, attention, ranks)
    loading.report_unused(checkpoint.unread, config)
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
        ignore_mismatched_sizes=True,  # to name them in an error of our own
        output_loading_info=True,
    )
    _check_tensors(model, checkpoint, report)
    _install_experts(model, checkpoint, home)
    install_native(model)
    return model


def install_native(model: Any) -> None:
    """Has `generate`, and forward passes without gradients, run on the native model."""
    from mxfour.generation import _method  # which imports this package

    if model.config.model_type in _backbone.FAMILIES:
        _backbone.install(model)
        model.__class__ = _backbone.extended(model.__class__, _method.methods)


def _take_quantization(
    config: Any, checkpoint: Checkpoint, quantize: bool, ranks: Ranks | None
) -> Config:
    """Removes the config's own entry, which would select another quantizer. The tensors decide."""
    declared = vars(config).pop("quantization_config", None)
    if declared and (method := declared.get("quant_method")) != "mxfp4":
        raise ValueError(
            f"the model is quantised with {method}; "
            "mxfour loads MXFP4 gpt-oss and DeepSeek-V4, and unquantised models"
        )
    is_gpt_oss = config.model_type == _gpt_oss.MODEL_TYPE
    is_packed = is_gpt_oss and any(
        name.endswith(_gpt_oss.PACKED_SUFFIXES) for name in checkpoint.files
    )
    if not is_packed and not quantize:
        raise ValueError(
            f"this {config.model_type} model has no MXFP4 experts; "
            "quantize=True (or --quantize) packs it while loading"
        )
    return Config(
        declared or (_gpt_oss.QUANTIZATION_CONFIG if is_gpt_oss else {"quant_method": "mxfour"}),
        is_packed,
        ranks,
    )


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
            own = own_experts(ranks, count)
            experts = _gpt_oss.read(checkpoint, site.name, model.config, own, device)
        else:
            experts = site.build(device)
        install(model, site.name, as_share(experts, ranks, count))
