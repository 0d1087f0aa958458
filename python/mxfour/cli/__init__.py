"""The `mxfour` command. PyTorch is imported only once the arguments are known to be good."""

import argparse
import sys
from collections.abc import Sequence

from mxfour import _ckpt
from mxfour._terminal import printable
from mxfour.cli._arguments import make_parser


def main(argv: Sequence[str] | None = None) -> int:
    words = sys.argv[1:] if argv is None else list(argv)
    is_native = bool(words) and words[0] in _ckpt.COMMANDS
    arguments = (
        argparse.Namespace(traceback=False) if is_native else make_parser().parse_args(words)
    )
    try:
        if is_native:
            return _ckpt.run(words)
        arguments.run(arguments)
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return 130
    except (FloatingPointError, MemoryError, OSError, RuntimeError, ValueError) as error:
        if arguments.traceback:
            raise
        print(f"mxfour: {printable(_in_one_line(error))}", file=sys.stderr)
        return 1
    return 0


def _in_one_line(error: Exception) -> str:
    text = " ".join(str(error).splitlines())
    if type(error).__name__ == "OutOfMemoryError":  # PyTorch's, whose advice is about its allocator
        return "the GPU is out of memory; free some, or try --experts-device cpu or fewer tokens"
    if (isinstance(error, MemoryError) and not text) or "DefaultCPUAllocator" in text:
        return "the host is out of memory; free some, or use fewer tokens"
    return text
