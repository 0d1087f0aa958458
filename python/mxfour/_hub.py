"""From what the user names to a local folder."""

import os
import re
from pathlib import Path

from huggingface_hub import snapshot_download

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_HUB_FILES = [
    "*.json",
    "*.jinja",
    "*.txt",
    "*.model",
    "model*.safetensors",
    "adapter_model.safetensors",
]


def locate(source: str | os.PathLike[str]) -> Path:
    """The folder itself, or a Hub model's safetensors and settings, downloaded."""
    path = Path(source).expanduser()
    if path.is_dir():
        return path
    if path.exists():
        raise NotADirectoryError(f"{source} is a file; name the folder that holds the model")
    if not _HUB_ID.fullmatch(str(source)):
        raise FileNotFoundError(
            f"{source} is neither a folder nor a Hub id such as openai/gpt-oss-20b"
        )
    try:
        return Path(
            snapshot_download(str(source), allow_patterns=_HUB_FILES, ignore_patterns="*/*")
        )
    except Exception as error:  # the Hub's client passes on whatever its HTTP library raises
        reason = str(error).partition("\n")[0]
        raise FileNotFoundError(
            f"{source} is not a folder, and the Hub did not supply it: {reason}"
        ) from error
