"""From text to tokens, in such a way that users' text stays text."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

_BREAK = "\ufdd0"  # a noncharacter, which Unicode sets aside for a program's own use
_RESERVED = re.compile("[\ufdd0\ufdd1]")
_WINDOW, _MARGIN = 2**16, 2**10  # characters; the tokenizer takes some 250 bytes for each


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Prefers the longer of two that begin alike."""
    return re.compile("|".join(map(re.escape, sorted(texts, reverse=True))) or "(?!)")


def quote(value: Any, marks: re.Pattern[str]) -> Any:
    """Keeps `marks` that are spelled out in any nesting of lists, dictionaries and text from
    becoming their tokens. It puts a break inside each, which passes through any template."""
    if isinstance(value, dict):
        return {quote(name, marks): quote(item, marks) for name, item in value.items()}
    if isinstance(value, list):
        return [quote(item, marks) for item in value]
    if not isinstance(value, str):
        return value
    if found := _RESERVED.search(value):
        raise ValueError(f"the text holds U+{ord(found[0]):X}, which is not a character")
    return marks.sub(lambda mark: mark[0][:1] + _BREAK + mark[0][1:], value)


class Tokens:
    """Adds no token of its own, and takes the text on either side of a break separately."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        # SentencePiece begins a text with a space, so what goes on from other text needs a lead.
        self._lead = "\n" if tokenizer.tokenize("a")[:1] not in (["a"], []) else ""

    def encode(self, text: str) -> list[int]:
        return [token for part in self.parts(text) for token in part]

    def parts(self, text: str, goes_on: bool = False) -> Iterator[list[int]]:
        """A long text's tokens come a window at a time, cut between words where it has any."""
        for piece in text.split(_BREAK):
            at = 0
            while at < len(piece):
                lead = self._lead if goes_on else ""
                found = self.tokenizer(
                    lead + piece[at : at + _WINDOW],
                    add_special_tokens=False,
                    return_offsets_mapping=True,
                    verbose=False,
                )
                ends = [end - len(lead) for _, end in found.offset_mapping]
                first = sum(end <= 0 for end in ends[:4]) if lead else 0
                cut = len(ends) if at + _WINDOW >= len(piece) else _cut(ends, found.word_ids())
                yield found.input_ids[first:cut]
                at, goes_on = at + (_WINDOW if cut == len(ends) else ends[cut - 1]), True

    def answer(self, prompt: str, text: str) -> tuple[list[int], list[int], bool]:
        """The prompt's tokens, those in which a model would write `text` after them, and whether
        the two texts as one have the same."""
        before, joint = self.encode(prompt), self.encode(prompt + text)
        if joint[: len(before)] == before:
            return before, joint[len(before) :], True
        return before, [token for part in self.parts(text, goes_on=True) for token in part], False


def _cut(ends: list[int], words: list[int | None]) -> int:
    """How many of a window's tokens the text beyond it cannot change."""
    places = [
        i for i in range(len(ends) - 1, 0, -1) if 0 < ends[i - 1] < min(ends[i], _WINDOW - _MARGIN)
    ]
    return next((i for i in places if words[i] != words[i - 1]), places[0] if places else len(ends))
