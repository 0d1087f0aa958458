"""Applies a saved PEFT adapter, whole or not at all."""

import json
import os
import tempfile
import warnings
from pathlib import Path
from typing import Any

from peft import PeftModel, get_peft_model_state_dict
from safetensors.torch import load_file, save_file

from mxfour._hub import locate
from mxfour._native import native
from mxfour.models._checkpoint import Checkpoint
from mxfour.models._folder import ADAPTER_CONFIG, ADAPTER_WEIGHTS, blaming, readable
from mxfour.models._lora import prepare_for_training
from mxfour.models._modules import RoutedExperts


def load_adapter(
    model: Any, adapter: str | os.PathLike[str], *, trainable: bool = False
) -> PeftModel:
    """Wraps a model from `mxfour.load` with the PEFT adapter in a folder or on the Hub."""
    folder = locate(adapter)
    with readable(folder, ADAPTER_CONFIG) as clean, tempfile.TemporaryDirectory() as scratch:
        if not (clean / ADAPTER_WEIGHTS).is_file():
            raise FileNotFoundError(
                f"{folder} has no {ADAPTER_WEIGHTS}; pickled adapters are never loaded"
            )
        stored = set(Checkpoint(clean / ADAPTER_WEIGHTS).files)
        # What PEFT only warns about is an error below.
        with blaming(f"the adapter in {folder}"), warnings.catch_warnings(action="ignore"):
            source = _in_todays_layout(model, clean, Path(scratch))
            adapted = PeftModel.from_pretrained(
                model, str(source), is_trainable=trainable, torch_device="cpu"
            )
    if unused := stored - set(get_peft_model_state_dict(adapted, save_embedding_layers=True)):
        raise ValueError(f"the adapter's {min(unused)} has no place in the model")
    if absent := set(get_peft_model_state_dict(adapted, save_embedding_layers=False)) - stored:
        raise ValueError(f"the adapter has no {min(absent)}")
    prepare_for_training(adapted)
    return adapted


def _in_todays_layout(model: Any, folder: Path, scratch: Path) -> Path:
    """`folder`, or a copy whose experts' factors lie as today's PEFT reads them."""
    settings = (folder / ADAPTER_CONFIG).read_text(encoding="utf-8")
    if not json.loads(settings).get("target_parameters"):
        return folder
    swapped = {
        name: module.all_experts
        for name, module in model.named_modules()
        if isinstance(module, RoutedExperts)
        and native.swaps_experts(str(folder), module.is_transposed)
    }
    if not swapped:
        return folder
    tensors = load_file(folder / ADAPTER_WEIGHTS)
    for name, count in swapped.items():
        for nesting in ("", ".base_layer"):
            a, b = (f"base_model.model.{name}{nesting}.lora_{side}.weight" for side in "AB")
            if a in tensors and b in tensors:
                tensors[a], tensors[b] = (
                    tensors[b]
                    .unflatten(1, (-1, count))
                    .permute(2, 1, 0)
                    .flatten(0, 1)
                    .contiguous(),
                    tensors[a].unflatten(0, (count, -1)).permute(2, 1, 0).flatten(1).contiguous(),
                )
    save_file(tensors, scratch / ADAPTER_WEIGHTS)
    (scratch / ADAPTER_CONFIG).write_text(settings, encoding="utf-8")
    return scratch
