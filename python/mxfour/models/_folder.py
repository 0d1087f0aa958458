"""A model's folder, in a state that transformers can read."""

import codecs
import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
MAX_TEXT_BYTES = 256 * 2**20

_TEXT_FILES = (
    "config.json",
    "generation_config.json",
    "model.safetensors.index.json",
    ADAPTER_CONFIG,
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
)


@contextmanager
def readable(folder: Path, needs: str, hides: str = "") -> Iterator[Path]:
    """`folder`, or a stand-in for it if an editor has saved some settings with a byte-order mark.

    Malformed settings are an error here, because transformers would skip some of them in silence.
    The file `hides` is left out.
    """
    if not (folder / needs).is_file():
        raise FileNotFoundError(f"{folder} has no {needs}")
    mended = {
        name: text
        for name in _TEXT_FILES
        if name != hides and (text := _mend(folder / name)) is not None
    }
    if not mended and not (folder / hides).is_file():
        yield folder
        return
    with tempfile.TemporaryDirectory() as stand_in:
        for path in folder.iterdir():
            if path.name in mended:
                Path(stand_in, path.name).write_bytes(mended[path.name])
            elif path.name != hides:
                Path(stand_in, path.name).symlink_to(path.absolute())
        yield Path(stand_in)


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
        text = raw.decode(
            "utf-16" if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
        )
        if path.suffix == ".json" and not isinstance(json.loads(text), dict):
            raise ValueError("expected a JSON object")
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} cannot be read: {error}") from error
    return None if (clean := text.encode()) == raw else clean
