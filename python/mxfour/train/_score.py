"""Whole texts' log-probabilities, with the bits that the engine gives the same tokens."""

import math
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mxfour.generation._engine import context_of
from mxfour.generation._request import token_ids
from mxfour.models._backbone import FAMILIES, hidden_states, notify, on_stock_layers
from mxfour.models._head import logit_scale, plain_head, select
from mxfour.models._stock import Unsupported
from mxfour.ops._head import Head

_PASS_TOKENS = 2**15

Text = tuple[list[int], list[int]]  # its ids, and the places of those that are wanted


def score(model: Any, texts: Iterable[Iterable[int]], temperature: float = 1.0) -> list[Tensor]:
    """For each text of n token ids, FP32 [n - 1]: the log-probability of every token but the first.

    `model` comes from `mxfour.load`, with any adapter. The results have gradients if that does.
    """
    if not 0 < temperature < math.inf:
        raise ValueError(f"temperature must be positive, got {temperature}")
    lists = []
    for number, text in enumerate(texts, 1):
        if isinstance(text, int) or getattr(text, "ndim", 1) == 0:
            raise TypeError("texts must be a list of texts; put a single one in a list")
        lists.append(ids := token_ids(model, f"text {number}", text))
        if not 1 <= len(ids) <= context_of(model):
            raise ValueError(
                f"text {number} must have from 1 to {context_of(model)} tokens, got {len(ids)}"
            )
    places = [(ids, list(range(1, len(ids)))) for ids in lists]
    return [log_probs for log_probs, _ in _results(model, places, temperature, False)]


def judge(model: Any, texts: list[Text]) -> list[tuple[Tensor, Tensor]]:
    """At each text's places, its token's log-probability and whether that is the likeliest."""
    return _results(model, texts, 1, True)


def _results(model: Any, texts: list[Text], temperature: float, ranks: bool) -> list[Any]:
    if model.config.model_type in FAMILIES:
        try:
            passes = _passes(texts)
            return [each for some in passes for each in _natively(model, some, temperature, ranks)]
        except Unsupported as reason:
            notify(reason)
    with on_stock_layers():
        return [_from_logits(model, *text, temperature) for text in texts]


def _passes(texts: list[Text]) -> Iterator[list[Text]]:
    first = tokens = 0
    for index, (ids, _) in enumerate(texts):
        if tokens and tokens + len(ids) > _PASS_TOKENS:
            yield texts[first:index]
            first, tokens = index, 0
        tokens += len(ids)
    if tokens:
        yield texts[first:]


def _natively(model: Any, texts: list[Text], temperature: float, ranks: bool) -> Iterable[Any]:
    if hasattr(model, "get_base_model"):
        if model.active_peft_config.is_prompt_learning:
            raise Unsupported("a learned prompt")
        model = model.get_base_model()
    head = Head(plain_head(model), logit_scale(model.config), temperature)
    tokens, positions, rows, wanted = (list[int]() for _ in range(4))
    for ids, places in texts:
        rows += (len(tokens) + place - 1 for place in places)
        wanted += (ids[place] for place in places)
        tokens += (read := ids[:-1] or ids)  # nothing is predicted from the last
        positions += range(len(read))
    index = partial(torch.tensor, dtype=torch.int64, device="cpu")
    hidden = hidden_states(model.base_model, index(tokens), index(positions))
    hidden, targets = (
        hidden.index_select(0, index(rows).to(model.device)),
        index(wanted).to(model.device),
    )
    sizes = [len(places) for _, places in texts]
    if not ranks:
        return ((each, None) for each in head.log_probs(hidden, targets).split(sizes))
    found = head.scores(hidden, targets)
    return zip(found.log_probs.split(sizes), found.is_likeliest.bool().split(sizes), strict=True)


def _from_logits(
    model: Any, text: list[int], places: list[int], temperature: float
) -> tuple[Tensor, Tensor]:
    ids, read = torch.tensor(text, device=model.device), max(1, len(text) - 1)
    chosen = ids.new_tensor(places)
    logits = model(input_ids=ids[None, :read], use_cache=False).logits
    logits = select(logits, chosen - 1 + logits.shape[1] - read)[0].float()  # past a learned prompt
    losses = torch.nn.functional.cross_entropy(logits / temperature, ids[chosen], reduction="none")
    return -losses, logits.argmax(1) == ids[chosen]
