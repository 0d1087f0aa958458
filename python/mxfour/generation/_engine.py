import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from mxfour._hub import locate
from mxfour._ranks import Ranks
from mxfour.generation._core import NOT_FINITE, STOP_TOKEN, UNFINISHED, Core, Event, Load, Snapshot
from mxfour.generation._request import (
    Completion,
    Request,
    check_ids,
    draw_seed,
    not_finite,
    own_stop_tokens,
    token_ids,
)
from mxfour.generation._sizes import Drafter, Sizes
from mxfour.models._folder import ADAPTER_CONFIG, readable
from mxfour.models._origin import origin_of
from mxfour.models._sharded import ShardedExperts
from mxfour.models._stock import Unsupported
from mxfour.models._view import View
from mxfour.models._view_adapters import NativeAdapter, read_adapter

OnToken = Callable[[int, int], None]

_SHARES = {"cuda": 0.6, "cpu": 0.25}  # of the free memory


@dataclass(eq=False)
class Handle:
    """A submitted request. Its completion grows with the engine's steps."""

    request: Request  # with its seed and its stop tokens filled in
    completion: Completion = field(default_factory=Completion)
    done: bool = False
    error: BaseException | None = None  # why it ended, if it failed

    _number: int = field(default=0, repr=False)
    _adapter: NativeAdapter | None = field(default=None, repr=False)
    _listener: "deque[Handle] | None" = field(default=None, repr=False)
    _masked: int = field(default=0, repr=False)  # the number of tokens that its mask has seen


class Engine:
    """Generates for any number of requests at once, and keeps its cache between calls.

    `model` comes from `mxfour.load`, with any adapter. `cache_tokens` defaults to a share of the
    free memory. A step has at most `batch_tokens` tokens, of at most `sequences` requests. A
    `drafter` changes the speed alone: "ngram", a folder, a Hub id, or one from `load_drafter`.
    `draft_tokens` fixes how many of its guesses are checked. Threads may share an engine.
    """

    def __init__(
        self,
        model: Any,
        cache_tokens: int | None = None,
        drafter: Drafter = None,
        *,
        batch_tokens: int | None = None,
        sequences: int | None = None,
        draft_tokens: int | None = None,
    ) -> None:
        model = unwrapped(model)
        view = _snapshot_of(model).view
        given = {"cache_tokens": cache_tokens, "batch_tokens": batch_tokens, "sequences": sequences}
        given["draft_tokens"] = draft_tokens
        if draft_tokens is not None and drafter is None:
            raise ValueError("draft_tokens needs a drafter")
        sizes = Sizes.usual(context_of(model), drafter, view)
        for name, value in given.items():
            if value is not None and (not isinstance(value, int) or not 1 <= value < 2**31):
                raise ValueError(f"{name} must be a positive whole number, got {value!r}")
            sizes = sizes if value is None else sizes._replace(**{name: value})  # type: ignore[arg-type]
        share = _SHARES[view.device.type] if cache_tokens is None else None
        self._start(model, new_core(view, sizes, share, lasts=True))

    @classmethod
    def on(cls, model: Any, core: Core, snapshot: Snapshot) -> "Engine":
        """For `mxfour.generate`, which keeps a core with the model."""
        engine = cls.__new__(cls)
        engine._start(model, core)
        engine._snapshot = snapshot
        return engine

    def _start(self, model: Any, core: Core) -> None:
        self._model, self._core = model, core
        self._named: dict[str, NativeAdapter] = {}
        self._handles: dict[int, Handle] = {}
        self._arrivals: list[Handle] = []
        self._snapshot: Snapshot | None = None  # if it has just been taken
        self._lock = threading.RLock()

    @property
    def cache_tokens(self) -> int:
        return self._core.sizes.cache_tokens

    def load_adapter(
        self, name: str, folder: str | os.PathLike[str], *, any_base: bool = False
    ) -> None:
        """Reads a PEFT adapter for requests to name. Those under way keep their own."""
        with readable(locate(folder), ADAPTER_CONFIG) as clean:
            if not any_base:
                origin_of(self._model).check(clean)
            adapter = read_adapter(_snapshot_of(self._model).view, self._model, clean)
        with self._lock:
            self._named[name] = adapter

    def unload_adapter(self, name: str) -> None:
        """Requests under way keep it until they end."""
        with self._lock:
            self._check_adapter(name)
            del self._named[name]

    def submit(self, request: Request) -> Handle:
        """It starts with the next step, on the weights and the adapter as they are then."""
        if not isinstance(request, Request):
            raise TypeError(f"expected an mxfour.Request, got {type(request).__name__}")
        with self._lock:
            if request.adapter is not None:
                self._check_adapter(request.adapter)
            if not request.token_ids:
                raise ValueError("the prompt is empty")
            check_ids(self._model, "token_ids", request.token_ids)
            missing: dict[str, Any] = {}
            if request.seed is None:
                missing["seed"] = self._core.ranks.from_first(draw_seed)
            if request.stop_tokens is None:
                missing["stop_tokens"] = own_stop_tokens(self._model)
            request = replace(request, **missing) if missing else request
            self._core.check(request)
            handle = Handle(request, _adapter=self._named.get(request.adapter))  # type: ignore[arg-type]
            self._arrivals.append(handle)
            return handle

    def cancel(self, handle: Handle) -> None:
        """Ends a request where it stands. One that has ended is left alone."""
        with self._lock:
            if not handle.done:
                if handle in self._arrivals:
                    self._arrivals.remove(handle)
                elif self._handles.get(handle._number) is not handle:
                    raise ValueError("this request was submitted to another engine")
                self._end(handle)

    def step(self) -> list[Handle]:
        """Runs one batch, and returns the requests that got tokens or ended."""
        with self._lock:
            touched = self._admit() if self._arrivals else {}
            if not self._handles:
                return list(touched)
            for event in self._core.step():
                if (handle := self._handles.get(event.request)) is None:
                    self._core.cancel(event.request)  # its submission was interrupted
                    continue
                touched[handle] = None
                self._record(handle, event)
            return list(touched)

    def generate(
        self, requests: Iterable[Request], on_token: OnToken | None = None
    ) -> list[Completion]:
        """`on_token(request's index, token)` is called as tokens come."""
        return list(self.stream(requests, on_token))

    def stream(
        self, requests: Iterable[Request], on_token: OnToken | None = None
    ) -> Iterator[Completion]:
        """As `generate`, but each completion comes as soon as it and those before it are done."""
        handles, heard = list[Handle](), deque[Handle]()
        try:
            with self._lock:
                for request in requests:
                    handles.append(self.submit(request))
                    handles[-1]._listener = heard
            places, told = {h: i for i, h in enumerate(handles)}, [0] * len(handles)
            for handle in handles:
                while True:
                    with self._lock:
                        if not heard and handle.done:
                            break
                        if not heard:
                            self.step()
                    while heard:
                        index = places[own := heard.popleft()]
                        if own.error:
                            raise own.error
                        for token in own.completion.tokens[told[index] :] if on_token else ():
                            told[index] += 1
                            on_token(index, token)  # type: ignore[misc]
                yield handle.completion
        finally:
            for handle in handles:
                self.cancel(handle)

    def _check_adapter(self, name: str) -> None:
        if name not in self._named:
            raise ValueError(
                f"there is no adapter {name!r}; load_adapter() has given {sorted(self._named)}"
            )

    def _refresh(self) -> None:
        self._core.refresh(self._snapshot or _snapshot_of(self._model))
        self._snapshot = None

    def _admit(self) -> dict[Handle, None]:
        """Returns those that failed."""
        core, failed = self._core, dict[Handle, None]()
        self._refresh()
        for handle in self._arrivals:
            if handle._number or handle.done:  # before an interrupt
                continue
            if handle.request.adapter is None:
                handle._adapter = core.adapter
            try:
                number = core.submit(handle.request, handle._adapter, self._mask(handle))
            except Exception as error:
                failed[handle] = None
                self._end(handle, error)
            else:
                self._handles[number] = handle
                handle._number = number
        self._arrivals.clear()
        self._rest()
        return failed

    def _record(self, handle: Handle, event: Event) -> None:
        """An event may come twice."""
        done, index = handle.completion, event.position - len(handle.request.token_ids)
        done.cached_tokens = event.cached_tokens
        done.drafted, done.accepted = event.drafted, event.accepted
        if event.ending == NOT_FINITE:
            return self._end(handle, not_finite(max(index, 0) + 1))
        if index < 0:
            done.prompt_log_probs[event.position - 1 :] = [event.log_prob]
            done.prompt_top_log_probs[event.position - 1 :] = [event.top] if event.top else []
            return None
        done.log_probs[index:] = [event.log_prob]
        if handle.request.tempered_log_probs:
            done.tempered_log_probs[index:] = [event.tempered_log_prob]
        if event.top:
            done.top_log_probs[index:] = [event.top]
        done.tokens[index:] = [event.token]
        if event.ending != UNFINISHED:
            done.stopped = event.ending == STOP_TOKEN
            return self._end(handle)
        if handle._listener is not None:
            handle._listener.append(handle)
        if handle.request.mask and handle._masked <= index:
            try:
                self._core.allow(handle._number, self._mask(handle))
            except Exception as error:
                self._end(handle, error)
            handle._masked = index + 1
        return None

    def _mask(self, handle: Handle) -> Any:
        if handle.request.mask is None:
            return None
        return _packed(self._model, handle.request.mask(list(handle.completion.tokens)))

    def _end(self, handle: Handle, error: BaseException | None = None) -> None:
        self._core.cancel(handle._number)
        handle.error = handle.error or error
        if handle._listener is not None:
            handle._listener.append(handle)
        handle.done, handle._adapter, handle._listener = True, None, None
        self._handles.pop(handle._number, None)
        self._rest()

    def _rest(self) -> None:
        if not self._handles and not self._arrivals:
            self._core.view = None


class FixedEngine(Engine):
    """For a server, whose model nobody changes: it looks at the weights only once."""

    def load(self) -> Load:
        return self._core.load()

    def fail(self, handle: Handle, error: BaseException) -> None:
        """As `cancel`, but whoever sees that it is done also sees why."""
        handle.error = handle.error or error
        self.cancel(handle)

    def _refresh(self) -> None:
        if self._core.view is None:
            super()._refresh()

    def _rest(self) -> None:
        pass


def new_core(view: View, sizes: Sizes, share: float | None, lasts: bool = False) -> Core:
    """With a `share`, the cache shrinks to fit that much of the free memory. Ranks take the least.

    Only a core that `lasts` is worth compressing the head for.
    """
    shared = (each.ranks for each in view.experts if isinstance(each, ShardedExperts))
    model, ranks = view.build(), next(shared, None) or Ranks(alone=True)
    if lasts:
        sizes = sizes.with_head(model, view.device)
    if share is not None:
        sizes = sizes.within(model, view.device, share)
    if ranks.size > 1:
        table = torch.zeros((ranks.size, 4), dtype=torch.int64, device="cpu")
        table[ranks.rank] = table.new_tensor(sizes[:4])
        cache, batch, sequences, head = ranks.sum(table).amin(0).tolist()
        sizes = Sizes(cache, batch, sequences, bool(head), *sizes[4:])
    return Core(view, model, sizes, ranks)


def unwrapped(model: Any) -> Any:
    if not hasattr(model, "get_base_model"):
        return model
    if model.active_peft_config.is_prompt_learning:
        raise ValueError("a learned prompt needs the PEFT model's own generate()")
    return model.get_base_model()


def context_of(model: Any) -> int:
    return int(getattr(model.config, "max_position_embeddings", sys.maxsize))


def _snapshot_of(model: Any) -> Snapshot:
    try:
        return Snapshot(model)
    except Unsupported as reason:
        raise ValueError(
            f"the engine lacks {reason}; mxfour.generate runs that on transformers' own code"
        ) from None


def _packed(model: Any, allowed: Any) -> Tensor:
    """From token ids, or a bool for each token, to a bit for each. Bytes are such bits already."""
    count = model.config.vocab_size
    if isinstance(allowed, bytes):
        if len(allowed) * 8 < count:
            raise ValueError(f"a mask must have {count} bits, got {len(allowed) * 8}")
        if not (value := int.from_bytes(allowed, "little") & (1 << count) - 1):
            raise ValueError("the mask allows no token")
        words = value.to_bytes(-(-count // 32) * 4, "little")
        return torch.frombuffer(bytearray(words), dtype=torch.int32)
    bits = torch.zeros(count + -count % 32, dtype=torch.bool, device="cpu")
    if getattr(allowed, "dtype", None) is torch.bool:
        if allowed.shape != (count,):
            raise ValueError(f"a mask must have shape [{count}], got {list(allowed.shape)}")
        bits[:count] = allowed
    else:
        bits[token_ids(model, "a mask", allowed)] = True
    if not bits.any():
        raise ValueError("the mask allows no token")
    return (
        (bits.view(-1, 32).int() << torch.arange(32, dtype=torch.int32, device="cpu")).sum(1).int()
    )
