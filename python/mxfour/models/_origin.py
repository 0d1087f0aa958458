"""What a loaded model keeps of its folder, beside its weights and settings."""

import json
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mxfour._native import native, refusals
from mxfour.models._folder import ADAPTER_WEIGHTS

BASE_ENTRY = "mxfour.base"  # in an adapter's metadata, as in convert/identity.h


@dataclass(frozen=True)
class Origin:
    identity: str = ""  # of its values, in any file format; empty if it has no folder
    end_tokens: Sequence[int] = ()  # its tokenizer's
    # An adapter may name one of these as its own end token.
    added_tokens: Mapping[str, int] = field(default_factory=dict)
    revision: str | None = None  # on the Hub
    adapter: Path | None = None  # that was loaded, and may have a chat template of its own
    tokenizer: list[Any] = field(default_factory=list, init=False)  # once it has been asked for

    def check(self, adapter: Path) -> None:
        with refusals():
            native.check_base(str(adapter), self.identity)


def identity_of(folder: Path) -> str:
    with refusals():
        return str(native.identity(str(folder)))


def is_marked(adapter: Path) -> bool:
    with refusals():
        return bool(native.base_identity(str(adapter)))


def mark(adapter: Path, identity: str) -> None:
    """PEFT takes no metadata, and safetensors would write several entries in a random order."""
    path = adapter / ADAPTER_WEIGHTS
    with path.open("rb") as bare:
        path.unlink()
        header = json.loads(bare.read(int.from_bytes(bare.read(8), "little")))
        header["__metadata__"][BASE_ENTRY] = identity
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        with path.open("wb") as marked:
            marked.write(len(text).to_bytes(8, "little") + text)
            shutil.copyfileobj(bare, marked)


def origin_of(model: Any) -> Origin:
    return getattr(model, "mxfour_origin", None) or Origin()
