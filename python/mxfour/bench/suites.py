"""From `mxfour bench`'s arguments to a suite. Each imports PyTorch only when it runs."""

from argparse import Namespace
from collections.abc import Callable, Collection
from typing import NamedTuple

from mxfour.bench.shapes import DENSE, HIDDEN, MODELS, SHAPES, V4_LAYERS
from mxfour.train.settings import flag


class Suite(NamedTuple):
    run: Callable[[Namespace], None]
    shapes: Collection[str]
    flags: tuple[str, ...]  # of those that not every suite has


def bench(arguments: Namespace) -> None:
    suite = SUITES[arguments.suite]
    for name in sorted({name for each in SUITES.values() for name in each.flags}):
        if getattr(arguments, name) and name not in suite.flags:
            raise ValueError(f"{flag(name)} is not for bench {arguments.suite}")
    if not set(arguments.shapes or ()) <= set(suite.shapes):
        raise ValueError(f"bench {arguments.suite} knows the shapes {', '.join(suite.shapes)}")
    suite.run(arguments)


def _convert(arguments: Namespace) -> None:
    from mxfour.bench.convert import bench_convert

    names = arguments.shapes or ["gpt-oss-20b"]
    bench_convert({name: MODELS[name] for name in names}, arguments.json)


def _dense(arguments: Namespace) -> None:
    from mxfour.bench.dense_report import bench_dense
    from mxfour.kernels import choose_device

    bench_dense(
        choose_device(arguments.device),
        shapes=arguments.shapes,
        tokens=arguments.tokens,
        kernels=arguments.kernels,
        json_path=arguments.json,
    )


def _mhc(arguments: Namespace) -> None:
    from mxfour.bench.mhc import bench_mhc
    from mxfour.kernels import choose_device

    bench_mhc(
        choose_device(arguments.device),
        shapes=arguments.shapes,
        tokens=arguments.tokens,
        with_peers=not arguments.no_peers,
        json_path=arguments.json,
    )


def _model(arguments: Namespace) -> None:
    from mxfour.bench.model import bench_model
    from mxfour.kernels import choose_device

    bench_model(
        choose_device(arguments.device),
        models=arguments.shapes,
        tokens=arguments.tokens,
        batches=arguments.batches,
        new_tokens=arguments.new_tokens,
        with_peers=not arguments.no_peers,
        json_path=arguments.json,
    )


def _train(arguments: Namespace) -> None:
    from mxfour.bench.train import bench_train
    from mxfour.kernels import choose_device

    bench_train(
        choose_device(arguments.device),
        models=arguments.shapes,
        tokens=arguments.tokens,
        expert_ranks=arguments.expert_ranks,
        with_peers=not arguments.no_peers,
        json_path=arguments.json,
    )


def _moe(arguments: Namespace) -> None:
    from mxfour.bench.moe_report import bench_moe
    from mxfour.kernels import choose_device

    bench_moe(
        choose_device(arguments.device),
        shapes=arguments.shapes,
        tokens=arguments.tokens,
        kernels=arguments.kernels,
        skew=arguments.skew,
        backward=arguments.backward,
        with_peers=not arguments.no_peers,
        json_path=arguments.json,
    )


SUITES = {
    "moe": Suite(_moe, SHAPES, ("tokens", "kernels", "skew", "backward")),
    "dense": Suite(_dense, DENSE, ("tokens", "kernels")),
    "mhc": Suite(_mhc, HIDDEN, ("tokens",)),
    "model": Suite(_model, [*MODELS, V4_LAYERS], ("tokens", "batches", "new_tokens")),
    "train": Suite(_train, [*MODELS, V4_LAYERS], ("tokens",)),
    "convert": Suite(_convert, MODELS, ()),
}
