"""From rows to checked records: a text, or a conversation."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from mxfour.data._json import checked, fields, is_empty, nested, one_of, text_of
from mxfour.data._messages import Message, read_messages, read_tools, with_results_in_order
from mxfour.data._tables import Source, name_of, read_rows

_LISTS = ("messages", "conversations")


@dataclass
class Conversation:
    messages: list[Message]
    tools: list[Any] = field(default_factory=list)
    options: dict[str, Any] = field(default_factory=dict)  # for the chat template


@dataclass
class Record:
    place: str
    content: str | Conversation
    unused: Collection[str]  # columns
    id: Any = None  # the user's own


def read_records(source: Source, ignored: Collection[str] = ()) -> Iterator[Record]:
    """`ignored` names fields of messages to leave out."""
    for place, row in read_rows(source):
        with _at(place):
            if (found := fields(row, "a record")) and all(map(is_empty, found.values())):
                found = {"text": ""}
            content = _conversation(found, ignored, needs_answer=True) or _text(found)
        unused = [name for name, value in found.items() if not is_empty(value)]
        yield Record(place, content, unused, _id_of(found))


def read_prompts(source: Source, ignored: Collection[str] = ()) -> list[Record]:
    """Conversations, each without the answer that it may end in."""
    prompts = []
    for place, row in read_rows(source):
        with _at(place):
            found = fields({"prompt": row} if isinstance(row, str) else row, "a record")
            if found.get("text") and not any(map(found.get, (*_LISTS, "prompt", "instruction"))):
                found["prompt"] = _text(found)
            if (asked := _conversation(found, ignored, needs_answer=False)) is None:
                names = ", ".join(name for name, value in found.items() if not is_empty(value))
                raise ValueError(
                    f"expected messages, prompt or text; found {names[:200] or 'an empty row'}"
                )
            while asked.messages and asked.messages[-1]["role"] == "assistant":
                asked.messages.pop()
            if not asked.messages:
                raise ValueError("the conversation has nothing to answer")
        prompts.append(Record(place, asked, (), _id_of(found)))
    if not prompts:
        raise ValueError(f"{name_of(source)} has no prompts")
    return prompts


def template_options(reasoning_effort: Any, others: Any) -> dict[str, Any]:
    options = {} if is_empty(others) else dict(nested(others, dict, "chat_template_kwargs"))
    if not is_empty(reasoning_effort):
        effort = text_of(reasoning_effort, "reasoning_effort")
        if options.setdefault("reasoning_effort", effort) != effort:
            raise ValueError("reasoning_effort and chat_template_kwargs give different efforts")
    return checked(options, "chat_template_kwargs")


@contextmanager
def _at(place: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{place}: {error}") from None


def _id_of(found: dict[str, Any]) -> Any:
    """As JSON can hold it; a table's column may be of any type."""
    value = found.get("id")
    is_plain = value is None or isinstance(value, str | int | float | list | dict)
    return value if is_plain else str(value)


def _text(found: dict[str, Any]) -> str:
    if "text" not in found:
        raise ValueError(
            "expected messages, conversations, prompt and completion, instruction and output, or "
            f"text; found {', '.join(found)[:200] or 'nothing'}"
        )
    return text_of(found.pop("text"), "text")


def _conversation(
    found: dict[str, Any], ignored: Collection[str], needs_answer: bool
) -> Conversation | None:
    """Takes what it uses out of `found`."""
    if not (messages := _messages(found, ignored, needs_answer)):
        return None
    if system := one_of(found, ("system", "system_prompt"), "the record"):
        first = {"role": "system", "content": text_of(system, "system")}
        messages = messages if messages[0] == first else [first, *messages]
    given = {name: found.pop(name, None) for name in ("tools", "functions")}
    tools = [
        tool for name, own in given.items() if not is_empty(own) for tool in read_tools(own, name)
    ]
    options = template_options(
        found.pop("reasoning_effort", None), found.pop("chat_template_kwargs", None)
    )
    return Conversation(with_results_in_order(messages), tools, options)


def _messages(found: dict[str, Any], ignored: Collection[str], needs_answer: bool) -> list[Message]:
    """A table gives every row every column, so an empty one does not choose the kind."""
    filled = {name for name, value in found.items() if value != ""}

    def turns(name: str, role: str) -> list[Message]:
        if name not in found:
            raise ValueError(f"the record has no {name}")
        if isinstance(value := found.pop(name), list):
            return read_messages(value, name, ignored)
        return [{"role": role, "content": text_of(value, name)}]

    for name in _LISTS:
        if name in filled:
            return read_messages(found.pop(name), name, ignored)
    is_pair = "prompt" in filled and not (needs_answer and "text" in filled)
    if is_pair or (needs_answer and "completion" in filled):
        asked = [
            m | {"weight": 0} if m["role"] == "assistant" else m for m in turns("prompt", "user")
        ]
        return asked + turns("completion", "assistant") if needs_answer else asked
    if "instruction" in filled and ("output" in found or "text" not in filled):  # Alpaca's
        parts = (text_of(found.pop(name, ""), name) for name in ("instruction", "input"))
        asked = [
            *_history(found.pop("history", "")),
            {"role": "user", "content": "\n\n".join(filter(None, parts))},
        ]
        return asked + turns("output", "assistant") if needs_answer else asked
    return []


def _history(value: Any) -> Iterator[Message]:
    for pair in nested(value or [], list, "history"):
        if not isinstance(pair, list) or len(pair) != 2:
            raise ValueError("history must be a list of pairs, each a question and its answer")
        for role, text in zip(("user", "assistant"), pair, strict=True):
            yield {"role": role, "content": text_of(text, "history")}
