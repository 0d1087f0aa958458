"""From a file's rows to checked records of three kinds."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mxfour.data._tables import column_name, parse_json, read_rows

MAX_NESTING = 32
ROLES = ("system", "developer", "user", "assistant", "tool")

Message = dict[str, Any]


@dataclass
class Record:
    """Either `text`, or a conversation whose first `context` messages are not trained on."""

    place: str
    text: str | None = None
    messages: list[Message] = field(default_factory=list)
    context: int = 0
    tools: list[Any] | None = None


def read_records(path: Path) -> Iterator[Record]:
    return _read(path, _record)


def read_prompts(path: Path) -> list[Record]:
    """Each is `text` to answer, or `messages`."""
    if not (prompts := list(_read(path, _prompt))):
        raise ValueError(f"{path} has no prompts")
    return prompts


def _read(path: Path, parse: Callable[[str, Any], Record]) -> Iterator[Record]:
    for place, row in read_rows(path):
        try:
            yield parse(place, row)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{place}: {error}") from None


def _prompt(place: str, row: Any) -> Record:
    found = _fields({"prompt": row} if isinstance(row, str) else row, "a record")
    filled = {name: value for name, value in found.items() if value != ""}
    tools = _clean(_nested(filled["tools"], "tools")) if "tools" in filled else None
    for name in ("messages", "prompt", "text"):
        if name in filled and (name == "messages" or isinstance(filled[name], list)):
            return Record(place, messages=_messages(filled[name], name), tools=tools)
        if name in filled:
            return Record(place, text=_text(filled[name], name), tools=tools)
    raise ValueError(
        f"expected messages, prompt or text; found {', '.join(filled)[:200] or 'nothing'}"
    )


def _record(place: str, row: Any) -> Record:
    found = _fields(row, "a record")
    # A table gives every row every column, so an empty one does not choose the kind.
    filled = {name for name, value in found.items() if value != ""}
    tools = _clean(_nested(found["tools"], "tools")) if "tools" in filled else None
    if "messages" in filled:
        return Record(place, messages=_messages(found["messages"], "messages"), tools=tools)
    if "completion" in filled or (found.keys() & {"prompt", "completion"} and "text" not in filled):
        if absent := {"prompt", "completion"} - found.keys():
            raise ValueError(f"the record has no {min(absent)}")
        prompt = _turns(found["prompt"], "prompt", "user")
        completion = _turns(found["completion"], "completion", "assistant")
        return Record(place, messages=prompt + completion, context=len(prompt), tools=tools)
    if "text" in found:
        return Record(place, text=_text(found["text"], "text"))
    names = ", ".join(found) or "nothing"
    raise ValueError(f"expected messages, prompt and completion, or text; found {names[:200]}")


def _fields(value: Any, what: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError(f"{what} must be an object, got {type(value).__name__}")
    given = {name: item for name, item in value.items() if item is not None}
    found = {column_name(name): item for name, item in given.items()}
    if len(found) < len(given):
        raise ValueError(f"{what} has two fields whose names differ only in case or spacing")
    return found


def _nested(value: Any, name: str) -> list[Any]:
    """A list, which a table's cell holds as JSON."""
    try:
        value = parse_json(value) if isinstance(value, str) else value
    except ValueError as error:
        raise ValueError(f"{name} must be a list, or JSON for one ({error})") from None
    if not isinstance(value, list):
        raise ValueError(f"{name} must be a list, got {type(value).__name__}")
    return value


def _turns(value: Any, name: str, role: str) -> list[Message]:
    if isinstance(value, list):
        return _messages(value, name)
    return [{"role": role, "content": _text(value, name)}]


def _messages(value: Any, name: str) -> list[Message]:
    messages = []
    for number, item in enumerate(_nested(value, name), 1):
        what = f"message {number} of {name}"
        message = _clean(_fields(item, what))
        role = column_name(str(message.get("role")))
        if role not in ROLES:
            raise ValueError(
                f"{what} must have a role of {', '.join(ROLES)}; got {message.get('role')!r}"
            )
        content = message.get("content", "" if "tool_calls" in message else None)
        if isinstance(content, list):  # parts, as in OpenAI's API
            parts = (_fields(part, f"a part of {what}").get("text") for part in content)
            content = "".join(_text(part, f"each part of {what}") for part in parts)
        messages.append(
            message | {"role": role, "content": _text(content, f"the content of {what}")}
        )
    if not messages:
        raise ValueError(f"{name} is empty")
    return messages


def _text(value: Any, name: str) -> str:
    if not isinstance(value, str):
        raise ValueError(
            f"{name} must be text, got {'nothing' if value is None else repr(value)[:60]}"
        )
    try:
        value.encode()
    except UnicodeEncodeError:
        raise ValueError(f"{name} holds half of a UTF-16 pair, which is not a character") from None
    return value.replace("\r\n", "\n")


def _clean(value: Any, depth: int = 0) -> Any:
    """Without the nulls that Parquet adds for fields that only other records have."""
    if depth > MAX_NESTING:
        raise ValueError(f"values are nested more than {MAX_NESTING} deep")
    if isinstance(value, dict):
        return {name: _clean(item, depth + 1) for name, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_clean(item, depth + 1) for item in value]
    return _text(value, "a message") if isinstance(value, str) else value
