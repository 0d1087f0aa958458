import operator
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

from mxfour.generation import _plain
from mxfour.generation._fast import FastPath
from mxfour.generation._sequences import Completion, Job, Sampling, seeds_of
from mxfour.generation._weights import Unsupported
from mxfour.models import _gpt_oss
from mxfour.models._sharded import ranks_of

MAX_BATCH = 64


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
    batch_size: int = MAX_BATCH,
    on_token: Callable[[int, int], None] | None = None,
) -> list[Completion]:
    """Continues each prompt of token ids. `model` comes from `mxfour.load`, with any adapter.

    A temperature of 0 is greedy. Settings left out are the model's own. With a `seed`, a prompt's
    completion has the same bits whatever the other prompts are. `on_token(prompt's index, token)`
    is called as tokens come.
    """
    model = unwrapped(model)
    sampling = sampling_of(model, temperature, top_k, top_p, stop_tokens)
    jobs = jobs_of(model, prompts, max_new_tokens, seed)
    return list(complete(model, jobs, sampling, batch_size, on_token))


def unwrapped(model: Any) -> Any:
    if not hasattr(model, "get_base_model"):
        return model
    if model.active_peft_config.is_prompt_learning:
        raise ValueError("a learned prompt needs the PEFT model's own generate()")
    return model.get_base_model()


def sampling_of(
    model: Any,
    temperature: float | None,
    top_k: int | None,
    top_p: float | None,
    stop_tokens: Iterable[int] | None,
) -> Sampling:
    own = model.generation_config
    if temperature is None:
        temperature = first_given(own.temperature, 1) if own.do_sample or top_k or top_p else 0
    stops = token_ids(model, "stop_tokens", first_given(stop_tokens, own.eos_token_id, ()))
    top_k, top_p = first_given(top_k, own.top_k, 0), first_given(top_p, own.top_p, 1)
    return Sampling(temperature, top_k, top_p, tuple(stops))


def first_given(*values: Any) -> Any:
    return next(value for value in values if value is not None)


def context_of(model: Any) -> int:
    return int(getattr(model.config, "max_position_embeddings", sys.maxsize))


def token_ids(model: Any, name: str, given: Any) -> list[int]:
    """From one id or many."""
    given = given.tolist() if hasattr(given, "tolist") else given
    try:
        ids = list(map(operator.index, [given] if isinstance(given, int) else given))
    except TypeError:
        raise TypeError(f"{name} must be token ids, got {repr(given)[:60]}") from None
    if ids and not 0 <= min(ids) <= max(ids) < model.config.vocab_size:
        raise ValueError(f"{name} must have ids from 0 to {model.config.vocab_size - 1}")
    return ids


def jobs_of(model: Any, prompts: Iterable[Any], new_tokens: int, seed: int | None) -> list[Job]:
    if not isinstance(new_tokens, int) or new_tokens < 1:
        raise ValueError(f"max_new_tokens must be at least 1, got {new_tokens!r}")
    lists = []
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
        seed = ranks_of(model).from_first(lambda: int(torch.randint(2**62, (), device="cpu")))
    return [
        Job(ids, new_tokens, own) for ids, own in zip(lists, seeds_of(lists, seed), strict=True)
    ]


def fall_back(reason: Unsupported) -> None:
    warnings.warn(f"the fast decoder lacks {reason}, so transformers' own loop runs", stacklevel=3)


def complete(
    model: Any,
    jobs: Sequence[Job],
    sampling: Sampling,
    batch_size: int,
    on_token: Callable[[int, int], None] | None = None,
) -> Iterator[Completion]:
    """In the jobs' order, a batch at a time."""
    if not 1 <= batch_size <= MAX_BATCH:
        raise ValueError(f"batch_size must be from 1 to {MAX_BATCH}, got {batch_size}")
    fast = None
    if model.config.model_type == _gpt_oss.MODEL_TYPE:
        try:
            fast = FastPath(model)
        except Unsupported as reason:
            fall_back(reason)
    step = batch_size if fast else 1
    for first in range(0, len(jobs), step):

        def on_tokens(tokens: list[int | None], first: int = first) -> None:
            for index, token in enumerate(tokens, first):
                if on_token and token is not None:
                    on_token(index, token)

        if fast:
            yield from fast.run(jobs[first : first + step], sampling, on_tokens)
        else:
            yield _plain.run(model, jobs[first], sampling, on_tokens)
    if fast:
        fast.close()
