"""The native engine, kept true to a model whose tensors may change at any time."""

from array import array
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from mxfour._native import Owned, native, refusals, signed
from mxfour._ranks import Ranks
from mxfour.generation._request import Request
from mxfour.generation._sizes import Sizes
from mxfour.kernels import forced_kernels
from mxfour.models._view import View, checksums
from mxfour.models._view_adapters import (
    NativeAdapter,
    active_adapter,
    copy_of_active,
    lending_experts,
)

UNFINISHED, STOP_TOKEN, LENGTH, NOT_FINITE = range(4)  # as mxfour::Ending


class Event(NamedTuple):
    request: int
    position: int
    ending: int
    cached_tokens: int
    drafted: int
    accepted: int
    token: int
    log_prob: float
    top: dict[int, float] | None
    tempered_log_prob: float


class Load(NamedTuple):
    """As mxfour::EngineLoad."""

    running: int
    waiting: int
    held_pages: int
    pages: int


class Snapshot:
    """A model's tensors and its active adapter. Raises `Unsupported`."""

    def __init__(self, model: Any) -> None:
        self.view = View(model)
        self.places, self.factors = active_adapter(self.view.parts)


class Core:
    """Between requests it holds none of the model's tensors."""

    def __init__(self, view: View, model: Owned, sizes: Sizes, ranks: Ranks) -> None:
        self.sizes, self.device, self.ranks, self.model = sizes, view.device, ranks, model
        self.view: View | None = None
        self.adapter: NativeAdapter | None = None  # a copy of the model's own
        self.adapters = WeakValueDictionary[int, NativeAdapter]()  # all that may be in use
        self.steps = 0  # whose events have been taken
        self._fingerprint = view.fingerprint()
        self._sums: list[int] | None = None
        self._adapter_state: Hashable = None
        self.bytes = sizes.bytes(model)
        like = torch.empty(0, dtype=torch.uint8, device=view.device)
        try:
            self._engine = Owned(native.new_engine(model.number, *sizes.for_native(), like))
        except RuntimeError as error:
            raise MemoryError(
                f"{view.device} has no room for a cache of {sizes.cache_tokens} tokens, which with "
                f"its buffers takes {self.bytes / 2**30:.2f} GiB"
            ) from error

    def serves(self, view: View, sizes: Sizes) -> bool:
        """Whether a call that needs these `sizes` can have this core."""
        return self.sizes.covers(sizes) and view.fingerprint() == self._fingerprint

    def refresh(self, snapshot: Snapshot) -> None:
        """Takes the model as it is now, and drops what was computed with other values."""
        view, places, factors = snapshot.view, snapshot.places, snapshot.factors
        found = (
            checksums(view.dense),
            checksums(each.detach().contiguous().view(torch.uint8) for each in factors),
        )
        fingerprint = view.fingerprint()
        sums, adapter_sums = ([int(each) for each in own] for own in found)
        adapter_state = places, *adapter_sums
        has_moved = fingerprint != self._fingerprint
        changes = [
            has_moved or sums != self._sums,
            has_moved or adapter_state != self._adapter_state,
        ]
        weights_changed, adapter_changed = (
            self.ranks.sum(torch.tensor(changes, dtype=torch.int32, device="cpu")).tolist()
            if self.ranks.size > 1
            else changes
        )
        if weights_changed:
            model = view.build() if has_moved else self.model
            with refusals():
                native.rebind(self._engine.number, model.number)
            self.model, self._fingerprint, self._sums = model, fingerprint, sums
        self.view = view
        if adapter_changed:
            self.adapter = self._adapter_state = None  # so that two copies need not fit
            self.adapter = copy_of_active(view) if factors else None
            self._adapter_state = adapter_state

    def check(self, request: Request) -> None:
        """Raises what `submit` would."""
        self.cancel(self.submit(request, None, None))

    def submit(
        self, request: Request, adapter: NativeAdapter | None, allowed: Tensor | None
    ) -> int:
        """`request` has its seed and its stop tokens."""
        biases: Any = request.logit_bias or {}
        with refusals():
            number = native.submit(
                self._engine.number,
                torch.frombuffer(array("i", request.token_ids), dtype=torch.int32),
                request.max_new_tokens,
                request.min_new_tokens,
                request.temperature,
                request.top_k,
                request.top_p,
                request.min_p,
                signed(request.seed),
                request.stop_tokens,
                request.repetition_penalty,
                request.presence_penalty,
                request.frequency_penalty,
                list(biases),
                list(map(float, biases.values())),
                allowed,
                request.top_log_probs,
                request.prompt_log_probs,
                request.tempered_log_probs,
                adapter.native.number if adapter else 0,
            )
        if adapter:
            self.adapters[adapter.id] = adapter
        return int(number)

    def cancel(self, number: int) -> None:
        native.cancel(self._engine.number, number)

    def allow(self, number: int, allowed: Tensor) -> None:
        native.allow(self._engine.number, number, allowed)

    def load(self) -> Load:
        return Load(*native.engine_load(self._engine.number))

    def step(self) -> Iterator[Event]:
        """The same events come again until they have all been taken."""
        assert self.view is not None
        with lending_experts(self.view, self.adapters):
            integers, floats = native.step(
                self._engine.number, self.steps, forced_kernels(self.device)
            )
        at = taken = 0
        while at < len(integers):
            *head, count, token = integers[at : at + 8]
            at, taken = at + 8 + count, taken + 2 + count
            top = None
            if count:
                top = dict(
                    zip(integers[at - count : at], floats[taken - count : taken], strict=True)
                )
            tempered, log_prob = floats[taken - count - 2 : taken - count]
            yield Event._make((*head, token, log_prob, top, tempered))
        self.steps += 1
