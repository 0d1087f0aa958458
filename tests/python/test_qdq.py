"""Activation quantisation against ml_dtypes' E4M3."""

import ml_dtypes
import mxfour
import numpy as np
import pytest
import torch
from mxfour.generated import random_normal
from support import same_bits, seeded


def by_the_book(x, block):
    """DeepSeek's formula in FP32, step by step."""
    blocks = x.float().numpy().reshape(-1, block)
    largest = np.maximum(np.abs(blocks).max(1, keepdims=True), np.float32(1e-4))
    scale = np.exp2(np.ceil(np.log2((largest * np.float32(1 / 448)).astype(np.float64)))).astype(
        np.float32
    )
    codes = np.clip(blocks / scale, -448, 448).astype(ml_dtypes.float8_e4m3fn)
    return torch.from_numpy(codes.astype(np.float32) * scale).view(x.shape).bfloat16()


def finite_bf16(limit):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16)
    return values[values.abs() <= limit]


@pytest.mark.parametrize("block", [32, 64, 128])
@pytest.mark.parametrize("largest", [1e-30, 1e-4, 1.0, 448.0, 450.0, 280576.0, 1e38])
def test_every_value_under_a_block_maximum(device, block, largest):
    values = finite_bf16(largest)
    rest = torch.nn.functional.pad(values, (0, -len(values) % (block - 1))).view(-1, block - 1)
    x = torch.cat([rest, torch.full_like(rest[:, :1], largest)], 1)
    expected = by_the_book(x, block)
    assert same_bits(mxfour.ops.qdq(x.to(device), block), expected)
    assert same_bits(mxfour.reference.qdq(x, block).bfloat16(), expected)


def test_every_block_maximum(device):
    x = (finite_bf16(1e38)[:, None].float() * 0.66 ** torch.arange(32.0)).bfloat16()
    assert same_bits(mxfour.ops.qdq(x.to(device)), by_the_book(x, 32))


@pytest.mark.parametrize("block", [32, 64, 128])
def test_blocks_are_separate_and_the_last_may_be_short(device, block):
    x = random_normal((2, 3, 1184), seeded())
    x[..., 40::200] *= 1e5
    expected = by_the_book(torch.nn.functional.pad(x, (0, 96)), block)[..., :1184]
    assert same_bits(mxfour.ops.qdq(x.to(device), block), expected)


@pytest.mark.parametrize("value", [torch.inf, torch.nan])
def test_a_non_finite_value_spoils_its_block(device, value):
    x = torch.ones(64).bfloat16()
    x[40] = value
    for out in (mxfour.ops.qdq(x.to(device)), mxfour.reference.qdq(x)):
        assert out.isnan().tolist() == [False] * 32 + [True] * 32


def test_the_gradient_passes_straight_through(device):
    x, grad = random_normal((2, 5, 64), seeded()).to(device).unbind()
    x = x.clone().requires_grad_()
    mxfour.ops.qdq(x).backward(grad)
    assert same_bits(x.grad, grad)
