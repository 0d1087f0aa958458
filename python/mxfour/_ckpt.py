"""Hands a command over to the native program `mxfour-ckpt`."""

import json
import os
import re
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
_ONLY_PRINTING = {"-h", "--help", "--print-supported-models"}


def find_program() -> str:
    folders = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")])
    if program := shutil.which("mxfour-ckpt", path=folders):
        return program
    raise FileNotFoundError(
        "mxfour-ckpt is neither beside this Python nor on the PATH; install mxfour again"
    )


def run(words: Sequence[str]) -> int:
    """`words` begins with one of `COMMANDS`."""
    program = find_program()
    if words[0] in ("convert", "merge") and _ONLY_PRINTING.isdisjoint(words):
        asked = [program, "--parse", *(_renamed(word) for word in words if word != "--remote")]
        parsed = subprocess.run(asked, stdout=subprocess.PIPE, check=False)
        if parsed.returncode != 0:
            return parsed.returncode
        words = _with_local_folders(words[0], os.fsdecode(parsed.stdout).split("\0")[:-1])
    status = subprocess.run([program, *words], check=False, env=_tied_to_us()).returncode
    return status if status >= 0 else 128 - status


@contextmanager
def opened(
    model: str | os.PathLike[str], revision: str | None = None, weights: bool = True
) -> Iterator[Path]:
    """As `locate`, but a GGUF will do too."""
    path = Path(model).expanduser()
    if path.suffix == ".gguf" and not path.is_dir() and revision is None:
        with _as_folder(path, weights) as folder:
            yield folder
    else:
        yield _located(model, weights, revision)


def _located(source: str | os.PathLike[str], weights: bool, revision: str | None) -> Path:
    from mxfour._hub import locate  # the Hub's client is slow to import

    return locate(source, weights, revision)


@contextmanager
def _as_folder(gguf: Path, weights: bool) -> Iterator[Path]:
    """A GGUF model as a temporary Hugging Face folder."""
    with _scratch() as scratch:
        folder = Path(scratch, "model")
        words = [find_program(), "convert", str(gguf.absolute()), "--outfile", str(folder)]
        words += [] if weights else ["--vocab-only"]
        done = subprocess.run(
            words, capture_output=True, text=True, errors="replace", check=False, env=_tied_to_us()
        )
        lines = [line.partition(": ")[2] for line in done.stderr.splitlines()]
        if done.returncode != 0:
            raise ValueError(lines[-1] if lines else f"{gguf} could not be read")
        for line in lines:
            warnings.warn(f"{gguf}: {line.partition('; --')[0]}", stacklevel=2)
        yield folder


def _tied_to_us() -> dict[str, str]:
    """Has the program end with this process, even on SIGKILL."""
    return os.environ | {"MXFOUR_PARENT": str(os.getpid())}


@contextmanager
def _scratch() -> Iterator[str]:
    """A temporary folder that no signal leaves behind: a shell removes it when its input closes."""
    with tempfile.TemporaryDirectory(prefix="mxfour-") as folder:
        words = ["sh", "-c", 'read -r _; rm -rf "$0"', folder]
        with subprocess.Popen(words, stdin=subprocess.PIPE, start_new_session=True) as janitor:
            try:
                yield folder
            finally:
                janitor.kill()


def _renamed(word: str) -> str:
    """llama.cpp's script has a flag of its own for a base on the Hub."""
    return re.sub(r"^--base-model-id(?==|$)", "--base", word)


def _with_local_folders(command: str, parsed: list[str]) -> list[str]:
    """Downloads the Hub ids among the words that `mxfour-ckpt --parse` gave."""
    end = parsed.index("--")
    flags, given = dict(word.partition("=")[::2] for word in parsed[:end]), parsed[end + 1 :]
    revision = flags.pop("--revision", None)  # of the first path
    weights = "--vocab-only" not in flags
    paths = [_local(given[0], weights, revision), *(_local(path, weights) for path in given[1:])]
    if command == "merge" and len(paths) == 1 and (named := _base_of(Path(paths[0]))):
        paths.insert(0, _local(named[0], weights, named[1]))
    if command == "convert":
        if paths != given and "--for" not in flags:
            flags.setdefault("--outfile", ".")  # not into the cache
        if "--base" not in flags and (named := _base_of(Path(paths[0]))):
            flags["--base"] = _local(named[0], False, named[1])
    for flag in flags.keys() & {"--base", "--tokenizer"}:
        flags[flag] = _local(flags[flag], weights=False)
    words = (f"{flag}={value}" if value else flag for flag, value in flags.items())
    return [command, *words, "--", *paths]


def _local(source: str, weights: bool, revision: str | None = None) -> str:
    if Path(source).exists() and revision is None:
        return source
    return str(_located(source, weights, revision))


def _base_of(adapter: Path) -> tuple[str, str | None] | None:
    """With its revision. What is wrong with an adapter's settings is for the program to say."""
    if not (adapter / "config.json").exists():
        with suppress(OSError, ValueError, RecursionError, AttributeError):
            with (adapter / "adapter_config.json").open("rb") as file:
                settings = json.loads(file.read(2**24))
            base, revision = settings.get("base_model_name_or_path"), settings.get("revision")
            if isinstance(base, str) and isinstance(revision, str | None):
                return base, revision
    return None
