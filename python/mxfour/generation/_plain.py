"""transformers' own loop with our sampler, one prompt at a time."""

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationMixin, LogitsProcessorList
from transformers.generation import logits_process as stock

from mxfour._native import SCORED_A_ROW, native
from mxfour.generation._request import Completion, Request, not_finite
from mxfour.models._backbone import on_stock_layers
from mxfour.models._settings import FILTERS, beyond_the_sampler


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
    if warpers := _warpers(model.generation_config, request):
        filters = 1, 0, 1, 0
    # The logits before transformers' processors, of each pass since the last draw.
    raw = list[Tensor]()

    def draw(so_far: Tensor, scores: Tensor) -> Tensor:
        """Leaves the greedy loop no other choice."""
        position = so_far.shape[1] - 1
        counts = torch.bincount(so_far[0, ids.shape[1] :], minlength=scores.shape[1])
        scores = (
            scores - request.frequency_penalty * counts - request.presence_penalty * (counts > 0)
        )
        native.sample(
            warpers(so_far, scores).float().contiguous(),
            *filters,
            [request.seed],
            [position],
            scored,
        )
        token = int(scored[0, 0, 0])
        if scored.view(torch.float32)[0, 0, 1].isnan() or math.isnan(
            log_prob := float(raw[0].log_softmax(0)[token])
        ):
            raise not_finite(len(completion.tokens) + 1)
        raw.clear()
        completion.tokens.append(token)
        completion.log_probs.append(log_prob)
        completion.stopped = token in stops
        on_token(token)
        return torch.full_like(scores, -torch.inf).index_fill_(1, scored[0, 0, :1].long(), 0)

    def note(_model: Any, _inputs: Any, output: Any) -> None:
        if threading.get_ident() == thread:
            raw.append(output.logits[0, -1].float())

    thread = threading.get_ident()
    with on_stock_layers(), model.register_forward_hook(note):
        GenerationMixin.generate(
            model,
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=request.max_new_tokens,
            do_sample=False,
            num_beams=1,
            num_return_sequences=1,
            eos_token_id=stops or None,
            pad_token_id=0,
            logits_processor=LogitsProcessorList([draw]),
        )
    return completion


def _warpers(own: Any, request: Request) -> Any:
    """All filters in transformers' order, if the model asks for one that our sampler lacks."""
    steps = [
        (stock.TemperatureLogitsWarper, float(request.temperature), 1),
        (stock.TopHLogitsWarper, own.top_h, None),
        (stock.TopKLogitsWarper, request.top_k, 0),
        (stock.TopPLogitsWarper, request.top_p, 1),
        (stock.MinPLogitsWarper, request.min_p, 0),
        (stock.TypicalLogitsWarper, own.typical_p, 1),
        (stock.EpsilonLogitsWarper, own.epsilon_cutoff, 0),
        (stock.EtaLogitsWarper, own.eta_cutoff, 0),
    ]
    is_needed = request.temperature > 0 and any(name in FILTERS for name in beyond_the_sampler(own))
    return LogitsProcessorList(
        kind(value) for kind, value, off in steps if is_needed and value not in (None, off)
    )
