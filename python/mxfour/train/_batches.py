"""Which examples each step sees: a function of the data and the settings alone."""

import hashlib
from bisect import bisect_left, insort
from collections.abc import Iterator
from itertools import chain, count, islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mxfour.ops._head import IGNORE
from mxfour.train._examples import Example
from mxfour.train.settings import Settings

MAX_HELD_OUT = 256

Sequence = list[Example]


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


def hold_out(
    groups: list[list[Example]], settings: Settings
) -> tuple[list[Example], list[Example]]:
    """(to train on, held out). The examples of one conversation are a group, and stay together."""
    order = _order(len(groups), settings.seed, "held out")
    chosen = set(order[: min(int(settings.holdout * len(groups)), MAX_HELD_OUT)])
    kept = [
        example for index, group in enumerate(groups) if index not in chosen for example in group
    ]
    return kept, [example for index in sorted(chosen) for example in groups[index]]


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
    def __init__(
        self, examples: list[Example], settings: Settings, max_length: int, packing: bool
    ) -> None:
        self.examples, self.settings = examples, settings
        self.max_length, self.packing = max_length, packing
        sequences = 0 if settings.steps else sum(1 for _ in self._sequences())
        self.steps = settings.steps or -(-sequences // settings.accumulate)

    def after(self, done: int) -> Iterator[list[Batch]]:
        """The batches of each step that follows the first `done`."""
        accumulate = self.settings.accumulate
        sequences = islice(self._sequences(), done * accumulate, None)
        for _ in range(done, self.steps):
            yield [Batch.of(sequence) for sequence in islice(sequences, accumulate)]

    def _sequences(self) -> Iterator[Sequence]:
        epochs = count() if self.settings.steps else range(self.settings.epochs or 1)
        return chain.from_iterable(map(self._epoch, epochs))

    def _epoch(self, number: int) -> list[Sequence]:
        seed = self.settings.seed
        shuffled = [self.examples[i] for i in _order(len(self.examples), seed, "examples", number)]
        sequences = pack(shuffled, self.max_length, self.packing)
        return [sequences[i] for i in _order(len(sequences), seed, "sequences", number)]


def _order(size: int, *key: object) -> list[int]:
    draws = np.frombuffer(hashlib.shake_128(repr(key).encode()).digest(8 * size), dtype="<u8")
    return draws.argsort(kind="stable").tolist()
