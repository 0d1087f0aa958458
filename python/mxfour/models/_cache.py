"""The `past_key_values` that transformers would have returned for a native pass."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from transformers import DynamicCache

from mxfour._native import PAGE_TOKENS
from mxfour.models._view import View
from mxfour.ops._rotary import rotate


def empty_pages(view: View, lengths: list[int]) -> list[Tensor]:
    """For full layers and for windowed ones, with an equal share for each text."""
    count = len(lengths) * -(-max(lengths, default=0) // PAGE_TOKENS)
    size, heads = view.parts[0].attention.head_dim, 2 * view.config.num_key_value_heads
    return [
        view.embedding.new_empty((view.windowed.count(kind), count, heads, PAGE_TOKENS * size))
        for kind in (0, 1)
    ]


def from_pages(
    view: View, pages: list[Tensor], kept: Tensor, offsets: Tensor, frequencies: Tensor
) -> Any:
    """Each row has one text: its `kept` tokens [B, T], the first at its entry of `offsets`."""
    rows, length = kept.shape
    cache, layers = DynamicCache(config=view.config), [iter(each) for each in pages]
    places = (kept.cumsum(1) - 1).clamp(min=0).to(view.device)[:, None, :, None]
    turn = None
    if offsets.any():  # the native model turns every text from position 0
        angles = offsets.to(view.device)[:, None] * frequencies.float()
        turn = angles.cos()[:, None, None], angles.sin()[:, None, None]
    for index, kind in enumerate(view.windowed):
        keys, values = (
            each[:, :, :length] if kept.all() else each.take_along_dim(places, 2)
            for each in _unpaged(next(layers[kind]).unflatten(0, (rows, -1)))
        )
        cache.update(keys if turn is None else rotate(keys, *turn), values, index)
    return cache


class CacheOnDemand(DynamicCache):
    """A pass with gradients returns a cache by default, and hardly anything reads it."""

    def __init__(self, make: Callable[[], Any]) -> None:
        self._make = make

    def __getattr__(self, name: str) -> Any:
        if "_make" not in vars(self) or name not in vars(DynamicCache()):
            raise AttributeError(name)
        self.__dict__.update(vars(self._make()))
        del self._make
        return getattr(self, name)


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
