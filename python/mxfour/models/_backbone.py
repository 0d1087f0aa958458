"""The one place where the native model takes over: a backbone's forward pass without gradients."""

import dataclasses
import inspect
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, wraps
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.modeling_outputs import BaseModelOutputWithPast, MoeModelOutputWithPast

from mxfour._native import PAGE_TOKENS, native
from mxfour.kernels import forced_kernels
from mxfour.models._stock import Unsupported, joined_projections, parts_of
from mxfour.models._view import View
from mxfour.models._view_adapters import active_adapter, copy_of_active, lending_experts
from mxfour.ops._rotary import rotate

FAMILIES = ("gpt_oss", "granitemoe", "llama", "mixtral", "qwen3_moe")

_OUTPUTS = ("output_attentions", "output_hidden_states", "output_router_logits")
_HANDLED = ("input_ids", "attention_mask", "position_ids", "use_cache", "return_dict")
_FOR_OTHERS = ("num_items_in_batch", "shift_labels", "cache_position")  # which layers ignore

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

    def reduce(self: Any, _protocol: int) -> Any:
        return _blank, (stock, methods), self.__getstate__()

    names = {"__module__": stock.__module__, "__doc__": stock.__doc__, "__reduce_ex__": reduce}
    return type(stock.__name__, (stock,), names | methods(stock))


def _blank(stock: type, methods: Callable[[Any], dict[str, Any]]) -> Any:
    return object.__new__(extended(stock, methods))


def install(model: Any) -> None:
    backbone = model.base_model
    backbone.__class__ = extended(backbone.__class__, _methods)
    _join(backbone)


def _join(backbone: Any) -> None:
    """Now, and not at the first pass: by then a CUDA graph may have the projections' addresses."""
    for layer in backbone.layers:
        with suppress(Unsupported, KeyError, ValueError):  # a view reports these
            joined_projections(parts_of(layer))


def _methods(stock: Any) -> dict[str, Any]:
    names = list(inspect.signature(stock.forward).parameters)[1:]

    @wraps(stock.forward)
    def forward(self: Any, *arguments: Any, **options: Any) -> Any:
        if not _stays_stock():
            try:
                call = _Call(self, dict(zip(names, arguments, strict=False)) | options)
            except Unsupported as reason:
                notify(reason)
            else:
                return call.run()
        return stock.forward(self, *arguments, **options)

    def apply(self: Any, *arguments: Any, **options: Any) -> Any:
        stock._apply(self, *arguments, **options)
        _join(self)
        return self

    return {"forward": forward, "_apply": apply}


def _stays_stock() -> bool:
    """The native pass plans on the host, which neither a tracer nor a CUDA graph can follow."""
    return (
        torch.is_grad_enabled()
        or torch.compiler.is_compiling()
        or torch.jit.is_tracing()  # type: ignore[attr-defined]
        or getattr(_quiet, "is_on", False)
        or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
    )


class _Call:
    """Raises `Unsupported` before it does anything else."""

    def __init__(self, backbone: Any, given: dict[str, Any]) -> None:
        config = backbone.config
        given = {name: value for name, value in given.items() if value is not None}
        for name in (*_OUTPUTS, "use_cache", "return_dict"):
            given.setdefault(name, getattr(config, name, False))
        for name, value in given.items():
            if name not in (*_HANDLED, *_FOR_OTHERS) and (name not in _OUTPUTS or value):
                raise Unsupported("a cache of transformers'" if hasattr(value, "layers") else name)
        ids, mask = given.get("input_ids"), given.get("attention_mask")
        if not isinstance(ids, Tensor) or ids.dim() != 2 or ids.is_floating_point():
            raise Unsupported("a call without input_ids [batch, length]")
        if mask is not None and (not isinstance(mask, Tensor) or mask.shape != ids.shape):
            raise Unsupported("an attention_mask of another shape than input_ids")
        self.view = View(backbone)
        self.is_adapted = bool(active_adapter(self.view)[1])
        self.backbone, self.given, self.ids = backbone, given, ids.cpu()
        self.kept = torch.ones_like(self.ids, dtype=torch.bool) if mask is None else mask.cpu() != 0
        if not self.kept.any():
            raise Unsupported("a call without tokens")
        self.lengths, self.offsets = self._texts()

    def _texts(self) -> tuple[list[int], Tensor]:
        """Their lengths, and the position of each one's first token."""
        rows, length = self.ids.shape
        positions = self.given.get("position_ids", torch.arange(length, device="cpu")[None]).cpu()
        if positions.dim() != 2 or positions.shape[1] != length or len(positions) not in (1, rows):
            raise Unsupported("position_ids of another shape than input_ids")
        places = self.kept.flatten().nonzero()[:, 0]
        positions = positions.expand(rows, -1).flatten()[places]
        begins_row = (places // length).diff(prepend=places.new_tensor([-1])) != 0
        if ((places.diff(prepend=places[:1]) != 1) & ~begins_row).any():
            raise Unsupported("gaps in the attention_mask")
        begins = begins_row | (positions.diff(prepend=positions[:1]) != 1)
        # As in transformers, positions mark packed texts only without a mask or a cache.
        is_packable = "attention_mask" not in self.given and not self.given["use_cache"]
        if not is_packable and not begins.equal(begins_row):
            raise Unsupported("position_ids that do not count up by one")
        if self.given["use_cache"] and begins.sum() < rows:
            raise Unsupported("a row without tokens")
        firsts = begins.nonzero()[:, 0]
        return firsts.diff(append=firsts.new_tensor([len(places)])).tolist(), positions[firsts]

    def run(self) -> Any:
        view, tokens = self.view, self.ids[self.kept]
        vocabulary = len(view.embedding)
        if not 0 <= tokens.min() <= tokens.max() < vocabulary:
            raise IndexError(f"input_ids must be from 0 to {vocabulary - 1}")
        model, adapter = view.build(), copy_of_active(view) if self.is_adapted else None
        hidden = view.embedding.new_empty((len(tokens), view.embedding.shape[1]))
        pages = self._pages()
        with lending_experts(view, {adapter.id: adapter} if adapter else {}):
            number = adapter.native.number if adapter else 0
            kernels = forced_kernels(view.device)
            native.forward(
                model.number, number, tokens.int(), self.lengths, *pages, kernels, hidden
            )
        if len(tokens) < self.ids.numel():
            whole = hidden.new_zeros((*self.ids.shape, hidden.shape[1]))
            hidden = whole.index_put_((self.kept.to(view.device),), hidden)

        is_dense = all(parts.router is None for parts in view.parts)
        kind = BaseModelOutputWithPast if is_dense else MoeModelOutputWithPast
        values = hidden.view(*self.ids.shape, -1), self._cache(pages)
        names = (field.name for field in dataclasses.fields(kind))  # the cache's varies
        output = kind(**dict(zip(names, values, strict=False)))
        return output if self.given["return_dict"] else output.to_tuple()

    def _pages(self) -> list[Tensor]:
        """For full layers and for windowed ones; none unless a cache is wanted."""
        view = self.view
        count = len(self.lengths) * -(-max(self.lengths) // PAGE_TOKENS) * self.given["use_cache"]
        size = view.parts[0].attention.head_dim
        heads = 2 * view.config.num_key_value_heads
        return [
            view.embedding.new_empty((view.windowed.count(kind), count, heads, PAGE_TOKENS * size))
            for kind in (0, 1)
        ]

    def _cache(self, pages: list[Tensor]) -> Any:
        """The pages as transformers would have left its cache."""
        if not self.given["use_cache"]:
            return None
        view, (rows, length) = self.view, self.ids.shape
        cache, layers = DynamicCache(config=view.config), [iter(each) for each in pages]
        places = (self.kept.cumsum(1) - 1).clamp(min=0).to(view.device)[:, None, :, None]
        turn = None
        if self.offsets.any():  # the native model turns every text from position 0
            angles = (
                self.offsets.to(view.device)[:, None] * self.backbone.rotary_emb.inv_freq.float()
            )
            turn = angles.cos()[:, None, None], angles.sin()[:, None, None]
        for index, kind in enumerate(view.windowed):
            keys, values = (
                each[:, :, :length] if self.kept.all() else each.take_along_dim(places, 2)
                for each in _unpaged(next(layers[kind]).unflatten(0, (rows, -1)))
            )
            cache.update(keys if turn is None else rotate(keys, *turn), values, index)
        return cache


def _unpaged(pages: Tensor) -> tuple[Tensor, Tensor]:
    """From [B, pages, 2 heads, values] in the layout of mxfour/attention.h to [B, heads, T, D]."""
    rows, count, heads, size = *pages.shape[:2], pages.shape[2] // 2, pages.shape[3] // PAGE_TOKENS
    keys, values = pages.unflatten(2, (heads, 2)).transpose(1, 2).unbind(3)
    if pages.is_cuda:
        keys = keys.unflatten(3, (-1, size // 8, 8, 8)).transpose(4, 5)
        values = values.unflatten(3, (size // 8, -1, 8)).transpose(3, 4)
    else:
        keys = keys.unflatten(3, (size, -1)).mT
    shape = rows, heads, count * PAGE_TOKENS, size
    return keys.reshape(shape), values.reshape(shape)
