"""/v1/responses, which stores nothing: a client sends the whole history."""

from collections.abc import Iterator
from itertools import count
from typing import Annotated, Any, Literal

from pydantic import Field

from mxfour.chat._replies import CONTENT, REASONING, Reply
from mxfour.data._json import fields, nested, text_of
from mxfour.generation._request import Request
from mxfour.serve._asking import Asking, ChatOptions, Mode, PlainFormat, Schema
from mxfour.serve._call import Call, Event, Json
from mxfour.serve._choices import CALL, Delta, Piece, Usage
from mxfour.serve._errors import Refusal
from mxfour.serve._models import Served
from mxfour.serve._options import Length, Messages, Strict, Tools

_SCORES = "message.output_text.logprobs"
_UNOFFERED = ("custom", "namespace", "web_search")  # which Codex sends to any model
_PARTS = {REASONING: "reasoning_text", CONTENT: "output_text"}


class NamedChoice(Strict):
    type: Literal["function"]
    name: str


class SchemaFormat(Schema):
    type: Literal["json_schema"]


class Text(Strict):
    format: Annotated[PlainFormat | SchemaFormat, Field(discriminator="type")] | None = None
    verbosity: Literal["medium"] = "medium"


class Reasoning(Strict):
    effort: str | None = None
    summary: str | None = None  # the reasoning comes whole instead


class Body(ChatOptions):
    input: str | Messages
    instructions: str | None = None
    max_output_tokens: Length | None = None
    reasoning: Reasoning = Reasoning()
    text: Text = Text()
    tools: Tools = []
    tool_choice: Mode | NamedChoice = "auto"
    include: list[Literal["reasoning.encrypted_content", "message.output_text.logprobs"]] = []
    truncation: Literal["disabled"] = "disabled"
    background: Literal[False] = False


class Responses(Call):
    """A whole response is what its stream's events have built."""

    PREFIX = "resp_"

    def __init__(self, body: Body, served: Served) -> None:
        super().__init__(body, served)
        self.body, choice, form = body, body.tool_choice, body.text.format
        self._tools = [tool for tool in body.tools if tool.get("type") not in _UNOFFERED]
        asking = Asking(
            _messages(body),
            self._tools,
            choice if isinstance(choice, str) else "required",
            None if isinstance(choice, str) else choice.name,
            form.definition if form else None,
            body.reasoning.effort,
        )
        self.requests = asking.requests(body, served, body.max_output_tokens)
        self._scores = _SCORES in body.include or body.top_logprobs > 0
        self.in_runs = asking.has_only_added_tags(served) and not self._scores
        self._numbers = count()
        self._output: list[Json] = []  # the items that are done
        self._kind: str | None = None  # of the one that is open
        self._texts: list[str] = []
        self._log_probs: list[Json] = []
        self._read = 0  # tokens

    def reader(self, request: Request) -> Reply:
        return Reply(self.vocabulary.tokenizer, request.token_ids)

    def whole(self) -> Json:
        list(self.events(self.choices[0].whole()))
        return self._response(self._status())

    def opening(self) -> Iterator[Event]:
        for name in ("created", "in_progress"):
            yield self._event(name, response=self._response("in_progress"))

    def events(self, delta: Delta) -> Iterator[Event]:
        for piece in delta.pieces:
            if piece.kind != self._kind:
                yield from self._close("completed")
            yield from self._call(piece) if piece.kind == CALL else self._text(piece)
            self._read = piece.end
        if delta.finish:
            yield from self._close(self._status())

    def closing(self) -> Iterator[Event]:
        yield self._event(self._status(), response=self._response(self._status()))

    def failure(self, refusal: Refusal) -> Iterator[Event]:
        code = "server_error" if refusal.status >= 500 else "invalid_prompt"
        error = {"code": code, "message": refusal.body["message"]}
        yield self._event("failed", response=self._response("failed") | {"error": error})

    def _text(self, piece: Piece) -> Iterator[Event]:
        if self._kind is None:
            self._kind, self._texts, self._log_probs = piece.kind, [], []
            yield self._item_event("added", self._item("in_progress", []))
            yield self._part_event("content_part.added", part=self._part())
        self._texts.append(piece.value)
        scores = self._scores_of(piece)
        self._log_probs += scores
        yield self._part_event(f"{_PARTS[piece.kind]}.delta", delta=piece.value, logprobs=scores)

    def _scores_of(self, piece: Piece) -> list[Json]:
        """Of its tokens, without any header before them."""
        if not self._scores or piece.kind != CONTENT:
            return []
        tokens, first = self.choices[0].handle.completion.tokens, piece.end
        while first > self._read and tokens[first - 1] not in self.vocabulary.added_ids:
            first -= 1
        return self.log_probs(self.choices[0], range(first, piece.end))

    def _close(self, status: str) -> Iterator[Event]:
        if self._kind is not None:
            part = self._part()
            done = {"text": part["text"], "logprobs": self._log_probs}
            yield self._part_event(f"{part['type']}.done", **done)
            yield self._part_event("content_part.done", part=part)
            yield self._item_event("done", item := self._item(status, [part]))
            self._output.append(item)
            self._kind = None

    def _call(self, piece: Piece) -> Iterator[Event]:
        function, own = piece.value["function"], self._item_id()
        is_cut = self._status() == "incomplete" and piece.end == self.choices[0].count
        item = {"id": own, "type": "function_call", "call_id": piece.value["id"], **function}
        place = {"item_id": own, "output_index": len(self._output)}
        yield self._item_event("added", item | {"arguments": "", "status": "in_progress"})
        yield self._event("function_call_arguments.delta", **place, delta=function["arguments"])
        yield self._event("function_call_arguments.done", **place, **function)
        item["status"] = "incomplete" if is_cut else "completed"
        yield self._item_event("done", item)
        self._output.append(item)

    def _part(self) -> Json:
        own = {"type": _PARTS[str(self._kind)], "text": "".join(self._texts)}
        extra = {"annotations": [], "logprobs": list(self._log_probs)}
        return own | extra if self._kind == CONTENT else own

    def _item(self, status: str, parts: list[Json]) -> Json:
        own: Json = {"id": self._item_id(), "status": status, "content": parts}
        if self._kind == REASONING:
            return own | {"type": "reasoning", "summary": []}
        return own | {"type": "message", "role": "assistant"}

    def _item_id(self) -> str:
        return f"item_{self.id.removeprefix(self.PREFIX)}_{len(self._output)}"

    def _event(self, name: str, /, **more: Any) -> Json:
        return {"type": f"response.{name}", "sequence_number": next(self._numbers), **more}

    def _item_event(self, name: str, item: Json) -> Json:
        return self._event(f"output_item.{name}", output_index=len(self._output), item=item)

    def _part_event(self, name: str, **more: Any) -> Json:
        place = {"item_id": self._item_id(), "output_index": len(self._output), "content_index": 0}
        return self._event(name, **place, **more)

    def _status(self) -> str:
        return "incomplete" if self.choices[0].finish == "length" else "completed"

    def _response(self, status: str) -> Json:
        body, request, usage = self.body, self.requests[0], Usage.of(self.choices)
        given = body.model_dump(
            include={"instructions", "max_output_tokens", "parallel_tool_calls", "tool_choice"}
        )
        counts = {
            "input_tokens": usage.prompt,
            "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
            "output_tokens": usage.new,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning},
            "total_tokens": usage.prompt + usage.new,
        }
        return given | {
            "id": self.id,
            "object": "response",
            "created_at": self.created,
            "model": self.served.name,
            "status": status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"}
            if status == "incomplete"
            else None,
            "output": list(self._output),
            "tools": self._tools,
            "temperature": request.temperature,
            "top_p": request.top_p,
            "store": False,
            "usage": None if status == "in_progress" else counts,
        }


def _messages(body: Body) -> list[Json]:
    """The items of one turn of the assistant's become one message."""
    messages: list[Json] = []
    if body.instructions:
        messages.append({"role": "system", "content": body.instructions})
    items = [{"role": "user", "content": body.input}] if isinstance(body.input, str) else body.input

    def turn(*unless: str) -> Json:
        last = messages[-1] if messages else {}
        if last.get("role") != "assistant" or any(map(last.get, unless)):
            messages.append({"role": "assistant", CONTENT: ""})
        return messages[-1]

    for number, given in enumerate(items, 1):
        item = fields(given, what := f"item {number} of input")
        match item.get("type", "message"):
            case "message" if item.get("role") == "assistant":
                turn(CONTENT, "tool_calls")[CONTENT] = _text_in(item.get(CONTENT), what)
            case "message":
                content = _text_in(item.get(CONTENT), what)
                messages.append({"role": item.get("role"), CONTENT: content})
            case "reasoning":
                text = _text_in(item.get(CONTENT) or item.get("summary", ""), what)
                turn(REASONING, CONTENT, "tool_calls")[REASONING] = text
            case "function_call":
                function = {name: item.get(name) for name in ("name", "arguments")}
                call = {"id": item.get("call_id"), "function": function}
                turn().setdefault("tool_calls", []).append(call)
            case "function_call_output":
                result = _text_in(item.get("output"), what)
                messages.append(
                    {"role": "tool", "tool_call_id": item.get("call_id"), CONTENT: result}
                )
            case kind:
                raise Refusal(f"{what} is of type {kind!r}, which is not supported", "input")
    return messages


def _text_in(content: Any, what: str) -> str:
    if isinstance(content, str):
        return content
    parts = (fields(part, f"a part of {what}") for part in nested(content, list, what))
    return "".join(text_of(part.get("text"), f"each part of {what}") for part in parts)
