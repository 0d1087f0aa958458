"""The plain MXFP4 linear, which also shows every decoded weight exactly."""

import mxfour
import pytest
import torch
from mxfour.generated import random_normal, random_packed
from support import TOLERANCE, relative_error, same_bits, seeded


@pytest.mark.parametrize(
    ("tokens", "rows", "columns"), [(1, 32, 32), (5, 96, 1056), (33, 544, 96), (700, 352, 416)]
)
def test_matches_fp64(path, tokens, rows, columns):
    generator = seeded()
    weight = random_packed((rows, columns), generator)
    x, bias, grad = (
        random_normal(shape, generator) for shape in ((tokens, columns), (rows,), (tokens, rows))
    )

    def results(function, convert):
        leaves = convert(x).requires_grad_(), convert(bias).requires_grad_()
        out = function(leaves[0], weight.to(leaves[0].device), leaves[1])
        return out, *torch.autograd.grad(out, leaves, convert(grad))

    expected = results(mxfour.reference.linear, torch.Tensor.double)
    actual = results(mxfour.ops.linear, lambda tensor: tensor.to(path))
    assert all(relative_error(a, e) <= TOLERANCE for a, e in zip(actual, expected, strict=True))
    assert (actual[0].cpu() == expected[0].bfloat16()).float().mean() > 0.99, (
        "rounded more than once"
    )


def every_code_under(scales):
    """[N, 96]: each scale byte with every code, at places that differ from row to row."""
    scales = torch.tensor(scales, dtype=torch.uint8)
    rows = -(-len(scales) // 32) * 32
    picks = (torch.arange(rows)[:, None] + torch.tensor([0, 7, 100])) % len(scales)
    codes = (torch.rand(rows, 3, 32, generator=seeded()).argsort(-1) % 16).flatten(1).byte()
    return mxfour.Packed(codes[:, ::2] | codes[:, 1::2] << 4, scales[picks])


# A GPU applies scales in one of three ways, chosen by their range.
@pytest.mark.parametrize(
    "scales",
    [range(2, 253), range(2, 129), range(18, 145), range(17, 145), range(200, 253)],
    ids=str,
)
@pytest.mark.parametrize("batch", [8, 512])
def test_one_hot_inputs_return_the_weights_exactly(path, scales, batch):
    weight = every_code_under(scales)
    values = mxfour.reference.dequantize(weight)
    layer = mxfour.nn.Linear(weight, device=path)
    rows, columns = weight.shape

    outs = [layer(x) for x in torch.eye(columns, device=path).bfloat16().split(batch)]
    assert torch.equal(torch.cat(outs).double().cpu(), values.T)

    grads = []
    for grad in torch.eye(rows, device=path).bfloat16().split(batch):
        x = grad.new_zeros(len(grad), columns).requires_grad_()
        grads += torch.autograd.grad(layer(x), x, grad)
    assert torch.equal(torch.cat(grads).double().cpu(), values)


def test_the_outermost_scale_bytes(path):
    weight = every_code_under([0, 1, 127, 253, 254])
    weight.codes[(weight.scales > 252).repeat_interleave(16, 1)] &= (
        0xBB  # at most 1.5, which still fits
    )
    values = mxfour.reference.dequantize(weight).T
    out = (
        mxfour.nn.Linear(weight, device=path)(torch.eye(96, device=path).bfloat16()).double().cpu()
    )
    may_flush = (weight.scales < 2).repeat_interleave(32, 1).T
    assert ((out == values) | (may_flush & (out == 0))).all()


def test_a_row_has_the_same_bits_in_any_batch(path):
    layer = mxfour.nn.Linear(random_packed((160, 1056), seeded()), device=path)
    x = random_normal((600, 1056), seeded(1)).to(path)
    whole = layer(x)
    for size in (1, 2, 16, 17, 200):
        assert same_bits(layer(x[-size:]), whole[-size:])


def test_leading_dimensions_and_no_tokens(device):
    layer = mxfour.nn.Linear(random_packed((64, 32), seeded()), torch.ones(64), device=device)
    x = random_normal((2, 3, 32), seeded()).to(device)
    assert same_bits(layer(x), layer(x.flatten(0, 1)).view(2, 3, 64))
    assert same_bits(layer(x[0, 0]), layer(x)[0, 0])
    assert layer(x[:0]).shape == (0, 3, 64)
