"""From `mxfour bench`'s arguments to a suite, which is imported only when it runs."""

from argparse import Namespace
from collections.abc import Collection
from importlib import import_module
from typing import NamedTuple

from mxfour.bench.shapes import (
    DENSE,
    ENGINE_CASES,
    HIDDEN,
    MODELS,
    QWEN3,
    SERVE_CASES,
    SHAPES,
    TRAINER_CASES,
    V4_MODELS,
    V41_DRAFTER,
)
from mxfour.train.settings import flag


class Suite(NamedTuple):
    module: str  # with a function `bench(arguments)`
    shapes: Collection[str]
    flags: Collection[str]  # of those that not every suite has
    cases: Collection[str] = ()


_USUAL = ("device", "tokens", "no_peers")

SUITES = {
    "moe": Suite("moe_report", SHAPES, (*_USUAL, "kernels", "skew", "backward")),
    "dense": Suite("dense_report", DENSE, ("device", "tokens", "kernels")),
    "mhc": Suite("mhc", HIDDEN, _USUAL),
    "model": Suite("model", [*MODELS, *V4_MODELS], (*_USUAL, "batches", "new_tokens")),
    "engine": Suite(
        "engine",
        [*MODELS, QWEN3, *V4_MODELS],
        ("device", "cases", "tokens", "batches"),
        ENGINE_CASES,
    ),
    "train": Suite("train", [*MODELS, *V4_MODELS], (*_USUAL, "expert_ranks", "max_memory")),
    "trainers": Suite("trainers", MODELS, ("device", "cases"), TRAINER_CASES),
    "draft": Suite("draft", ["gpt-oss-20b", V41_DRAFTER], ("device", "kernels", "batches")),
    "serve": Suite("serve", MODELS, ("cases", "batches", "tokenizer"), SERVE_CASES),
    "convert": Suite("convert", [*MODELS, QWEN3], ()),
}


def bench(arguments: Namespace) -> None:
    suite = SUITES[arguments.suite]
    for name in sorted({name for each in SUITES.values() for name in each.flags}):
        if getattr(arguments, name) and name not in suite.flags:
            raise ValueError(f"{flag(name)} is not for bench {arguments.suite}")
    for name, known in {"shapes": suite.shapes, "cases": suite.cases}.items():
        if not set(getattr(arguments, name) or ()) <= set(known):
            raise ValueError(f"bench {arguments.suite} knows the {name} {', '.join(known)}")
    import_module(f"mxfour.bench.{suite.module}").bench(arguments)
