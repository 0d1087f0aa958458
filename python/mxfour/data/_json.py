"""JSON as users' data holds it."""

import json
from collections import Counter
from typing import Any

MAX_NESTING = 32


def without_repeats(pairs: list[tuple[Any, Any]]) -> dict[Any, Any]:
    if len(whole := dict(pairs)) < len(pairs):
        raise ValueError(
            f"{Counter(name for name, _ in pairs).most_common(1)[0][0]!r} appears twice"
        )
    return whole


DECODER = json.JSONDecoder(object_pairs_hook=without_repeats)


def nested(value: Any, kind: type, name: str) -> Any:
    """A list or an object, which may come as JSON text."""
    what = "a list" if kind is list else "an object"
    try:
        value = DECODER.decode(value) if isinstance(value, str) else value
    except ValueError as error:
        raise ValueError(f"{name} must be {what}, or JSON for one ({error})") from None
    if not isinstance(value, kind):
        raise ValueError(f"{name} must be {what}, got {type(value).__name__}")
    return value


def plain_name(name: str) -> str:
    return name.strip().lower()


def fields(value: Any, what: str) -> dict[str, Any]:
    """An object's fields that are not null, under their plain names."""
    if not isinstance(value, dict):
        raise ValueError(f"{what} must be an object, got {type(value).__name__}")
    given = {name: item for name, item in value.items() if item is not None}
    found = {plain_name(str(name)): item for name, item in given.items()}
    if len(found) < len(given):
        raise ValueError(f"{what} has two fields whose names differ only in case or spacing")
    return found


def one_of(found: dict[str, Any], names: tuple[str, ...], what: str) -> Any:
    """Takes out what goes by several names. None if all are absent or empty."""
    given = {name: value for name in names if not is_empty(value := found.pop(name, None))}
    values = list(given.values())
    if any(value != values[0] for value in values):
        raise ValueError(f"{what} has {' and '.join(given)}, which differ")
    return values[0] if values else None


def is_empty(value: Any) -> bool:
    return value in (None, "", [], {})


def text_of(value: Any, name: str) -> str:
    if not isinstance(value, str):
        raise ValueError(
            f"{name} must be text, got {'nothing' if value is None else repr(value)[:60]}"
        )
    try:
        value.encode()
    except UnicodeEncodeError:
        raise ValueError(f"{name} holds half of a UTF-16 pair, which is not a character") from None
    return value


def checked(value: Any, name: str, depth: int = 0) -> Any:
    """`value`, if JSON can hold it and it is not nested too deep."""
    if depth > MAX_NESTING:
        raise ValueError(f"values are nested more than {MAX_NESTING} deep")
    if isinstance(value, dict | list):
        for item in value if isinstance(value, list) else (*value, *value.values()):
            checked(item, name, depth + 1)
    elif not (value is None or isinstance(value, int | float)):
        text_of(value, f"each value in {name}")
    return value
