"""The paged attention, against FP64 and against itself in other chunks and batches."""

import itertools
from functools import cache

import pytest
import torch
from mxfour import reference
from mxfour._native import PAGE_TOKENS, Owned, native
from mxfour.generated import random_normal
from mxfour.kernels import forced_kernels, use_kernels
from mxfour.ops._rotary import rotate
from support import relative_error, row_errors, same_bits, seeded


class Layer:
    """`rows` sequences of the same tokens, on shuffled pages that are NaN until written."""

    def __init__(self, device, heads, kv_heads, size, window, length, rows=1, extras=True):
        generator = seeded(0, device)
        self.counts, self.window, self.size = [heads, kv_heads, kv_heads], window, size
        self.qkv = random_normal((length, sum(self.counts), size), generator, 1.5)
        self.sinks = random_normal((heads,), generator, 2) if extras else None
        self.gains = [None if extras else 1 + random_normal((size,), generator, 0.2) for _ in "qk"]
        angles = random_normal((length, size // 2), generator, 3).float()
        self.turns = torch.cat([angles.cos(), angles.sin()], 1).bfloat16()
        each = -(-length // PAGE_TOKENS)
        self.pages = torch.randperm(rows * each, generator=seeded()).int().view(rows, each)
        self.cache = self.qkv.new_full((rows * each, kv_heads, 2, PAGE_TOKENS * size), torch.nan)

    def attend(self, *pieces, paged=True, role=0):
        """Each piece is a sequence's row, its first position and its end."""
        rows, starts, ends = map(list, zip(*pieces, strict=True))
        counts = [end - start for start, end in zip(starts, ends, strict=True)]
        pages = self.pages[rows] if paged else self.pages[rows, :0]
        for own, start in zip(pages, starts, strict=True):  # what lies behind the window is gone
            own[: max(0, start - self.window + 1) // PAGE_TOKENS if self.window else 0] = -1
        plan = Owned(
            native.plan_attention(
                self.cache, self.counts[0], self.window, starts, counts, pages, role
            )
        )
        places = [place for _, start, end in pieces for place in range(start, end)]
        out = self.qkv.new_full((len(places), self.counts[0], self.size), torch.nan)
        given = self.qkv[places], self.cache, self.turns[places], self.size**-0.5, self.sinks
        for _ in range(2):  # a plan serves many layers
            native.attend(plan.number, *given, *self.gains, forced_kernels(out.device), out)
        return out

    def turned(self):
        q, k, v = self.qkv.transpose(0, 1)[None].split(self.counts, 1)
        if self.sinks is None:
            q, k = (
                gain * torch.rms_norm(each.float(), (self.size,), eps=1e-6).bfloat16()
                for each, gain in zip((q, k), self.gains, strict=True)
            )
        return *(rotate(each, *self.turns.chunk(2, 1)) for each in (q, k)), v

    def exact(self):
        return reference.attention(*self.turned(), sinks=self.sinks, window=self.window or None)[0]

    def backward(self, lengths, grad):
        """For texts that each begin with the first token."""
        heads, places = self.counts[0], [place for length in lengths for place in range(length)]
        qkv, turns, grad = self.qkv[places], self.turns[places], grad[places]
        out, grad_qkv = torch.full_like(grad, torch.nan), torch.full_like(qkv, torch.nan)
        totals = torch.full_like(out[..., 0], torch.nan, dtype=torch.float32)
        texts = self.window, [0] * len(lengths), lengths, self.pages[0, :0]
        forward = Owned(native.plan_attention(self.cache, heads, *texts))
        backward = Owned(native.plan_attention_backward(qkv, heads, self.window, lengths))
        scale, rest = self.size**-0.5, (*self.gains, forced_kernels(out.device), out, totals)
        native.attend(forward.number, qkv, self.cache, turns, scale, self.sinks, *rest)
        native.attend_backward(backward.number, qkv, turns, scale, *rest, grad, grad_qkv)
        return grad_qkv.split(lengths)

    def exact_backward(self, grad):
        qkv = self.qkv.double().requires_grad_()
        q, k, v = qkv.transpose(0, 1)[None].split(self.counts, 1)
        if self.sinks is None:
            q, k = (
                gain * torch.rms_norm(each, (self.size,), eps=1e-6)
                for each, gain in zip((q, k), self.gains, strict=True)
            )
        q, k = (rotate(each, *self.turns.double().chunk(2, 1)) for each in (q, k))
        out = reference.attention(q, k, v, sinks=self.sinks, window=self.window or None)[0]
        return torch.autograd.grad(out, qkv, grad.double())[0]


SHAPES = [
    (16, 2, 64, 0),
    (16, 2, 64, 128),
    (4, 2, 32, 0),
    (3, 1, 32, 5),
    (16, 1, 64, 300),
    (2, 2, 64, 1),
    (9, 3, 64, 1100),
    (8, 1, 128, 0),
    (6, 1, 128, 70),
    (20, 1, 32, 100),
]
CUTS = [
    0,
    1,
    2,
    *range(126, 131),
    140,
    *range(510, 514),
    1000,
    *range(1022, 1027),
    1200,
    1201,
    1300,
]


def layer_of(device, shape):
    return Layer(device, *shape, CUTS[-1], extras=shape[2] != 128 and shape[0] != 9)


@cache
def exact_of(device, shape):
    return layer_of(device, shape).exact()


@pytest.mark.parametrize("shape", SHAPES)
def test_chunks_and_steps_match_fp64_and_each_other(path, shape):
    layer = layer_of(path, shape)
    whole = layer.attend((0, 0, CUTS[-1]), paged=False)
    assert layer.cache.isnan().all()
    assert row_errors(whole, exact_of(path, shape)).max() < 0.012
    pieces = [layer.attend((0, start, end)) for start, end in itertools.pairwise(CUTS)]
    assert same_bits(torch.cat(pieces), whole)


@pytest.mark.parametrize(
    "shape", [(8, 1, 64, 0), (8, 2, 64, 128), (4, 1, 128, 0), (2, 1, 32, 1500)]
)
def test_a_ragged_batch(device, shape):
    starts = [3300, 1, 255, 256, 64, 2047, 2048, 700]
    layer = Layer(device, *shape, 3500, rows=len(starts))
    whole = layer.attend((0, 0, 3500), paged=False)
    assert row_errors(whole, layer.exact()).max() < 0.012
    layer.attend(*((row, 0, start) for row, start in enumerate(starts)))
    for counts in ([1] * 8, [1, 90, 1, 2, 1, 30, 1, 200], [1] * 8):
        pieces = [(row, at, at + counts[row]) for row, at in enumerate(starts)]
        expected = torch.cat([whole[start:end] for _, start, end in pieces])
        assert same_bits(layer.attend(*pieces), expected)
        starts = [end for _, _, end in pieces]


@pytest.mark.parametrize("shape", SHAPES)
def test_drafts_have_the_same_bits_whatever_was_taken_back(path, shape):
    layer = Layer(path, *shape, 1100, rows=2)
    whole, true = layer.attend((0, 0, 1100), paged=False), layer.qkv
    for first, counts in ((0, [3, 16, 15, 2]), (110, [16, 5, 1, 9]), (1010, [16, 7, 12, 16, 16])):
        for row in range(2 * (first > 0)):
            layer.attend((row, 0, first))
        for count in counts:
            layer.qkv = -true
            layer.attend((0, first, first + 16), role=1)
            layer.qkv = true
            found = layer.attend((0, first, first + count), (1, first, first + count), role=1)
            assert same_bits(found, whole[first : first + count].repeat(2, 1, 1))
            first += count


@pytest.mark.parametrize("shape", [(16, 2, 64, 0), (4, 2, 32, 0), (8, 1, 128, 0)])
def test_every_row_of_a_block_sees_all_of_it(path, shape):
    layer = Layer(path, *shape, 1040, extras=False)
    for start, end in ((1, 9), (28, 44), (120, 128), (1020, 1036)):
        layer.attend((0, 0, start))
        found = layer.attend((0, start, end), role=2)
        q, k, v = (each[0, :, :end].double() for each in layer.turned())
        k, v = (each.repeat_interleave(shape[0] // shape[1], 0) for each in (k, v))
        expected = (q[:, start:] @ k.mT / shape[2] ** 0.5).softmax(-1) @ v
        assert row_errors(found, expected.transpose(0, 1)).max() < 0.012


@pytest.mark.gpu
def test_steps_that_find_no_room_for_their_parts():
    layer = Layer(torch.device("cuda"), 2, 1, 32, 0, 5000)
    whole = layer.attend((0, 0, 5000))
    assert same_bits(layer.attend(*[(0, 4999, 5000)] * 300), whole[-1:].expand(300, -1, -1))


@pytest.mark.gpu
@pytest.mark.parametrize("size", [32, 64, 128])
def test_wgmma_has_the_bits_of_mma(size):
    if torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("needs Hopper")
    layer, results = Layer(torch.device("cuda"), 8, 2, size, 0, 2500), []
    for name in ("sm90", "sm80"):
        with use_kernels(name):
            results.append(layer.attend((0, 0, 2500)))
    assert same_bits(*results)


def test_pages_that_do_not_exist_are_refused():
    layer = Layer(torch.device("cpu"), 2, 1, 32, 0, 64)
    for message, (start, pages) in {
        "65 positions need 3 pages, got 2": (64, [0, 1]),
        "the cache has 2 pages, and none is 2": (40, [0, 2]),
    }.items():
        with pytest.raises(RuntimeError, match=message):
            native.plan_attention(layer.cache, 2, 0, [start], [1], torch.tensor([pages]).int())


@pytest.mark.parametrize(("index", "shape"), list(enumerate(SHAPES)))
def test_the_backward_pass_matches_fp64_whatever_the_neighbours(path, index, shape):
    length = 1250 if path.type == "cuda" else 330
    layer = Layer(path, *shape, length, extras=index % 2 == 0 or shape[3] == 1)
    grad = random_normal((length, shape[0], shape[2]), seeded(1, path))
    (alone,) = layer.backward([length], grad)
    exact = layer.exact_backward(grad)
    for found, expected in zip(*(x.split(layer.counts, 1) for x in (alone, exact)), strict=True):
        assert relative_error(found, expected) < 0.015
        # A sharp softmax leaves a gradient near zero, so rows are measured against the usual one.
        norms = expected.flatten(1).norm(dim=1)
        assert ((found - expected).flatten(1).norm(dim=1) < 0.05 * (norms + norms.mean())).all()

    lengths = [1, 64, 129, length, 2, 65, *[length // 3] * (40 if path.type == "cuda" else 1)]
    together = layer.backward(lengths, grad)
    assert same_bits(together[3], alone)
    for own, found in zip(lengths[:7], together, strict=False):
        assert same_bits(found, *layer.backward([own], grad))
