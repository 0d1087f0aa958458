"""The commands' flags, and which function each command runs."""

import argparse
import gc
import math
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import fields
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from itertools import takewhile
from pathlib import Path
from typing import Any, NoReturn

from mxfour import __version__, _ckpt
from mxfour._terminal import printable
from mxfour.bench import suites
from mxfour.drafting.settings import DraftSettings
from mxfour.train.settings import READING, Settings, flag


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)  # a new flag would break an abbreviation

    def parse_args(self, args: Any = None, namespace: Any = None) -> Any:
        """argparse would let the last of a repeated flag win."""
        found = super().parse_args(args, namespace)
        flags = (word.partition("=")[0] for word in takewhile("--".__ne__, args))
        counts = Counter(
            f.replace("--no-", "--") for f in flags if f.startswith("--") and " " not in f
        )
        if getattr(found, "run", None) is _serve:  # where it adds up
            del counts["--adapter"]
        if repeated := [name for name, count in counts.items() if count > 1]:
            self.error(f"{repeated[0]} is given twice")
        return found

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {printable(message)}; see {self.prog} --help\n")


def make_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="mxfour",
        description="Run, serve, fine-tune and convert MXFP4 mixture-of-experts models.",
    )
    parser.add_argument("--version", action="version", version=f"mxfour {__version__}")
    common = _Parser(add_help=False)
    common.add_argument("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
    common.add_argument("--traceback", action="store_true", help="show where an error came from")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    count = _number(int, 1, math.inf)

    source = _Parser(add_help=False, parents=[common])
    source.add_argument(
        "model",
        metavar="MODEL",
        help="a model or an adapter, as a folder or a Hub id, or a gpt-oss GGUF",
    )
    source.add_argument(
        "--experts-device", metavar="DEVICE", help="cpu keeps the experts in host memory"
    )
    source.add_argument("--revision", metavar="NAME", help="a Hub model's branch, tag or commit")
    source.add_argument(
        "--any-base", action="store_true", help="take an adapter that was trained on another model"
    )
    model = _Parser(add_help=False, parents=[source])
    model.add_argument("--adapter", metavar="DIR", help="a PEFT adapter to apply, or to train on")
    packing = _Parser(add_help=False)
    packing.add_argument(
        "--quantize", action="store_true", help="pack a BF16 model while loading it"
    )
    running = _Parser(add_help=False, parents=[packing])
    running.add_argument(
        "--drafter", metavar="D", help="ngram, or a drafter's folder or Hub id; it changes no token"
    )
    running.add_argument(
        "--kernels", metavar="NAME", help="force a family; avx2-int8 is faster and less exact"
    )
    data = _Parser(add_help=False, parents=[model])
    data.add_argument(
        "--data",
        required=True,
        nargs="+",
        metavar="FILE",
        help="JSON Lines, JSON, CSV, Parquet, text, a folder of those, or a data set on the Hub",
    )

    answering = _Parser(add_help=False)
    answering.add_argument("--system", metavar="TEXT", help="a system message")
    answering.add_argument(
        "--raw", action="store_true", help="continue the prompt without the chat template"
    )
    _add_settings(answering, ("reasoning_effort", "chat_template_kwargs", "ignore_fields"), True)
    answering.add_argument(
        "--max-new-tokens", type=count, default=512, metavar="N", help="default: 512"
    )
    answering.add_argument(
        "--temperature",
        type=_number(float, 0, 100),
        metavar="T",
        help="0 always takes the likeliest token (default: the model's own setting)",
    )
    answering.add_argument(
        "--top-k", type=_number(int, 0, math.inf), metavar="K", help="0 keeps all tokens"
    )
    answering.add_argument("--top-p", type=_number(float, 0, 1), metavar="P")
    batching = _Parser(add_help=False)
    batching.add_argument(
        "--batch-size", type=_number(int, 1, 16384), metavar="N", help="the most that run at once"
    )

    generate = commands.add_parser(
        "generate", parents=[model, running, answering, batching], help="answer prompts, or chat"
    )
    generate.set_defaults(run=partial(_run_in, "cli._generate"))
    asking = generate.add_mutually_exclusive_group(required=True)
    asking.add_argument("--prompt", metavar="TEXT")
    asking.add_argument("--prompts", metavar="FILE", help="answer each, as JSON Lines on stdout")
    asking.add_argument("--chat", action="store_true", help="converse, a line at a time")
    generate.add_argument("--stop", nargs="+", metavar="TOKEN", help="end at these too")
    generate.add_argument(
        "--expert-parallel",
        action="store_true",
        help="under torchrun, each rank holds a share of the experts",
    )
    generate.add_argument("--seed", type=_number(int, 0, 2**63 - 1), metavar="S")

    serve = commands.add_parser("serve", parents=[source, running], help="answer OpenAI's API")
    serve.set_defaults(run=_serve)
    serve.add_argument("--host", default="127.0.0.1", help="default: 127.0.0.1")
    serve.add_argument(
        "--port", type=_number(int, 0, 65535), default=8000, metavar="N", help="default: 8000"
    )
    serve.add_argument("--api-key", metavar="KEY", help="default: $MXFOUR_API_KEY, or none")
    serve.add_argument(
        "--adapter",
        nargs="+",
        action="extend",
        default=[],
        metavar="NAME=DIR",
        help="PEFT adapters, which requests choose by NAME",
    )
    serve.add_argument(
        "--adapter-folder", type=Path, metavar="DIR", help="let clients load adapters from here"
    )
    serve.add_argument(
        "--cache-tokens", type=count, metavar="N", help="default: a share of the free memory"
    )
    serve.add_argument(
        "--max-requests",
        type=_number(int, 128, math.inf),
        default=1024,
        metavar="N",
        help="running and waiting, past which it answers 429 (default: 1024)",
    )
    _add_settings(serve, ("ignore_fields",), True)

    resuming = _Parser(add_help=False)
    resuming.add_argument("--resume", action="store_true", help="go on with the run in --out")
    resuming.add_argument("--overwrite", action="store_true", help="replace the run in --out")
    finetune = commands.add_parser(
        "finetune", parents=[data, resuming], help="train a LoRA adapter"
    )
    finetune.set_defaults(run=_finetune, refuse=finetune.error)
    finetune.add_argument(
        "--data-weights",
        nargs="+",
        type=float,
        metavar="X",
        help="how often an epoch has each of --data",
    )
    finetune.add_argument("--out", metavar="DIR", help="for the adapter and the log")
    finetune.add_argument(
        "--eval-data", nargs="+", metavar="FILE", help="held-out data, instead of --holdout"
    )
    finetune.add_argument(
        "--dry-run", action="store_true", help="show the examples and the needs, and train nothing"
    )
    _add_settings(finetune, [each.name for each in fields(Settings)], False)

    judge = commands.add_parser("eval", parents=[data], help="judge a model or an adapter on data")
    judge.set_defaults(run=partial(_run_in, "train._evaluate"))
    judge.add_argument("--generate", action="store_true", help="also compare generated answers")
    judge.add_argument(
        "--max-new-tokens", type=count, default=512, metavar="N", help="default: 512"
    )
    judge.add_argument("--json", type=Path, metavar="FILE", help="write the figures here too")
    judge.add_argument(
        "--differences",
        type=Path,
        metavar="FILE",
        help="for the answers that differ (default: a new differences.jsonl)",
    )
    _add_settings(judge, (*READING, "quantize"), True)

    draft = commands.add_parser("draft", help="train a drafter for a model, and judge it")
    _add_draft_commands(draft, [model, packing], answering, batching, resuming)

    for name, text in _ckpt.COMMANDS.items():
        commands.add_parser(name, help=text)

    doctor = commands.add_parser("doctor", help="show the versions, the hardware and its kernels")
    doctor.set_defaults(run=_doctor, traceback=False)

    bench = commands.add_parser(
        "bench", parents=[common], help="time the kernels beside their peers"
    )
    bench.set_defaults(run=suites.bench)
    bench.add_argument("suite", nargs="?", choices=suites.SUITES, default="moe")
    shapes = list({name: None for suite in suites.SUITES.values() for name in suite.shapes})
    bench.add_argument(
        "--shapes", nargs="+", choices=shapes, metavar="NAME", help=", ".join(shapes)
    )
    bench.add_argument("--tokens", nargs="+", type=count, metavar="N")
    bench.add_argument(
        "--batches",
        nargs="+",
        type=count,
        metavar="N",
        help="for model (default: 1), engine, draft and serve",
    )
    bench.add_argument(
        "--new-tokens", type=_number(int, 2, math.inf), metavar="N", help="for model (default: 256)"
    )
    bench.add_argument(
        "--cases",
        nargs="+",
        metavar="NAME",
        help="; ".join(
            f"for {name}: {', '.join(suite.cases)}"
            for name, suite in suites.SUITES.items()
            if suite.cases
        ),
    )
    bench.add_argument(
        "--tokenizer", metavar="MODEL", help="for serve (default: gpt-oss's, from the Hub)"
    )
    bench.add_argument("--kernels", metavar="NAME", help="force a family, such as sm80 or avx2")
    bench.add_argument(
        "--skew",
        type=_number(float, 0, 8),
        default=0.0,
        metavar="S",
        help="draw expert e in proportion to 1/(e+1)^S (default: 0, uniform)",
    )
    bench.add_argument("--backward", action="store_true", help="time the backward pass too")
    bench.add_argument(
        "--expert-ranks",
        nargs="+",
        type=_number(int, 0, 128),
        metavar="R",
        help="for train; 0 leaves the experts without adapters (default: 0 8)",
    )
    bench.add_argument(
        "--max-memory",
        nargs="+",
        type=_number(float, 0, math.inf),
        metavar="GIB",
        help="for train, the budgets to plan on (default: what is free)",
    )
    bench.add_argument("--no-peers", action="store_true", help="time mxfour alone")
    bench.add_argument("--json", type=Path, metavar="FILE", help="write the results here too")
    return parser


def _add_draft_commands(
    draft: argparse.ArgumentParser,
    target: list[argparse.ArgumentParser],
    answering: argparse.ArgumentParser,
    batching: argparse.ArgumentParser,
    resuming: argparse.ArgumentParser,
) -> None:
    commands = draft.add_subparsers(title="commands", metavar="COMMAND", required=True)
    asking = _Parser(add_help=False, parents=[*target, answering])
    asking.add_argument("--prompts", required=True, metavar="FILE", help="as for generate")
    asking.add_argument(
        "--seed", type=_number(int, 0, 2**63 - 1), default=0, metavar="S", help="default: 0"
    )

    capture = commands.add_parser(
        "capture",
        parents=[asking, batching],
        help="store the model's own replies, or go on doing so",
    )
    capture.set_defaults(run=partial(_run_in, "drafting._capture"))
    capture.add_argument("--out", required=True, metavar="DIR", help="for the store")
    capture.add_argument(
        "--replies", type=_number(int, 1, 1024), default=1, metavar="N", help="to each (default: 1)"
    )
    capture.add_argument(
        "--no-states",
        dest="states",
        action="store_false",
        help="leave the hidden states for training to compute",
    )
    capture.add_argument("--drafter", metavar="D", help="store the states that this one reads")

    train = commands.add_parser(
        "train", parents=[*target, resuming], help="train a new drafter, or LoRA on a given one"
    )
    train.set_defaults(run=partial(_run_in, "drafting._train"))
    train.add_argument("--store", required=True, metavar="DIR", help="from capture")
    train.add_argument("--out", required=True, metavar="DIR", help="for the drafter and the log")
    train.add_argument("--drafter", metavar="D", help="train an adapter for this one")
    _add_settings(train, [each.name for each in fields(DraftSettings)], False, DraftSettings)

    judge = commands.add_parser(
        "eval", parents=[asking], help="acceptance, and the speed it brings"
    )
    judge.set_defaults(run=partial(_run_in, "drafting._evaluate"))
    judge.add_argument("--drafter", required=True, metavar="D", help="ngram, a folder or a Hub id")
    judge.add_argument(
        "--timed",
        type=_number(int, 0, math.inf),
        default=16,
        metavar="N",
        help="how many of the prompts are timed, one at a time (default: 16)",
    )
    judge.add_argument("--json", type=Path, metavar="FILE", help="write the figures here too")


def _add_settings(
    parser: argparse.ArgumentParser, names: Sequence[str], with_defaults: bool, of: Any = Settings
) -> None:
    """Their class checks the values. Without defaults, those that are not given are left out."""
    for each in (each for each in fields(of) if each.name in names):
        kind, text, default = each.metadata["kind"], each.metadata["help"], each.default
        options: dict[str, Any]
        if kind is bool:
            options = {
                "action": argparse.BooleanOptionalAction if default is not False else "store_true"
            }
        elif kind is tuple:
            options = {"nargs": "+", "metavar": "NAME"}
            default = " ".join(default)  # type: ignore[arg-type]
        else:
            metavar = {int: "N", float: "X", str: "NAME", dict: "JSON"}[kind]
            options = {"type": str if kind is dict else kind, "metavar": metavar}
        text += f" (default: {default})" if kind is not bool and default not in (None, "") else ""
        given = each.default if with_defaults else argparse.SUPPRESS
        parser.add_argument(flag(each.name), default=given, help=text, **options)


def _number(kind: Callable[[str], float], low: float, high: float) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not low <= (value := kind(text)) <= high:
            bounds = f"at least {low}" if high == math.inf else f"from {low} to {high}"
            raise argparse.ArgumentTypeError(f"must be {bounds}, got {text}")
        return value

    return number


@contextmanager
def _importing() -> Iterator[None]:
    """Without the collector, which would spend a second on PyTorch's and transformers' objects."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.unfreeze()  # into the oldest generation, unscanned
        gc.enable()


def _run_in(module: str, arguments: argparse.Namespace) -> None:
    with _importing():
        run = import_module(f"mxfour.{module}").run
    from mxfour.kernels import use_kernels

    _quieten()
    with use_kernels(name) if (name := getattr(arguments, "kernels", None)) else nullcontext():
        run(arguments)


def _serve(arguments: argparse.Namespace) -> None:
    for name in ("fastapi", "llguidance", "prometheus_client", "uvicorn"):
        if find_spec(name) is None:
            raise RuntimeError(f"serving needs {name}: pip install 'mxfour[serve]'")
    _run_in("serve._command", arguments)


def _finetune(arguments: argparse.Namespace) -> None:
    if arguments.out is None and not arguments.dry_run:
        arguments.refuse("--out is required, except with --dry-run")
    settings = {
        each.name: getattr(arguments, each.name)
        for each in fields(Settings)
        if each.name in arguments
    }
    Settings(**settings)
    with _importing():
        from mxfour.train._finetune import finetune

    _quieten()
    result = finetune(
        arguments.model,
        arguments.data,
        arguments.out,
        data_weights=arguments.data_weights,
        eval_data=arguments.eval_data,
        adapter=arguments.adapter,
        any_base=arguments.any_base,
        device=arguments.device,
        experts_device=arguments.experts_device,
        resume=arguments.resume,
        overwrite=arguments.overwrite,
        revision=arguments.revision,
        dry_run=arguments.dry_run,
        **settings,
    )
    if (
        not result.finished and not arguments.dry_run
    ):  # by a signal that this process was started to ignore
        raise KeyboardInterrupt


def _doctor(_arguments: argparse.Namespace) -> None:
    from mxfour.cli._doctor import doctor

    doctor()


def _quieten() -> None:
    from transformers.utils import logging

    if not sys.stderr.isatty():
        logging.disable_progress_bar()
