"""Which examples each step sees: a function of the data and the settings alone."""

import hashlib
from bisect import bisect_left, insort
from collections.abc import Iterable, Iterator
from itertools import chain, count, islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mxfour.ops._head import IGNORE
from mxfour.train._examples import Example
from mxfour.train.settings import Settings

MAX_HELD_OUT = 256
MAX_ADDED_EPOCHS = 4

Sequence = list[Example]
Groups = list[list[Example]]  # each of one conversation's examples, which stay together


class Batch(NamedTuple):
    """One sequence as the model takes it. Positions start again with each example."""

    ids: Tensor
    positions: Tensor
    places: Tensor  # where a prediction counts
    targets: Tensor

    @classmethod
    def of(cls, sequence: Sequence) -> "Batch":
        ids = np.concatenate([example.tokens for example in sequence])
        positions = np.concatenate([np.arange(len(example.tokens)) for example in sequence])
        trained = np.concatenate([example.trained for example in sequence]).nonzero()[0]
        parts = ids[None], positions[None], trained - 1, ids[None, trained]
        return cls(*(torch.from_numpy(part).long() for part in parts))

    @classmethod
    def idle(cls) -> "Batch":
        """One with nothing to learn."""
        ids = torch.zeros((1, 2), dtype=torch.int64)
        return cls(ids, torch.arange(2)[None], ids[0, :1], torch.full((1, 1), IGNORE))

    def to(self, device: torch.device) -> "Batch":
        return Batch(*(part.to(device) for part in self))


def derive_seed(*parts: object) -> int:
    """The same in every release of Python and of its libraries, which their generators are not."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:7])


def hold_out(sources: list[Groups], settings: Settings) -> tuple[list[Groups], list[Example]]:
    """(each source's to train on, held out)."""
    groups = [group for own in sources for group in own]
    order = _order(len(groups), settings.seed, "held out")
    chosen = set(order[: min(int(settings.holdout * len(groups)), MAX_HELD_OUT)])
    numbers = count()
    kept = [[group for group in own if next(numbers) not in chosen] for own in sources]
    return kept, [example for index in sorted(chosen) for example in groups[index]]


def weighted(sources: list[Groups], weights: Iterable[float], seed: int) -> list[Example]:
    """Each source as often as its weight says. A fraction is a sample of its groups."""
    groups: Groups = []
    for own, weight in zip(sources, weights, strict=True):
        times, rest = divmod(max(1, round(weight * len(own))), len(own) or 1)
        groups += own * times + [own[i] for i in sorted(_order(len(own), seed, "weight")[:rest])]
    return [example for group in groups for example in group]


def pack(examples: list[Example], max_length: int, packing: bool) -> list[Sequence]:
    """Each example goes, whole, into the fullest sequence that has room for it."""
    sequences: list[Sequence] = []
    gaps: list[tuple[int, int]] = []  # (room, sequence), ascending
    for example in examples:
        at = bisect_left(gaps, (len(example.tokens), 0))
        room, index = gaps.pop(at) if at < len(gaps) else (max_length, len(sequences))
        if index == len(sequences):
            sequences.append([])
        sequences[index].append(example)
        if packing and room - len(example.tokens) >= 2:
            insort(gaps, (room - len(example.tokens), index))
    return sequences


class Plan:
    """Little data is packed less, and then gone through again, to reach `min_steps`."""

    def __init__(
        self, examples: list[Example], settings: Settings, max_length: int, packing: bool
    ) -> None:
        self.examples, self.settings = examples, settings
        self.max_length, self.packing, self.epochs = max_length, packing, settings.epochs or 1
        if wanted := 0 if settings.steps else settings.min_steps * settings.accumulate:
            tokens = self.epochs * sum(len(example.tokens) for example in examples)
            self.max_length = min(max_length, tokens // wanted)
            if settings.epochs is None:
                self.epochs = min(-(-wanted // len(self._epoch(0))), 1 + MAX_ADDED_EPOCHS)
        sequences = 0 if settings.steps else sum(1 for _ in self._sequences())
        self.steps = settings.steps or -(-sequences // settings.accumulate)

    def after(self, done: int) -> Iterator[list[Batch]]:
        """The batches of each step that follows the first `done`."""
        accumulate = self.settings.accumulate
        sequences = islice(self._sequences(), done * accumulate, None)
        for _ in range(done, self.steps):
            yield [Batch.of(sequence) for sequence in islice(sequences, accumulate)]

    def _sequences(self) -> Iterator[Sequence]:
        epochs = count() if self.settings.steps else range(self.epochs)
        return chain.from_iterable(map(self._epoch, epochs))

    def _epoch(self, number: int) -> list[Sequence]:
        seed = self.settings.seed
        shuffled = [self.examples[i] for i in _order(len(self.examples), seed, "examples", number)]
        sequences = pack(shuffled, self.max_length, self.packing)
        return [sequences[i] for i in _order(len(sequences), seed, "sequences", number)]


def _order(size: int, *key: object) -> list[int]:
    draws = np.frombuffer(hashlib.shake_128(repr(key).encode()).digest(8 * size), dtype="<u8")
    return draws.argsort(kind="stable").tolist()
