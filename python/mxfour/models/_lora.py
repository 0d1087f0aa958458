"""New adapters on a loaded model."""

import math
import re
import shutil
from collections.abc import Sequence
from functools import wraps
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model

from mxfour._lora_limits import USUAL_TARGETS, check_targets
from mxfour.models import _attention, _head, _walks, deepseek_v4
from mxfour.models._backbone import extended
from mxfour.models._folder import ADAPTER_WEIGHTS
from mxfour.models._modules import FrozenLinear, GatedMlp, RoutedExperts
from mxfour.models._origin import mark, origin_of
from mxfour.models._peft_layers import adopt_linears
from mxfour.models._sharded_factors import keep_own_factors
from mxfour.models._sites import attention_linears, check_attention
from mxfour.nn._lora import check_rank

_SITES = ["attn_hc", "ffn_hc", "hc_head"]


def add_lora(
    model: Any,
    rank: int = 32,
    targets: Sequence[str] = USUAL_TARGETS,
    *,
    alpha: float | None = None,
    expert_rank: int | None = None,
) -> PeftModel:
    """Wraps a model from `mxfour.load` as a PEFT model with FP32 adapters that do nothing yet.

    Every update is scaled by `alpha / rank`, by default 1. The experts' rank is `expert_rank` if
    that is given. The target "mhc" trains DeepSeek-V4's hyper-connections whole. The model also
    gets the attention and the loss that take linear memory.
    """
    targets = check_targets("targets", targets)
    deepseek_v4.check_targets(model.config, targets)
    if getattr(model, "peft_config", None):
        raise ValueError("the model has adapters already; load it again for new ones")
    expert_rank = rank if expert_rank is None else expert_rank
    check_rank("rank", rank)
    check_rank("expert_rank", expert_rank)
    alpha = rank if alpha is None else alpha
    if not 0 < alpha < math.inf:
        raise ValueError(f"alpha must be positive, got {alpha}")

    attention = _attention_names(model) if "attention" in targets else []
    modules, parameters = _expert_weights(model) if "experts" in targets else ([], [])
    # The exceptions are put on attention: PEFT warns, wrongly, that patterns miss parameters.
    usual = expert_rank if "experts" in targets else rank
    exceptions = attention if usual != rank else []
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=usual,
        lora_alpha=alpha if usual == rank else alpha * usual / rank,
        target_modules=attention + modules,
        target_parameters=parameters or None,
        modules_to_save=_SITES if "mhc" in targets else None,
        rank_pattern=dict.fromkeys(exceptions, rank),
        alpha_pattern=dict.fromkeys(exceptions, alpha),
    )
    adapted = get_peft_model(model, config, revision=origin_of(model).revision)
    prepare_for_training(adapted)
    return adapted


def prepare_for_training(adapted: PeftModel) -> None:
    model = adapted.get_base_model()
    keep_own_factors(model)
    adapted.__class__ = extended(adapted.__class__, _marking)
    if model.config.model_type == deepseek_v4.MODEL_TYPE:  # loading has done all this
        return
    _attention.install(model)
    _head.install(model)
    adopt_linears(model)


def _marking(stock: Any) -> dict[str, Any]:
    @wraps(stock.save_pretrained)
    def save_pretrained(self: Any, save_directory: Any, *arguments: Any, **options: Any) -> None:
        """Marks the file with the weights that it was trained on. Ranks may save at once."""
        folder, origin = Path(save_directory), origin_of(self)
        if not origin.identity or folder.is_file():
            return stock.save_pretrained(self, save_directory, *arguments, **options)
        folder.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=".", dir=folder) as name:
            scratch = Path(name)
            if (folder / "README.md").is_file():  # which PEFT adds to
                shutil.copy(folder / "README.md", scratch)
            stock.save_pretrained(self, name, *arguments, **options)
            for path in sorted(scratch.rglob("*")):
                if path.name == ADAPTER_WEIGHTS:
                    mark(path.parent, origin.identity)
                if path.is_dir():
                    (folder / path.relative_to(scratch)).mkdir(exist_ok=True)
                else:
                    path.replace(folder / path.relative_to(scratch))
        return None

    return {"save_pretrained": save_pretrained, "parameters": _walks.parameters}


def _attention_names(model: Any) -> list[str]:
    if model.config.model_type == deepseek_v4.MODEL_TYPE:
        return [f"self_attn.{name}" for name in deepseek_v4.ADAPTED_PROJECTIONS]
    check_attention(model)
    return sorted({name for name, _ in attention_linears(model)})


def _expert_weights(model: torch.nn.Module) -> tuple[list[str], list[str]]:
    """PEFT's `target_modules` and `target_parameters` for everything that is packed."""
    modules, parameters = set(), set()
    for name, module in model.named_modules():
        within_layer = re.sub(r"^.*\.\d+\.", "", name)
        if isinstance(module, GatedMlp):
            modules |= {f"{within_layer}.{part}_proj" for part in ("gate", "up", "down")}
        elif isinstance(module, FrozenLinear) and ".shared_experts." in name:
            modules.add(within_layer)
        elif isinstance(module, RoutedExperts):
            parameters |= {f"{within_layer}.{part}_proj" for part in ("gate_up", "down")}
    if not modules and not parameters:
        raise ValueError("the model has no packed experts; load it with mxfour.load")
    return sorted(modules), sorted(parameters)
