"""A whole LoRA step, beside transformers and PEFT on BF16 weights."""

import gc
from argparse import Namespace
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any

import torch
from peft import LoraConfig, get_peft_model

from mxfour._ranks import Ranks
from mxfour.bench.setup import set_up
from mxfour.bench.shapes import MODELS
from mxfour.bench.timing import wall_clock
from mxfour.bench.whole import config_of, packed_model, peer_context, peer_model
from mxfour.kernels import choose_device
from mxfour.models import deepseek_v4
from mxfour.models._keeping import Plan
from mxfour.train import _memory
from mxfour.train._batches import Batch
from mxfour.train._learner import Learner, enable_checkpointing
from mxfour.train.settings import Settings

RANK = 32
PEER = "transformers + PEFT"

_UNTIMED_STEPS = 2
_TIMED_STEPS = 5
_ENOUGH_SECONDS = 4

Step = Callable[[Batch, Plan | None], float]


@dataclass
class Row:
    model: str
    trainer: str
    expert_rank: int  # 0 for adapters on attention alone
    tokens: int
    keeps: str = "the layers' inputs"
    tokens_per_second: float | None = None  # None if it does not fit
    peak_gib: float | None = None
    reserved_gib: float | None = None
    estimated_gib: float | None = None
    losses: tuple[float, float] | None = None  # of the first and the last step


def bench(arguments: Namespace) -> None:
    if choose_device(arguments.device).type != "cuda":
        raise ValueError("bench train needs a GPU")
    step = f"one sequence, rank {RANK} on attention, AdamW"
    sizes = [*product(arguments.tokens or [4096], arguments.max_memory or [None])]
    cases = sizes, arguments.expert_ranks or [0, 8], not arguments.no_peers
    with set_up(arguments, step=step) as (device, _, results):
        for name in arguments.shapes or MODELS:
            for row in _run(name, *cases, device):
                print(_line(row), flush=True)
                results.add(row)


def _run(
    name: str,
    sizes: list[tuple[int, float | None]],
    expert_ranks: list[int],
    with_peers: bool,
    device: torch.device,
) -> Iterator[Row]:
    """`sizes` are tokens and GiB."""
    config = config_of(name)
    for expert_rank in expert_ranks:
        targets = ("attention", "experts") if expert_rank else ("attention",)
        settings = Settings(rank=RANK, expert_rank=expert_rank or None, targets=targets)
        model, rows = _memory.Sizes.of(config, targets), []
        gc.collect()
        for tokens, budget in sizes:
            job = _memory.Job(model, replace(settings, max_memory=budget), tokens, device, device)
            job = job.planned(job.room(Ranks(alone=True)))
            row = Row(name, "mxfour", expert_rank, tokens, str(job.plan or Row.keeps))
            row.estimated_gib = job.needs()[device] / _memory.GIB
            rows.append((row, job.plan))
        yield from _measure(rows, _ours, config, settings, device)
    if with_peers:
        rows = [(Row(name, PEER, 0, tokens), None) for tokens in dict(sizes)]
        yield from _measure(rows, _peer, config, Settings(), device)


def _ours(config: Any, settings: Settings, generator: torch.Generator) -> Step:
    learner = Learner(packed_model(config, generator), settings)

    def step(batch: Batch, plan: Plan | None) -> float:
        learner.passes.plan = plan
        return learner.step(1, [batch], settings.learning_rate)[0]

    return step


def _peer(config: Any, settings: Settings, generator: torch.Generator) -> Step:
    base = peer_model(config, generator)
    if config.model_type == deepseek_v4.MODEL_TYPE:  # which has eager attention alone
        targets = [f"self_attn.{name}" for name in deepseek_v4.ADAPTED_PROJECTIONS]
    else:
        targets = [f"{letter}_proj" for letter in "qkvo"]
        base.set_attn_implementation("flex_attention")
    enable_checkpointing(base)
    lora = LoraConfig(r=RANK, lora_alpha=RANK, target_modules=targets)
    model = get_peft_model(base, lora).train()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, settings.learning_rate, fused=True)

    def step(batch: Batch, _plan: Plan | None) -> float:
        ids = batch.ids.to(generator.device)
        optimizer.zero_grad()
        with peer_context(config, generator.device):
            loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        return float(loss.detach())

    return step


def _measure(
    rows: list[tuple[Row, Plan | None]],
    build: Callable[[Any, Settings, torch.Generator], Step],
    config: Any,
    settings: Settings,
    device: torch.device,
) -> Iterator[Row]:
    """Fills in the rows. Wall clock, the median of a few steps on one random sequence."""
    step = None
    for row, plan in rows:
        gc.collect()
        torch.cuda.empty_cache()
        ids = torch.randint(
            config.vocab_size, (1, row.tokens), generator=torch.Generator().manual_seed(0)
        )
        try:
            step = step or build(config, settings, torch.Generator(device).manual_seed(0))
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
            losses: list[float] = []
            take = partial(_take_step, step, batch_of(ids), plan, losses)
            wall_clock(take, _UNTIMED_STEPS, _ENOUGH_SECONDS)
            seconds = wall_clock(take, _TIMED_STEPS, _ENOUGH_SECONDS)
        except torch.OutOfMemoryError:
            pass
        else:
            row.tokens_per_second = row.tokens / seconds
            row.peak_gib = torch.cuda.max_memory_allocated() / _memory.GIB
            row.reserved_gib = torch.cuda.max_memory_reserved() / _memory.GIB
            row.losses = losses[0], losses[-1]
        yield row


def batch_of(ids: torch.Tensor) -> Batch:
    places = torch.arange(ids.shape[1])
    return Batch(ids, places[None], places[:-1], ids[:, 1:])


def _take_step(step: Step, batch: Batch, plan: Plan | None, losses: list[float]) -> None:
    losses.append(step(batch, plan))
    torch.cuda.synchronize()


def _line(row: Row) -> str:
    experts = f", rank {row.expert_rank} on experts" if row.expert_rank else ""
    label = f"{row.model:>13}{row.tokens:>7} tokens  {row.trainer + experts:<28}"
    if row.losses is None:
        return f"{label}does not fit"
    estimate = f", {row.estimated_gib:.1f} estimated" if row.estimated_gib else ""
    return (
        f"{label}{row.tokens_per_second:>8,.0f} tokens/s  peak {row.peak_gib:.2f} GiB "
        f"({row.reserved_gib:.1f} reserved{estimate})  "
        f"loss {row.losses[0]:.3f} to {row.losses[1]:.3f}; keeps {row.keeps}"
    )
