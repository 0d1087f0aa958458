"""A folder of a target's replies. Each part is whole or absent, and none is ever changed."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from itertools import accumulate, chain, count, pairwise, takewhile
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from mxfour.models._folder import blaming
from mxfour.train._folder import OutFolder

FORMAT_VERSION = 1
HEADER = "store.json"

_STATES = ("taps", "hidden")


@dataclass(frozen=True)
class Header:
    model: str  # the identity of its values, and of its adapter's
    prompts: str  # a digest, with all that shapes their tokens
    texts: int  # when it is complete
    taps: list[int] | None  # the layers whose inputs it holds, if it holds states
    temperature: float
    top_k: int
    top_p: float
    max_new_tokens: int
    seed: int


@dataclass(frozen=True)
class Text:
    tokens: Sequence[int]
    prompt: int  # which of them it answers
    prompt_length: int
    seed: int


def _part(folder: Path, number: int) -> Path:
    return folder / f"part-{number:06}.safetensors"


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "pt") as file:
            yield file
    except (SafetensorError, ValueError) as error:
        raise ValueError(f"{path} is damaged: {error}") from error


class Store:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        if not (folder / HEADER).is_file():
            raise FileNotFoundError(f"{folder} has no {HEADER}; `mxfour draft capture` writes one")
        with blaming(str(folder / HEADER)):
            settings = json.loads((folder / HEADER).read_bytes())
            version = settings.pop("format_version")
            if version == FORMAT_VERSION:
                self.header = Header(**settings)
        if version != FORMAT_VERSION:
            raise ValueError(
                f"{folder} has format version {version}, and this mxfour reads {FORMAT_VERSION}"
            )
        self.parts = [*takewhile(Path.exists, (_part(folder, number) for number in count()))]
        if len(self.parts) < len([*folder.glob("part-*.safetensors")]):
            raise ValueError(f"{_part(folder, len(self.parts))} is missing")
        self.texts: list[Text] = []
        self._places: list[tuple[Path, slice]] = []
        for path in self.parts:
            self._read(path)

    def _read(self, path: Path) -> None:
        with _opened(path) as file:
            tokens = file.get_tensor("tokens").tolist()
            lengths, *rest = (
                file.get_tensor(name).tolist()
                for name in ("lengths", "prompts", "prompt_lengths", "seeds")
            )
            states = (file.get_slice(name).get_shape()[0] for name in _STATES if self.header.taps)
            if {len(tokens), *states} != {sum(lengths)} or min(tokens, default=0) < 0:
                raise ValueError("its tokens, their lengths and their states do not agree")
            for ends, *own in zip(pairwise(accumulate(lengths, initial=0)), *rest, strict=True):
                self.texts.append(text := Text(tokens[slice(*ends)], *own))
                self._places.append((path, slice(*ends)))
                if not 0 < text.prompt_length <= len(text.tokens):
                    raise ValueError("a prompt is empty, or longer than its text")

    def states(self, texts: Sequence[int]) -> tuple[Tensor, Tensor]:
        """Of these texts, end to end: the taps side by side, and the state after the last norm."""
        found = []
        for path, rows in map(self._places.__getitem__, texts):
            with _opened(path) as file:
                found.append([file.get_slice(name)[rows].bfloat16() for name in _STATES])
        taps, hidden = map(torch.cat, zip(*found, strict=True))
        return taps, hidden

    def digest(self) -> str:
        found = hashlib.sha256(repr(self.header).encode())
        for text in self.texts:
            found.update(repr(text).encode())
        return found.hexdigest()


class Writer(OutFolder):
    """Goes on after the texts that the folder has."""

    def begin(self, header: Header) -> int:
        """Returns how many those are."""
        if not (self.path / HEADER).exists():
            if self.has_files():
                raise FileExistsError(f"{self.path} is in use, and is not a store")
            settings = {"format_version": FORMAT_VERSION, **asdict(header)}
            self.replace(HEADER, json.dumps(settings, indent=1).encode())
        store = Store(self.path)
        if changed := [n for n, value in vars(header).items() if vars(store.header)[n] != value]:
            raise ValueError(
                f"cannot go on in {self.path}, which was begun with other {', '.join(changed)}; "
                "give a new folder"
            )
        self._parts = len(store.parts)
        return len(store.texts)

    def add(self, texts: Sequence[Text], states: Sequence[Tensor] = ()) -> None:
        def integers(values: Any, dtype: torch.dtype = torch.int32) -> Tensor:
            return torch.tensor([*values], dtype=dtype, device="cpu")

        tensors = {
            "tokens": integers(chain(*(text.tokens for text in texts))),
            "lengths": integers(len(text.tokens) for text in texts),
            "prompts": integers(text.prompt for text in texts),
            "prompt_lengths": integers(text.prompt_length for text in texts),
            "seeds": integers((text.seed for text in texts), torch.int64),
            **dict(zip(_STATES, states, strict=False)),
        }
        name = _part(self.path, self._parts).name
        with self.staging(name) as scratch:
            save_file(tensors, scratch / name)
        self._parts += 1
