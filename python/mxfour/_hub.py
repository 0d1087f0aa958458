"""From what the user names to a local folder."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from huggingface_hub import snapshot_download

from mxfour._ckpt import as_folder

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_SETTINGS = ["*.json", "*.jinja", "*.txt", "*.model", "README.md"]
_WEIGHTS = ["model*.safetensors", "adapter_model.safetensors"]


@contextmanager
def opened(model: str | os.PathLike[str]) -> Iterator[Path]:
    """As `locate`, but a GGUF will do too."""
    path = Path(model).expanduser()
    is_gguf = path.suffix == ".gguf" and not path.is_dir()
    with as_folder(path) if is_gguf else nullcontext(locate(model)) as folder:
        yield folder


def locate(source: str | os.PathLike[str], weights: bool = True) -> Path:
    """The folder itself, or a Hub model's safetensors and settings, downloaded."""
    path = Path(source).expanduser()
    if path.is_dir():
        return path
    if path.exists():
        raise NotADirectoryError(f"{source} is a file; name the folder that holds the model")
    if path.suffix == ".gguf" or not _HUB_ID.fullmatch(str(source)):
        raise FileNotFoundError(
            f"{source} does not exist, and is not a Hub id such as openai/gpt-oss-20b"
        )
    try:
        files = _SETTINGS + _WEIGHTS if weights else _SETTINGS
        return Path(snapshot_download(str(source), allow_patterns=files, ignore_patterns="*/*"))
    except Exception as error:  # the Hub's client passes on whatever its HTTP library raises
        reason = str(error).partition("\n")[0]
        raise FileNotFoundError(
            f"{source} is not a folder, and the Hub did not supply it: {reason}"
        ) from error
