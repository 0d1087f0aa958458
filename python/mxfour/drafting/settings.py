"""What a drafter's run can be told. The command's flags are made from this."""

from dataclasses import dataclass

from mxfour._lora_limits import MAX_RANK
from mxfour.train.settings import Schedule, flag, setting

OF_A_NEW_ONE = ("kind", "layers", "block_size", "markov_rank")

_CHOICES = {"kind": ("dspark", "dflash"), "loss": ("dspark", "cross-entropy")}


@dataclass(frozen=True, kw_only=True)
class DraftSettings(Schedule):
    kind: str = setting("dspark", str, "of a new drafter: dspark or dflash")
    layers: int = setting(3, int, "of a new drafter", 1, 64)
    block_size: int = setting(7, int, "rows of a new drafter's block", 2, 15)
    markov_rank: int = setting(256, int, "of a new dspark's Markov head; 0 for none", 0, 4096)
    rank: int = setting(32, int, "of the adapter for a --drafter", 1, MAX_RANK)

    steps: int | None = setting(None, int, "how many updates (default: as --epochs needs)", 1)
    epochs: int | None = setting(None, int, "passes over the replies (default: 10)", 1, 10_000)
    batch_size: int = setting(16, int, "replies in a step", 1, 2**16)
    anchors: int = setting(64, int, "blocks of each reply in a step", 1, 2**16)
    loss: str = setting("dspark", str, "dspark, or cross-entropy on the reply alone")
    holdout: float = setting(
        0.05, float, "share of the prompts, at most 64, on which drafts are judged", 1e-6, 0.9
    )
    seed: int = setting(0, int, "of the weights, the order and the anchors", 0, 2**63 - 1)
    learning_rate: float = setting(6e-4, float, "AdamW's, at its peak")

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) not in choices:
                raise ValueError(f"{flag(name)} must be {' or '.join(choices)}; got {value!r}")
        if self.markov_rank % 8:
            raise ValueError(f"--markov-rank must be a multiple of 8; got {self.markov_rank}")
