"""Text from a file or a model must not be able to steer the terminal."""

import re

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """With control characters, apart from tabs and newlines, written as escapes."""
    return _CONTROLS.sub(lambda found: repr(found[0])[1:-1], text)
