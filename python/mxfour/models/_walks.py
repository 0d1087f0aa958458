"""What transformers' Trainer asks of all of a model's modules at every step, while the GPU waits.

PEFT adds ten modules to each projection, and PyTorch's nested generators take milliseconds on them.
"""

from collections.abc import Iterator
from functools import wraps
from typing import Any

import torch


def methods(stock: Any) -> dict[str, Any]:
    @wraps(stock.train)
    def train(self: Any, mode: bool = True) -> Any:
        is_so = all(each.training is mode for each in _modules(self))
        return self if is_so else stock.train(self, mode)

    @wraps(stock.num_parameters)
    def num_parameters(
        self: Any, only_trainable: bool = False, exclude_embeddings: bool = False
    ) -> int:
        found = _parameters(modules := _modules(self))
        for each in modules if exclude_embeddings else ():
            if isinstance(each, torch.nn.Embedding):
                found.pop(id(each.weight), None)
        return sum(p.numel() for p in found.values() if p.requires_grad or not only_trainable)

    return {"train": train, "num_parameters": num_parameters}


def parameters(self: Any, recurse: bool = True) -> Iterator[torch.nn.Parameter]:
    """In PyTorch's order."""
    return iter(_parameters(_modules(self) if recurse else [self]).values())


def _parameters(modules: list[Any]) -> dict[int, Any]:
    owners = (each._parameters for each in modules if each._parameters)
    return {id(p): p for own in owners for p in own.values() if p is not None}


def _modules(top: Any) -> list[Any]:
    found, left = [], [top]
    while left:
        if (each := left.pop()) is not None:
            found.append(each)
            if each._modules:
                left += reversed(each._modules.values())
    return found
