"""Hands a command over to the native program `mxfour-ckpt`."""

import json
import os
import shutil
import subprocess
import sysconfig
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

COMMANDS = {
    "convert": "write a model or an adapter in another form",
    "merge": "fold an adapter into a model",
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
    """`words` begins with one of `COMMANDS`."""
    program = find_program()
    if words[0] in ("convert", "merge") and not {"-h", "--help"} & set(words):
        words = _with_local_folders(words)
    status = subprocess.run([program, *words], check=False).returncode
    return status if status >= 0 else 128 - status


@contextmanager
def as_folder(gguf: Path) -> Iterator[Path]:
    """A GGUF model as a temporary Hugging Face folder."""
    with tempfile.TemporaryDirectory(prefix="mxfour-") as scratch:
        folder = Path(scratch, "model")
        words = [find_program(), "convert", str(gguf.absolute()), "--outfile", str(folder)]
        done = subprocess.run(words, capture_output=True, text=True, errors="replace", check=False)
        lines = [line.partition(": ")[2] for line in done.stderr.splitlines()]
        if done.returncode != 0:
            raise ValueError(lines[-1] if lines else f"{gguf} could not be read")
        for line in lines:
            warnings.warn(f"{gguf}: {line.partition('; --')[0]}", stacklevel=2)
        yield folder


def _with_local_folders(given: Sequence[str]) -> list[str]:
    """Downloads the Hub ids that directly follow the command, --base or --tokenizer."""
    command, *rest = (word for word in given if word != "--remote")
    paths = []
    while rest and not rest[0].startswith("-"):
        paths.append(rest.pop(0))
    weights = "--vocab-only" not in rest
    words = [_local(path, weights=weights) for path in paths]
    if command == "convert" and words != paths:
        words += ["--outfile", "."]  # not into the cache; a later one wins
    has_base = False
    while rest:
        word = rest.pop(0)
        flag, equals, value = word.replace("--base-model-id", "--base").partition("=")
        if flag in ("--base", "--tokenizer") and (equals or rest):
            words += [flag, _local(value if equals else rest.pop(0), weights=False)]
            has_base |= flag == "--base"
        else:
            words.append(word)
    if command == "convert" and paths and not has_base and (base := _base_of(Path(words[0]))):
        words += ["--base", _local(base, weights=False)]
    return [command, *words]


def _local(source: str, weights: bool) -> str:
    if Path(source).exists():
        return source
    from mxfour._hub import locate

    return str(locate(source, weights=weights))


def _base_of(adapter: Path) -> str | None:
    """Whatever is wrong with an adapter's settings is left for the program to say."""
    if not (adapter / "config.json").exists():
        with suppress(OSError, ValueError, RecursionError, AttributeError):
            with (adapter / "adapter_config.json").open("rb") as file:
                base = json.loads(file.read(2**24)).get("base_model_name_or_path")
            return base if isinstance(base, str) else None
    return None
