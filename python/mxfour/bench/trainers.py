"""Training other than by `finetune`, against what its parts take alone. It needs TRL."""

import gc
import tempfile
import time
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from statistics import median
from typing import Any

import torch
import trl
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import PreTrainedTokenizerFast, Trainer, TrainerCallback, TrainingArguments
from transformers.trainer_callback import PrinterCallback

import mxfour
from mxfour._native import PAGE_TOKENS, Owned, native
from mxfour.bench.engine import Figures, Row
from mxfour.bench.setup import set_up
from mxfour.bench.shapes import TRAINER_CASES
from mxfour.bench.timing import wall_clock
from mxfour.bench.train import RANK, batch_of
from mxfour.bench.whole import config_of, packed_model
from mxfour.generated import random_normal
from mxfour.kernels import choose_device, forced_kernels
from mxfour.train._learner import Learner, enable_checkpointing
from mxfour.train.settings import Settings
from mxfour.trl import GRPOTrainer, SFTTrainer

_STEPS, _UNTIMED_STEPS = 11, 2


def bench(arguments: Namespace) -> None:
    if choose_device(arguments.device).type != "cuda":
        raise ValueError("bench trainers needs a GPU")
    with set_up(arguments) as (device, _, results), tempfile.TemporaryDirectory() as out:
        for name in arguments.shapes or ["gpt-oss-20b"]:
            cases = Cases(config_of(name), device, out)
            for case in arguments.cases or TRAINER_CASES:
                gc.collect()
                for figure in getattr(cases, case)():
                    results.add(row := Row(name, *figure))
                    print(f"{name}, {row.case}: {row.value:,.2f} {row.unit}", flush=True)


class Cases:
    """With adapters on attention, and random tokens."""

    def __init__(self, config: Any, device: torch.device, out: str) -> None:
        self.config, self.device, self.out = config, device, out
        words = {f"t{index}": index for index in range(config.vocab_size)}
        core = Tokenizer(models.WordLevel(words, "t0"))
        core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        self.tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, eos_token="t0")

    def loops(self, tokens: int = 4096) -> Figures:
        """A step on one sequence, by each way of taking it."""
        rows = [{"input_ids": self._ids(tokens)} for _ in range(_STEPS)]
        for checkpointing in (False, True):
            settings = Settings(rank=RANK, targets=("attention",), checkpointing=checkpointing)
            learner = Learner(self._base(), settings)  # without a plan, as the others are
            batch = batch_of(torch.tensor([rows[0]["input_ids"]]))
            seconds = {"finetune": _typical(partial(learner.step, 1, [batch], 1e-4))}
            model = learner.model
            del model.get_base_model().base_model.mxfour_passes, learner
            seconds["a bare loop"] = _typical(_bare_step(model, batch.ids.to(self.device)))
            given = self._arguments(
                max_steps=_STEPS,
                per_device_train_batch_size=1,
                gradient_checkpointing=checkpointing,
            )
            labelled = [row | {"labels": row["input_ids"]} for row in rows]
            seconds["Trainer"] = _step_seconds(
                Trainer(model, TrainingArguments(**given), train_dataset=labelled)
            )
            seconds["SFTTrainer"] = _step_seconds(
                SFTTrainer(
                    model,
                    trl.SFTConfig(**given, max_length=None),
                    train_dataset=Dataset.from_list(rows),
                    processing_class=self.tokenizer,
                )
            )
            for name, own in seconds.items():
                yield name + " with checkpointing" * checkpointing, tokens / own, "tokens/s"

    def score(self, tokens: int = 16384) -> Figures:
        model = mxfour.add_lora(self._base(), RANK, expert_rank=8)
        with torch.no_grad():
            seconds = _typical(partial(mxfour.score, model, [self._ids(tokens)]))
        yield f"scoring {tokens:,}, with rank 8 on the experts too", tokens / seconds, "tokens/s"

    def grpo(
        self, prompts: int = 32, length: int = 256, group: int = 8, reply: int = 512
    ) -> Figures:
        """The second step of two, in passes of two groups, with TRL's default of checkpointing."""
        model = mxfour.add_lora(self._base(), RANK, ["attention"])
        texts = [self.tokenizer.decode(self._ids(length)) for _ in range(2 * prompts)]
        arguments = self._arguments(
            max_steps=2,
            per_device_train_batch_size=2 * group,
            gradient_accumulation_steps=prompts // 2,
            num_generations=group,
            max_completion_length=reply,
            generation_kwargs={"min_new_tokens": reply},
        )
        trainer = GRPOTrainer(
            model,
            lambda completions, **_: [float(len(text)) for text in completions],
            trl.GRPOConfig(**arguments),
            train_dataset=Dataset.from_dict({"prompt": texts}),
            processing_class=self.tokenizer,
        )
        whole = _step_seconds(trainer, untimed=1)

        ids = [own for _ in range(prompts) for own in [self._ids(length)] * group]
        start = time.perf_counter()
        done = mxfour.generate(model, ids, reply, temperature=1, top_k=0, stop_tokens=[])
        rollout = time.perf_counter() - start
        rows = torch.tensor(
            [a + b.tokens for a, b in zip(ids, done, strict=True)], device=self.device
        )
        enable_checkpointing(model.get_base_model())

        def train() -> None:
            for part in rows.split(2 * group):
                labels = part.index_fill(1, torch.arange(length, device=self.device), -100)
                model.train()(input_ids=part, labels=labels).loss.backward()
            torch.cuda.synchronize()

        training = wall_clock(train, 1)
        yield f"a GRPO step, {prompts} x {group} x ({length} + {reply})", whole, "s"
        yield "its rollout alone", rollout, "s"
        yield "its training passes alone", training, "s"
        yield "the step against those", whole / (rollout + training), "x"

    def attention(self) -> Figures:
        """One layer's, forward and backward. Ours includes the rotation and the sinks."""
        for length in (4096, 16384, 32768):
            operations = 7 * length**2 * self.config.num_attention_heads * self.config.head_dim
            for name, make in {"mxfour": _our_attention, "cuDNN": _cudnn_attention}.items():
                seconds = _typical(make(self.config, self.device, length), 2**16 // length)
                yield f"attention for {length:,}, {name}", operations / seconds / 1e12, "TFLOP/s"

    def _base(self) -> Any:
        gc.collect()
        return packed_model(self.config, torch.Generator(self.device).manual_seed(0))

    def _ids(self, length: int) -> list[int]:
        return torch.randint(1, self.config.vocab_size, (length,), device="cpu").tolist()

    def _arguments(self, **given: Any) -> dict[str, Any]:
        quiet = {"save_strategy": "no", "logging_strategy": "no", "report_to": "none"}
        return {"output_dir": self.out, "bf16": True, "disable_tqdm": True, **quiet, **given}


def _typical(call: Callable[[], object], repeats: int = 1) -> float:
    def whole() -> None:
        for _ in range(repeats):
            call()
        torch.cuda.synchronize()

    wall_clock(whole, _UNTIMED_STEPS)
    return wall_clock(whole, _STEPS - _UNTIMED_STEPS) / repeats


def _bare_step(model: Any, ids: torch.Tensor) -> Callable[[], None]:
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-4)

    def step() -> None:
        model(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def _step_seconds(trainer: Any, untimed: int = _UNTIMED_STEPS) -> float:
    ends = list[float]()

    class Clock(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            torch.cuda.synchronize()
            ends.append(time.perf_counter())

    trainer.remove_callback(PrinterCallback)
    trainer.add_callback(Clock())
    trainer.train()
    trainer.accelerator.unwrap_model(trainer.model, keep_fp32_wrapper=False)
    return median(b - a for a, b in pairwise(ends[untimed - 1 :]))


def _our_attention(config: Any, device: torch.device, length: int) -> Callable[[], None]:
    heads, kv_heads, size = config.num_attention_heads, config.num_key_value_heads, config.head_dim
    normal = partial(random_normal, generator=torch.Generator(device).manual_seed(0))
    qkv, grad = normal((length, heads + 2 * kv_heads, size)), normal((length, heads, size))
    sinks, angles = normal((heads,)), normal((length, size // 2))
    turns = torch.cat([angles.cos(), angles.sin()], 1)
    out, grad_qkv = torch.empty_like(grad), torch.empty_like(qkv)
    totals = qkv.new_empty((length, heads), dtype=torch.float32)
    cache = qkv.new_empty((0, kv_heads, 2, PAGE_TOKENS * size))
    no_pages = torch.empty(0, dtype=torch.int32, device="cpu")
    forward = Owned(native.plan_attention(cache, heads, 0, [0], [length], no_pages))
    backward = Owned(native.plan_attention_backward(qkv, heads, 0, [length]))
    rest = None, None, forced_kernels(device), out, totals

    def call() -> None:
        native.attend(forward.number, qkv, cache, turns, size**-0.5, sinks, *rest)
        native.attend_backward(backward.number, qkv, turns, size**-0.5, *rest, grad, grad_qkv)

    return call


def _cudnn_attention(config: Any, device: torch.device, length: int) -> Callable[[], None]:
    normal = partial(random_normal, generator=torch.Generator(device).manual_seed(0))
    counts = config.num_attention_heads, *[config.num_key_value_heads] * 2
    q, k, v = (normal((1, heads, length, config.head_dim)).requires_grad_() for heads in counts)
    grad = normal(q.shape)

    def call() -> None:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            attend = torch.nn.functional.scaled_dot_product_attention
            torch.autograd.grad(attend(q, k, v, is_causal=True, enable_gqa=True), (q, k, v), grad)

    return call
