"""Finds out what a template shows, by rendering values with a mark in each."""

import re
from typing import Any

from mxfour.data._messages import Message

_MARK = re.compile(r"qzjx(\d+)xjzq")  # letters, which no filter escapes

# These tie a result to its call, and a template may show that by their order alone.
_LINKS = {"assistant": ("role", "weight"), "tool": ("role", "tool_call_id", "name")}


class Marks:
    """Each mark is a number, under which its owner is kept."""

    def __init__(self) -> None:
        self.owners: list[Any] = []

    def new(self, owner: Any) -> str:
        self.owners.append(owner)
        return f"qzjx{len(self.owners) - 1}xjzq"

    def absent_from(self, text: str) -> list[Any]:
        shown = set(map(int, _MARK.findall(text)))
        return [owner for number, owner in enumerate(self.owners) if number not in shown]

    def in_message(self, message: Message, index: int) -> Message:
        """The owners are `index` and the field's name."""
        links, marked = _LINKS.get(message["role"], ("role",)), dict(message)
        for name, value in message.items():
            if name == "tool_calls":
                marked[name] = [
                    call
                    | {
                        "function": {
                            own: self._in(each, (index, f"call's {own}"))
                            for own, each in call["function"].items()
                        }
                    }
                    for call in value
                ]
            elif name not in links:
                marked[name] = self._in(value, (index, name))
        return marked

    def _in(self, value: Any, owner: Any) -> Any:
        if isinstance(value, str):  # within its spaces, which a template may trim
            return (
                value[: len(kept)] + self.new(owner) + value[len(kept) :]
                if (kept := value.rstrip())
                else value
            )
        if isinstance(value, dict):
            return value and value | {self.new(owner): ""}
        return [*value, self.new(owner)] if isinstance(value, list) else self.new(owner)


def unmarked(text: str) -> str:
    return _MARK.sub("", text)


def after_last_shared(first: str, second: str) -> tuple[str, str]:
    """What each text has after the first one's last mark, of those that both have."""
    for mark in reversed([found[0] for found in _MARK.finditer(first)]):
        if mark in second:
            return unmarked(first.rpartition(mark)[2]), unmarked(second.rpartition(mark)[2])
    return first, second
