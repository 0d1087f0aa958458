"""Differentiable ops. The expert block is `mxfour.nn.Experts`."""

from mxfour.ops._attention import attention
from mxfour.ops._head import cross_entropy, log_probs, logits
from mxfour.ops._linear import linear, linear_pair
from mxfour.ops._mhc import (
    MhcSite,
    mhc_collapse,
    mhc_expand,
    mhc_expand_mix,
    mhc_head,
    mhc_mix,
    mhc_mix_collapse,
)
from mxfour.ops._norm import rms_norm
from mxfour.ops._qdq import qdq
from mxfour.ops._rope import Yarn, rope, rope_frequencies
from mxfour.ops._route import route

__all__ = [
    "MhcSite",
    "Yarn",
    "attention",
    "cross_entropy",
    "linear",
    "linear_pair",
    "log_probs",
    "logits",
    "mhc_collapse",
    "mhc_expand",
    "mhc_expand_mix",
    "mhc_head",
    "mhc_mix",
    "mhc_mix_collapse",
    "qdq",
    "rms_norm",
    "rope",
    "rope_frequencies",
    "route",
]
