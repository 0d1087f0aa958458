"""Our attention as one of transformers' implementations."""

import sys
import warnings
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask

from mxfour.models._private import attention_of
from mxfour.ops._attention import Visibility, attend

NAME = "mxfour"
LAYER_TYPES = {"full_attention", "sliding_attention"}  # that it can stand in for


@dataclass
class Mask:
    """What a model's layers of one kind share during one pass over whole sequences."""

    padding: Tensor | None
    window: int | None
    visibility: Visibility | None = None

    def resolve(self, query: Tensor, positions: Tensor | None) -> Visibility:
        """As in transformers, positions mark packed documents only if there is no padding mask."""
        if self.visibility is None:
            shape = (query.shape[0], query.shape[2])
            if self.padding is not None:
                documents = self.padding.int()
            elif positions is not None:
                documents = (positions.diff(prepend=positions[:, :1]) != 1).cumsum(1)
            else:
                documents = query.new_zeros(shape, dtype=torch.int32)
            self.visibility = Visibility(documents.expand(shape), self.window)
        return self.visibility


def supports(config: Any) -> bool:
    kinds = set(getattr(config, "layer_types", None) or ())
    return kinds <= LAYER_TYPES and not any(
        getattr(config, name, None) for name in ("attention_chunk_size", "attn_logit_softcapping")
    )


def install(model: Any) -> None:
    if supports(model.config):
        model.set_attn_implementation(NAME)
    if attention_of(model.config) != NAME:
        warnings.warn(
            f"{model.config.model_type} keeps its own attention, which may take quadratic memory",
            stacklevel=2,
        )


def _mask(**request: Any) -> Mask | Tensor | None:
    """Queries that follow a cache get transformers' own mask, and then its own attention."""
    if request["q_length"] != request["kv_length"] or request["q_offset"] != 0:
        return eager_mask(**request)
    return Mask(request["attention_mask"], request.get("local_size"))


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Mask | Tensor | None,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    if not isinstance(attention_mask, Mask):
        homes = (sys.modules[kind.__module__] for kind in type(module).__mro__)
        eager = next(filter(None, (getattr(h, "eager_attention_forward", None) for h in homes)))
        return eager(module, query, key, value, attention_mask, **options)
    visibility = attention_mask.resolve(query, options.get("position_ids"))
    query, key = query.to(value.dtype), key.to(value.dtype)
    sinks, scale = options.get("s_aux"), options.get("scaling")
    if (width := value.shape[-1]) < key.shape[-1]:  # as in DeepSeek-V3
        value = torch.nn.functional.pad(value, (0, key.shape[-1] - width))
    out = attend(query, key, value, sinks, visibility, scale, options.get("dropout", 0.0))
    return out if width == out.shape[-1] else out[..., :width], None


AttentionInterface.register(NAME, _attention)
AttentionMaskInterface.register(NAME, _mask)
