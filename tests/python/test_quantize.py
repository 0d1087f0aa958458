"""The quantiser and decoder against ml_dtypes' E2M1 and E8M0."""

import ml_dtypes
import mxfour
import numpy as np
import pytest
import torch
from support import same_bits, seeded

RULES = ["least-error", "ocp", "ceiling"]


def encode(values):
    return np.clip(values, -6, 6).astype(ml_dtypes.float4_e2m1fn)


def nibbles(packed):
    return torch.stack([packed.codes & 15, packed.codes >> 4], -1).flatten(-2).numpy()


def decode(packed):
    scales = packed.scales.numpy().view(ml_dtypes.float8_e8m0fnu).astype(np.float64)
    return nibbles(packed).view(ml_dtypes.float4_e2m1fn).astype(np.float64) * scales.repeat(32, -1)


def any_packed(low, high, rows=4000):
    """Blocks whose largest magnitude is any of the eight, so many are not in canonical form."""
    generator = seeded()
    tops = torch.randint(1, 9, (rows, 1), generator=generator)
    codes = (torch.rand(rows, 32, generator=generator) * tops).byte() | 8 * torch.randint(
        2, (rows, 32), generator=generator
    ).byte()
    return mxfour.Packed(
        codes[:, ::2] | codes[:, 1::2] << 4,
        torch.randint(low, high, (rows, 1), generator=generator).byte(),
    )


@pytest.fixture(scope="module")
def blocks():
    """Blocks of many sizes: normal, with ties, and with one large value among small ones."""
    generator = seeded()
    normal = torch.randn(3000, 32, generator=generator)
    ties = (normal * 8).round() / 4
    lone = torch.cat(
        [torch.full((1000, 1), 4.0), torch.randint(3, (1000, 31), generator=generator) / 2 + 0.25],
        1,
    )
    values = torch.cat([normal, ties, lone])
    return values * 2.0 ** torch.randint(-120, 120, (len(values), 1), generator=generator)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_decoding_is_exact(dtype):
    packed = any_packed(0, 253)
    expected = torch.from_numpy(decode(packed))
    assert same_bits(packed.dequantize(dtype).double(), expected)
    assert same_bits(mxfour.reference.dequantize(packed), expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("rule", ["ocp", "ceiling"])
def test_the_fixed_rules(blocks, rule, dtype):
    values = blocks.to(dtype).double().numpy()
    largest = np.abs(values).max(1, keepdims=True)
    exponent = np.floor(np.log2(largest)) - 2 if rule == "ocp" else np.ceil(np.log2(largest / 6))
    packed = mxfour.quantize(blocks.to(dtype), rule)
    assert np.array_equal(packed.scales.numpy(), exponent + 127)
    assert np.array_equal(nibbles(packed), encode(values / 2**exponent).view(np.uint8))


def test_the_default_has_the_least_error_of_any_scale(blocks):
    values = blocks.double().numpy()
    unit = 2 ** np.floor(np.log2(np.abs(values).max(1, keepdims=True)))

    def errors(decoded):
        return (((decoded - values) / unit) ** 2).sum(1)

    by_scale = np.stack(
        [
            errors(encode(values / s).astype(np.float64) * s)
            for s in (unit * 2.0**n for n in range(-7, 4))
        ]
    )
    assert set(by_scale.argmin(0)) == {4, 5, 6}, "each of the three candidates should win somewhere"
    assert (errors(decode(mxfour.quantize(blocks))) <= by_scale.min(0) * (1 + 1e-6)).all()


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_mxfp4_values_come_back_unchanged(rule, dtype):
    values = torch.from_numpy(decode(any_packed(0, 255)))
    values = values[values.float().isfinite().all(1)].to(dtype)
    assert same_bits(mxfour.quantize(values, rule).dequantize(dtype), values)


@pytest.mark.parametrize(
    ("rule", "values", "scale", "expected"),
    [
        ("ocp", [6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5], 127, [6, 0, 1, 1, 2, 2, 4, 4]),
        ("ocp", [7.9, 1], 127, [6, 1]),
        ("ceiling", [7.9, 1], 128, [8, 1]),
        ("ocp", [255.99998], 132, [192]),
        ("ocp", [2.0**-126], 0, [2.0**-126]),
        ("least-error", [0], 0, [0]),
        *((rule, [3.4e38], 252, [6 * 2.0**125]) for rule in RULES),
    ],
)
def test_known_blocks(rule, values, scale, expected):
    packed = mxfour.quantize(torch.tensor([values + [0.0] * (32 - len(values))]), rule)
    assert packed.scales.item() == scale
    assert packed.dequantize()[0, : len(expected)].tolist() == expected


def test_any_layout_type_and_device(device):
    values = torch.randn(3, 64, 5, generator=seeded()).half()
    packed = mxfour.quantize(values.to(device).mT)
    assert (packed.shape, packed.device.type) == ((3, 5, 64), device.type)
    assert same_bits(
        packed.dequantize(), mxfour.quantize(values.mT.float().contiguous()).dequantize()
    )
    assert same_bits(packed[1, 2:].dequantize(), packed.dequantize()[1, 2:])
    assert mxfour.quantize(torch.zeros(0, 32)).dequantize().shape == (0, 32)
