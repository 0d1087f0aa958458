"""The `mxfour` command. PyTorch is imported only once the arguments are known to be good."""

import argparse
import math
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from mxfour import __version__
from mxfour.bench.shapes import SHAPES


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        arguments.run(arguments)
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return 130
    except (OSError, RuntimeError, ValueError) as error:
        if arguments.traceback:
            raise
        print(f"mxfour: {error}", file=sys.stderr)
        return 1
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="mxfour", description="Run MXFP4 mixture-of-experts models on their packed weights."
    )
    parser.add_argument("--version", action="version", version=f"mxfour {__version__}")
    common = argparse.ArgumentParser(add_help=False)
    common.add_argument("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
    common.add_argument("--traceback", action="store_true", help="show where an error came from")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    count = _number(int, 1, math.inf)

    generate = commands.add_parser("generate", parents=[common], help="answer a prompt")
    generate.set_defaults(run=_generate)
    generate.add_argument("model", metavar="MODEL", help="a folder or a Hub id")
    generate.add_argument("--prompt", required=True, metavar="TEXT")
    generate.add_argument("--system", metavar="TEXT", help="a system message")
    generate.add_argument(
        "--raw", action="store_true", help="continue the prompt without the chat template"
    )
    generate.add_argument("--adapter", metavar="DIR", help="a PEFT adapter to apply")
    generate.add_argument(
        "--quantize", action="store_true", help="pack a BF16 model while loading it"
    )
    generate.add_argument(
        "--max-new-tokens", type=count, default=512, metavar="N", help="default: 512"
    )
    generate.add_argument(
        "--temperature",
        type=_number(float, 0, 100),
        metavar="T",
        help="0 always takes the likeliest token (default: the model's own setting)",
    )
    generate.add_argument("--seed", type=_number(int, 0, 2**63 - 1), metavar="S")

    bench = commands.add_parser(
        "bench", parents=[common], help="time the kernels beside their peers"
    )
    bench.set_defaults(run=_bench)
    bench.add_argument("suite", nargs="?", choices=["moe"], default="moe")
    bench.add_argument(
        "--shapes", nargs="+", choices=SHAPES, metavar="NAME", help=", ".join(SHAPES)
    )
    bench.add_argument("--tokens", nargs="+", type=count, metavar="N")
    bench.add_argument("--kernels", metavar="NAME", help="force a family, such as sm80 or avx2")
    bench.add_argument(
        "--skew",
        type=_number(float, 0, 8),
        default=0.0,
        metavar="S",
        help="draw expert e in proportion to 1/(e+1)^S (default: 0, uniform)",
    )
    bench.add_argument("--backward", action="store_true", help="time the backward pass too")
    bench.add_argument("--no-peers", action="store_true")
    bench.add_argument("--json", type=Path, metavar="FILE", help="write the results here too")
    return parser


def _number(kind: Callable[[str], float], low: float, high: float) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not low <= (value := kind(text)) <= high:
            bounds = f"at least {low}" if high == math.inf else f"from {low} to {high}"
            raise argparse.ArgumentTypeError(f"must be {bounds}, got {text}")
        return value

    return number


def _generate(arguments: argparse.Namespace) -> None:
    from mxfour._generate import generate

    generate(
        arguments.model,
        arguments.prompt,
        system=arguments.system,
        raw=arguments.raw,
        adapter=arguments.adapter,
        quantize=arguments.quantize,
        device=arguments.device,
        max_new_tokens=arguments.max_new_tokens,
        temperature=arguments.temperature,
        seed=arguments.seed,
    )


def _bench(arguments: argparse.Namespace) -> None:
    from mxfour.bench.report import bench_moe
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
