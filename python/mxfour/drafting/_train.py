"""`mxfour draft train`: a new drafter, or an adapter for a given one."""

import json
import math
import time
from argparse import Namespace
from dataclasses import fields
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from mxfour._ranks import Ranks
from mxfour.drafting._learner import Learner, States, Texts
from mxfour.drafting._loss import Blocks
from mxfour.drafting._store import Store
from mxfour.drafting._target import load_target
from mxfour.drafting.settings import OF_A_NEW_ONE, DraftSettings
from mxfour.generation._request import own_stop_tokens
from mxfour.models._folder import ADAPTER_WEIGHTS, LORA_CONFIG
from mxfour.models._source import open_source
from mxfour.models._stock import Unsupported
from mxfour.models._taps import Tapper
from mxfour.models._view import View
from mxfour.models.drafters import qwen
from mxfour.models.drafters.fresh import FreshNetwork, fresh_layout, usual_taps
from mxfour.models.drafters.loading import LORA_FORMAT, Stored
from mxfour.models.drafters.network import Ends, Network
from mxfour.train._batches import derive_seed
from mxfour.train._memory import GIB, peak_bytes
from mxfour.train._report import ROUND, ROUND_BEFORE, plot, progress, say
from mxfour.train._state import PLOT, STATE, Identity, RunFolder, State, model_digests
from mxfour.train._stopping import Stopper
from mxfour.train.settings import flag

_WHOLE, _LORA = ("config.json", "model.safetensors"), (LORA_CONFIG, ADAPTER_WEIGHTS)
_MOST_HELD_OUT = 64
_EPOCHS = 10


def run(arguments: Namespace) -> None:
    given = {
        f.name: getattr(arguments, f.name) for f in fields(DraftSettings) if f.name in arguments
    }
    if arguments.drafter and (clash := given.keys() & OF_A_NEW_ONE):
        raise ValueError(f"{flag(min(clash))} is for a new drafter, and --drafter has its own")
    if not arguments.drafter and "rank" in given:
        raise ValueError("--rank is for the adapter of a --drafter")
    folder = _Folder(Path(arguments.out).expanduser())
    with folder.claim(arguments.resume, arguments.overwrite) as saved:
        settings = DraftSettings.resuming(saved.identity.settings if saved else {}, given)
        job = _Job(arguments, settings, folder.path)
        if saved and (changes := job.identity.differences(saved.identity)):
            raise ValueError(f"cannot resume {folder.path}: {'; '.join(changes)}")
        if saved and saved.identity.data != job.identity.data:
            raise ValueError(f"cannot resume {folder.path}: the store has changed")
        stopper = Stopper(None, Ranks(alone=True))
        with stopper.holding_signals():
            _Run(job, folder, saved).train(stopper)
        if stopper.is_asked:  # by a signal that this process was started to ignore
            raise KeyboardInterrupt


class _Folder(RunFolder):
    check_settings = DraftSettings

    def save(self, state: State, tensors: dict[str, Tensor], best: "_Files | None") -> None:
        """The drafter comes first, so that the state never speaks of one that is missing."""
        names, settings, weights = best or ((), {}, {})
        with self.staging(*names, STATE) as scratch:
            self.write_state(scratch, state, tensors)
            if names:
                (scratch / names[0]).write_text(json.dumps(settings, indent=1) + "\n")
                save_file(weights, scratch / names[1], {"format": "pt"})
            for name in {*_WHOLE, *_LORA} - {*names} if self.holds_another_run else ():
                (self.path / name).unlink(missing_ok=True)
        self.holds_another_run = False
        self.write_log(state.log)
        self.replace(PLOT, plot(state.log))


_Files = tuple[tuple[str, ...], dict[str, Any], dict[str, Tensor]]  # with their contents


class _Job:
    """The drafter as it begins, and its data."""

    def __init__(self, arguments: Namespace, settings: DraftSettings, out: Path) -> None:
        self.settings, self.store = settings, Store(Path(arguments.store).expanduser())
        self.stored = stored = Stored(arguments.drafter) if arguments.drafter else None
        header = self.store.header
        if stored and any(map(out.samefile, filter(None, (stored.folder, stored.adapter)))):
            raise ValueError(f"{out} holds the drafter to start from; give a new folder as --out")
        if len(self.store.texts) < header.texts:
            say(f"The store has {len(self.store.texts):,} of its {header.texts:,} replies so far.")
        self._split()
        model, view, identity = None, None, ""
        # DeepSeek's checkpoints have their own ends, so stored states are all that those need.
        if not (stored and stored.layout.is_deepseek and header.taps == [*stored.layout.taps]):
            with open_source(arguments.model, arguments.revision, arguments.adapter) as source:
                model, identity = load_target(source, arguments)
            if header.taps and header.model != identity:
                raise ValueError(f"{arguments.store} has the states of another model or adapter")
            try:
                view = View(model)
            except Unsupported as reason:
                raise ValueError(
                    f"a drafter needs the native model, which lacks {reason}"
                ) from None
        self.network = self._network(model, view, arguments.device)
        self.target = self.network.ends if view is None else Ends.of(view)
        if max(max(text.tokens) for text in self.store.texts) >= len(self.target.head):
            raise ValueError(f"{arguments.store} has tokens that this model lacks")
        self.texts = Texts(self.store.texts, self._states(view), self.network.device)
        start = model_digests(stored.folder, stored.adapter) if stored else {}
        digests = {"model": identity} | {f"the drafter's {n}": own for n, own in start.items()}
        self.identity = Identity(settings.saved(), digests, {"store": self.store.digest()}, "", "")

    def _split(self) -> None:
        """By prompts, each of which gives one reply to be judged on."""
        usable = {
            number: text
            for number, text in enumerate(self.store.texts)
            if len(text.tokens) - text.prompt_length > 1
        }
        keys = {n: hash(tuple(text.tokens[: text.prompt_length])) for n, text in usable.items()}
        firsts = {key: number for number, key in reversed(keys.items())}
        if len(firsts) < 2:
            raise ValueError(f"{self.store.folder} needs replies to at least two prompts")
        order = sorted(firsts.values(), key=partial(derive_seed, self.settings.seed, "held out"))
        count = min(math.ceil(self.settings.holdout * len(order)), _MOST_HELD_OUT, len(order) - 1)
        self.held_out, taken = order[:count], {keys[number] for number in order[:count]}
        self.trained = [number for number, key in keys.items() if key not in taken]
        self.an_epoch = -(-len(self.trained) // self.settings.batch_size)
        self.steps = self.settings.steps or (self.settings.epochs or _EPOCHS) * self.an_epoch

    def _network(self, model: Any, view: View | None, device: str | None) -> Network:
        own = self.settings
        generator = torch.Generator().manual_seed(own.seed)
        if self.stored:
            network = self.stored.read(view, device)
            if self.stored.adapter is None:
                network.add_lora(own.rank, generator)
            return network
        assert view is not None
        taps = self.store.header.taps or usual_taps(model.config.num_hidden_layers)
        mask = next(iter(own_stop_tokens(model)), 0)  # which is never an anchor
        sizes = own.kind, own.layers, own.block_size, own.markov_rank
        return FreshNetwork(
            fresh_layout(model.config, taps, mask, *sizes), Ends.of(view), generator
        )

    def _states(self, view: View | None) -> States:
        taps, texts = self.network.layout.taps, self.store.texts
        if view is None or self.store.header.taps == [*taps]:
            return self.store.states
        say("The store lacks these states, so the model computes them as it goes.")
        tapper = Tapper(view, taps)
        return lambda numbers: tapper([texts[each].tokens for each in numbers])

    def blocks_at(self, step: int) -> Blocks:
        """They follow from the settings and the step alone."""
        own, (epoch, place) = self.settings, divmod(step - 1, self.an_epoch)
        order = _shuffled(len(self.trained), derive_seed(own.seed, "order", epoch))
        numbers = [self.trained[i] for i in order[place * own.batch_size :][: own.batch_size]]
        generator = torch.Generator().manual_seed(derive_seed(own.seed, "anchors", step))
        anchors = [
            (each.start + torch.randperm(len(each), generator=generator)[: own.anchors]).tolist()
            for each in map(self.texts.anchors_of, numbers)
        ]
        return self.texts.blocks(numbers, anchors)

    def files(self) -> _Files:
        if isinstance(self.network, FreshNetwork):
            return _WHOLE, dict(self.network.layout.published), self.network.published()
        assert self.stored is not None
        weights = {n: t.detach().to("cpu", copy=True) for n, t in self.network.adapter().items()}
        return _LORA, {"format_version": LORA_FORMAT, "drafter": self.stored.base}, weights


@lru_cache(1)
def _shuffled(count: int, seed: int) -> list[int]:
    return torch.randperm(count, generator=torch.Generator().manual_seed(seed)).tolist()


class _Run:
    def __init__(self, job: _Job, folder: _Folder, saved: State | None) -> None:
        self.job, self.folder, network = job, folder, job.network
        self.state = State(job.identity, saved.log if saved else [])
        if isinstance(network, FreshNetwork):
            # A residual stream's layers and channels differ in size by orders of magnitude.
            sizes = job.blocks_at(1).taps.flatten(0, 1).abs().mean(0, dtype=torch.float32)
            network.trained[qwen.CONTEXT].units = sizes.clamp(
                min=1e-3 * float(sizes.median()) + 1e-9
            )
        trained = network.parameters() if isinstance(network, FreshNetwork) else network.adapter()
        self.learner = Learner(network, trained, job.target, job.settings)
        self.unsaved: _Files | None = None  # the best drafter, until the next save
        say(
            f"{job.steps:,} steps on {len(job.trained):,} replies, for "
            f"{sum(each.numel() for each in trained.values()):,} parameters; "
            f"{len(job.held_out):,} prompts held out"
        )
        if saved:
            self.learner.restore(folder.read_tensors(), len(saved.log))
            self.before = saved.log[0][ROUND_BEFORE]
            say(f"Resuming after step {len(saved.log)}")
        else:
            self.before, self.unsaved = self._judge(), job.files()
            say(f"Before training, held-out drafts give {self.before:.3f} tokens a round")

    def train(self, stopper: Stopper) -> None:
        log, steps, settings = self.state.log, self.job.steps, self.job.settings
        every, saved = settings.eval_every or -(-steps // 10), len(log)
        try:
            with progress(len(log), steps) as show:
                while len(log) < steps and not stopper.is_asked:
                    entry = self._step(len(log) + 1)
                    log.append(entry)
                    if len(log) % every == 0 or len(log) == steps:
                        entry[ROUND] = self._judge()
                        if self._best() is entry:
                            self.unsaved = self.job.files()
                    if self.unsaved or len(log) % settings.save_every == 0:
                        saved = self._save()
                    else:
                        self.folder.append_log(entry)
                    show(entry)
        except torch.OutOfMemoryError as error:
            raise MemoryError(
                f"{self.job.network.device} ran out of memory; free some and --resume, or start "
                "anew with a lower --batch-size or fewer --anchors"
            ) from error
        finally:
            if saved != len(log):
                self._save()
        if len(log) < steps:
            say(f"Stopped after step {len(log):,} of {steps:,}; --resume goes on from here.")
        elif best := self._best():
            say(
                f"Tokens a round on held-out prompts: {self.before:.3f} before training, and "
                f"{best[ROUND]:.3f} at step {best['step']:,}, whose drafter is in "
                f"{self.folder.path}"
            )
        else:
            say(
                f"No step beat the drafter that the run began with, at {self.before:.3f} tokens a "
                f"round on held-out prompts. {self.folder.path} holds that one, unchanged."
            )

    def _step(self, number: int) -> dict[str, Any]:
        start, rate = time.perf_counter(), self.job.settings.rate_at(number, self.job.steps)
        blocks = self.job.blocks_at(number)
        loss, norm = self.learner.step(blocks, rate)
        count = int((blocks.anchors + 1 < blocks.lengths[:, None]).sum())
        return {
            "step": number,
            "loss": loss,
            "learning_rate": rate,
            "grad_norm": norm,
            "blocks": count,
            "blocks_per_second": round(count / (time.perf_counter() - start), 1),
            "peak_gib": round(peak_bytes(self.job.network.device) / GIB, 2),
        } | ({ROUND_BEFORE: self.before} if number == 1 else {})

    def _judge(self) -> float:
        header = self.job.store.header
        sampling = header.temperature, header.top_k, header.top_p
        return self.learner.tokens_a_round(self.job.texts, self.job.held_out, sampling)

    def _best(self) -> dict[str, Any] | None:
        """The first step with the most, if that beats the start."""
        better = (entry for entry in self.state.log if entry.get(ROUND, 0) > self.before)
        return max(better, key=lambda entry: entry[ROUND], default=None)

    def _save(self) -> int:
        self.folder.save(self.state, self.learner.tensors(), self.unsaved)
        self.unsaved = None
        return len(self.state.log)
