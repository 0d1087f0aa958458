"""The engine by the wall clock, and its attention alone."""

import gc
import random
import time
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from statistics import median
from typing import Any

import torch
from torch import Tensor

import mxfour
from mxfour._native import PAGE_TOKENS, Owned, native
from mxfour.bench.setup import set_up
from mxfour.bench.shapes import ENGINE_CASES
from mxfour.bench.timing import measure
from mxfour.bench.whole import config_of, packed_model
from mxfour.generated import random_normal
from mxfour.generation._engine import Engine
from mxfour.models import deepseek_v4

_ROUNDS, _ENOUGH_SECONDS = 5, 2

Work = Sequence[tuple[int, int]]  # the lengths of prompts and of their replies


@dataclass
class Row:
    model: str
    case: str
    value: float
    unit: str


Figures = Iterator[tuple[str, float, str]]


def bench(arguments: Namespace) -> None:
    with set_up(arguments) as (device, _, results):
        for name in arguments.shapes or ["gpt-oss-20b"]:
            gc.collect()
            model = packed_model(config_of(name), torch.Generator(device).manual_seed(0))
            cases = Cases(model, arguments.tokens, arguments.batches)
            for case in ENGINE_CASES:  # the adapter comes last, as it changes the model
                for figure in getattr(cases, case)() if case in (arguments.cases or [case]) else ():
                    results.add(row := Row(name, *figure))
                    print(f"{name}, {row.case}: {row.value:,.1f} {row.unit}", flush=True)
            del cases, model


class Cases:
    """Every round has new prompts, unless it starts its clock after them. Replies are sampled, so
    that the routing varies, and never stop early."""

    def __init__(
        self,
        model: Any,
        tokens: list[int] | None = None,
        batches: list[int] | None = None,
        engine: Engine | None = None,
        opening: Sequence[int] = (),  # of every prompt
    ) -> None:
        self.model, self.engine, self.opening = model, engine or Engine(model), opening
        self.tokens, self.batches = tokens, batches or [256]

    def stream(self, name: str = "") -> Figures:
        yield f"1 x (512 + 256){name}", self.rate([(512, 256)]), "tokens/s"

    def many(self) -> Figures:
        for count in self.batches:
            yield f"{count} x (512 + 256)", self.rate([(512, 256)] * count), "tokens/s"

    def ragged(self) -> Figures:
        draw = random.Random(0)
        prompts, replies = ([draw.randint(100, 1024) for _ in range(256)] for _ in range(2))
        work = list(zip(prompts, replies, strict=True))
        yield "256 x (100 to 1,024 + 100 to 1,024)", self.rate(work), "tokens/s"

    def prompt(self) -> Figures:
        for length in self.tokens or (4096, 32768):
            yield f"a prompt of {length:,}", length * self.rate([(length, 1)]), "tokens/s"

    def context(self) -> Figures:
        def after_the_first(ids: list[int]) -> float:
            times, request = list[float](), self._request(ids, 257)
            self.engine.generate([request], lambda *_: times.append(time.perf_counter()))
            return times[-1] - times[0]

        for length in self.tokens or [32768]:
            seconds = _typical(partial(after_the_first, self._ids(length)))
            yield f"one stream at a context of {length:,}", 256 / seconds, "tokens/s"

    def cached(self) -> Figures:
        history = self._ids(16384)
        seconds = _typical(lambda: self._seconds([(history + self._ids(50), 1)]))
        yield "first token after 16,384 cached and 50 new", 1e3 * seconds, "ms"

    def attention(self) -> Figures:
        """One layer's, with the rotation and the writing of the cache."""
        config = self.model.config
        windows = sorted({0, getattr(config, "sliding_window", None) or 0})
        kinds = {f"window {each or 'none'}": partial(_attention, window=each) for each in windows}
        if config.model_type == deepseek_v4.MODEL_TYPE:
            kinds = {
                f"ratio {each}": partial(_sparse_attention, ratio=each) for each in (0, 4, 128)
            }
        for (kind, make), length in product(kinds.items(), self.tokens or (4096, 16384, 32768)):
            seconds = measure([make(config, self.model.device, length)], self.model.device)[0]
            yield f"attention for {length:,}, {kind}", 1e6 * seconds, "us"

    def adapter(self) -> Figures:
        for name, parameter in mxfour.add_lora(self.model, 32, expert_rank=8).named_parameters():
            if "lora_B" in name:
                torch.nn.init.normal_(parameter, std=0.01)
        yield from self.stream(" with an adapter of rank 32, and 8 on the experts")

    def _ids(self, length: int) -> list[int]:
        drawn = torch.randint(self.model.config.vocab_size, (length,), device="cpu").tolist()
        return [*self.opening, *drawn[len(self.opening) :]]

    def _request(self, ids: list[int], new_tokens: int) -> mxfour.Request:
        return mxfour.Request(ids, new_tokens, stop_tokens=[])

    def _seconds(self, work: Sequence[tuple[list[int], int]]) -> float:
        start = time.perf_counter()
        done = self.engine.generate([self._request(*each) for each in work])
        seconds = time.perf_counter() - start
        if [len(each.tokens) for each in done] != [count for _, count in work]:
            raise RuntimeError("the timed call stopped early")
        return seconds

    def rate(self, work: Work) -> float:
        """New tokens a second, over the whole call."""
        seconds = _typical(lambda: self._seconds([(self._ids(n), new) for n, new in work]))
        return sum(new for _, new in work) / seconds


def _typical(seconds: Callable[[], float]) -> float:
    """The median, after a round that captures the graphs."""
    seconds()
    times = list[float]()
    while len(times) < _ROUNDS and sum(times) < _ENOUGH_SECONDS:
        times.append(seconds())
    return median(times)


def _attention(config: Any, device: torch.device, length: int, window: int) -> Callable[[], Tensor]:
    generator = torch.Generator(device).manual_seed(0)
    heads, kv_heads, size = config.num_attention_heads, config.num_key_value_heads, config.head_dim
    normal = partial(random_normal, generator=generator)
    qkv, sinks, angles = (
        normal((length, heads + 2 * kv_heads, size)),
        normal((heads,)),
        normal((length, size // 2)),
    )
    turns, out = torch.cat([angles.cos(), angles.sin()], 1), qkv.new_empty((length, heads, size))
    pages = torch.arange(length // PAGE_TOKENS, dtype=torch.int32, device="cpu")
    cache = qkv.new_empty((len(pages), kv_heads, 2, PAGE_TOKENS * size))
    plan = Owned(native.plan_attention(cache, heads, window, [0], [length], pages))

    def call() -> Tensor:
        native.attend(plan.number, qkv, cache, turns, size**-0.5, sinks, None, None, "", out)
        return out

    return call


def _sparse_attention(
    config: Any, device: torch.device, length: int, ratio: int
) -> Callable[[], Tensor]:
    """With its norms, its compressors' pooling and its indexer."""
    normal = partial(random_normal, generator=torch.Generator(device).manual_seed(0))
    heads, size, index_heads = config.num_attention_heads, config.head_dim, config.index_n_heads
    shape = [heads, size, config.sliding_window, index_heads, config.index_topk, 1]
    sides = {0: [], 4: [size, config.index_head_dim], 128: [size]}[ratio]
    compressors = [each for side in sides for each in ((ratio, len(sides) * side), (side,))]
    weights = [normal(each).float() for each in [(size,), (heads,), *compressors, *[(0,)] * 4][:6]]
    pages = -(-length // PAGE_TOKENS)
    weights += (normal((pages, each)).byte() for each in native.sparse_page_bytes(shape, ratio))
    queries, columns = normal((length, heads, size)), 2 * len(sides) * sum(sides)
    rows = [queries, normal((length, size)), out := torch.empty_like(queries)]
    rows += (
        normal((length, columns + index_heads * (ratio == 4))).float(),
        normal((length, index_heads, 128)),
    )
    rows += out.new_empty((length, config.index_topk), dtype=torch.int32), *[out[:0]] * 3
    none = torch.empty(0, dtype=torch.int32, device="cpu")
    plan = Owned(native.plan_sparse(out, shape, [0], [length], none, 0))
    frequencies = normal((32,)).tolist()

    def call() -> Tensor:
        native.sparse_attend(plan.number, ratio, frequencies, weights, rows, [], "")
        return out

    return call
