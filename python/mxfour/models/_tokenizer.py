"""A model's tokenizer, and a way through its chat template on which users' text stays text."""

import re
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from mxfour.models._folder import blaming, readable
from mxfour.models._load import read_config

_BREAK = "\ufdd0"  # a noncharacter, which Unicode sets aside for a program's own use


def load_tokenizer(folder: Path) -> Any:
    with readable(folder, "config.json") as clean:
        # Given no vocabulary, transformers makes up an empty one.
        if not any(
            (clean / name).is_file() for name in ("tokenizer.json", "tokenizer.model", "vocab.json")
        ):
            raise FileNotFoundError(f"{folder} has no tokenizer.json")
        config = read_config(clean)
        with blaming("tokenizer.json or tokenizer_config.json"):
            tokenizer = AutoTokenizer.from_pretrained(clean, config=config, trust_remote_code=False)
            tokenizer("Some settings are not looked at before the first use.")
    return tokenizer


class Quoting:
    """Keeps a special token that is spelled out in a message from opening a turn of its own.

    `quote` puts a break inside it, which passes through any template. `encode` takes the text on
    either side of a break separately.
    """

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        names = [
            token.content for token in tokenizer.added_tokens_decoder.values() if token.special
        ]
        self.specials = re.compile("|".join(map(re.escape, sorted(names, reverse=True))) or "(?!)")

    def quote(self, value: Any) -> Any:
        """Any nesting of lists, dictionaries and text."""
        if isinstance(value, dict):
            return {self.quote(name): self.quote(item) for name, item in value.items()}
        if isinstance(value, list):
            return [self.quote(item) for item in value]
        if not isinstance(value, str):
            return value
        if _BREAK in value:
            raise ValueError("the text holds U+FDD0, which is not a character")
        return self.specials.sub(lambda found: found[0][:1] + _BREAK + found[0][1:], value)

    def encode(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        """The ids, with none added, and each one's range of characters."""
        ids: list[int] = []
        ranges: list[tuple[int, int]] = []
        at = 0
        for piece in text.split(_BREAK):
            found = self.tokenizer(
                piece, add_special_tokens=False, return_offsets_mapping=True, verbose=False
            )
            ids += found.input_ids
            ranges += [(at + start, at + end) for start, end in found.offset_mapping]
            at += len(piece) + 1
        return ids, ranges
