"""Whole texts' log-probabilities, with the bits that the engine gives the same tokens."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from mxfour.generation._engine import context_of
from mxfour.generation._request import token_ids
from mxfour.models._backbone import FAMILIES, hidden_states, notify, on_stock_layers
from mxfour.models._head import logit_scale, plain_head
from mxfour.models._stock import Unsupported
from mxfour.ops._head import Head

_PASS_TOKENS = 2**15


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
    if model.config.model_type in FAMILIES:
        try:
            return [each for some in _passes(lists) for each in _natively(model, some, temperature)]
        except Unsupported as reason:
            notify(reason)
    with on_stock_layers():
        return [_from_logits(model, ids, temperature) for ids in lists]


def _passes(texts: list[list[int]]) -> Iterator[list[list[int]]]:
    first = tokens = 0
    for index, text in enumerate(texts):
        if tokens and tokens + len(text) > _PASS_TOKENS:
            yield texts[first:index]
            first, tokens = index, 0
        tokens += len(text)
    if tokens:
        yield texts[first:]


def _natively(model: Any, texts: list[list[int]], temperature: float) -> Iterable[Tensor]:
    if hasattr(model, "get_base_model"):
        if model.active_peft_config.is_prompt_learning:
            raise Unsupported("a learned prompt")
        model = model.get_base_model()
    head = Head(plain_head(model), logit_scale(model.config), temperature)
    ids = torch.tensor([token for text in texts for token in text], device="cpu")
    positions = torch.cat([torch.arange(len(text), device="cpu") for text in texts])
    places = positions.nonzero()[:, 0]
    rows, targets = ((places - 1).to(model.device), ids[places].to(model.device))
    hidden = hidden_states(model.base_model, ids, positions).index_select(0, rows)
    return head.log_probs(hidden, targets).split([len(text) - 1 for text in texts])


def _from_logits(model: Any, text: list[int], temperature: float) -> Tensor:
    ids = torch.tensor(text, device=model.device)
    logits = model(input_ids=ids[None], use_cache=False).logits[0, -len(text) : -1].float()
    return -torch.nn.functional.cross_entropy(logits / temperature, ids[1:], reduction="none")
