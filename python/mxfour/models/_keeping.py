"""What the layers keep for the backward pass, and in how much memory. No choice changes a bit."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import torch

from mxfour.ops._head import chunk_rows

HOST = torch.device("cpu")

_RANGE_TOKENS = 8192  # as in src/model/buffers.h
_SLAB_BYTES = 2**28  # as in mxfour/dense.h
_LONG = 4096  # tokens from which a full attention's result saves the most time for its bytes


class Keep(IntEnum):
    """As in mxfour/training.h."""

    INPUT = 0
    ATTENTION = 1
    ALL = 2


class Plan(NamedTuple):
    keeps: tuple[Keep, ...]  # for each layer
    inputs_on_host: bool = False

    def __str__(self) -> str:
        counts = Counter(self.keeps)
        if counts[Keep.ALL] == len(self.keeps):
            return "everything"
        parts = [
            "the layers' inputs" + " on the host" * self.inputs_on_host,
            counts[Keep.ATTENTION] and f"the attention of {counts[Keep.ATTENTION]}",
            counts[Keep.ALL] and f"all of {counts[Keep.ALL]}",
        ]
        return ", and ".join(filter(None, parts))  # type: ignore[arg-type]


@dataclass(frozen=True)
class Footprint:
    """Of a pass over so many tokens."""

    tokens: int
    windowed: Sequence[int]  # whether each layer is
    hidden: int
    queries: int  # all heads' values
    keys: int
    intermediate: int
    top_k: int
    vocabulary: int
    rank: int  # on attention
    expert_rank: int
    device: torch.device
    experts_device: torch.device

    def uniform(self, keep: Keep, inputs_on_host: bool = False) -> Plan:
        return Plan((keep,) * len(self.windowed), inputs_on_host)

    def plans(self, recomputes_all: bool = False) -> Iterator[Plan]:
        """From the fastest to the smallest."""
        count = len(self.windowed)
        full = [i for i in range(count) if not self.windowed[i] and self.tokens >= _LONG]
        steps = [(i, Keep.INPUT if i not in full else Keep.ATTENTION) for i in range(count)]
        steps += [(i, Keep.INPUT) for i in full]
        for on_host in (False, True) if self.device.type == "cuda" else (False,):
            keeps = [Keep.ALL] * count
            for layer, keep in steps:
                if not recomputes_all:
                    yield Plan(tuple(keeps), on_host)
                keeps[layer] = keep
            yield Plan(tuple(keeps), on_host)

    def needs(self, plan: Plan) -> Counter[torch.device]:
        """Bytes at the peak."""
        here, there, tokens = self.device, self.experts_device, self.tokens
        qkv, counts = self.queries + 2 * self.keys, Counter(plan.keeps)
        attention = tokens * self.queries * 33 // 16
        rest = tokens * (2 * self.hidden + 2 * qkv + 32 * self.rank)
        kept = Counter({HOST if plan.inputs_on_host else here: 2 * tokens * self.hidden})
        kept = Counter({device: len(plan.keeps) * size for device, size in kept.items()})
        kept[here] += counts[Keep.ATTENTION] * attention + counts[Keep.ALL] * (attention + rest)
        kept[there] += counts[Keep.ALL] * self._saved(tokens)

        some = min(tokens, _RANGE_TOKENS) if here == there else tokens
        wide = 2 if there.type == "cuda" else 4
        experts = Counter(
            {there: some * self.top_k * (4 * self.hidden + 2 * wide * self.intermediate)}
        )
        layer = experts | Counter({here: 4 * tokens * (qkv - self.keys + (here == HOST) * qkv)})
        layer[here] += 4 * min(tokens, _RANGE_TOKENS) * max(qkv, self.hidden)
        layer[here] += 2 * tokens * (qkv + max(self.hidden, self.queries))
        layer[here] += 2 * tokens * self.hidden * (4 + 2 * plan.inputs_on_host)
        if counts[Keep.ALL] < len(plan.keeps):
            layer[here] += attention + rest
            layer[there] += self._saved(some)

        logits = min(tokens, chunk_rows(self.vocabulary, here)) * self.vocabulary
        head = (8 if here == HOST else 4) * logits + 12 * tokens * self.hidden
        head += min(_SLAB_BYTES, 2 * self.vocabulary * self.hidden)
        return kept + (layer | Counter({here: head}))

    def _saved(self, tokens: int) -> int:
        """By one layer's experts."""
        wide = 2 if self.experts_device.type == "cuda" else 4
        inputs = wide * (self.hidden + self.intermediate) + 8 * max(self.expert_rank, 16)
        return tokens * self.top_k * (4 * self.intermediate + (inputs if self.expert_rank else 0))
