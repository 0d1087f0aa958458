"""What is asked of the engine, and what comes back."""

import hashlib
import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import torch

from mxfour.models._origin import origin_of


@dataclass(frozen=True)
class Request:
    """One prompt and its settings. docs/generating.md describes each."""

    token_ids: Sequence[int]
    max_new_tokens: int = 64
    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0
    top_p: float = 1.0
    seed: int | None = None  # by default drawn
    stop_tokens: Iterable[int] | None = None  # by default the model's own
    adapter: str | None = None  # a name from Engine.load_adapter; by default the model's own
    _: KW_ONLY
    min_new_tokens: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] | None = None
    mask: Callable[[list[int]], Any] | None = None  # from the new tokens to those allowed next
    top_log_probs: int = 0
    prompt_log_probs: bool = False
    tempered_log_probs: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "token_ids", integers("token_ids", self.token_ids))
        if self.stop_tokens is not None:
            object.__setattr__(self, "stop_tokens", integers("stop_tokens", self.stop_tokens))
        for name, least in _COUNTS.items():
            value = getattr(self, name)
            if not hasattr(value, "__index__") or not least <= value < 2**63:
                raise ValueError(f"{name} must be a whole number, at least {least}; got {value!r}")
        if not 0 <= self.temperature < math.inf:
            raise ValueError(f"temperature must be at least 0, got {self.temperature}")
        for name in ("top_p", "min_p"):
            if not 0 <= getattr(self, name) <= 1:
                raise ValueError(f"{name} must be from 0 to 1, got {getattr(self, name)}")


_COUNTS = {"max_new_tokens": 1, "min_new_tokens": 0, "top_k": 0, "top_log_probs": 0}


@dataclass
class Completion:
    """Log-probabilities are at temperature 1, before any penalty, bias, mask or filter."""

    tokens: list[int] = field(default_factory=list)  # with the stop token, if one came
    log_probs: list[float] = field(default_factory=list)
    stopped: bool = False  # by a token, rather than by the length
    cached_tokens: int = field(default=0, compare=False)  # of the prompt, which were not computed
    top_log_probs: list[dict[int, float]] = field(default_factory=list)  # for each new token
    prompt_log_probs: list[float] = field(default_factory=list)  # of every token but the first
    prompt_top_log_probs: list[dict[int, float]] = field(default_factory=list)
    tempered_log_probs: list[float] = field(default_factory=list)  # at the request's temperature
    drafted: int = field(default=0, compare=False)  # a drafter's guesses that were checked
    accepted: int = field(default=0, compare=False)  # and those of them that held


def integers(name: str, given: Any) -> list[int]:
    """From one token id or many."""
    given = given.tolist() if hasattr(given, "tolist") else given
    try:
        return list(map(operator.index, [given] if isinstance(given, int) else given))
    except TypeError:
        raise TypeError(f"{name} must be token ids, got {repr(given)[:60]}") from None


def token_ids(model: Any, name: str, given: Any) -> list[int]:
    check_ids(model, name, ids := integers(name, given))
    return ids


def check_ids(model: Any, name: str, ids: Sequence[int]) -> None:
    if ids and not 0 <= min(ids) <= max(ids) < model.config.vocab_size:
        raise ValueError(f"{name} must have ids from 0 to {model.config.vocab_size - 1}")


def own_stop_tokens(model: Any) -> list[int]:
    """With the tokenizer's. A config may name one that the vocabulary lacks, which never comes."""
    given = model.generation_config.eos_token_id
    ids = [] if given is None else integers("eos_token_id", given)
    ids = list(dict.fromkeys([*ids, *origin_of(model).end_tokens]))
    return [token for token in ids if 0 <= token < model.config.vocab_size]


def draw_seed() -> int:
    return int(torch.randint(2**62, (), device="cpu"))


def seeds_of(prompts: Sequence[list[int]], seed: int) -> list[int]:
    """From each prompt itself, and not its place. A prompt's repeats get seeds of their own."""
    repeats = Counter[str]()
    seeds = []
    for text in map(repr, prompts):
        digest = hashlib.sha256(f"{seed} {repeats[text]} {text}".encode()).digest()
        seeds.append(int.from_bytes(digest[:7]))
        repeats[text] += 1
    return seeds


def not_finite(number: int) -> FloatingPointError:
    return FloatingPointError(
        f"the logits for new token {number} are not finite, or no token is allowed; "
        "check the model's and the adapter's weights"
    )
