"""The one place where the native model takes over: a backbone's forward pass."""

import dataclasses
import inspect
import re
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial, wraps
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutputWithPast, MoeModelOutputWithPast

from mxfour._native import Owned, native
from mxfour.kernels import forced_kernels
from mxfour.models import _attention
from mxfour.models._cache import CacheOnDemand, empty_pages, from_pages
from mxfour.models._private import attention_of
from mxfour.models._stock import FROZEN, Unsupported
from mxfour.models._training import Passes, is_checkpointing, run_layers
from mxfour.models._view import View, family_of
from mxfour.models._view_adapters import active_adapter, copy_of_active, lending_experts
from mxfour.ops._common import is_recording

FAMILIES = ("deepseek_v4", "gpt_oss", "granitemoe", "llama", "mixtral", "qwen3_moe")

_OUTPUTS = ("output_attentions", "output_hidden_states", "output_router_logits")
_HANDLED = ("input_ids", "attention_mask", "position_ids", "use_cache", "return_dict")
_FOR_OTHERS = (  # for the loss, or for FlashAttention, to which they repeat the positions
    *("num_items_in_batch", "shift_labels", "cache_position", "seq_lengths", "seq_idx"),
    *("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"),
)

_TRAINABLE = re.compile("lora_|embed_tokens|_hc[.]|hc_head")

_quiet = threading.local()


def notify(reason: Unsupported) -> None:
    warnings.warn(f"the native model lacks {reason}, so transformers' own code runs", stacklevel=3)


@contextmanager
def on_stock_layers() -> Iterator[None]:
    """For a caller that has given its own notice."""
    before, _quiet.is_on = getattr(_quiet, "is_on", False), True
    try:
        yield
    finally:
        _quiet.is_on = before


@cache
def extended(stock: type, methods: Callable[[Any], dict[str, Any]]) -> type:
    """A subclass under the same name, by which transformers knows a model and saves it."""
    parts = *vars(stock).get("_parts", [stock]), methods  # pickle can name only the first class

    def reduce(self: Any, _protocol: int) -> Any:
        return _blank, parts, self.__getstate__()

    names = {"__module__": stock.__module__, "__doc__": stock.__doc__, "__reduce_ex__": reduce}
    return type(stock.__name__, (stock,), names | {"_parts": parts} | methods(stock))


def _blank(kind: type, *extensions: Callable[[Any], dict[str, Any]]) -> Any:
    for methods in extensions:
        kind = extended(kind, methods)
    return object.__new__(kind)


def install(model: Any) -> None:
    backbone = model.base_model
    backbone.__class__ = extended(backbone.__class__, _methods)
    _join(backbone)


def _join(backbone: Any) -> None:
    """Now, and not at the first pass: by then a CUDA graph may have the projections' addresses."""
    family = family_of(backbone.config)
    for layer in backbone.layers:
        with suppress(Unsupported, AttributeError, KeyError, ValueError):  # a view reports these
            family.of_layer(family.parts_of(layer))


def _methods(stock: Any) -> dict[str, Any]:
    names = list(inspect.signature(stock.forward).parameters)[1:]

    @wraps(stock.forward)
    def forward(self: Any, *arguments: Any, **options: Any) -> Any:
        if not is_recording() and not getattr(_quiet, "is_on", False):
            try:
                return _Call(self, dict(zip(names, arguments, strict=False)) | options).run()
            except Unsupported as reason:
                notify(reason)
        return stock.forward(self, *arguments, **options)

    def apply(self: Any, *arguments: Any, **options: Any) -> Any:
        stock._apply(self, *arguments, **options)
        _join(self)
        return self

    return {"forward": forward, "_apply": apply}


def is_native(model: Any) -> bool:
    """Whether the native model has all of it, with its adapter."""
    try:
        active_adapter(View(model.base_model).parts)
    except Unsupported:
        return False
    return True


def hidden_states(backbone: Any, ids: Tensor, positions: Tensor) -> Tensor:
    """Of texts that are laid end to end. Raises `Unsupported`."""
    given = {"input_ids": ids[None], "position_ids": positions[None], "use_cache": False}
    return _Call(backbone, given | dict.fromkeys(_OUTPUTS, False)).run()[0][0]


class _Call:
    """It and `run` raise `Unsupported`, having changed nothing."""

    def __init__(self, backbone: Any, given: dict[str, Any]) -> None:
        config, has_grad = backbone.config, torch.is_grad_enabled()
        given = {name: value for name, value in given.items() if value is not None}
        for name in (*_OUTPUTS, "use_cache", "return_dict"):
            given.setdefault(name, getattr(config, name, False))
        if has_grad and backbone.training and is_checkpointing(backbone):
            given["use_cache"] = False
        handled = (*_HANDLED, *_FOR_OTHERS, *["inputs_embeds"] * has_grad)
        for name, value in given.items():
            if name not in handled and (name not in _OUTPUTS or value):
                raise Unsupported("a cache of transformers'" if hasattr(value, "layers") else name)
        self.backbone, self.given = backbone, given
        self.shape, mask = self._shape(), given.get("attention_mask")
        if mask is not None and (not isinstance(mask, Tensor) or mask.shape != self.shape):
            raise Unsupported("an attention_mask of another shape than input_ids")

        self.passes = getattr(backbone, "mxfour_passes", None) or Passes()
        self.view = self.passes.seen[0] if self.passes.seen else self._checked_view()
        if self.view.is_v4 and "input_ids" not in given:
            raise Unsupported("inputs_embeds for a model that routes by token")
        self.kept = (torch.ones(self.shape, device="cpu") if mask is None else mask.cpu()) != 0
        self.places = self.kept.flatten().nonzero()[:, 0]
        if not len(self.places):
            raise Unsupported("a call without tokens")
        self.lengths, self.offsets = self._texts()
        is_unpacked = self.lengths == self.kept.sum(1).tolist()
        self.has_pages = given["use_cache"] and is_unpacked and not self.view.is_v4

    def _shape(self) -> torch.Size:
        ids, embeddings = self.given.get("input_ids"), self.given.get("inputs_embeds")
        if ids is None and isinstance(embeddings, Tensor) and embeddings.dim() == 3:
            return embeddings.shape[:2]
        is_plain = isinstance(ids, Tensor) and ids.dim() == 2 and not ids.is_floating_point()
        if not is_plain or embeddings is not None:
            raise Unsupported("a call without input_ids [batch, length] or inputs_embeds alone")
        return ids.shape  # type: ignore[union-attr]

    def _checked_view(self) -> View:
        view = View(self.backbone)
        if torch.is_grad_enabled() and not view.is_frozen():
            trained = (name for name, p in self.backbone.named_parameters() if p.requires_grad)
            own = (name for name in trained if not _TRAINABLE.search(name))
            raise Unsupported(FROZEN.format(next(own)))
        return view

    def _texts(self) -> tuple[list[int], Tensor]:
        """Their lengths, and the position of each one's first token."""
        (rows, length), places = self.shape, self.places
        positions = self.given.get("position_ids", torch.arange(length, device="cpu")[None]).cpu()
        if positions.dim() != 2 or positions.shape[1] != length or len(positions) not in (1, rows):
            raise Unsupported("position_ids of another shape than input_ids")
        positions = positions.expand(rows, -1).flatten()[places]
        begins_row = (places // length).diff(prepend=places.new_tensor([-1])) != 0
        if ((places.diff(prepend=places[:1]) != 1) & ~begins_row).any():
            raise Unsupported("gaps in the attention_mask")
        begins = begins_row | (positions.diff(prepend=positions[:1]) != 1)
        # Positions mark packed texts only without a mask, and in transformers without a cache.
        is_ours = self.view.is_v4 or attention_of(self.backbone.config) == _attention.NAME
        is_packable = "attention_mask" not in self.given and (
            is_ours or not self.given["use_cache"]
        )
        if not is_packable and not begins.equal(begins_row):
            raise Unsupported("position_ids that do not count up by one")
        firsts = begins.nonzero()[:, 0]
        return firsts.diff(append=firsts.new_tensor([len(places)])).tolist(), positions[firsts]

    def run(self) -> Any:
        view, cache = self.view, None
        tokens = self._tokens()
        model = self.passes.seen[1] if self.passes.seen else view.build()
        if self.passes.stays and torch.is_grad_enabled():
            self.passes.seen = view, model
        if (x := self._embeddings()) is not None:
            hidden = run_layers(self.backbone, view, model, x, self.lengths, tokens, self.passes)
        else:
            hidden, cache = self._infer(model, tokens)
        if cache is None and self.given["use_cache"]:
            cache = CacheOnDemand(
                partial(_stock_cache, self.backbone, self.given, torch.is_grad_enabled())
            )
        if len(hidden) < self.kept.numel():
            whole = hidden.new_zeros((self.kept.numel(), hidden.shape[1]))
            hidden = whole.index_copy_(0, self.places.to(view.device), hidden)

        is_dense = all(parts.router is None for parts in view.parts)
        kind = BaseModelOutputWithPast if is_dense else MoeModelOutputWithPast
        names = (field.name for field in dataclasses.fields(kind))  # the cache's varies
        output = kind(**dict(zip(names, (hidden.view(*self.shape, -1), cache), strict=False)))
        return output if self.given["return_dict"] else output.to_tuple()

    def _tokens(self) -> Tensor:
        """On the host, or none. Padding may be anything."""
        if "input_ids" not in self.given:
            return torch.empty(0, dtype=torch.int32, device="cpu")
        tokens: Tensor = self.given["input_ids"].cpu()[self.kept]
        if not 0 <= tokens.min() <= tokens.max() < len(self.view.embedding):
            raise IndexError(f"input_ids must be from 0 to {len(self.view.embedding) - 1}")
        return tokens.int()

    def _embeddings(self) -> Tensor | None:
        """The first layer's input, if the pass needs a graph for autograd."""
        if not torch.is_grad_enabled():
            return None
        x = self.given.get("inputs_embeds")
        if x is None:
            ids = self.given["input_ids"].to(self.view.device)
            x = self.backbone.embed_tokens(ids.clamp(0, len(self.view.embedding) - 1))
            is_trained = (p.requires_grad for p in self.backbone.parameters())
            if not x.requires_grad and not any(is_trained):
                return None
        x = x.flatten(0, 1).index_select(0, self.places.to(self.view.device)).bfloat16()
        scale = getattr(self.backbone, "embedding_multiplier", 1)
        x = x if scale == 1 else x * scale
        return x.repeat(1, self.view.config.hc_mult) if self.view.is_v4 else x

    def _infer(self, model: Owned, tokens: Tensor) -> tuple[Tensor, Any]:
        view = self.view
        active_adapter(view.parts)
        pages = empty_pages(view, self.lengths if self.has_pages else [])
        cache = pages[0].shape[1], *(each.view(-1).view(torch.uint8) for each in pages)
        adapter, kernels = copy_of_active(view), forced_kernels(view.device)
        hidden = view.embedding.new_empty((len(tokens), view.embedding.shape[1]))
        with lending_experts(view, {adapter.id: adapter}):
            numbers = model.number, adapter.native.number
            native.forward(*numbers, tokens, self.lengths, *cache, kernels, hidden)
        if not self.has_pages:
            return hidden, None
        frequencies = self.backbone.rotary_emb.inv_freq
        return hidden, from_pages(view, pages, self.kept, self.offsets, frequencies)


def _stock_cache(backbone: Any, given: dict[str, Any], has_grad: bool) -> Any:
    notify(Unsupported("a cache for DeepSeek-V4, a pass with gradients, or packed or empty rows"))
    with on_stock_layers(), torch.set_grad_enabled(has_grad):
        return backbone(**given | {"return_dict": False})[1]
