"""A run that starts from a trained adapter."""

import json
from collections.abc import Set
from dataclasses import replace
from pathlib import Path

from mxfour._lora_limits import MAX_RANK
from mxfour.models._checkpoint import Checkpoint
from mxfour.models._folder import ADAPTER_CONFIG, ADAPTER_WEIGHTS, readable
from mxfour.models._source import Source
from mxfour.train._state import BEST
from mxfour.train.settings import Settings, flag

_ITS_OWN = {"rank", "expert_rank", "alpha", "targets"}


def starting(source: Source, out: Path) -> Source:
    """An adapter in `out` is the run's own work, also where that is the model's folder."""
    if source.adapter is None or source.adapter.resolve() not in (
        out.resolve(),
        (out / BEST).resolve(),
    ):
        return source
    if not source.folder.samefile(out):
        raise ValueError(f"{out} holds the adapter to start from; give a new folder as --out")
    return replace(source, adapter=None)


def adopting(adapter: Path | None, settings: Settings, given: Set[str]) -> Settings:
    """With the adapter's targets and its largest ranks, by which the memory is planned."""
    if adapter is None:
        return settings
    if clash := given & _ITS_OWN:
        raise ValueError(f"{flag(min(clash))} is the adapter's own, and cannot be changed")
    if not (adapter / ADAPTER_WEIGHTS).is_file():
        raise FileNotFoundError(f"{adapter} has no {ADAPTER_WEIGHTS}; pickles are never loaded")
    ranks, targets = {"attention": 1, "experts": 1}, set()
    for name, shape in Checkpoint(adapter / ADAPTER_WEIGHTS).shapes.items():
        if "_hc." in name or ".hc_head." in name:
            targets.add("mhc")
        elif ".lora_" not in name:
            raise ValueError(f"{adapter} has the whole weight {name}; merge it, and train on that")
        elif ".lora_A." in name:
            targets.add(kind := "attention" if ".self_attn." in name else "experts")
            is_stacked = name.partition(".lora_A")[0].endswith((".experts", ".base_layer"))
            ranks[kind] = max(ranks[kind], 1 if is_stacked else shape[0])
    return replace(
        settings,
        targets=tuple(sorted(targets)),
        rank=min(ranks["attention"], MAX_RANK),
        expert_rank=min(max(ranks["experts"], _usual_rank(adapter)), MAX_RANK),
    )


def _usual_rank(adapter: Path) -> int:
    """Stacked factors do not show theirs."""
    with readable(adapter, ADAPTER_CONFIG) as clean:
        settings = json.loads((clean / ADAPTER_CONFIG).read_bytes())
    own = [r for name, r in (settings.get("rank_pattern") or {}).items() if "experts" in name]
    return max((r for r in own or [settings.get("r")] if isinstance(r, int)), default=1)
