"""The processes of one job, and what they exchange."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from mxfour.kernels import choose_device

_T = TypeVar("_T")

# A rank may load or evaluate for hours. One that dies closes its connections, or torchrun ends all.
PATIENCE = timedelta(days=7)


class Ranks:
    """A group of torch.distributed, by default all ranks, or else this process `alone`.

    Every rank must call the same methods in the same order.
    """

    def __init__(self, group: Any = None, alone: bool = False) -> None:
        self.group = group
        self.is_joined = not alone and dist.is_available() and dist.is_initialized()
        self.rank = dist.get_rank(group) if self.is_joined else 0
        self.size = dist.get_world_size(group) if self.is_joined else 1

    def shares(self, count: int, what: str) -> list[range]:
        """Each rank's part of `count` things. Their sizes differ by one at most."""
        if count < self.size:
            raise ValueError(f"{self.size} ranks cannot share {count} {what}")
        ends = [count * rank // self.size for rank in range(self.size + 1)]
        return list(map(range, ends, ends[1:]))

    def from_first(self, make: Callable[[], _T]) -> _T:
        """Runs on rank 0 alone. All get its result, or its error."""
        if self.size == 1:
            return make()
        box: list[Any] = [None, None]
        if self.rank == 0:
            try:
                box[0] = make()
            except (OSError, RuntimeError, ValueError, FloatingPointError) as error:
                box[1] = error
        with _noticing_losses():
            dist.broadcast_object_list(box, group=self.group, group_src=0)
        if box[1] is not None:
            raise box[1]
        return box[0]

    def sum(self, tensor: Tensor) -> Tensor:
        """In place."""
        if self.is_joined:
            staged = self._staged(tensor)
            with _noticing_losses():
                dist.all_reduce(staged, group=self.group)
            tensor.copy_(staged)
        return tensor

    def exchange(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        """So many of `rows` go to each rank in turn, and so many come from each."""
        if not self.is_joined:
            return rows.clone()
        staged = self._staged(rows)
        out = staged.new_empty((sum(received), *rows.shape[1:]))
        with _noticing_losses():
            dist.all_to_all_single(out, staged, received, sent, group=self.group)
        return out.to(rows.device)

    def _staged(self, tensor: Tensor) -> Tensor:
        """Where the group's backend can reach it."""
        backends = dist.get_backend_config(self.group)
        on_gpu = "nccl" in backends and (tensor.is_cuda or "gloo" not in backends)
        return (
            tensor if on_gpu and tensor.is_cuda else tensor.to("cuda" if on_gpu else "cpu")
        ).contiguous()


@contextmanager
def _noticing_losses() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        reason = str(error).partition("\n")[0]
        raise ConnectionError(f"another rank has ended or does not answer: {reason}") from error


def _is_launched() -> bool:
    return {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys()


def own_device(device: str | torch.device | None) -> torch.device:
    """Under torchrun, a GPU without a number is the local rank's."""
    chosen = choose_device(device)
    if chosen.type != "cuda" or chosen.index is not None or not _is_launched():
        return chosen
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")) % torch.cuda.device_count())


@contextmanager
def joined(device: str | torch.device | None) -> Iterator[tuple[Ranks, torch.device]]:
    """Joins the job that torchrun started, if any."""
    chosen = choose_device(device)
    is_launched = _is_launched()
    neighbours = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    has_own_gpu = chosen.type == "cuda" and neighbours == 1
    if is_launched and chosen.type == "cuda":
        has_own_gpu |= chosen.index is None and neighbours <= torch.cuda.device_count()
        torch.cuda.set_device(chosen := own_device(chosen))
    if not is_launched or dist.is_initialized():
        yield Ranks(), chosen
        return
    dist.init_process_group("cpu:gloo,cuda:nccl" if has_own_gpu else "gloo", timeout=PATIENCE)
    yield Ranks(), chosen
    dist.destroy_process_group()  # not after an error, when it could wait for a rank that is gone
