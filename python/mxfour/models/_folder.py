"""A model's folder, in a state that transformers can read."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from mxfour.models._checkpoint import Checkpoint

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
LORA_CONFIG = "drafter_lora.json"  # of an adapter for a drafter
MAX_TEXT_BYTES = 256 * 2**20

_WHOLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_SETTINGS, _TEMPLATE = "tokenizer_config.json", "chat_template.jinja"
_TOKENIZER_FILES = (
    "tokenizer.json",
    _SETTINGS,
    "special_tokens_map.json",
    _TEMPLATE,
    "additional_chat_templates",
)
_CONFIGS = ("config.json", "generation_config.json", ADAPTER_CONFIG, LORA_CONFIG)
_TEXT_FILES = (*_CONFIGS, _INDEX, *_TOKENIZER_FILES)


@contextmanager
def readable(folder: Path, needs: str, adapter: Path | None = None) -> Iterator[Path]:
    """`folder`, or a stand-in for it that transformers reads rightly.

    Settings with a byte-order mark are mended, and malformed ones are an error, as transformers
    would skip some in silence. Shards get an index. A model's stand-in hides an adapter that lies
    with it, and has the tokenizer's files of `adapter` in place of its own.
    """
    if not (folder / needs).is_file():
        raise FileNotFoundError(f"{folder} has no {needs}")
    own = {path.name: path.absolute() for path in folder.iterdir()}
    files = {name: path for name, path in own.items() if name != ADAPTER_CONFIG or name == needs}
    if adapter is not None:
        files |= {n: (adapter / n).absolute() for n in _TOKENIZER_FILES if (adapter / n).exists()}
    written = {n: text for n in _TEXT_FILES if n in files and (text := _mend(files[n])) is not None}
    if files.keys().isdisjoint((_WHOLE, _INDEX)) and any(folder.glob("model*.safetensors")):
        places = {name: path.name for name, path in Checkpoint(folder).files.items()}
        written[_INDEX] = json.dumps({"metadata": {}, "weight_map": places}).encode()
    if adapter is not None and _SETTINGS in own and (adapter / _SETTINGS).is_file():
        base, given = (
            json.loads(_mend(path) or path.read_bytes())
            for path in (own[_SETTINGS], files[_SETTINGS])
        )
        if "chat_template" in given and not (adapter / _TEMPLATE).is_file():
            files.pop(_TEMPLATE, None)
        written[_SETTINGS] = json.dumps(base | given).encode()
    if files == own and not written:
        yield folder
        return
    with tempfile.TemporaryDirectory() as stand_in:
        for name in files.keys() - written.keys():
            Path(stand_in, name).symlink_to(files[name])
        for name, text in written.items():
            Path(stand_in, name).write_bytes(text)
        yield Path(stand_in)


def tokenizer_files(folder: Path) -> list[str]:
    """Those that it has, by their paths within it."""
    paths = (
        path for name in _TOKENIZER_FILES for path in (folder / name, *(folder / name).glob("*"))
    )
    return [str(path.relative_to(folder)) for path in paths if path.is_file()]


@contextmanager
def blaming(files: str) -> Iterator[None]:
    """Names the files behind an error: a bad value can make their readers fail in any way."""
    try:
        yield
    except (OSError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        reason = " ".join(str(error).split())
        raise ValueError(f"{files} cannot be used: {reason} ({type(error).__name__})") from error


def _mend(path: Path) -> bytes | None:
    """The file as plain UTF-8, or None if it is that already, or absent."""
    if not path.is_file():
        return None
    if path.stat().st_size > MAX_TEXT_BYTES:
        raise ValueError(f"{path} is larger than the limit of {MAX_TEXT_BYTES >> 20} MiB")
    raw = path.read_bytes()
    try:
        text = raw.decode(json.detect_encoding(raw))
        if path.suffix == ".json" and not isinstance(json.loads(text), dict):
            raise ValueError("expected a JSON object")
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} cannot be read: {error}") from error
    return None if (clean := text.encode()) == raw else clean
