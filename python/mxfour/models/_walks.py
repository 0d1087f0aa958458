"""What transformers' Trainer asks of all of a model's modules at every step, while the GPU waits.

PEFT adds ten modules to each projection, and PyTorch's nested generators take milliseconds on them.
"""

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
        owners = [each for each in _modules(self) if each._parameters]
        found = {id(p): p for each in owners for p in each._parameters.values() if p is not None}
        for each in owners if exclude_embeddings else ():
            if isinstance(each, torch.nn.Embedding):
                found.pop(id(each.weight), None)
        return sum(p.numel() for p in found.values() if p.requires_grad or not only_trainable)

    return {"train": train, "num_parameters": num_parameters}


def _modules(top: Any) -> list[Any]:
    found = [top]
    for each in found:
        found += (child for child in each._modules.values() if child is not None)
    return found
