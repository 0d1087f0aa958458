"""DeepSeek-V4's attention on its own, against FP64."""

import random
from dataclasses import dataclass, fields, replace

import mxfour
import pytest
import torch
from deepseek_reference import hadamard, to_fp4
from mxfour import ops, reference
from mxfour._native import PAGE_TOKENS, Owned, native
from mxfour.kernels import forced_kernels
from mxfour.reference import _bf16 as bf
from support import relative_error, row_errors, same_bits, seeded, worst_row_error

FREQUENCIES = ops.rope_frequencies(64, 160000, ops.Yarn(16, 65536))


@dataclass
class Inputs:
    queries: torch.Tensor
    keys: torch.Tensor
    projected: torch.Tensor
    index_queries: torch.Tensor

    def each(self, change):
        return Inputs(*(change(getattr(self, field.name)) for field in fields(self)))


class Layer:
    """With random weights and inputs."""

    def __init__(self, ratio, heads=4, size=128, index_heads=6, top_k=20, quantised=True):
        self.ratio, self.heads, self.size, self.top_k = ratio, heads, size, top_k
        self.shape = [heads, size, 128, index_heads, top_k, int(quantised)]
        self.index_heads, self.quantised, self.generator = index_heads, quantised, seeded()
        self.halves = {0: 0, 4: 2, 128: 1}[ratio]
        self.gain, self.sinks = 1 + self.normal(size) / 4, self.normal(heads) * 2
        self.sides = [
            (self.normal(ratio, self.halves * each), 1 + self.normal(each) / 4)
            for each in (size, 128)[: self.halves]
        ]

    def normal(self, *shape):
        return torch.randn(shape, generator=self.generator)

    def inputs(self, count):
        fine = self.ratio == 4
        keys = self.normal(count, self.size) * self.normal(1, self.size).exp()
        return Inputs(
            (3 * self.normal(count, self.heads, self.size)).bfloat16(),
            keys.bfloat16(),
            self.normal(count, 2 * self.halves * self.size + fine * (512 + self.index_heads)),
            self.normal(count, self.index_heads * fine, 128).bfloat16(),
        )

    def cache(self, pages, device):
        """Of NaNs, which show wherever something is read that was never written."""
        sizes = native.sparse_page_bytes(self.shape, self.ratio)
        return [torch.full((pages, size), 255, dtype=torch.uint8, device=device) for size in sizes]

    def run(self, given, device, counts, starts=None, cache=None, pages=(), grad=None):
        """The result and the choices, and then the inputs' gradients if there is a `grad`."""
        given, count = given.each(lambda x: x.to(device, copy=True)), sum(counts)
        cache = cache or self.cache(count // PAGE_TOKENS + len(counts), device)
        table = torch.tensor(pages, dtype=torch.int32)
        starts = starts or [0] * len(counts)
        plan = Owned(native.plan_sparse(cache[0], self.shape, starts, counts, table, len(cache[0])))
        sides = [tensor for side in self.sides for tensor in side] + [torch.empty(0)] * 4
        weights = [each.to(device) for each in (self.gain, self.sinks, *sides[:4])]
        columns = given.projected.shape[1]
        projected = torch.nn.functional.pad(given.projected, (0, -columns % 4))[:, :columns]
        out, chosen = torch.empty_like(given.queries), table.new_zeros(count, self.top_k).to(device)
        slots = count // self.ratio + 1 if self.ratio else 0
        kept = (count, self.heads), (slots, 2, self.size), (count, self.heads)
        rows = [given.queries, given.keys, out, projected, given.index_queries, chosen]
        rows += (projected.new_empty(shape) for shape in kept)
        call = plan.number, self.ratio, FREQUENCIES.tolist(), weights + cache, rows
        native.sparse_attend(*call, [], forced_kernels(device))
        if grad is None:
            return out.cpu(), chosen.cpu().long()
        grads = [grad.to(device, copy=True), torch.empty_like(given.keys)]
        grads.append(out.new_empty(count, 2 * self.halves * self.size))
        native.sparse_attend(*call, grads, forced_kernels(device))
        return out.cpu(), chosen.cpu().long(), [each.cpu() for each in grads]

    # The reference, for one text

    def turned(self, x, step=1, inverse=False):
        return bf(reference.rope(x, step * torch.arange(len(x)), FREQUENCIES, inverse=inverse))

    def as_key(self, x, gain, step=1):
        return self.turned(bf(reference.rms_norm(x, gain.double()))[:, None], step)[:, 0]

    def as_cached(self, x):
        return torch.cat([reference.qdq(x[:, :-64], 64), x[:, -64:]], 1) if self.quantised else x

    def entries(self, side, projected):
        bias, gain = self.sides[side]
        own = projected[:, 4 * self.size * side :][:, : 2 * bias.shape[1]]
        values, gates = own.chunk(2, 1)
        gates, found = (
            gates + bias[torch.arange(len(gates)) % self.ratio],
            [values[:0, : len(gain)]],
        )
        for first in range(0, len(gates) - self.ratio + 1, self.ratio):
            parts = [(slice(first, first + self.ratio), slice(-len(gain), None))]
            if self.ratio == 4 and first:
                parts.append((slice(first - 4, first), slice(len(gain))))
            shares = torch.cat([gates[part] for part in parts]).softmax(0)
            found.append((shares * torch.cat([values[part] for part in parts])).sum(0, True))
        return self.as_key(bf(torch.cat(found)), gain, self.ratio)

    def ended(self, count):
        return (torch.arange(count // self.ratio) + 1) * self.ratio <= torch.arange(count)[
            :, None
        ] + 1

    def index_scores(self, given):
        queries, keys = self.turned(given.index_queries), self.entries(1, given.projected)
        if self.quantised:
            queries, keys = to_fp4(hadamard(queries)), to_fp4(hadamard(keys))
        weights = bf(bf(given.projected[:, -self.index_heads :]) / (128 * self.index_heads) ** 0.5)
        scores = bf(bf(bf(queries @ keys.T).relu() * weights[..., None]).sum(1))
        return scores.masked_fill(~self.ended(len(scores)), -torch.inf)

    def exact(self, given, chosen):
        q, count = given.queries, len(given.keys)
        q = self.turned(bf(q * bf(bf(bf(bf(q * q).mean(-1, keepdim=True)) + 1e-6).rsqrt())))
        keys = self.as_cached(self.as_key(given.keys, self.gain))
        visible = torch.ones(count, count, dtype=torch.bool).tril().triu(-127)
        if self.ratio and count >= self.ratio:
            seen = self.ended(count)
            if self.ratio == 4:
                picked = torch.zeros_like(seen).scatter(1, chosen.clamp(0, count // 4 - 1), True)
                seen = picked.where(seen.sum(1, True) > self.top_k, seen)
            keys = torch.cat([keys, self.as_cached(self.entries(0, given.projected))])
            visible = torch.cat([visible, seen], 1)
        scores = (q @ keys.T / self.size**0.5).masked_fill(~visible[:, None], -torch.inf)
        total = scores.logsumexp(-1).logaddexp(self.sinks.double())
        return self.turned(bf((scores - total[..., None]).exp() @ keys), inverse=True)


def texts_of(given, counts):
    ends = torch.tensor(counts).cumsum(0).tolist()
    for end, count in zip(ends, counts, strict=True):
        own = slice(end - count, end)
        yield own, given.each(lambda x, own=own: x[own])


CASES = {
    "window": (0, {}),
    "fine": (4, {}),
    "coarse": (128, {"heads": 20}),
    "unquantised": (4, {"quantised": False, "index_heads": 64}),
    "wide": (4, {"size": 512, "heads": 8, "index_heads": 64, "top_k": 70}),
    "wide and coarse": (128, {"size": 512, "quantised": False}),
}


@pytest.fixture(params=["cpu", *(pytest.param(n, marks=pytest.mark.gpu) for n in ("sm90", "sm80"))])
def card(request):
    """The CPU's families share all but a dot product here."""
    if request.param == "cpu":
        yield torch.device("cpu")
        return
    with mxfour.use_kernels(request.param):
        yield torch.device("cuda")


@pytest.mark.parametrize("name", CASES)
def test_packed_texts_and_their_gradients_match_fp64(card, name):
    layer, counts = Layer(CASES[name][0], **CASES[name][1]), [1, 3, 4, 127, 390, 128, 85]
    given = layer.inputs(sum(counts))
    grad = layer.normal(*given.queries.shape).bfloat16()
    out, chosen, grads = layer.run(given, card, counts, grad=grad)
    wide = given.each(lambda x: x.double().requires_grad_())
    exact = torch.cat([layer.exact(text, chosen[own]) for own, text in texts_of(wide, counts)])
    assert row_errors(out, exact).median() < 4e-3
    assert worst_row_error(out, exact) < 0.03  # a last bit may move a key's value by a whole step

    leaves = wide.queries, wide.keys, wide.projected
    expected = torch.autograd.grad(exact, leaves, grad.double(), materialize_grads=True)
    for found, whole in list(zip(grads, expected, strict=True))[: 3 if layer.ratio else 2]:
        own = whole[..., : found.shape[-1]].flatten(1)
        assert relative_error(found.flatten(1), own) < 0.01
        assert ((found.flatten(1) - own).norm(dim=1) <= 0.05 * own.norm(dim=1)).all()
    assert all(map(same_bits, grads, layer.run(given, card, counts, grad=grad)[2]))


@pytest.mark.parametrize("name", ["fine", "unquantised", "wide"])
def test_the_indexer_chooses_the_highest_scores(card, name):
    layer = Layer(4, **CASES[name][1])
    given, first = layer.inputs(700), 4 * layer.top_k + 3
    chosen = layer.run(given, card, [700])[1][first:]
    scores = layer.index_scores(given.each(torch.Tensor.double))[first:]
    assert (chosen.diff() > 0).all()
    missed = scores.topk(layer.top_k).values[:, -1] - scores.gather(1, chosen).amin(1)
    spread = scores[scores.isfinite()].std()
    assert (missed == 0).float().mean() > 0.9
    assert missed.max() < 0.2 * spread  # a last bit may move a value by a step of MXFP4


def test_ties_go_to_the_earlier_entry(card):
    layer = Layer(4)
    given = layer.inputs(200)
    given = replace(given, index_queries=torch.zeros_like(given.index_queries))
    assert (layer.run(given, card, [200])[1][83:] == torch.arange(20)).all()


@pytest.mark.parametrize("name", CASES)
def test_the_same_bits_in_any_chunks_and_company(card, name):
    layer, counts, draw = Layer(CASES[name][0], **CASES[name][1]), [400, 140, 270], random.Random(0)
    given = layer.inputs(sum(counts))
    whole, done, cache = layer.run(given, card, counts)[0], [0, 0, 0], layer.cache(39, card)
    table = torch.randperm(39, generator=seeded()).view(3, 13).tolist()
    while live := [i for i in range(3) if done[i] < counts[i]]:
        most = draw.choice([1, 1, 1, 1, 1, 3, 70])
        sizes = [min(draw.randint(1, most), counts[i] - done[i]) for i in live]
        rows = [
            sum(counts[:i]) + done[i] + step
            for i, size in zip(live, sizes, strict=True)
            for step in range(size)
        ]
        starts, pages = ([each[i] for i in live] for each in (done, table))
        some = given.each(lambda x, rows=rows: x[rows])
        assert same_bits(layer.run(some, card, sizes, starts, cache, pages)[0], whole[rows])
        for i, size in zip(live, sizes, strict=True):
            done[i] += size


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "count"), [((64, 512, 64, 512), 5016), ((4, 128, 16, 600), 70008)], ids=str
)
def test_the_real_shape_and_a_long_text(shape, count):
    """The second has more entries than the choice, and more keys than a step, takes at once."""
    layer, card, pages = Layer(4, *shape), torch.device("cuda"), count // PAGE_TOKENS + 1
    given, table, cache = layer.inputs(count), [list(range(pages))], layer.cache(pages, card)
    out, chosen = layer.run(given, card, [count], [0], cache, table)
    first = given.each(lambda x: x[:300].double())
    assert worst_row_error(out[:300], layer.exact(first, chosen[:300])) < 0.03

    page = slice(count - 56, count - 24)
    at = [page.start], [each.cpu() for each in cache], table
    on_host = layer.run(given.each(lambda x: x[page]), torch.device("cpu"), [32], *at)
    shared = (chosen[page, :, None] == on_host[1][:, None]).any(2).float().mean(1)
    assert shared.min() > 0.99
    assert worst_row_error(out[page][shared == 1], on_host[0][shared == 1]) < 0.01
    step = given.each(lambda x: x[page][:1])
    assert same_bits(layer.run(step, card, [1], [page.start], cache, table)[0], out[page][:1])


def test_bad_plans_are_refused():
    layer, like = Layer(4), torch.empty(0)
    for shape, start, pages, message in (
        ([6, *layer.shape[1:]], 0, [[0, 1]], "multiple of 4"),
        (layer.shape, 0, [[0]], "needs 2 pages, got 1"),
        (layer.shape, 0, [[0, 9]], "no page 9 among 4"),
        (layer.shape, 5, [], "all start at 0"),
    ):
        with pytest.raises(RuntimeError, match=message):
            native.plan_sparse(like, shape, [start], [40], torch.tensor(pages).int(), 4)
