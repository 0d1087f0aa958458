"""What a run can be told. The command's flags are made from this, without importing PyTorch."""

import math
from dataclasses import dataclass, field, fields
from typing import Any, Self

from mxfour._lora_limits import MAX_RANK, USUAL_TARGETS, check_targets
from mxfour.data._json import checked, nested, plain_name

USUAL_LENGTH = 2048

_LENGTHS = {"steps", "epochs"}


def setting(
    default: Any,
    kind: type,
    text: str,
    low: float = 0,
    high: float = math.inf,
    *,
    is_free: bool = False,
) -> Any:
    """A free setting takes no part in the arithmetic, so it may change on resuming."""
    about = {"kind": kind, "help": text, "low": low, "high": high, "is_free": is_free}
    return field(default=default, metadata=about)


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """What every kind of run is told."""

    steps: int | None = None
    epochs: int | None = None
    learning_rate: float = setting(2e-4, float, "AdamW's, at its peak")
    warmup: float = setting(0.05, float, "share of the steps in which the rate rises", 0, 1)
    decay: str = setting("cosine", str, "how it then falls: cosine, linear or none")
    weight_decay: float = setting(0.0, float, "AdamW's")
    max_grad_norm: float = setting(1.0, float, "gradients are scaled down to this; 0 for never")

    save_every: int = setting(100, int, "steps between saves", 1, is_free=True)
    eval_every: int | None = setting(
        None,
        int,
        "steps between held-out losses (default: a tenth of all, at most 100)",
        1,
        is_free=True,
    )

    def __post_init__(self) -> None:
        for each in fields(self):
            value, about = getattr(self, each.name), each.metadata
            if about["kind"] not in (int, float) or (value is None and each.default is None):
                continue
            low, high = about["low"], about["high"]
            if (
                not isinstance(value, about["kind"] | int)
                or not low <= value <= high
                or value == math.inf
            ):
                bounds = f"at least {low}" if high == math.inf else f"from {low} to {high}"
                number = "a whole number" if about["kind"] is int else "a number"
                raise ValueError(f"{flag(each.name)} must be {number}, {bounds}; got {value!r}")
        if self.decay not in ("cosine", "linear", "none"):
            raise ValueError(f"--decay must be cosine, linear or none; got {self.decay!r}")
        if self.steps and self.epochs:
            raise ValueError("give --steps or --epochs, not both")

    @classmethod
    def resuming(cls, saved: dict[str, Any], given: dict[str, Any]) -> Self:
        """Either of --steps and --epochs replaces both."""
        dropped = {"checkpointing"} | (_LENGTHS if given.keys() & _LENGTHS else set())
        return cls(**{name: value for name, value in saved.items() if name not in dropped} | given)

    def saved(self) -> dict[str, Any]:
        """As JSON holds them, without those that are about one machine."""
        values = {name: value for name, value in vars(self).items() if name not in _OF_A_MACHINE}
        return {
            name: list(value) if isinstance(value, tuple) else value
            for name, value in values.items()
        }

    def rate_at(self, step: int, steps: int) -> float:
        """For steps 1 to `steps`, none of which gets a rate of zero."""
        rising = int(self.warmup * steps)
        if step <= rising:
            return self.learning_rate * step / rising
        done = (step - 1 - rising) / (steps - rising)
        shares = {"cosine": (1 + math.cos(math.pi * done)) / 2, "linear": 1 - done, "none": 1}
        return self.learning_rate * shares[self.decay]


@dataclass(frozen=True, kw_only=True)
class Settings(Schedule):
    rank: int = setting(32, int, "of the adapters", 1, MAX_RANK)
    expert_rank: int | None = setting(
        None, int, "of the experts' adapters (default: --rank, but at most 8)", 1, MAX_RANK
    )
    alpha: float | None = setting(
        None, float, "updates are scaled by alpha / rank (default: the rank)", 1e-6
    )
    targets: tuple[str, ...] = setting(
        USUAL_TARGETS, tuple, "what gets adapters; mhc also trains DeepSeek-V4's hyper-connections"
    )
    quantize: bool = setting(False, bool, "pack a BF16 model while loading it")

    steps: int | None = setting(None, int, "how many updates (default: as --epochs needs)", 1)
    epochs: int | None = setting(
        None, int, "passes over the data (default: 1, or as --min-steps needs)", 1, 10_000
    )
    min_steps: int = setting(
        300,
        int,
        "little data is packed less, and then repeated, to give this many; 0 for never",
        0,
        10**6,
    )
    max_length: int | None = setting(
        None,
        int,
        f"tokens at which conversations are cut (default: the longest, at least {USUAL_LENGTH})",
        2,
        2**20,
    )
    accumulate: int = setting(1, int, "sequences in a step, over all ranks", 1, 2**16)
    packing: bool = setting(True, bool, "fill each sequence with several examples")
    special_tokens: bool = setting(
        False, bool, "let special tokens that the data spells out count as such"
    )
    reasoning_effort: str | None = setting(
        None, str, "for the chat template, where a record gives none"
    )
    chat_template_kwargs: dict[str, Any] | None = setting(
        None, dict, "likewise, any of the template's options"
    )
    ignore_fields: tuple[str, ...] = setting(
        (), tuple, "of messages, which are otherwise shown to the model or refused"
    )
    holdout: float = setting(
        0.05, float, "share of the examples, at most 256, kept for the held-out loss", 0, 0.9
    )
    seed: int = setting(
        0, int, "of the adapters, the order and the held-out examples", 0, 2**63 - 1
    )

    checkpointing: bool | None = setting(
        None,
        bool,
        "recompute every layer in the backward pass, or none (default: as few as fit)",
        is_free=True,
    )
    expert_parallel: bool = setting(
        False, bool, "under torchrun, each rank holds a share of the experts", is_free=True
    )
    max_memory: float | None = setting(
        None, float, "GiB that the job may plan on (default: what is free)", is_free=True
    )

    def __post_init__(self) -> None:
        object.__setattr__(self, "targets", check_targets("--targets", self.targets))
        names = [self.ignore_fields] if isinstance(self.ignore_fields, str) else self.ignore_fields
        object.__setattr__(self, "ignore_fields", tuple(map(plain_name, names)))
        if (given := self.chat_template_kwargs) is not None:
            name = flag("chat_template_kwargs")
            object.__setattr__(
                self, "chat_template_kwargs", checked(nested(given, dict, name), name)
            )
        super().__post_init__()

    @property
    def chosen_expert_rank(self) -> int:
        """`expert_rank`, or its default. Experts are so many that a high rank takes gigabytes."""
        return self.expert_rank or min(self.rank, 8)


READING = (
    "max_length",
    "special_tokens",
    "reasoning_effort",
    "chat_template_kwargs",
    "ignore_fields",
)
FREE = {each.name for each in fields(Settings) if each.metadata["is_free"]}
_OF_A_MACHINE = ("checkpointing", "expert_parallel", "max_memory")


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")
