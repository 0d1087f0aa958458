"""From what the user names to a local folder."""

import os
import re
from pathlib import Path

from huggingface_hub import snapshot_download, try_to_load_from_cache
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError, RevisionNotFoundError

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_SETTINGS = ["*.json", "*.jinja", "*.txt", "*.model", "README.md", "LICENSE*", "USAGE_POLICY*"]
_SETTINGS += ["encoding/encoding_dsv4.py"]  # which is read as text
_OTHER_FOLDERS = ["*/*/*", "original/*", "metal/*", "onnx/*", "*/*.json", "*/*.safetensors"]
_WEIGHTS = ["model*.safetensors", "adapter_model.safetensors"]


def locate(
    source: str | os.PathLike[str], weights: bool = True, revision: str | None = None
) -> Path:
    """The folder itself, or a Hub model's safetensors and settings, downloaded."""
    path = Path(source).expanduser()
    if revision is not None and path.exists():
        raise ValueError(f"{source} is on this machine, and a revision is for a model on the Hub")
    if path.is_dir():
        return path
    if path.exists():
        raise NotADirectoryError(f"{source} is a file; name the folder that holds the model")
    if path.suffix == ".gguf" or not _HUB_ID.fullmatch(str(source)):
        raise FileNotFoundError(
            f"{source} does not exist, and is not a Hub id such as openai/gpt-oss-20b"
        )
    name, files = str(source), _SETTINGS + _WEIGHTS if weights else _SETTINGS
    try:
        return Path(
            snapshot_download(
                name, revision=revision, allow_patterns=files, ignore_patterns=_OTHER_FOLDERS
            )
        )
    except Exception as error:  # the Hub's client passes on whatever its HTTP library raises
        if cached := _cached(name, revision, weights):
            return cached
        raise FileNotFoundError(
            f"{source} is not a folder, and {_advice(error, revision)}"
        ) from error


def _cached(name: str, revision: str | None, weights: bool) -> Path | None:
    """transformers fetches fewer files than we ask for, so the client takes its copy for a part."""
    for entrance in ("config.json", "adapter_config.json"):
        if isinstance(found := try_to_load_from_cache(name, entrance, revision=revision), str):
            folder = Path(found).parent
            return folder if not weights or any(folder.glob("*.safetensors")) else None
    return None


def _advice(error: BaseException, revision: str | None) -> str:
    for cause in (error, error.__cause__):
        if isinstance(cause, GatedRepoError):
            return "on the Hub it is gated: ask for access on its page, then run `hf auth login`"
        if isinstance(cause, RevisionNotFoundError):
            return f"on the Hub it has no revision {revision}; name a branch, a tag or a commit"
        if isinstance(cause, RepositoryNotFoundError):
            return "the Hub has no such model: check the name or, if private, run `hf auth login`"
    return "the Hub did not supply it: " + str(error).partition("\n")[0]
