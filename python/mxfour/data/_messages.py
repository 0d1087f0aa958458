"""From the many ways of writing a conversation to one.

A message has a `role` and a `content`, which is text except in a tool's result. The assistant's may
have `reasoning`, `tool_calls` in OpenAI's form with an object as arguments, and a `weight` of 0.
A result has the `name` of its function, and results are in their calls' order. Any other field is
the user's own.
"""

from collections.abc import Collection
from typing import Any

from mxfour.data._json import (
    DECODER,
    checked,
    fields,
    is_empty,
    nested,
    one_of,
    plain_name,
    text_of,
)

ROLES = ("system", "developer", "user", "assistant", "tool")
REASONING_NAMES = ("reasoning", "reasoning_content", "thinking")

Message = dict[str, Any]

_OTHER_ROLES = {"human": "user", "gpt": "assistant", "function": "tool", "observation": "tool"}


def read_messages(value: Any, name: str, ignored: Collection[str]) -> list[Message]:
    messages: list[Message] = []
    ignored = set(map(plain_name, ignored))
    ignored |= set(REASONING_NAMES if ignored.intersection(REASONING_NAMES) else ())
    for number, item in enumerate(nested(value, list, name), 1):
        what = f"message {number} of {name}"
        found = fields(nested(item, dict, what), what)
        kept = {own: checked(each, what) for own, each in found.items() if own not in ignored}
        messages.append(_message(kept, what))
    if not messages:
        raise ValueError(f"{name} is empty")
    return _joined_channels(messages)


def read_tools(value: Any, name: str) -> list[Any]:
    """As the chat API has them, also from the older `functions` and the Responses API."""
    tools = []
    for number, item in enumerate(nested(value, list, name), 1):
        what = f"tool {number} of {name}"
        tool = dict(checked(nested(item, dict, what), what))
        if (kind := tool.pop("type", None) or "function") != "function":
            raise ValueError(f"{what} is of type {kind!r}, and only functions can be described")
        function = nested(tool.get("function") or tool, dict, f"the function of {what}")
        function = {own: each for own, each in function.items() if each is not None}
        text_of(function.get("name"), f"the name of {what}")
        if "parameters" in function:
            function["parameters"] = checked(
                nested(function["parameters"], dict, f"the parameters of {what}"), what
            )
        tools.append({"type": "function", "function": function})
    return tools


def with_results_in_order(messages: list[Message]) -> list[Message]:
    """Names each result after its call, which its id, else its name, else its place tells."""
    ordered: list[Message] = []
    calls: list[Any] = []  # that the results in hand may answer
    results: dict[int, Message] = {}
    for message in messages:
        if message["role"] == "tool" and (calls or "tool_call_id" in message):
            index = _call_of(message, calls, results)
            results[index] = message | {"name": calls[index]["function"]["name"]}
            continue
        if results or "tool_calls" not in message:
            ordered += [results[index] for index in sorted(results)]
            calls, results = [], {}
        calls += message.get("tool_calls", ())
        ordered.append(message)
    return ordered + [results[index] for index in sorted(results)]


def _call_of(result: Message, calls: list[Any], answered: Collection[int]) -> int:
    wanted, name = result.get("tool_call_id"), result.get("name")
    has_ids = not calls or any("id" in call for call in calls)
    for index, call in enumerate(calls):
        fits = wanted is None or not has_ids or call.get("id") == wanted
        if index not in answered and fits and name in (None, call["function"]["name"]):
            return index
    given = " and ".join(
        f"{own} {result[own]!r}" for own in ("tool_call_id", "name") if own in result
    )
    raise ValueError(f"a tool's result with {given or 'no id'} follows no such unanswered call")


def _message(found: dict[str, Any], what: str) -> Message:
    given = one_of(found, ("role", "from"), what)
    role = _OTHER_ROLES.get(plain_name(str(given)), plain_name(str(given)))
    content = found.pop("content" if "content" in found else "value", None)
    if role == "function_call":  # ShareGPT's
        role, found["tool_calls"], content = "assistant", content, ""
    if role not in ROLES:
        raise ValueError(f"{what} must have a role of {', '.join(ROLES)}; got {given!r}")
    if (weight := found.pop("weight", 1)) not in (0, 1):
        raise ValueError(f"the weight of {what} must be 0 or 1, got {weight!r}")

    message = {own: each for own, each in found.items() if not is_empty(each)}
    if role == "assistant":
        if reasoning := one_of(message, REASONING_NAMES, what):
            message["reasoning"] = text_of(reasoning, f"the reasoning of {what}")
        if calls := _calls(one_of(message, ("tool_calls", "function_call"), what), what):
            message["tool_calls"] = calls
        if weight == 0:
            message["weight"] = 0
        content = "" if content is None and (reasoning or calls) else content
    elif "tool_calls" in message:
        raise ValueError(f"{what} has tool_calls, and is not the assistant's")
    return message | {"role": role, "content": _content(content, role, what)}


def _content(content: Any, role: str, what: str) -> Any:
    if isinstance(content, list) and (role != "tool" or (content and all(map(_is_part, content)))):
        parts = (fields(part, f"a part of {what}").get("text") for part in content)
        return "".join(text_of(part, f"each part of {what}") for part in parts)
    if role == "tool" and content is not None:
        return content
    return text_of(content, f"the content of {what}")


def _is_part(item: Any) -> bool:
    return (
        isinstance(item, dict)
        and item.keys() == {"type", "text"}
        and str(item["type"]).endswith("text")
    )


def _calls(value: Any, what: str) -> list[Any]:
    try:
        value = DECODER.decode(value) if isinstance(value, str) else value
    except ValueError as error:
        raise ValueError(f"the calls of {what} are not valid JSON ({error})") from None
    items = [] if value is None else value if isinstance(value, list) else [value]
    return [_call(item, f"call {number} of {what}") for number, item in enumerate(items, 1)]


def _call(item: Any, what: str) -> Any:
    found = fields(nested(item, dict, what), what)
    call = {"type": "function"} | ({"id": found.pop("id")} if "id" in found else {})
    for own in ("type", "index"):
        found.pop(own, None)
    found |= fields(nested(found.pop("function", {}), dict, f"the function of {what}"), what)
    name = text_of(found.pop("name", None), f"the name of {what}")
    arguments = nested(found.pop("arguments", None) or {}, dict, f"the arguments of {what}")
    return call | {"function": checked({"name": name, "arguments": arguments, **found}, what)}


def _joined_channels(messages: list[Message]) -> list[Message]:
    """gpt-oss's own form has a message for each channel, where ours has one for the turn."""
    joined: list[Message] = []
    held: Message = {}
    for message, following in zip(messages, [*messages[1:], {}], strict=True):
        is_assistants = message["role"] == "assistant"
        channel = (
            message.pop("channel", "final")
            if is_assistants or message["role"] == "tool"
            else "final"
        )
        if channel not in ("analysis", "commentary", "final"):
            raise ValueError(f"a channel must be analysis, commentary or final; got {channel!r}")
        if is_assistants and channel == "analysis":
            message = _sum(message | {"content": ""}, {"reasoning": message["content"]})
        held = _sum(held, message) if held else message
        if is_assistants and channel != "final" and "tool_calls" not in held:
            if following.get("role") != "assistant":
                raise ValueError(f"no answer or call follows a message on the {channel} channel")
            continue
        joined.append(held)
        held = {}
    return joined


def _sum(first: Message, second: Message) -> Message:
    texts = {
        own: "\n\n".join(filter(None, (first.get(own), second.get(own))))
        for own in ("reasoning", "content")
    }
    return {
        own: each
        for own, each in (first | second | texts).items()
        if each != "" or own == "content"
    }
