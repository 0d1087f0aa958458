"""What a loaded model keeps of its folder, beside its weights and settings."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mxfour._native import native, refusals

BASE_ENTRY = "mxfour.base"  # in an adapter's metadata, as in convert/identity.h


@dataclass(frozen=True)
class Origin:
    identity: str = ""  # of its values, in any file format; empty if it has no folder
    end_tokens: Sequence[int] = ()  # its tokenizer's
    # An adapter may name one of these as its own end token.
    added_tokens: Mapping[str, int] = field(default_factory=dict)

    def check(self, adapter: Path) -> None:
        with refusals():
            native.check_base(str(adapter), self.identity)


def identity_of(folder: Path) -> str:
    with refusals():
        return str(native.identity(str(folder)))


def origin_of(model: Any) -> Origin:
    return getattr(model, "mxfour_origin", None) or Origin()
