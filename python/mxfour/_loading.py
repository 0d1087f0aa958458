"""A model as users get it: read, generating on the engine, and with its adapter."""

import os
from dataclasses import replace
from typing import Any

import torch

from mxfour.generation._method import with_generate
from mxfour.models._load import read_model
from mxfour.models._source import Source, open_source


def load(
    model: str | os.PathLike[str],
    device: str | torch.device | None = None,
    *,
    quantize: bool = False,
    experts_device: str | torch.device | None = None,
    host_layers: int | None = None,
    attn_implementation: str | None = None,
    qdq: bool = True,
    expert_parallel: bool = False,
    revision: str | None = None,
    own_adapter: bool = True,
) -> Any:
    """Loads a folder, a Hub id or a GGUF as a BF16 transformers model with packed experts.

    `device` defaults to a GPU if there is one, the local rank's under torchrun. With `quantize`,
    the experts of an unquantised model, or else its gated MLPs, are packed on the way in.
    `experts_device="cpu"` keeps them in host memory and runs them there, wherever the rest of the
    model goes. `host_layers` does so for the first so many of DeepSeek-V4's layers: by default,
    as few as make it fit. `qdq=False` leaves out DeepSeek-V4's quantisation of activations. With
    `expert_parallel`, each rank of torch.distributed holds a share of the experts, and all must
    give the model the same inputs. `revision` is a Hub model's. An adapter in the model's folder is
    applied, which gives a PEFT model, unless `own_adapter` is false; an adapter's own folder stands
    for the model that it names. Pickles are never read, and a
    model's own code is never run.
    """
    with open_source(model, revision) as source:
        loaded = from_source(
            source if own_adapter else replace(source, adapter=None),
            device,
            quantize=quantize,
            experts_device=experts_device,
            host_layers=host_layers,
            attention=attn_implementation,
            qdq=qdq,
            expert_parallel=expert_parallel,
        )
    return with_adapter(loaded, source) if own_adapter else loaded


def from_source(source: Source, device: str | torch.device | None, **options: Any) -> Any:
    return with_generate(read_model(source, device, **options))


def with_adapter(model: Any, source: Source, any_base: bool = False) -> Any:
    if source.adapter is None:
        return model
    from mxfour.models._adapter import load_adapter  # importing PEFT takes seconds

    return load_adapter(model, source.adapter, any_base=any_base)
