"""A whole run: check everything, then train, saving so that a stop loses nothing."""

import math
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import Any

import torch

from mxfour._loading import from_source
from mxfour._ranks import Ranks, joined
from mxfour.data._tables import Source, sources_of
from mxfour.kernels import available_kernels, choose_device, forced_kernels
from mxfour.models import _attention, deepseek_v4
from mxfour.models._backbone import is_native
from mxfour.models._origin import origin_of
from mxfour.models._private import attention_of
from mxfour.models._source import Source as ModelSource
from mxfour.models._source import Where, open_source
from mxfour.train import _memory, _preview
from mxfour.train._batches import Batch, Plan, pack
from mxfour.train._data import Data
from mxfour.train._examples import digest
from mxfour.train._learner import Learner
from mxfour.train._report import BEFORE, conclude, is_best, plot, progress, say
from mxfour.train._start import adopting, starting
from mxfour.train._state import BEST, FORMAT_1_KEPT, PLOT, Folder, Identity, State, model_digests
from mxfour.train._stopping import Stopped, Stopper
from mxfour.train.settings import Settings

MAX_WEIGHT = 100


@dataclass(frozen=True)
class Result:
    log: list[dict[str, Any]]  # as in log.jsonl: an entry for each step that is saved
    finished: bool


def finetune(
    model: Where,
    data: Source,
    out: Where | None,
    *,
    data_weights: Sequence[float] | None = None,
    eval_data: Source | None = None,
    adapter: Where | None = None,
    any_base: bool = False,
    device: str | torch.device | None = None,
    experts_device: str | torch.device | None = None,
    resume: bool = False,
    overwrite: bool = False,
    cancel: threading.Event | None = None,
    revision: str | None = None,
    dry_run: bool = False,
    **settings: Any,
) -> Result:
    """Trains a LoRA adapter for `model` on `data`, into the folder `out`.

    `data` names a file, a folder or a data set, is a list of records or a `datasets` object, or is
    a list of those. `settings` are the command's other flags, with underscores.

    Setting `cancel` from any thread
    stops the run at the next op and saves the last whole step. SIGINT, SIGTERM and SIGHUP do the
    same, and then go to the handlers that they had before. Under torchrun, or in a process group,
    every rank calls this alike, and they stop together after the step in flight.
    """
    chosen = Settings(**settings)
    given = _Given(
        sources_of(data), data_weights, None if eval_data is None else sources_of(eval_data)
    )
    with joined(device) as (ranks, device), ExitStack() as stack:
        stopper = Stopper(cancel, ranks)
        home = device if experts_device is None else choose_device(experts_device)
        if dry_run:
            with open_source(model, revision, adapter, weights=False) as source:
                chosen = adopting(source.adapter, chosen, settings.keys())
                job = _Job(source, given, chosen, (device, home), datetime.now(), stopper)
            _preview.show(job.data)
            job.plan_memory(ranks)
            return Result([], finished=False)
        if out is None:
            raise ValueError("out must name a folder, except for a dry run")
        folder = Folder(Path(out).expanduser())
        saved = ranks.from_first(lambda: stack.enter_context(folder.claim(resume, overwrite)))
        if saved:
            chosen = Settings.resuming(saved.identity.settings, settings)
        now = ranks.from_first(lambda: datetime.now().replace(microsecond=0))
        started = datetime.fromisoformat(saved.identity.started) if saved else now
        # Seeding reaches every card, but a rank must not open its neighbours'.
        cards = range(torch.cuda.device_count()) if ranks.size == 1 else [device.index or 0]
        stack.enter_context(torch.random.fork_rng(cards if device.type == "cuda" else ()))
        try:
            with open_source(model, revision, adapter) as source:
                source = starting(source, folder.path)
                chosen = adopting(source.adapter, chosen, settings.keys())
                job = _Job(source, given, chosen, (device, home), started, stopper, saved)
                run = _Run(source, job, folder, saved, stopper, any_base)
        except Stopped:
            return Result(saved.log if saved else [], finished=False)
        if resume:
            say(f"Resuming after step {len(saved.log)}" if saved else f"Nothing to resume in {out}")
        with stopper.holding_signals():
            run.train()
        return Result(run.state.log, len(run.state.log) >= run.plan.steps)


@dataclass(frozen=True)
class _Given:
    data: list[Source]
    weights: Sequence[float] | None
    held_out: list[Source] | None

    def __post_init__(self) -> None:
        if self.weights is not None and (
            len(self.weights) != len(self.data)
            or not all(0 < w <= MAX_WEIGHT for w in self.weights)
        ):
            raise ValueError(
                f"--data-weights must be {len(self.data)} numbers, one for each of --data, above 0 "
                f"and at most {MAX_WEIGHT}; got {list(self.weights)}"
            )


class _Job:
    """What can be known without the weights."""

    def __init__(
        self,
        source: ModelSource,
        given: _Given,
        settings: Settings,
        devices: tuple[torch.device, torch.device],
        started: datetime,
        stopper: Stopper,
        saved: State | None = None,
    ) -> None:
        self.settings, self.devices, self.started = settings, devices, started
        self.data = Data(source, settings, started)
        config, ranks = self.data.config, stopper.ranks
        deepseek_v4.check_targets(config, settings.targets)
        sizes = _memory.Sizes.of(config, settings.targets).among(
            ranks.size if settings.expert_parallel else 1
        )
        self.data.read(given.data, given.held_out, say, stopper.check, given.weights)
        examples, held_out, length = self.data.examples, self.data.held_out, self.data.length
        self.is_v4 = config.model_type == deepseek_v4.MODEL_TYPE
        if self.is_v4 and saved and saved.version == 1:  # which packed none of its examples
            self.settings = settings = replace(settings, packing=False)
            saved.identity.settings["packing"] = False
        can_pack = sizes.windowed is not None if self.is_v4 else _attention.supports(config)
        self.packing = settings.packing and can_pack
        self.plan = Plan(examples, settings, length, self.packing)
        again = f", {self.plan.epochs} times over" if self.plan.epochs > 1 else ""
        say(
            f"{self.plan.steps:,} steps on {len(examples):,} examples{again}; "
            f"{len(held_out):,} held out"
        )
        if settings.accumulate % ranks.size:
            say(
                f"A step's {settings.accumulate} sequences do not divide among {ranks.size} ranks, "
                f"so some will wait; --accumulate {ranks.size} would keep all busy."
            )
        lengths = [len(example.tokens) for example in examples + held_out]
        longest = min(length, sum(lengths)) if self.packing else max(lengths)
        self.memory = _memory.Job(sizes, settings, longest, *devices)

    def plan_memory(self, ranks: Ranks) -> _memory.Job:
        job, summary = self.memory.check(ranks)
        say(f"Memory: {summary}")
        if job.plan:
            say(f"The forward pass keeps {job.plan}.")
        return job


class _Run:
    def __init__(
        self,
        source: ModelSource,
        job: _Job,
        folder: Folder,
        saved: State | None,
        stopper: Stopper,
        any_base: bool,
    ) -> None:
        """Writes nothing, and loads the weights only when all else has passed."""
        self.folder, self.stopper, self.plan = folder, stopper, job.plan
        self.settings = settings = job.settings
        self.device, home = job.devices
        self.ranks = ranks = stopper.ranks
        self.held_out = pack(job.data.held_out, job.data.length, job.packing)
        memory = job.plan_memory(ranks)
        identity = Identity(
            settings=settings.saved(),
            model=ranks.from_first(lambda: model_digests(source.folder, source.adapter)),
            data={"data": digest(job.data.examples), "held-out data": digest(job.data.held_out)},
            started=job.started.isoformat(),
            hardware=" and ".join(dict.fromkeys(map(_describe, job.devices)))
            + _describe_ranks(ranks, settings),
        )
        if saved:
            _check_resuming(identity, saved, folder)
        self.state = State(identity, saved.log if saved else [])

        stopper.check()
        experts_device = None if home == self.device else home
        loaded = from_source(
            source,
            self.device,
            quantize=settings.quantize,
            experts_device=experts_device,
            host_layers=None if experts_device else memory.host_layers,
            expert_parallel=settings.expert_parallel,
        )
        if source.adapter is not None and not any_base:
            origin_of(loaded).check(source.adapter)
        self.learner = Learner(loaded, settings, stopper.check, ranks, memory.plan, source.adapter)
        self.start = source.adapter
        is_ours = attention_of(loaded.config) == _attention.NAME
        if job.packing and not (is_native(loaded) if job.is_v4 else is_ours):
            raise ValueError("this model's attention cannot keep examples apart; use --no-packing")
        if saved:
            self.learner.restore(folder.read_tensors(), len(saved.log))
        stopper.watch(self.learner.model)
        self.before = None if self.state.log else self._held_out_loss()
        self._evaluate_if_due()  # if a stop cut it short
        stopper.check()

    def train(self) -> None:
        log, steps = self.state.log, self.plan.steps
        # A run always has a state to resume from. Another run's gives way only to a trained step.
        replaces = self.ranks.from_first(lambda: self.folder.holds_another_run)
        self.saved_steps = 0
        if not replaces:
            self._save()
        if self.before is not None:
            say(f"The held-out loss before training is {self.before:.4f}")
        in_step = False  # whether the ranks leave the loop together
        try:
            with progress(len(log), steps) as show:
                for batches in self.plan.after(len(log)):
                    self.stopper.check_together()
                    self._step(batches)
                    try:
                        improved = self._evaluate_if_due()
                    finally:
                        if self.ranks.rank == 0 and not self.folder.holds_another_run:
                            self.folder.append_log(log[-1])
                    is_due = len(log) % self.settings.save_every == 0 or improved
                    if is_due or (replaces and len(log) == 1):
                        self._save()
                    show(log[-1])
            in_step = True
        except FloatingPointError:
            in_step = True
            raise
        except Stopped:
            in_step = True
            say("Stopping; --resume goes on from here.")
        except torch.OutOfMemoryError as error:
            raise MemoryError(
                f"{self.device} ran out of memory in step {len(log) + 1}; free some and --resume, "
                "or start anew with a lower --max-length"
            ) from error
        finally:
            if self.saved_steps != len(log):
                self._save(in_step)
        if replaces and not log:
            say(f"No step was trained, so {self.folder.path} is as it was")
        else:
            say(f"Saved step {len(log):,} of {steps:,} in {self.folder.path}")
            conclude(log, self.folder.path / BEST)

    def _step(self, batches: list[Batch]) -> None:
        number, start = len(self.state.log) + 1, time.perf_counter()
        rate = self.settings.rate_at(number, self.plan.steps)
        loss, norm = self.learner.step(number, batches, rate)
        tokens = sum(batch.ids.numel() for batch in batches)
        self.state.log.append(
            {
                "step": number,
                "loss": loss,
                "learning_rate": rate,
                "grad_norm": norm,
                "tokens": tokens,
                "tokens_per_second": round(tokens / (time.perf_counter() - start), 1),
                "peak_gib": round(_memory.peak_bytes(self.device) / _memory.GIB, 2),
            }
            | ({BEFORE: self.before} if number == 1 and self.before is not None else {})
        )

    def _evaluate_if_due(self) -> bool:
        """Whether it found the best step so far."""
        log, steps = self.state.log, self.plan.steps
        every = self.settings.eval_every or min(-(-steps // 10), 100)
        if not log or (len(log) % every and len(log) != steps) or "held_out_loss" in log[-1]:
            return False
        if (loss := self._held_out_loss()) is not None:
            log[-1]["held_out_loss"] = loss
        return is_best(log)

    def _held_out_loss(self) -> float | None:
        if not self.held_out:
            return None
        if math.isfinite(loss := self.learner.evaluate(map(Batch.of, self.held_out))):
            return loss
        say(f"The held-out loss is {loss}.")
        return None

    def _save(self, together: bool = True) -> None:
        """Alone, rank 0 can save only if it holds all experts."""
        self.saved_steps = len(self.state.log)  # a save that fails is not tried again
        if together or self.ranks.size == 1:
            tensors = self.learner.tensors()
            self.ranks.from_first(lambda: self._write(tensors))
        elif self.ranks.rank == 0 and not self.settings.expert_parallel:
            self._write(self.learner.tensors())

    def _write(self, tensors: dict[str, torch.Tensor]) -> None:
        self.folder.save(self.state, tensors, self.learner.model, self.start)
        self.folder.write_log(self.state.log)
        if self.state.log:
            self.folder.replace(PLOT, plot(self.state.log))
        else:
            (self.folder.path / PLOT).unlink(missing_ok=True)


def _check_resuming(now: Identity, saved: State, folder: Folder) -> None:
    before = saved.identity
    changed = [name for name, value in now.data.items() if before.data.get(name) != value]
    differences = now.differences(before)
    if not differences and saved.version > 1:  # or these would follow from the above
        differences = [
            f"the {name} has changed, or the tokenizer or chat template has" for name in changed
        ]
    if differences:
        raise ValueError(f"cannot resume {folder.path}: {'; '.join(differences)}")
    if changed:
        say(
            f"The {changed[0]} gives other tokens than when the run began: it has changed, or this "
            "version corrects how it is rendered. The run goes on from its step, adapter and "
            f"moments on these examples, and its old state stays in {folder.path / FORMAT_1_KEPT}."
        )
    if before.hardware != now.hardware:
        say(f"The run began on {before.hardware}, so its last bits will differ here.")
    elif before.arithmetic != now.arithmetic:
        say("The run began with another version's arithmetic, so its last bits may differ here.")


def _describe_ranks(ranks: Ranks, settings: Settings) -> str:
    sharing = " that share the experts" if settings.expert_parallel else ""
    return f", {ranks.size} ranks{sharing}" if ranks.size > 1 or sharing else ""


def _describe(device: torch.device) -> str:
    kernels = forced_kernels(device) or available_kernels(device)[0]
    if device.type == "cuda":
        return f"{torch.cuda.get_device_name(device)} ({kernels}, torch {torch.__version__})"
    return f"{torch.get_num_threads()} threads ({kernels}, torch {torch.__version__})"
