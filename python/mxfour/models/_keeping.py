"""What the layers keep for the backward pass, and in how much memory. No choice changes a bit."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

import torch

from mxfour.models import deepseek_v4
from mxfour.ops._head import chunk_rows

HOST = torch.device("cpu")

_RANGE_TOKENS = 8192  # as in src/model/buffers.h
_SLAB_BYTES = 2**28  # as in mxfour/dense.h
_SPARSE_BYTES = 2**29  # for the slabs of src/ops/sparse_backward.cpp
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


class _LayerBytes(NamedTuple):
    """Of one layer, but for its routed experts."""

    input: int
    always: int  # is kept on the device,
    attention: int  # this from Keep.ATTENTION on,
    rest: int  # and this with Keep.ALL
    passing: int  # lasts for its backward pass
    scratch: int  # shares its memory with the experts'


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
    config: Any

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
        own, counts = self._bytes(), Counter(plan.keeps)
        kept = Counter({HOST if plan.inputs_on_host else here: len(plan.keeps) * own.input})
        kept[here] += len(plan.keeps) * own.always + counts[Keep.ATTENTION] * own.attention
        kept[here] += counts[Keep.ALL] * (own.attention + own.rest)
        kept[there] += counts[Keep.ALL] * self._saved(tokens)

        some = min(tokens, _RANGE_TOKENS) if here == there else tokens
        wide = 2 if there.type == "cuda" else 4
        experts = Counter(
            {there: some * self.top_k * (4 * self.hidden + 2 * wide * self.intermediate)}
        )
        layer = experts | Counter({here: own.scratch})
        layer[here] += own.passing + own.input * (4 + 2 * plan.inputs_on_host)
        if counts[Keep.ALL] < len(plan.keeps):
            layer[here] += own.attention + own.rest
            layer[there] += self._saved(some)

        logits = min(tokens, chunk_rows(self.vocabulary, here)) * self.vocabulary
        head = (8 if here == HOST else 4) * logits + 12 * tokens * self.hidden
        head += min(_SLAB_BYTES, 2 * self.vocabulary * self.hidden)
        return kept + (layer | Counter({here: head}))

    def _bytes(self) -> _LayerBytes:
        tokens, hidden, qkv = self.tokens, self.hidden, self.queries + 2 * self.keys
        return _LayerBytes(
            input=2 * tokens * hidden,
            always=0,
            attention=tokens * self.queries * 33 // 16,
            rest=tokens * (2 * hidden + 2 * qkv + 32 * self.rank),
            passing=4 * min(tokens, _RANGE_TOKENS) * max(qkv, hidden)
            + 2 * tokens * (qkv + max(hidden, self.queries)),
            scratch=4 * tokens * (qkv - self.keys + (self.device == HOST) * qkv),
        )

    def _saved(self, tokens: int) -> int:
        """By one layer's experts."""
        wide = 2 if self.experts_device.type == "cuda" else 4
        inputs = wide * (self.hidden + self.intermediate) + 8 * max(self.expert_rank, 16)
        return tokens * self.top_k * (4 * self.intermediate + (inputs if self.expert_rank else 0))


class _V4Footprint(Footprint):
    def _bytes(self) -> _LayerBytes:
        tokens, hidden, c = self.tokens, self.hidden, self.config
        narrow, streams = c.o_groups * c.o_lora_rank, c.hc_mult * hidden
        rest = streams + self.queries + narrow + hidden + 3 * self.intermediate + 2 * c.q_lora_rank
        adapted = min(tokens, _RANGE_TOKENS) * max(self.queries, hidden) * (self.rank > 0)
        return _LayerBytes(
            input=2 * tokens * streams,
            always=2 * tokens * hidden,
            attention=tokens * (self.queries * 65 // 32 + 2 * c.index_topk),
            rest=tokens * (2 * rest + 28 * self.keys + 56 * self.rank),
            passing=4 * adapted + 2 * tokens * (self.queries + 3 * narrow + 6 * hidden),
            scratch=min(_SPARSE_BYTES, 2**12 * c.num_attention_heads * (tokens + 2**11))
            + 4 * tokens * (self.keys + (self.device == HOST) * self.queries),
        )


def footprint_of(
    config: Any,
    windowed: Sequence[int],
    intermediate: int,
    tokens: int,
    rank: int,
    expert_rank: int,
    device: torch.device,
    experts_device: torch.device,
) -> Footprint:
    heads = config.num_attention_heads
    size = getattr(config, "head_dim", None) or config.hidden_size // heads
    return (_V4Footprint if config.model_type == deepseek_v4.MODEL_TYPE else Footprint)(
        tokens,
        windowed,
        config.hidden_size,
        heads * size,
        (getattr(config, "num_key_value_heads", None) or heads) * size,
        intermediate,
        getattr(config, "num_experts_per_tok", 1),
        config.vocab_size,
        rank,
        expert_rank,
        device,
        experts_device,
        config,
    )
