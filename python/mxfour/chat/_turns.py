"""What a conversation trains: each turn as the model would write it, after its own prompt.

Turns share a passage for as long as each prompt begins with the passage so far. Where a template
rewrites history, a new one starts.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import NamedTuple

from mxfour.chat._marks import after_last_shared
from mxfour.chat._template import INSTRUCTIONS, OPENS_THOUGHT, Template, left_out
from mxfour.chat._tokens import Tokens, any_of
from mxfour.data._messages import Message
from mxfour.data._records import Conversation

_FEW_TURNS = 16  # beyond which rendering every prompt whole is worth avoiding
_EMPTY_THOUGHT = re.compile(r"\A\s*(<think>.*?)?</think>\s*", re.DOTALL)


class Turn(NamedTuple):
    prompt: str  # or what it adds to the passage
    text: str  # through the token that stops it
    rest: str  # that the template puts after that


@dataclass
class Tokenized:
    ids: list[int]
    trained: list[bool]

    def add(self, ids: list[int], trained: bool) -> None:
        self.ids += ids
        self.trained += [trained] * len(ids)


class Turns:
    """`stops` are the tokens that end a reply, by their text. The first is the usual one."""

    def __init__(self, template: Template, stops: Mapping[str, int]) -> None:
        self.template, self.stops, self.tokens = template, stops, Tokens(template.tokenizer)
        self._stop = any_of(stops)
        self._specials = tuple(t.content for t in template.tokenizer.added_tokens_decoder.values())

    def tokenize(self, ready: Conversation) -> Iterator[Tokenized]:
        """`ready` is from the template's `prepare`."""
        places = [i for i, message in enumerate(ready.messages) if _is_trained(message)]
        appended = self._appended(ready, places) if len(places) > _FEW_TURNS else None
        for passage in [appended] if appended else self._passages(ready, places):
            yield from self._tokenized(passage)

    def _passages(self, ready: Conversation, places: list[int]) -> Iterator[list[Turn]]:
        passage, text = list[Turn](), ""
        for previous, place in zip([-1, *places], places, strict=False):
            turn = self._turn(replace(ready, messages=ready.messages[: place + 1]), previous + 1)
            if not turn.prompt.startswith(text):
                yield passage
                passage, text = [], ""
            passage.append(turn._replace(prompt=turn.prompt[len(text) :]))
            text = turn.prompt + turn.text
        if (
            passage
            and places[-1] < len(ready.messages) - 1
            and (whole := self.template.text(ready)).startswith(text)
        ):
            passage[-1] = passage[-1]._replace(rest=whole[len(text) :])
        if passage:
            yield passage

    def _appended(self, ready: Conversation, places: list[int]) -> list[Turn] | None:
        """In linear time, if the template only appends. Each turn is rendered after a short
        history, and the pieces must add up to the whole conversation's text."""
        messages = ready.messages
        opening = list(takewhile(lambda message: message["role"] in INSTRUCTIONS, messages))
        passage = [self._turn(replace(ready, messages=messages[: places[0] + 1]), 0)]
        question: list[Message] = []
        for earlier, previous, place in zip([0, *places], places, places[1:], strict=False):
            question = [m for m in messages[earlier:previous] if m["role"] == "user"][
                -1:
            ] or question
            history = [*opening, *question, messages[previous]]
            try:
                before = self.template.text(replace(ready, messages=history)).removesuffix(
                    passage[-1].rest
                )
                turn = self._turn(
                    replace(ready, messages=history + messages[previous + 1 : place + 1]),
                    len(history),
                )
            except ValueError:  # which may be about the short history alone
                return None
            if not turn.prompt.startswith(before):
                return None
            passage.append(turn._replace(prompt=turn.prompt[len(before) :]))
        text, whole = (
            "".join(turn.prompt + turn.text for turn in passage),
            self.template.text(ready),
        )
        last = passage.pop()._replace(rest=whole[len(text) :])
        return [*passage, last] if whole.startswith(text) else None

    def _turn(self, ready: Conversation, first_new: int) -> Turn:
        """Of the last message. Those before `first_new` have been checked."""
        template, (*history, message) = self.template, ready.messages
        if not history:
            raise ValueError("the assistant speaks first, so there is no prompt for its turn")
        asked = replace(ready, messages=history)
        absent, marked_prompt = template.marked(asked, prompt=True)
        template.check(asked, absent, range(first_new, len(history)))
        absent, marked = template.marked(ready)
        lost = [name for index, name in absent if index == len(history)]

        prompt, through = template.text(asked, prompt=True), template.text(ready)
        # The last turn may change those before it, so only their ends are compared.
        header, tail = (
            (prompt, through)
            if through.startswith(prompt)
            else after_last_shared(marked_prompt, marked)
        )
        if tail.startswith(header) and not ("reasoning" in lost and OPENS_THOUGHT.search(header)):
            text = tail[len(header) :]
        elif (opened := OPENS_THOUGHT.search(header)) and tail.startswith(header[: opened.start()]):
            answer = _EMPTY_THOUGHT.sub("", tail[opened.start() :])
            text = f"{message.get('reasoning', '')}\n</think>\n\n{answer}"
            lost, tail = [name for name in lost if name != "reasoning"], answer
        else:
            raise ValueError(
                "the chat template's prompt is not how it begins the assistant's turn: it ends "
                f"{header[-40:]!r}, and the turn has {tail[max(0, len(header) - 40) :][:60]!r}"
            )
        if lost:
            raise left_out(message, lost[0])
        if not through.endswith(tail):
            raise ValueError("the assistant's turn cannot be found in the chat template's text")
        return Turn(prompt, *self._through_its_stop(text, ready, through))

    def _through_its_stop(self, text: str, ready: Conversation, through: str) -> tuple[str, str]:
        """The turn and the rest. Where the template ends it with no token that stops generation,
        it gets the next role's mark if that does, and else the usual one."""
        if stops := list(self._stop.finditer(text)):
            while len(stops) > 1 and not text[stops[-2].end() : stops[-1].start()].strip():
                stops.pop()
            return text[: stops[-1].end()], text[stops[-1].end() :]
        if not self.stops:
            raise ValueError("the model has no end token, so its turns could never stop")
        role = "tool" if "tool_calls" in ready.messages[-1] else "user"
        longer = self.template.text(
            replace(ready, messages=[*ready.messages, {"role": role, "content": "?"}])
        )
        following = longer[len(through) :] if longer.startswith(through) else ""
        if mark := self._stop.match(following, len(following) - len(following.lstrip())):
            return text + following[: mark.end()], ""
        closed = text.rstrip() if text.rstrip().endswith(self._specials) else text
        return closed + next(iter(self.stops)), ""

    def _tokenized(self, passage: list[Turn]) -> Iterator[Tokenized]:
        """One, unless a turn's first token would merge with its prompt's last in later prompts."""
        own, lead = Tokenized([], []), ""  # the token before, on which a space may depend
        for index, turn in enumerate(passage):
            before, ids, is_joint = self.tokens.answer(lead + turn.prompt, turn.text)
            if lead and before[:1] != own.ids[-1:]:
                lead = ""
            if index and not lead:
                yield own
                history = "".join(each.prompt + each.text for each in passage[:index])
                before, ids, is_joint = self.tokens.answer(history + turn.prompt, turn.text)
                own = Tokenized([], [])
            own.add(before[1:] if lead else before, False)
            own.add(ids, True)
            stop = max((stop for stop in self.stops if turn.text.endswith(stop)), key=len)
            lead = stop if is_joint else ""
        own.add(self.tokens.encode(stop + passage[-1].rest)[1:], False)
        yield own


def _is_trained(message: Message) -> bool:
    if message["role"] != "assistant" or message.get("weight") == 0:
        return False
    return any(str(value).strip() for name, value in message.items() if name != "role")
