"""Run and train MXFP4 mixture-of-experts models on their packed weights."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mxfour import nn, ops, reference
    from mxfour._loading import load
    from mxfour.chat._replies import parse_reply
    from mxfour.fp8 import Fp8
    from mxfour.generation._answers import ask
    from mxfour.generation._engine import Engine
    from mxfour.generation._generate import generate
    from mxfour.generation._request import Completion, Request
    from mxfour.kernels import available_kernels, use_kernels
    from mxfour.models._adapter import load_adapter
    from mxfour.models._lora import add_lora
    from mxfour.models.drafters.loading import load_drafter
    from mxfour.packed import Packed, quantize
    from mxfour.train._data import examples
    from mxfour.train._evaluate import evaluate
    from mxfour.train._finetune import finetune
    from mxfour.train._score import score

__version__ = "0.1.0"
__all__ = [
    "Completion",
    "Engine",
    "Fp8",
    "Packed",
    "Request",
    "add_lora",
    "ask",
    "available_kernels",
    "evaluate",
    "examples",
    "finetune",
    "generate",
    "load",
    "load_adapter",
    "load_drafter",
    "nn",
    "ops",
    "parse_reply",
    "quantize",
    "reference",
    "score",
    "use_kernels",
]

# Names load on first use, so the command line starts without importing PyTorch.
_HOMES = {
    "Fp8": "fp8",
    "Packed": "packed",
    "quantize": "packed",
    "available_kernels": "kernels",
    "use_kernels": "kernels",
    "load": "_loading",
    "generate": "generation._generate",
    "Completion": "generation._request",
    "Request": "generation._request",
    "Engine": "generation._engine",
    "ask": "generation._answers",
    "evaluate": "train._evaluate",
    "finetune": "train._finetune",
    "score": "train._score",
    "examples": "train._data",
    "parse_reply": "chat._replies",
    "add_lora": "models._lora",
    "load_adapter": "models._adapter",
    "load_drafter": "models.drafters.loading",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"mxfour.{_HOMES[name]}"), name)
    if name in __all__:
        return import_module(f"mxfour.{name}")
    raise AttributeError(f"module 'mxfour' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
