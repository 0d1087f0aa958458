"""Training attention, against FP64."""

import mxfour
import pytest
import torch
from mxfour.generated import random_normal
from mxfour.ops import _attention
from support import TOLERANCE, relative_error, same_bits, seeded, worst_row_error


def random_documents(batch, length, seed):
    return (torch.rand((batch, length), generator=seeded(seed)) < 0.004).cumsum(1)


def run(function, device, dtype, batch, length, **options):
    generator = seeded(length)
    shapes = [(batch, heads, length, 64) for heads in (8, 2, 2)]
    leaves = [random_normal(shape, generator).to(device, dtype) for shape in shapes]
    leaves.append(torch.linspace(-2, 6, 8, device=device))
    q, k, v, sinks = (leaf.requires_grad_() for leaf in leaves)
    out = function(q, k, v, sinks=sinks, **options)
    out.backward(random_normal(out.shape, generator).to(out))
    return out.detach(), *(leaf.grad for leaf in leaves)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(
    ("batch", "length", "window"),
    [(1, 5, None), (1, 129, 128), (2, 300, None), (3, 333, 128), (1, 1024, 300), (2, 70, 2)],
)
def test_matches_fp64_and_repeats(device, batch, length, window, packed):
    documents = random_documents(batch, length, 1).to(device) if packed else None
    options = {"window": window, "documents": documents}
    expected = run(mxfour.reference.attention, device, torch.float64, batch, length, **options)
    actual, again = (
        run(mxfour.ops.attention, device, torch.bfloat16, batch, length, **options)
        for _ in range(2)
    )
    errors = [relative_error(a, e) for a, e in zip(actual, expected, strict=True)]
    assert all(error <= TOLERANCE for error in errors), errors
    assert all(same_bits(a, b) for a, b in zip(actual, again, strict=True))


def test_without_sinks_or_gradients_it_is_pytorchs(device, monkeypatch):
    monkeypatch.setattr(_attention, "CHUNK_SCORES", 5000)
    q, k, v = (torch.randn((2, h, 90, 8), generator=seeded(h)).to(device) for h in (6, 2, 2))
    expected = torch.nn.functional.scaled_dot_product_attention(
        q.double(), k.double(), v.double(), is_causal=True, scale=0.2, enable_gqa=True
    )
    assert relative_error(mxfour.ops.attention(q, k, v, scale=0.2), expected.transpose(1, 2)) < 1e-5


def test_what_is_kept_for_backward_grows_linearly():
    def kept(length):
        storages = {}

        def note(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        q = random_normal((1, 2, length, 16), seeded()).requires_grad_()
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            out = mxfour.ops.attention(q, q, q)
        assert out.requires_grad
        return sum(storages.values())

    assert 0 < kept(2048) <= 4 * kept(512)


@pytest.mark.parametrize("size", [16, 80, 128, 160])
def test_any_head_size_and_a_document_that_goes_on(device, size):
    q, k, v = (random_normal((2, h, 90, size), seeded(h)).to(device) for h in (6, 2, 2))
    for documents in (None, torch.arange(90, device=device).expand(2, -1) // 20 % 2):
        found, expected = (
            each.attention(q, k, v, documents=documents) for each in (mxfour.ops, mxfour.reference)
        )
        assert worst_row_error(found, expected) < TOLERANCE


def test_bad_shapes_are_named():
    q, k = torch.zeros(1, 4, 5, 16), torch.zeros(1, 3, 5, 16)
    with pytest.raises(ValueError, match="4 heads do not divide into 3 groups"):
        mxfour.ops.attention(q, k, k)
    with pytest.raises(ValueError, match=r"sinks must have shape \[4\], got \[3\]"):
        mxfour.ops.attention(q, q, q, sinks=torch.zeros(3))
    with pytest.raises(ValueError, match=r"got \[1, 4, 5, 16\], \[1, 4, 2, 16\]"):
        mxfour.ops.attention(q, q[:, :, :2], q[:, :, :2])
