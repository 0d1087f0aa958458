from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

from mxfour.generation import _plain
from mxfour.generation._core import Core, Snapshot
from mxfour.generation._engine import Engine, OnToken, context_of, new_core, unwrapped
from mxfour.generation._request import (
    Completion,
    Request,
    draw_seed,
    own_stop_tokens,
    seeds_of,
    token_ids,
)
from mxfour.generation._sizes import NGRAM, Drafter, Sizes
from mxfour.models._backbone import notify
from mxfour.models._settings import beyond_the_sampler
from mxfour.models._sharded import ranks_of
from mxfour.models._stock import Unsupported

_KEPT_BYTES = 256 * 2**20
_CALL_SHARE = 0.9  # of the free memory

# A small cache stays with its model, which saves the next call from capturing graphs again.
_KEPT = WeakKeyDictionary[Any, Core]()


def generate(
    model: Any,
    prompts: Iterable[Iterable[int]],
    max_new_tokens: int = 512,
    *,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int | None = None,
    stop_tokens: Iterable[int] | None = None,
    batch_size: int | None = None,
    on_token: OnToken | None = None,
    drafter: Drafter = None,
) -> list[Completion]:
    """Continues each prompt of token ids. `model` comes from `mxfour.load`, with any adapter.

    A temperature of 0 is greedy. Settings left out are the model's own. With a `seed`, a prompt's
    completion has the same bits whatever the other prompts are. At most `batch_size` run at once.
    `on_token(prompt's index, token)` is called as tokens come. A `drafter` changes the speed alone.
    """
    model = unwrapped(model)
    pattern = pattern_of(model, max_new_tokens, temperature, top_k, top_p, stop_tokens)
    requests = requests_of(model, prompts, pattern, seed)
    return list(complete(model, requests, batch_size, on_token, drafter))


def pattern_of(
    model: Any,
    max_new_tokens: int,
    temperature: float | None,
    top_k: int | None,
    top_p: float | None,
    stop_tokens: Iterable[int] | None,
) -> Request:
    """A request without a prompt."""
    own = model.generation_config
    if temperature is None:
        temperature = first_given(own.temperature, 1) if own.do_sample or top_k or top_p else 0
    return Request(
        [],
        max_new_tokens,
        temperature,
        first_given(top_k, own.top_k, 0),
        first_given(top_p, own.top_p, 1),
        stop_tokens=token_ids(
            model, "stop_tokens", first_given(stop_tokens, own_stop_tokens(model))
        ),
        min_new_tokens=own.min_new_tokens or 0,
        min_p=own.min_p or 0,
        repetition_penalty=own.repetition_penalty or 1,
        presence_penalty=getattr(own, "presence_penalty", None) or 0,
        frequency_penalty=getattr(own, "frequency_penalty", None) or 0,
    )


def first_given(*values: Any) -> Any:
    return next(value for value in values if value is not None)


def requests_of(
    model: Any, prompts: Iterable[Any], pattern: Request, seed: int | None
) -> list[Request]:
    lists, new_tokens = [], pattern.max_new_tokens
    for number, prompt in enumerate(prompts, 1):
        if isinstance(prompt, int) or getattr(prompt, "ndim", 1) == 0:
            raise TypeError("prompts must be a list of prompts; put a single one in a list")
        lists.append(ids := token_ids(model, f"prompt {number}", prompt))
        if not ids:
            raise ValueError(f"prompt {number} is empty")
        if len(ids) + new_tokens > context_of(model):
            raise ValueError(
                f"prompt {number} has {len(ids)} tokens, which with {new_tokens} new ones go past "
                f"the model's context of {context_of(model)}"
            )
    if seed is None:
        seed = ranks_of(model).from_first(draw_seed)
    seeds = seeds_of(lists, seed)
    return [
        replace(pattern, token_ids=ids, seed=own) for ids, own in zip(lists, seeds, strict=True)
    ]


def snapshot_or_notice(model: Any) -> Snapshot | None:
    """None, with a notice, if the engine cannot do all that the model's own settings ask."""
    try:
        for name in beyond_the_sampler(model.generation_config):
            raise Unsupported(name)
        return Snapshot(model)
    except Unsupported as reason:
        notify(reason)
        return None


def complete(
    model: Any,
    requests: Sequence[Request],
    batch_size: int | None,
    on_token: OnToken | None = None,
    drafter: Drafter = None,
) -> Iterator[Completion]:
    """In the requests' order."""
    if batch_size is not None and (not isinstance(batch_size, int) or batch_size < 1):
        raise ValueError(f"batch_size must be at least 1, got {batch_size!r}")
    if (snapshot := snapshot_or_notice(model)) is None:
        return without_engine(model, requests, on_token, drafter)
    return on_engine(model, snapshot, requests, batch_size, on_token, drafter)


def without_engine(
    model: Any,
    requests: Sequence[Request],
    on_token: OnToken | None = None,
    drafter: Drafter = None,
) -> Iterator[Completion]:
    if drafter is not None:
        raise ValueError("a drafter needs the engine, and this runs on transformers' own code")
    return _plain.complete(model, requests, on_token)


def on_engine(
    model: Any,
    snapshot: Snapshot,
    requests: Sequence[Request],
    batch_size: int | None,
    on_token: OnToken | None,
    drafter: Drafter = None,
) -> Iterator[Completion]:
    """With a cache that is sized to the call."""
    if not requests:
        return
    view = snapshot.view
    usual = Sizes.usual(context_of(model), drafter, view)
    sizes = usual._replace(sequences=min(batch_size or usual.sequences, 16384)).for_call(requests)
    core = _KEPT.pop(model, None)  # other threads get their own
    if core is None or not core.serves(view, sizes):
        del core
        core = new_core(view, sizes, _CALL_SHARE)
    longest = max(len(request.token_ids) + request.max_new_tokens for request in requests)
    if longest - 1 > core.sizes.cache_tokens:
        raise MemoryError(
            f"{view.device} has room for a cache of {core.sizes.cache_tokens} tokens, and a prompt "
            f"with its new ones has {longest}"
        )
    yield from Engine.on(model, core, snapshot).stream(requests, on_token)
    if core.ranks.size == 1 and core.bytes <= _KEPT_BYTES and drafter in (None, NGRAM):
        _KEPT[model] = core
