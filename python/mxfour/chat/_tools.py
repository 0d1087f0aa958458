"""Tools in a form of which a template shows every function and every field."""

import json
from collections.abc import Callable, Iterator
from typing import Any

from mxfour.chat._marks import Marks

MAX_SCHEMAS = 10_000  # in one tool, once its references are filled in

_GROUPS = ("properties", "$defs", "definitions")  # of schemas by name
_BRANCHES = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")


def fitted(tools: list[Any], render: Callable[[list[Any]], str]) -> list[Any]:
    """As they are if that will do. Otherwise their references are filled in, and a parameter whose
    fields the template still leaves out has its schema in its description."""
    described = [_with(tool, description=tool["function"].get("description", "")) for tool in tools]
    for form in (tools, described):
        try:
            if not _absent(form, render):
                return form
        except ValueError:
            continue  # the last form's error is the one to show
    tools = [
        _with(tool, parameters=_filled_in(tool["function"].get("parameters", {})))
        for tool in described
    ]
    for index, parameter in sorted(
        set(_absent(tools, render)), key=lambda each: (each[0], each[1] is not None, each[1])
    ):
        function = tools[index]["function"]
        if parameter is None:
            raise ValueError(f"the chat template leaves out the tool {function['name']}")
        schema = function["parameters"].get("properties", {}).get(parameter)
        owner = schema if isinstance(schema, dict) else function
        spelled = {
            name: value
            for name, value in (schema or function["parameters"]).items()
            if name != "description"
        }
        text = json.dumps(spelled, ensure_ascii=False)
        owner["description"] = f"{owner.get('description', '')} Schema: {text}".strip()
        if owner["description"] not in render(tools):
            raise ValueError(f"the chat template leaves out fields of the tool {function['name']}")
    return tools


def _with(tool: Any, **changes: Any) -> Any:
    return tool | {"function": tool["function"] | changes}


def _absent(tools: list[Any], render: Callable[[list[Any]], str]) -> list[tuple[int, str | None]]:
    """Each tool and parameter of which something is not shown. None stands for the tool's name."""
    marks = Marks()

    def marked(schema: Any, index: int, parameter: str) -> Any:
        if isinstance(schema, list):
            return [marked(each, index, parameter) for each in schema]
        if not isinstance(schema, dict):
            return schema
        own = schema | {
            name: marked(schema[name], index, parameter) for name in _BRANCHES if name in schema
        }
        if "$ref" in schema:
            own["$ref"] = marks.new((index, parameter))
        for group, members in _groups(schema):
            is_top = not parameter and group == "properties"
            own[group] = {
                name + marks.new((index, name if is_top else parameter)): marked(
                    each, index, name if is_top else parameter or " "
                )
                for name, each in members.items()
            }
        return own

    shown = []
    for index, tool in enumerate(tools):
        function = tool["function"]
        changes = (
            {"parameters": marked(function["parameters"], index, "")}
            if "parameters" in function
            else {}
        )
        shown.append(_with(tool, name=function["name"] + marks.new((index, None)), **changes))
    return marks.absent_from(render(shown))


def _groups(schema: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    return ((name, schema[name]) for name in _GROUPS if isinstance(schema.get(name), dict))


def _filled_in(root: dict[str, Any]) -> Any:
    """A copy without references, but for one that leads back to itself."""
    count = 0

    def fill(schema: Any, within: tuple[str, ...]) -> Any:
        nonlocal count
        if isinstance(schema, list):
            return [fill(each, within) for each in schema]
        if not isinstance(schema, dict):
            return schema
        if (count := count + 1) > MAX_SCHEMAS:
            raise ValueError(
                f"a tool's references expand past the limit of {MAX_SCHEMAS:,} schemas"
            )
        own = {name: value for name, value in schema.items() if name not in _GROUPS[1:]}
        if "$ref" in own and (reference := own["$ref"]) not in within:
            del own["$ref"]
            return fill(_target(root, reference) | own, (*within, reference))
        for name in ("allOf", "anyOf"):  # as pydantic writes a described or an optional field
            options = own[name] if isinstance(own.get(name), list) else []
            if len(
                kept := [each for each in options if each != {"type": "null"}]
            ) == 1 and isinstance(kept[0], dict):
                del own[name]
                return fill(kept[0] | own | ({"nullable": True} if options[1:] else {}), within)
        if (
            "default" in own
            and own.keys() & {"enum", "oneOf"}
            and not isinstance(own["default"], str)
        ):
            own["default"] = json.dumps(own["default"])  # gpt-oss's template joins these as text
        own |= {name: fill(own[name], within) for name in _BRANCHES if name in own}
        return own | {
            group: {name: fill(each, within) for name, each in members.items()}
            for group, members in _groups(own)
        }

    return fill(root, ("#",))


def _target(root: dict[str, Any], reference: Any) -> dict[str, Any]:
    first, *steps = str(reference).split("/")
    found: Any = root if first == "#" else None
    for step in steps:
        found = (
            found.get(step.replace("~1", "/").replace("~0", "~"))
            if isinstance(found, dict)
            else None
        )
    if not isinstance(found, dict):
        raise ValueError(f"a tool's parameters refer to {reference}, which they do not hold")
    return found
