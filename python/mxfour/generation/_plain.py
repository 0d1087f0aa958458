"""transformers' own loop with our sampler, one prompt at a time."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationMixin, LogitsProcessorList

from mxfour._native import SCORED_A_ROW, native
from mxfour.generation._request import Completion, Request, not_finite
from mxfour.models._backbone import on_stock_layers


def complete(
    model: Any, requests: Sequence[Request], on_token: Callable[[int, int], None] | None
) -> Iterator[Completion]:
    for index, request in enumerate(requests):
        yield _run(model, request, partial(on_token or (lambda *_: None), index))


def _run(model: Any, request: Request, on_token: Callable[[int], None]) -> Completion:
    ids = torch.tensor([request.token_ids], device=model.device)
    stops, completion = list(request.stop_tokens or ()), Completion()
    scored = ids.new_empty((1, SCORED_A_ROW, 2), dtype=torch.int32)
    filters = request.temperature, request.top_k, request.top_p, request.min_p

    def draw(so_far: Tensor, scores: Tensor) -> Tensor:
        """Leaves the greedy loop no other choice."""
        position = so_far.shape[1] - 1
        native.sample(scores.float().contiguous(), *filters, [request.seed], [position], scored)
        token, log_prob = int(scored[0, 0, 0]), float(scored.view(torch.float32)[0, 0, 1])
        if math.isnan(log_prob):
            raise not_finite(len(completion.tokens) + 1)
        completion.tokens.append(token)
        completion.log_probs.append(log_prob)
        completion.stopped = token in stops
        on_token(token)
        return torch.full_like(scores, -torch.inf).index_fill_(1, scored[0, 0, :1].long(), 0)

    with on_stock_layers():
        GenerationMixin.generate(
            model,
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=request.max_new_tokens,
            do_sample=False,
            num_beams=1,
            eos_token_id=stops or None,
            pad_token_id=0,
            logits_processor=LogitsProcessorList([draw]),
        )
    return completion
