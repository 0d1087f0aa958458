"""Memory for a backward pass's gradients, as the native model writes it and as autograd sees it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mxfour.ops._lora import Lora


class Gradients:
    """The methods go through a node's inputs in order, and skip those that are not `wanted`."""

    def __init__(self, x: Tensor, wanted: Sequence[bool]) -> None:
        self.x, self.wanted = x, wanted
        self.fields, self.tensors = list[int](), list[Tensor]()  # two for each field
        self.found: list[Tensor | None] = []  # for each input so far
        self._terms: list[tuple[int, int, Tensor]] = []

    def add_dense(self, field: int, loras: Sequence[Lora | None], layers: Sequence[Any]) -> None:
        if self._skips(2 * len(loras)):
            return
        rank = max(lora[0].shape[1] for lora in loras if lora)
        rows, widths = len(layers) * rank, [layer.out_features for layer in layers]
        a, b = self._add(field, (rows, layers[0].in_features), (rows, sum(widths)))
        for part, (lora, own_b) in enumerate(zip(loras, b.split(widths, 1), strict=True)):
            own = None, slice(part * rank, part * rank + (lora[0].shape[1] if lora else 0))
            self.found += (a[own], own_b[own].mT) if lora else (None, None)

    def add_experts(self, field: int, lora: Lora | None) -> None:
        if lora is None:
            self.found += None, None
        elif not self._skips(2):
            a, b = self._add(field, lora[0].shape, lora[1].mT.shape)
            self.found += a, b.mT

    def add_connection(self, field: int, parameters: Sequence[Tensor]) -> None:
        fn, scale, base = parameters
        if not self._skips(3):
            grad_fn, terms = self._add(field, fn.shape, (len(self.x), len(base) + len(scale)))
            self._terms.append((len(self.found), len(base), terms))
            self.found += grad_fn, None, None

    def finish(self) -> list[Tensor | None]:
        """After the native model has run."""
        for at, mixes, terms in self._terms:
            total = terms.sum(0)
            self.found[at + 1 : at + 3] = total[mixes:], total[:mixes]
        return self.found

    def _skips(self, count: int) -> bool:
        skips = not any(self.wanted[len(self.found) : len(self.found) + count])
        self.found += [None] * (count * skips)
        return skips

    def _add(self, field: int, *shapes: Sequence[int]) -> list[Tensor]:
        pair = [self.x.new_empty(shape, dtype=torch.float32) for shape in shapes]
        self.fields.append(field)
        self.tensors += pair
        return pair
