"""What a job will need, from the model's config alone, and what to lower if that is too much."""

import copy
import os
import resource
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import psutil
import torch
from transformers import AutoModelForCausalLM

from mxfour._memory import free_bytes, is_in_host_memory
from mxfour._ranks import Ranks
from mxfour.models import deepseek_v4
from mxfour.models._keeping import HOST, Footprint, Keep, Plan, footprint_of
from mxfour.models._sites import attention_linears, check_attention, find_sites
from mxfour.models._view import native_windows
from mxfour.models.deepseek_v4.placement import dense_bytes
from mxfour.ops import _shared_kv
from mxfour.ops._attention import CHUNK_SCORES
from mxfour.ops._head import chunk_rows
from mxfour.train.settings import Settings

GIB = 2**30

_TRAINED_BYTES = 16  # a value, its gradient and two moments
_HEAP_SPREAD = 2  # malloc's heap, over the most that a step holds in it at once
_LATER_CODE = GIB // 8  # that the first step brings in
# Of what the smallest plan leaves free. Other programs share the host, and on a card whatever
# a pass keeps strands the rest of the block that it was cut from.
_SHARES = {"cpu": 0.5, "cuda": 0.75}
GPU_SLACK = 2 * GIB  # for the kernels' code and the allocator's gaps


@dataclass(frozen=True)
class Sizes:
    layers: int
    hidden: int
    vocabulary: int
    dense: int  # bytes
    attention_sides: int  # inputs plus outputs of all projections
    blocks: int  # layers with packed experts
    experts: int
    intermediate: int
    top_k: int
    heads: int
    config: Any
    windowed: Sequence[int] | None  # for each layer, if the native model trains them
    streams: int = 1

    @classmethod
    def of(cls, config: Any, targets: Sequence[str]) -> "Sizes":
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(copy.deepcopy(config))
        if config.model_type == deepseek_v4.MODEL_TYPE:
            return cls._of_v4(config, model)
        if "attention" in targets:
            check_attention(model)
        sites = find_sites(model)
        weights = [sites[0].module.get_parameter(name) for name in sites[0].weights]
        experts = len(weights[0]) if weights[0].dim() == 3 else 1
        packed = sum(weight.numel() for weight in weights)
        return cls(
            layers=config.num_hidden_layers,
            hidden=config.hidden_size,
            vocabulary=config.vocab_size,
            dense=2 * (sum(p.numel() for p in model.parameters()) - packed * len(sites)),
            attention_sides=sum(
                layer.in_features + layer.out_features for _, layer in attention_linears(model)
            ),
            blocks=len(sites),
            experts=experts,
            intermediate=packed // (3 * experts * config.hidden_size),
            top_k=getattr(config, "num_experts_per_tok", 1) if experts > 1 else 1,
            heads=config.num_attention_heads,
            windowed=native_windows(config),
            config=config,
        )

    def among(self, ranks: int) -> "Sizes":
        """With the largest share of the experts."""
        return replace(self, experts=-(-self.experts // ranks))

    @classmethod
    def _of_v4(cls, config: Any, model: Any) -> "Sizes":
        return cls(
            layers=config.num_hidden_layers,
            hidden=config.hidden_size,
            vocabulary=config.vocab_size,
            dense=dense_bytes(config),
            attention_sides=sum(
                layer.in_features + layer.out_features
                for name, layer in attention_linears(model)
                if name in deepseek_v4.ADAPTED_PROJECTIONS
            ),
            blocks=config.num_hidden_layers,
            experts=config.n_routed_experts,
            intermediate=config.moe_intermediate_size,
            top_k=config.num_experts_per_tok,
            heads=config.num_attention_heads,
            config=config,
            windowed=native_windows(config),
            streams=config.hc_mult,
        )


@dataclass(frozen=True)
class Job:
    sizes: Sizes
    settings: Settings
    tokens: int  # in the longest sequence
    device: torch.device
    experts_device: torch.device
    plan: Plan | None = None  # for the native model
    host_layers: int = 0  # whose experts are on the host, although the others' are not
    is_unified: bool = False  # the GPU has the host's memory

    def footprint(self) -> Footprint | None:
        s, settings = self.sizes, self.settings
        if s.windowed is None:
            return None
        return footprint_of(
            s.config,
            s.windowed,
            s.intermediate,
            self.tokens,
            settings.rank * ("attention" in settings.targets),
            settings.chosen_expert_rank * ("experts" in settings.targets),
            self.device,
            self.experts_device,
        )

    def planned(self, room: Mapping[torch.device, int]) -> "Job":
        """With the fastest plan that the settings allow and that fits, or else the smallest."""
        if (footprint := self.footprint()) is None:
            return self
        asked = self.settings.checkpointing
        plans = [footprint.uniform(Keep.ALL)] if asked is False else footprint.plans(bool(asked))
        jobs = [replace(self, plan=plan) for plan in plans]
        if self.settings.max_memory is None:
            least = jobs[-1].needs()
            room = {
                device: least[device] + int(_SHARES[device.type] * (size - least[device]))
                for device, size in room.items()
            }
        return next((job for job in jobs if job.fits(room)), jobs[-1])

    def _placed(self, room: Mapping[torch.device, int]) -> "Job":
        """As `load` does, it moves as few of DeepSeek-V4's layers' experts as make it fit."""
        moves = (
            self.sizes.config.model_type == deepseek_v4.MODEL_TYPE and self.experts_device != HOST
        )
        jobs = (replace(self, host_layers=count) for count in range(self.sizes.blocks * moves))
        return next((job for job in jobs if job.planned(room).fits(room)), self)

    def fits(self, room: Mapping[torch.device, int]) -> bool:
        if self.is_unified:
            return self.needs().total() <= room[self.device]
        return all(size <= room[device] for device, size in self.needs().items())

    def needs(self) -> Counter[torch.device]:
        """Bytes at the peak, on each device."""
        s, settings, tokens = self.sizes, self.settings, self.tokens
        here, there = self.device, self.experts_device
        hidden, intermediate, slots = s.hidden, s.intermediate, tokens * s.top_k
        wide = 2 if there.type == "cuda" else 4  # bytes in which the expert kernels hold a value

        fixed, kept, passing = (Counter[torch.device]() for _ in range(3))
        fixed[here] += s.dense
        each = s.experts * 3 * hidden * intermediate * 17 // 32  # of a layer's experts
        kept[here] += tokens * (2 * s.attention_sides // s.layers + 6 * hidden)  # by one layer
        kept[there] += slots * 4 * intermediate
        passing[there] += slots * (4 * hidden + 2 * wide * intermediate)
        if "attention" in settings.targets:
            fixed[here] += _TRAINED_BYTES * settings.rank * s.attention_sides
        block = 0
        if "experts" in settings.targets:
            block = s.experts * settings.chosen_expert_rank * (2 * hidden + 3 * intermediate)
            each += _TRAINED_BYTES * block
            kept[there] += slots * wide * (hidden + intermediate) + 4 * block
            fixed[there] += 8 * block  # one layer's copy and gradient
        fixed[there] += (s.blocks - self.host_layers) * each
        fixed += Counter({HOST: self.host_layers * each})
        if "mhc" in settings.targets:
            fixed[here] += _TRAINED_BYTES * 2 * s.layers * s.streams**2 * (s.streams + 2) * hidden
        if self.plan and (footprint := self.footprint()):
            evaluating = Counter({there: 4 * s.blocks * block})  # on a copy of the adapter
            return fixed + (footprint.needs(self.plan) | evaluating)
        if s.streams > 1:  # several copies of the wide heads, a dense mask, and a chunk of scores
            kept[here] += tokens * (10 * s.attention_sides // s.layers + 4 * s.streams * hidden)
            passing[here] += 8 * tokens**2 + 16 * min(_shared_kv.CHUNK_SCORES, tokens**2 * 64)
        if here == HOST:
            passing[here] += 24 * min(CHUNK_SCORES, tokens**2 * s.heads)

        head = 8 * min(tokens, chunk_rows(s.vocabulary, here)) * s.vocabulary + 14 * tokens * hidden
        if settings.checkpointing is not False:
            fixed[here] += 2 * s.layers * tokens * s.streams * hidden
            passing += kept
        else:
            fixed += Counter({device: s.layers * size for device, size in kept.items()})
        passing |= Counter({here: head})
        passing[HOST] *= _HEAP_SPREAD
        return fixed + passing

    def peak_on_host(self) -> int:
        """Of the whole process. Packing a model maps its files, whose pages count as resident."""
        s = self.sizes
        weights = s.blocks * s.experts * 3 * s.hidden * s.intermediate
        loading = s.dense + weights * (64 + 17) // 32 if self.settings.quantize else 0
        return (
            int(psutil.Process().memory_info().rss) + _LATER_CODE + max(self.needs()[HOST], loading)
        )

    def check(self, ranks: Ranks) -> tuple["Job", str]:
        """Plans and describes the job, or raises MemoryError with the changes that would fit it."""
        room = self.room(ranks)
        job = replace(self, is_unified=is_in_host_memory(self.device))._placed(room).planned(room)
        summary = " and ".join(
            f"about {size / GIB:.2f} GiB on {device}, of {room[device] / GIB:.2f} available"
            for device, size in job.needs().items()
        )

        def fits(other: Job) -> bool:
            return replace(other, is_unified=job.is_unified).planned(room).fits(room)

        if job.fits(room) and self.device == HOST:
            free = f"{room[HOST] / GIB:.2f} more is available"
            return job, f"about {job.peak_on_host() / GIB:.2f} GiB on cpu at the peak; {free}"
        if job.fits(room):
            return job, summary
        ways = [next((text for text, job in jobs if fits(job)), "") for jobs in self._lowerings()]
        advice = ", or ".join(filter(None, ways))
        raise MemoryError(
            f"the job needs {summary}; "
            + (
                f"it would fit with {advice}"
                if advice
                else "no single change is enough: lower "
                "--max-length, --rank and --expert-rank together, or use a larger device"
            )
            + " (--max-memory overrides this check)"
        )

    def room(self, ranks: Ranks) -> dict[torch.device, int]:
        """Ranks take the least, so that they recompute alike. Neighbours share the host."""
        devices = self.device, self.experts_device, HOST
        neighbours = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
        free = [
            free_bytes(each, GPU_SLACK) // (neighbours if each == HOST else 1) for each in devices
        ]
        table = torch.zeros((ranks.size, len(free)), dtype=torch.int64, device="cpu")
        table[ranks.rank] = table.new_tensor(free)
        room = dict(zip(devices, ranks.sum(table).amin(0).tolist(), strict=True))
        if self.settings.max_memory is not None:
            room[self.device] = int(self.settings.max_memory * GIB)
        return room

    def _lowerings(self) -> list[list[tuple[str, "Job"]]]:
        """For each setting, ever larger changes."""

        def halves(value: int, least: int) -> list[int]:
            return [1 << n for n in reversed(range((value - 1).bit_length())) if 1 << n >= least]

        def having(**changes: Any) -> Job:
            return replace(self, settings=replace(self.settings, **changes))

        return [
            [("--checkpointing", having(checkpointing=True))],
            [(f"--max-length {n}", replace(self, tokens=n)) for n in halves(self.tokens, 64)],
            [
                (f"--expert-rank {n}", having(expert_rank=n))
                for n in halves(self.settings.chosen_expert_rank, 1)
            ],
            [(f"--rank {n}", having(rank=n)) for n in halves(self.settings.rank, 1)],
            [("--targets attention", having(targets=("attention",)))],
            [("--experts-device cpu", replace(self, experts_device=HOST))],
        ]


def peak_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
