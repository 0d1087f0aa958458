"""How large an engine is made."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from mxfour._memory import free_bytes
from mxfour._native import PAGE_TOKENS, Owned, native, refusals
from mxfour.generation._request import Request
from mxfour.models._source import Where
from mxfour.models._view import View
from mxfour.models.drafters.drafter import BlockDrafter
from mxfour.models.drafters.loading import Stored

NGRAM = "ngram"

Drafter = Where | BlockDrafter | None

_MOST_CACHE_TOKENS = 2**22  # unless more are asked for
_GPU_SLACK = 2**28
_HEAD_SHARE = 0.1


class Sizes(NamedTuple):
    """As in mxfour/engine.h."""

    cache_tokens: int
    batch_tokens: int
    sequences: int
    compresses_head: bool = False
    drafter: str | BlockDrafter | None = None
    draft_tokens: int = 0

    @classmethod
    def usual(cls, context: int, drafter: Drafter, view: View) -> "Sizes":
        if not (drafter is None or isinstance(drafter, BlockDrafter) or drafter == NGRAM):
            drafter = BlockDrafter(Stored(drafter).read(view))
        device = view.device
        batch_tokens, sequences = (8192, 512) if device.type == "cuda" else (2048, 256)
        cache_tokens = min(_MOST_CACHE_TOKENS, sequences * _whole_pages(context))
        return cls(cache_tokens, batch_tokens, sequences, drafter=drafter)

    def for_call(self, requests: Sequence[Request]) -> "Sizes":
        """No more than these can use."""
        needs = sorted(_whole_pages(len(r.token_ids) + r.max_new_tokens) for r in requests)
        prompts = sum(len(request.token_ids) for request in requests)
        return Sizes(
            min(sum(needs[-self.sequences :]), max(needs[-1], _MOST_CACHE_TOKENS)),
            min(self.batch_tokens, _whole_pages(prompts)),
            min(self.sequences, len(requests)),
            drafter=self.drafter,
        )

    def with_head(self, model: Owned, device: torch.device) -> "Sizes":
        """With the head's 12-bit copy, if that is a small part of the free memory."""
        wanted = self._replace(compresses_head=True)
        extra = wanted.bytes(model) - self.bytes(model)
        return wanted if 0 < extra <= _HEAD_SHARE * free_bytes(device, _GPU_SLACK) else self

    def covers(self, other: "Sizes") -> bool:
        is_alike = (self.sequences, self.drafter) == (other.sequences, other.drafter)
        return is_alike and all(
            own >= wanted for own, wanted in zip(self[:4], other[:4], strict=True)
        )

    def for_native(self) -> tuple[int, ...]:
        drafter = self.drafter
        number = drafter.native.number if isinstance(drafter, BlockDrafter) else -bool(drafter)
        return *self[:4], number, self.draft_tokens

    def bytes(self, model: Owned) -> int:
        with refusals():
            return sum(native.engine_bytes(model.number, *self.for_native()))

    def within(self, model: Owned, device: torch.device, share: float) -> "Sizes":
        """With as much of its cache as fits in this share of the free memory, or else one page."""
        room = share * free_bytes(device, _GPU_SLACK)
        low, high = 1, self.cache_tokens // PAGE_TOKENS
        if self.bytes(model) <= room:
            return self
        while low < high:
            middle = (low + high + 1) // 2
            fits = self._replace(cache_tokens=middle * PAGE_TOKENS).bytes(model) <= room
            low, high = (middle, high) if fits else (low, middle - 1)
        return self._replace(cache_tokens=low * PAGE_TOKENS)


def _whole_pages(tokens: int) -> int:
    return tokens + -tokens % PAGE_TOKENS
