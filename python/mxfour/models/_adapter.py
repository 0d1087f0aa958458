"""Applies a saved PEFT adapter, whole or not at all."""

import copy
import dataclasses
import json
import os
import tempfile
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from peft import PEFT_TYPE_TO_CONFIG_MAPPING, PeftModel, get_peft_model_state_dict

from mxfour._hub import locate
from mxfour._native import native, refusals
from mxfour.models._adapter_files import PREFIX, in_todays_layout
from mxfour.models._checkpoint import Checkpoint
from mxfour.models._folder import ADAPTER_CONFIG, ADAPTER_WEIGHTS, blaming, readable
from mxfour.models._lora import prepare_for_training
from mxfour.models._origin import origin_of
from mxfour.models._peft_layers import active_factors, packed_layers
from mxfour.models._tokenizer import added_tokens, end_tokens

# Options beyond plain LoRA that PEFT's own layers carry out, on weights that are not packed.
_BY_PEFT = ["use_dora", "lora_bias", "trainable_token_indices"]


def load_adapter(
    model: Any, adapter: str | os.PathLike[str], *, trainable: bool = False, any_base: bool = False
) -> PeftModel:
    """Wraps a model from `mxfour.load` with the PEFT adapter in a folder or on the Hub.

    One that `finetune` trained on other weights is refused, unless `any_base`. After a refusal the
    model is as it was.
    """
    if getattr(model, "peft_config", None):
        raise ValueError(
            "the model has an adapter already; load the model again, "
            "or serve several with Engine.load_adapter"
        )
    folder, origin = locate(adapter), origin_of(model)
    with readable(folder, ADAPTER_CONFIG) as clean, tempfile.TemporaryDirectory() as scratch:
        if not (clean / ADAPTER_WEIGHTS).is_file():
            raise FileNotFoundError(
                f"{folder} has no {ADAPTER_WEIGHTS}; pickled adapters are never loaded"
            )
        _check_options(clean)
        if not any_base:
            origin.check(clean)
        ends = [
            *origin.end_tokens,
            *end_tokens(clean, {**origin.added_tokens, **added_tokens(clean)}),
        ]
        source = in_todays_layout(model, clean, Path(scratch))
        stored = set(Checkpoint(source / ADAPTER_WEIGHTS).files)
        with _undone_on_failure(model, stored):
            # What PEFT only warns about is an error below.
            with blaming(f"the adapter in {folder}"), warnings.catch_warnings(action="ignore"):
                adapted = PeftModel.from_pretrained(
                    model, str(source), is_trainable=trainable, torch_device="cpu"
                )
            if unused := stored - set(
                get_peft_model_state_dict(adapted, save_embedding_layers=True)
            ):
                raise ValueError(f"the adapter's {min(unused)} has no place in the model")
            if (
                absent := set(get_peft_model_state_dict(adapted, save_embedding_layers=False))
                - stored
            ):
                raise ValueError(f"the adapter has no {min(absent)}")
            for layer in packed_layers(model):
                active_factors(layer)
            prepare_for_training(adapted)
    model.mxfour_origin = dataclasses.replace(origin, end_tokens=ends, adapter=folder.absolute())
    return adapted


def _check_options(folder: Path) -> None:
    """PEFT would drop one that it does not know."""
    settings = json.loads((folder / ADAPTER_CONFIG).read_bytes())
    kind = PEFT_TYPE_TO_CONFIG_MAPPING.get(str(settings.get("peft_type")))
    if kind is None or settings["peft_type"] == "LORA":
        with refusals():
            native.check_options(str(folder), json.dumps(_BY_PEFT))
    elif unknown := {name for name, value in settings.items() if value} - {
        f.name for f in dataclasses.fields(kind)
    }:
        raise ValueError(f"{folder / ADAPTER_CONFIG}: {min(unknown)} is unknown to this PEFT")


@contextmanager
def _undone_on_failure(model: torch.nn.Module, stored: Collection[str]) -> Iterator[None]:
    """PEFT rebuilds the model in place, and copies `stored` weights over the model's own."""

    def state_of(module: torch.nn.Module) -> dict[str, Any]:
        return {
            name: copy.copy(own) if isinstance(own, dict | set) else own
            for name, own in vars(module).items()
        }

    names = {name.removeprefix(PREFIX).replace(".base_layer", "") for name in stored}
    modules = [(module, type(module), state_of(module)) for module in model.modules()]
    trained = {own: own.requires_grad for own in model.parameters()}
    named = model.named_parameters(remove_duplicate=False)
    values = {own: own.detach().clone() for name, own in named if name in names}
    try:
        yield
    except BaseException:
        for module, kind, state in modules:
            module.__class__ = kind
            vars(module).clear()
            vars(module).update(state)
        for own, requires_grad in trained.items():
            own.requires_grad_(requires_grad)
        for own, before in values.items():
            own.data.copy_(before)
        raise
