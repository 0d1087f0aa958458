"""Applies a saved PEFT adapter, whole or not at all."""

import warnings
from pathlib import Path
from typing import Any

from peft import PeftModel, get_peft_model_state_dict

from mxfour.models._checkpoint import tensor_types
from mxfour.models._folder import ADAPTER_CONFIG, blaming, readable


def apply_adapter(model: Any, folder: Path) -> Any:
    with readable(folder, ADAPTER_CONFIG) as clean:
        weights = clean / "adapter_model.safetensors"
        if not weights.is_file():
            raise FileNotFoundError(
                f"{folder} has no {weights.name}; pickled adapters are never loaded"
            )
        stored = set(tensor_types(weights))
        # What PEFT only warns about is an error below.
        with blaming(f"the adapter in {folder}"), warnings.catch_warnings(action="ignore"):
            adapted = PeftModel.from_pretrained(model, str(clean))
    if unused := stored - set(get_peft_model_state_dict(adapted, save_embedding_layers=True)):
        raise ValueError(
            f"the adapter's {min(unused)} has no place in the packed model; "
            "packed weights take no adapters"
        )
    if absent := set(get_peft_model_state_dict(adapted, save_embedding_layers=False)) - stored:
        raise ValueError(f"the adapter has no {min(absent)}")
    return adapted
