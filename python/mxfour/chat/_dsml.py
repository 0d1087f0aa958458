"""The calls in a reply of DeepSeek-V4."""

import json
import re

MARK = "\uff5cDSML\uff5c"
OPEN, CLOSE = f"<{MARK}tool_calls>", f"</{MARK}tool_calls>"

_CALL = re.compile(rf'\s*<{MARK}invoke name="([^"\n]*)">(.*?)</{MARK}invoke>\s*', re.DOTALL)
_ARGUMENT = re.compile(
    rf'\s*<{MARK}parameter name="([^\n]*?)" string="(true|false)">(.*?)</{MARK}parameter>\s*',
    re.DOTALL,
)


def calls_in(block: str) -> list[tuple[str, str]]:
    """Each name, and its arguments as JSON. Raises `ValueError` unless all of it is calls."""
    calls = []
    for name, body in _all_of(_CALL, block):
        arguments = {
            key: text if is_text == "true" else json.loads(text)
            for key, is_text, text in _all_of(_ARGUMENT, body)
        }
        calls.append((name, json.dumps(arguments, ensure_ascii=False)))
    if not calls:
        raise ValueError("there is no call")
    return calls


def _all_of(pattern: re.Pattern[str], text: str) -> list[tuple[str, ...]]:
    found, at, end = [], 0, len(text.rstrip())
    while at < end:
        if not (match := pattern.match(text, at)):
            raise ValueError("a call is malformed")
        found.append(match.groups())
        at = match.end()
    return found
