"""What is asked of each sequence, and its state on the device between draws."""

import hashlib
import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from mxfour._native import native

OnTokens = Callable[[list[int | None]], None]
"""Gets each step's new tokens, with None for the sequences that have ended."""


@dataclass
class Completion:
    tokens: list[int] = field(default_factory=list)  # with the stop token, if one came
    log_probs: list[float] = field(default_factory=list)  # at temperature 1, before any filter
    stopped: bool = False  # by a token, rather than by the length


class Job(NamedTuple):
    prompt: list[int]
    new_tokens: int  # at most
    seed: int


@dataclass(frozen=True)
class Sampling:
    temperature: float
    top_k: int
    top_p: float
    stop_tokens: tuple[int, ...]
    min_new_tokens: int = 0  # before which no stop token is drawn

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < math.inf:
            raise ValueError(f"temperature must be at least 0, got {self.temperature}")
        if not isinstance(self.top_k, int) or self.top_k < 0:
            raise ValueError(f"top_k must be a whole number, or 0 for all; got {self.top_k!r}")
        if not 0 <= self.top_p <= 1:
            raise ValueError(f"top_p must be from 0 to 1, got {self.top_p}")

    def record(self, completion: Completion, token: int, log_prob: float) -> None:
        if math.isnan(log_prob):
            raise FloatingPointError(
                f"the logits for new token {len(completion.tokens) + 1} are not finite; "
                "check the model's and the adapter's weights"
            )
        completion.tokens.append(token)
        completion.log_probs.append(log_prob)
        completion.stopped = token in self.stop_tokens


def seeds_of(prompts: Sequence[list[int]], seed: int) -> list[int]:
    """From each prompt itself, and not its place. A prompt's repeats get seeds of their own."""
    repeats = Counter[str]()
    seeds = []
    for text in map(repr, prompts):
        digest = hashlib.sha256(f"{seed} {repeats[text]} {text}".encode()).digest()
        seeds.append(int.from_bytes(digest[:7]))
        repeats[text] += 1
    return seeds


class Sequences:
    """As in mxfour/decoding.h. The tensors stay where they are, so that a graph can hold them."""

    def __init__(self, rows: int, device: torch.device) -> None:
        self.settings = torch.zeros((rows, 3), dtype=torch.float32, device=device)
        self.seeds = torch.zeros(rows, dtype=torch.int64, device=device)
        self.ends, self.positions = torch.zeros((2, rows), dtype=torch.int32, device=device)
        self.drawn = torch.zeros((2, rows), dtype=torch.int32, device=device)  # for one copy
        self.tokens, self.log_probs = self.drawn[0], self.drawn[1].view(torch.float32)

    def start(self, jobs: Sequence[Job], sampling: Sampling) -> None:
        for tensor, values in (
            (self.settings, [sampling.temperature, sampling.top_k, sampling.top_p]),
            (self.seeds, [job.seed for job in jobs]),
            (self.ends, [len(job.prompt) + job.new_tokens - 1 for job in jobs]),
            (self.positions, [len(job.prompt) - 1 for job in jobs]),
        ):
            tensor.copy_(torch.tensor(values, dtype=tensor.dtype, device="cpu"))

    def draw(self, logits: Tensor) -> None:
        state = self.ends, self.positions, self.tokens, self.log_probs
        native.sample(logits, self.settings, self.seeds, *state)
