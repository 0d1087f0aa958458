"""Other implementations of the expert block, each used only if it is installed."""

from collections.abc import Iterator

import torch

from mxfour.bench.peers import bf16, ggml, triton
from mxfour.bench.peers.contender import Contender
from mxfour.generated import ExpertWeights

_PEERS = {"cuda": (triton, bf16), "cpu": (ggml,)}


def missing(device: torch.device) -> list[str]:
    """A line for each peer that could run on this device but is not installed."""
    return [reason for peer in _PEERS[device.type] if (reason := peer.missing())]


def contenders(weights: ExpertWeights, copies: int, device: torch.device) -> Iterator[Contender]:
    for peer in _PEERS[device.type]:
        if not peer.missing():
            yield from peer.contenders(weights, copies)
