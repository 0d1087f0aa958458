"""Hands a command over to the native program `mxfour-ckpt`."""

import os
import shutil
import subprocess
import sysconfig
from collections.abc import Sequence
from pathlib import Path

COMMANDS = {
    "convert": "write a gpt-oss checkpoint as a GGUF",
    "inspect": "list and check a checkpoint's tensors",
    "diff": "compare two checkpoints' values",
}


def find_program() -> str:
    folders = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")])
    if program := shutil.which("mxfour-ckpt", path=folders):
        return program
    raise FileNotFoundError(
        "mxfour-ckpt was not built; install nlohmann-json (on Debian, nlohmann-json3-dev) "
        "and then mxfour again"
    )


def run(words: Sequence[str]) -> int:
    """`words` begins with one of `COMMANDS`. A source that follows `convert` may be a Hub id."""
    program, words = find_program(), list(words)
    source = words[1] if words[0] == "convert" and len(words) > 1 else "-"
    if not source.startswith("-") and not Path(source).exists():
        from mxfour._hub import locate

        words[1:2] = ["--outfile", ".", str(locate(source))]  # not into the cache; a later one wins
    status = subprocess.run([program, *words], check=False).returncode
    return status if status >= 0 else 128 - status
