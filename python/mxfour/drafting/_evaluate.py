"""`mxfour draft eval`."""

import json
import time
from argparse import Namespace
from collections import Counter
from collections.abc import Sequence
from typing import Any

from mxfour.drafting._target import Asked, load_target
from mxfour.generation._engine import Engine
from mxfour.generation._request import Completion, Request
from mxfour.generation._sizes import NGRAM, Drafter, Sizes
from mxfour.models._source import open_source
from mxfour.models.drafters.layout import MAX_GUESSES
from mxfour.models.drafters.loading import Stored, load_drafter

_TOGETHER = 8  # so few that every guess finds a row


def run(arguments: Namespace) -> None:
    name = arguments.drafter
    if name != NGRAM:
        Stored(name)  # a check, before the model is loaded
    with open_source(arguments.model, arguments.revision, arguments.adapter) as source:
        asked = Asked.of(source, arguments)
        model, _ = load_target(source, arguments)
    drafter = NGRAM if name == NGRAM else load_drafter(name, model)
    requests = asked.requests(model, arguments)
    figures = {"prompts": len(requests), **acceptance(model, drafter, requests)}
    print(
        f"{len(requests):,} prompts, {figures['rounds']:,} rounds with every guess checked: "
        f"{figures['tokens_a_round']:.3f} tokens a round"
    )
    by_place = (f"{100 * share:.0f}%" for share in figures["accepted_by_position"])
    print(f"Guesses that held, of those that were reached, by position: {' '.join(by_place)}")
    if arguments.timed:
        figures |= speeds(model, drafter, requests[: arguments.timed])
        plain, drafted = figures["plain_tokens_per_second"], figures["tokens_per_second"]
        print(
            f"One stream: {drafted:,.1f} tokens/s with the drafter, and {plain:,.1f} without: "
            f"{drafted / plain:.2f}x, with the same tokens"
        )
    if arguments.json:
        arguments.json.write_text(json.dumps(figures, indent=1) + "\n")


def _engine(model: Any, drafter: Drafter, requests: Sequence[Request], **more: Any) -> Engine:
    """With room for a block past the end of each."""
    room = Sizes(0, 1, more["sequences"]).for_call(requests).cache_tokens
    return Engine(model, room + 64 * more["sequences"], drafter, **more)


def acceptance(model: Any, drafter: Drafter, requests: Sequence[Request]) -> dict[str, Any]:
    """A round is a step after a reply's first token, with a draft or without."""
    engine = _engine(model, drafter, requests, sequences=_TOGETHER, draft_tokens=MAX_GUESSES)
    reached, held, tokens, rounds = Counter[int](), Counter[int](), 0, 0
    for first in range(0, len(requests), _TOGETHER):  # a prompt would keep the others from drafts
        before = {engine.submit(each): (0, 0, 0) for each in requests[first : first + _TOGETHER]}
        while not all(handle.done for handle in before):
            for handle in engine.step():
                if handle.error:
                    raise handle.error
                done, earlier = handle.completion, before[handle]
                before[handle] = len(done.tokens), done.drafted, done.accepted
                new, drafted, accepted = (
                    a - b for a, b in zip(before[handle], earlier, strict=True)
                )
                if earlier[0]:
                    tokens, rounds = tokens + new, rounds + 1
                    reached.update(range(min(drafted, new)))
                    held.update(range(accepted))
    if not rounds:
        raise ValueError("no reply has a second token, so there was nothing to draft")
    return {
        "rounds": rounds,
        "tokens_a_round": tokens / rounds,
        "accepted_by_position": [held[place] / reached[place] for place in sorted(reached)],
    }


def speeds(model: Any, drafter: Drafter, requests: Sequence[Request]) -> dict[str, float]:
    """After each reply's first token. The engines take turns, once each has answered one."""
    engines = [_engine(model, each, requests, sequences=1) for each in (None, drafter)]
    for engine in engines:
        _timed(engine, requests[-1])
    plain, drafted = zip(*([_timed(e, each) for e in engines] for each in requests), strict=True)
    if [done for done, _ in plain] != [done for done, _ in drafted]:
        raise RuntimeError("the drafter has changed a reply, which is a fault in mxfour")
    tokens = sum(len(done.tokens) - 1 for done, _ in plain)
    if not tokens:
        raise ValueError("no timed reply has a second token; raise --timed")
    return {
        "plain_tokens_per_second": tokens / sum(seconds for _, seconds in plain),
        "tokens_per_second": tokens / sum(seconds for _, seconds in drafted),
    }


def _timed(engine: Engine, request: Request) -> tuple[Completion, float]:
    times = list[float]()
    (done,) = engine.generate([request], lambda *_: times.append(time.perf_counter()))
    return done, times[-1] - times[0]
