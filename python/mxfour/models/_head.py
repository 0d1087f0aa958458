"""A model's head and loss on our ops, without replacing its `forward`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from mxfour.ops import _head

_SCALINGS = {Tensor.mul: 1, Tensor.__mul__: 1, Tensor.div: -1, Tensor.__truediv__: -1}
_DESCRIPTIONS = {
    *(getattr(Tensor, name).__get__ for name in ("shape", "dtype", "device", "ndim")),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__, Tensor.is_floating_point),
}


class DeferredLogits(Tensor):
    """Logits that are computed when something first reads them, which our loss never does."""

    hidden: Tensor
    weight: Tensor
    scale: float
    computed: Tensor | None

    @staticmethod
    def __new__(cls, hidden: Tensor, weight: Tensor, scale: float = 1.0) -> "DeferredLogits":
        shape = (*hidden.shape[:-1], len(weight))
        self = hidden.new_zeros((), dtype=torch.float32).expand(shape).as_subclass(cls)
        self.hidden, self.weight, self.scale, self.computed = hidden, weight, scale, None
        return self

    def compute(self) -> Tensor:
        if self.computed is None:
            with torch.enable_grad():  # a first reader without gradients must not cut off the next
                logits = _head.logits(self.hidden, self.weight)
                self.computed = logits if self.scale == 1 else logits * self.scale
        return self.computed

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func in _DESCRIPTIONS:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **(kwargs or {}))
        if func in _SCALINGS and not kwargs and isinstance(args[1], int | float):
            own = args[0]
            if own.computed is None:
                return cls(own.hidden, own.weight, own.scale * args[1] ** _SCALINGS[func])
        args, kwargs = tree_map_only(cls, cls.compute, (args, kwargs or {}))
        return func(*args, **kwargs)


class _Head(torch.nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        if self.weight.requires_grad or self.weight.dtype != torch.bfloat16:
            return super().forward(input)
        if self.training or input.numel() // self.in_features > _head.chunk_rows(self.out_features):
            return DeferredLogits(input, self.weight)
        return _head.logits(input, self.weight)


def install(model: Any) -> None:
    head = model.get_output_embeddings()
    if type(head) is torch.nn.Linear and head.bias is None:
        head.__class__ = _Head
        model.loss_function = _causal_loss


def select(logits: Tensor, places: Tensor) -> Tensor:
    """`logits[:, places]`, still deferred if they were."""
    if isinstance(logits, DeferredLogits) and logits.computed is None:
        return DeferredLogits(logits.hidden.index_select(1, places), logits.weight, logits.scale)
    return logits.index_select(1, places)


def log_probs(
    logits: Tensor, targets: Tensor, between_chunks: Callable[[], None] = lambda: None
) -> Tensor:
    """`mxfour.ops.log_probs` for whatever a model returned."""
    if isinstance(logits, DeferredLogits) and logits.computed is None:
        return _head.interruptible_log_probs(
            logits.hidden, logits.weight, targets, logits.scale, between_chunks
        )
    rows = logits.flatten(0, -2).float()
    losses = torch.nn.functional.cross_entropy(rows, targets.flatten(), reduction="none")
    return -losses.view(targets.shape)


def _causal_loss(
    logits: Tensor,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = _head.IGNORE,
    shift_labels: Tensor | None = None,
    **_: Any,
) -> Tensor:
    """transformers' loss for causal models, with its arguments."""
    if shift_labels is None:
        shift_labels = torch.nn.functional.pad(labels[..., 1:], (0, 1), value=ignore_index)
    targets = shift_labels.to(logits.device).reshape(logits.shape[:-1])
    counts = targets != ignore_index
    total = -log_probs(logits, targets.where(counts, _head.IGNORE)).sum()
    return total / (counts.sum().clamp(min=1) if num_items_in_batch is None else num_items_in_batch)
