"""What adapters may be asked for. The command line reads this without importing PyTorch."""

from collections.abc import Sequence

MAX_RANK = 128
USUAL_TARGETS = ("attention", "experts")


def check_targets(name: str, targets: Sequence[str]) -> tuple[str, ...]:
    """Gives them sorted."""
    chosen = {targets} if isinstance(targets, str) else set(targets)
    if not chosen & set(USUAL_TARGETS) or not chosen <= {*USUAL_TARGETS, "mhc"}:
        raise ValueError(
            f"{name} must be attention, experts or both, and may add mhc; got {sorted(chosen)}"
        )
    return tuple(sorted(chosen))
