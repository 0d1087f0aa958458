"""A model's head and loss on our ops, without replacing its `forward`."""

from collections.abc import Callable
from operator import mul, truediv
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from mxfour.models._stock import FROZEN, Unsupported, check_modules
from mxfour.ops import _head
from mxfour.ops._common import is_recording

_SCALINGS = {Tensor.mul: mul, Tensor.__mul__: mul, Tensor.div: truediv, Tensor.__truediv__: truediv}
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
                return cls(own.hidden, own.weight, _SCALINGS[func](own.scale, args[1]))
        args, kwargs = tree_map_only(cls, cls.compute, (args, kwargs or {}))
        return func(*args, **kwargs)


class _Head(torch.nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        if self.weight.requires_grad or self.weight.dtype != torch.bfloat16:
            return super().forward(input)
        is_long = input.numel() // self.in_features > _head.chunk_rows(
            self.out_features, input.device
        )
        if self.training or input.requires_grad or is_long:
            return DeferredLogits(input, self.weight)
        return _head.logits(input, self.weight)


def install(model: Any) -> None:
    head = model.get_output_embeddings()
    if type(head) is torch.nn.Linear and head.bias is None:
        head.__class__ = _Head
        model.loss_function = _causal_loss


def plain_head(model: Any) -> Tensor:
    """Its weight. Raises `Unsupported` unless the native head can stand in for it."""
    check_modules(head := model.get_output_embeddings(), "lm_head")
    if head.bias is not None or head.weight.dtype != torch.bfloat16:
        raise Unsupported("a head with a bias, or of another type than BF16")
    if torch.is_grad_enabled() and head.weight.requires_grad:
        raise Unsupported(FROZEN.format("lm_head.weight"))
    return head.weight.detach()


def logit_scale(config: Any) -> float:
    return 1 / config.logits_scaling if config.model_type == "granitemoe" else 1.0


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
        head = _head.Head(logits.weight, logits.scale, between_chunks=between_chunks)
        return head.log_probs(logits.hidden, targets)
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
    targets = targets.where(counts, _head.IGNORE)
    if isinstance(logits, DeferredLogits) and logits.computed is None and not is_recording():
        places = counts.flatten().nonzero()[:, 0]
        rows = logits.hidden.flatten(0, -2).index_select(0, places)
        logits, targets = (
            DeferredLogits(rows, logits.weight, logits.scale),
            targets.flatten()[places],
        )
    total = -log_probs(logits, targets).sum()
    return total / (counts.sum().clamp(min=1) if num_items_in_batch is None else num_items_in_batch)
