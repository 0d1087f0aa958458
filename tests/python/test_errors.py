"""Bad arguments are named, with what was expected."""

import mxfour
import pytest
import torch
from mxfour import Packed
from mxfour.nn import Experts, Linear
from support import Case, on

ERRORS = (TypeError, ValueError, RuntimeError)


def bytes_of(*shape):
    return torch.zeros(shape, dtype=torch.uint8)


WEIGHT = Packed(bytes_of(32, 32), bytes_of(32, 2))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: Packed(bytes_of(4, 16).char(), bytes_of(4, 1)),
            "codes must be a uint8 tensor, got torch.int8",
        ),
        (lambda: Packed(bytes_of(4, 16), bytes_of(4, 2)), r"scales must have shape \[4, 1\]"),
        (lambda: Packed(bytes_of(4, 8), bytes_of(4, 1)), "codes must .* multiple of 32"),
        (lambda: Packed(bytes_of(4, 16), bytes_of(4, 1).to("meta")), "scales must be on cpu"),
        (lambda: Packed(bytes_of(4, 16), bytes_of(4, 1) + 255).dequantize(), "scale byte 255"),
        (lambda: mxfour.quantize(torch.zeros(4, 48)), r"multiple of 32, got \[4, 48\]"),
        (lambda: mxfour.quantize(bytes_of(4, 32)), "must be floating-point"),
        (lambda: mxfour.quantize(torch.zeros(4, 32), "best"), "rule must be one of least-error"),
        (
            lambda: mxfour.quantize(torch.tensor([0, torch.inf])[:, None].expand(2, 32)),
            "finite, but row 1",
        ),
        (lambda: mxfour.quantize(torch.full((1, 32), torch.nan)), "finite, but row 0"),
        (lambda: mxfour.ops.qdq(torch.zeros(2, 32).bfloat16(), 16), "block must be 32, 64 or 128"),
        (
            lambda: mxfour.ops.qdq(torch.zeros(2, 32).bfloat16(), 2**32 + 32),
            "block must be 32, 64 or 128",
        ),
        (lambda: mxfour.ops.qdq(torch.zeros(2, 40).bfloat16()), "multiple of 32 long, got 40"),
        (lambda: mxfour.ops.qdq(torch.zeros(2, 32)), "x must be bfloat16"),
        (lambda: Linear(torch.zeros(32, 32)), "weight must be a mxfour.Packed"),
        (lambda: Linear(WEIGHT[:8]), r"multiples of 32, got \[8, 64\]"),
        (lambda: Linear(WEIGHT[None]), r"weight must have shape \[N, K\]"),
        (lambda: Linear(WEIGHT, torch.zeros(64)), r"bias must have shape \[32\]"),
        (lambda: Linear(WEIGHT)(torch.zeros(2, 32).bfloat16()), r"x must have shape \[..., 64\]"),
        (
            lambda: mxfour.ops.linear(torch.zeros(2, 64).bfloat16(), WEIGHT, torch.zeros(3)),
            r"bias must have shape \[32\]",
        ),
        (lambda: mxfour.use_kernels("neon").__enter__(), "kernels must be one of .*portable"),
    ],
)
def test_formats_and_small_ops(call, message):
    with pytest.raises(ERRORS, match=message):
        call()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda w: {"up": w.up[:, :64]}, r"up must have shape \[6, 160, 96\]"),
        (lambda w: {"down": w.gate}, r"down must have shape \[6, 96, 160\]"),
        (lambda w: {"down": None}, "down must be a mxfour.Packed"),
        (lambda w: {"gate": w.gate[0]}, r"gate must have shape \[experts, intermediate, hidden\]"),
        (lambda w: {"up": w.up.to("meta")}, "up must be on cpu"),
        (lambda w: {"down_bias": w.up_bias}, r"down_bias must have shape \[6, 96\]"),
        (lambda w: {"up_bias": w.up_bias.int()}, "up_bias must be floating-point"),
        (lambda w: {"recipe": "gelu"}, "recipe must be one of gpt-oss"),
        (lambda w: {"limit": float("nan")}, "limit must be positive"),
        (lambda w: {"recipe": "silu", "limit": 7}, "no clamp"),
    ],
)
def test_building_experts(change, message):
    block, _ = Case().make("gpt-oss")
    with pytest.raises(ERRORS, match=message):
        Experts(**vars(block) | change(block))


@pytest.mark.parametrize("name", ["gate", "up", "down"])
@pytest.mark.parametrize(
    ("scale", "cause"), [(255, "NaN"), (254, "overflow BF16"), (253, "overflow BF16")]
)
def test_unusable_scales_are_refused(device, name, scale, cause):
    block, _ = Case().make("silu")
    getattr(block, name).scales[3, 40, 2] = scale
    with pytest.raises(
        ERRORS, match=f"{name}, expert 3: row 40, block 2 has scale byte {scale}.*{cause}"
    ):
        block.module(device)


@pytest.mark.parametrize("needs_grad", [False, True])
@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("x", lambda x: x.float(), "x must be bfloat16"),
        ("x", lambda x: x[:, :64], r"x must have shape \[tokens, 96\], got \[37, 64\]"),
        ("x", lambda x: x[None], r"x must have shape \[tokens, 96\]"),
        ("x", lambda x: x.to("meta"), "x must be on"),
        ("ids", lambda ids: ids.float(), "ids must be int32 or int64, got torch.float32"),
        ("ids", lambda ids: ids.short(), "ids must be int32 or int64"),
        ("ids", lambda ids: ids[:5], r"ids must have shape \[37, any\], got \[5, 2\]"),
        ("ids", lambda ids: ids[:, 0], r"ids must have shape \[tokens, top-k\]"),
        ("ids", lambda ids: ids[:, :0], "ids must have 1 to 4096 columns"),
        ("ids", lambda ids: ids.to("meta"), "ids must be on"),
        ("weights", lambda w: w[:, :1], r"weights must have shape \[37, 2\], got \[37, 1\]"),
        ("weights", lambda w: w.int(), "weights must be bfloat16 or float32"),
        ("out", lambda x: x.float(), "out must be torch.bfloat16"),
        ("out", lambda x: x[1:], r"out must .* shape \[37, 96\]"),
        ("out", lambda x: x[:1].expand(37, 96), "out must not overlap itself"),
        ("workspace", lambda x: x.byte(), r"workspace must have at least \d+ bytes, got 3552"),
        ("workspace", lambda x: x, "workspace.* must be a contiguous uint8"),
    ],
)
def test_calling_experts(device, needs_grad, name, change, message):
    block, inputs = Case().make("gpt-oss")
    x, ids, weights, spare = on(device, inputs)
    arguments = {"x": x.requires_grad_(needs_grad), "ids": ids, "weights": weights}
    arguments[name] = change(arguments.get(name, spare))
    with pytest.raises(ERRORS, match=message):
        block.module(device)(**arguments)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["x", "ids", "weights"])
def test_an_argument_left_on_the_host(name):
    block, inputs = Case().make("gpt-oss")
    arguments = dict(zip(("x", "ids", "weights"), on("cuda", inputs[:3]), strict=True))
    arguments[name] = arguments[name].cpu()
    with pytest.raises(ERRORS, match=f"{name} must be on cuda:0, got cpu"):
        block.module("cuda")(**arguments)
