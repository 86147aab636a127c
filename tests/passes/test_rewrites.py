"""Generated cases and near misses for the rewrites, under real Inductor."""

import random
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from passes import generators
from passes.generators import SIDE, Cases, Dropout, Head, Lookup, Mask, Scatter, TiedHead, Wide
from support import THOROUGH, assert_matches_eager, budgeted, last_graph, results, table
from torch import nn
from torch._inductor.fx_passes import pad_mm

from compile_budget.partition.planner import Planner
from compile_budget.passes.tiling import rewrite
from compile_budget.passes.tiling.padding import unpad

pytestmark = pytest.mark.slow

WIDTH = 8
SEEDS = range(20 if THOROUGH else 1)


def places_in(kind, name, seed, count, **options):
    """Checks the gradients of `count` cases in one compile."""
    inputs = [torch.randn(SIDE, SIDE).double(), torch.randint(SIDE, (SIDE,))]
    inputs[1] = inputs[1][:3] if options.get("dynamic") else inputs[1]
    options |= {"compiler": "inductor", "fallback_random": True}
    with torch._dynamo.config.patch(specialize_float=True):
        assert_matches_eager(Cases(kind, seed, count).double(), inputs, 1e-6, **options)
    rows = table("rewrites").set_index(["graph_id", "rewrite"])
    return rows["places"][last_graph()["graph_id"], name]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    ("kind", "name"),
    [(Scatter, "scatter into a sum"), (Dropout, "dropout from its mask"), (Mask, "masks as bytes")],
)
def test_generated_cases_under_inductor(kind, name, seed):
    # A knapsack never gives way to plain compile's graphs, which have no rewrites.
    assert places_in(kind, name, seed, 8, budget=(0.99, 0.3)[seed % 2], solver="dp") > 0


@pytest.mark.parametrize("seed", SEEDS)
def test_generated_lookups_under_inductor(seed):
    model, index = Cases(Lookup, seed, 8), torch.randint(SIDE, (SIDE + 1,))
    forward = budgeted(model, 0.99, "inductor", solver="dp")
    if seed % 2 == 0:
        torch._dynamo.maybe_mark_dynamic(index, 0)
    for batch in (index, index[:5]):
        given, wanted = (results(model, lambda f=f, x=batch: f(None, x)) for f in (forward, model))
        torch.testing.assert_close(given, wanted, rtol=0, atol=0)
    assert table("rewrites").query("rewrite == 'embedding by rows'")["places"].min() > 0


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    ("kind", "name", "count"),
    [(Head, "loss in chunks", 3), (Wide, "regions in tiles", 4), (TiedHead, "tied head last", 1)],
)
def test_generated_tiles_under_inductor(kind, name, count, seed, monkeypatch):
    monkeypatch.setattr(Planner, "_trusted", lambda planner, _: planner._variants[-1:])
    own = Planner.own
    monkeypatch.setattr(
        Planner, "own", lambda *args: replace(own(*args), plain_floor=None, runner_up=None)
    )
    places = places_in(kind, name, seed + 2, count, budget=0, dynamic=seed % 2 == 1)
    assert places or seed, "the one that always runs must not be a near miss"


@pytest.mark.parametrize("seed", SEEDS)
def test_generated_dropout_that_a_block_draws_again_under_inductor(seed, monkeypatch):
    monkeypatch.setattr(generators, "SIDE", 128)
    model, x = Cases(Dropout, seed, 3).double(), torch.randn(128, 128).double().requires_grad_()

    def block(x):
        return x.sin() * model(x, None)

    forward = budgeted(block, 0, "inductor", fallback_random=True)
    given, wanted = (results(model, lambda x, f=f: f(f(x)).sum(), x) for f in (forward, block))
    torch.testing.assert_close(given, wanted, rtol=1e-6, atol=1e-6)
    assert "rng_state" in set(table("decisions")["op"])


GATHERS = [
    lambda h, index: h + h[index],
    lambda h, index: h[index] + h,
    lambda h, index: h + h[index] + h[index.flip(0)],
    lambda h, index: h * 2 + h[index] * 2,
    lambda h, index: h + h.t().contiguous().t()[index],
    lambda h, index: h + F.embedding(index, h),
    lambda h, index: h.sin() + h[index].cos(),
]


class Gathers(nn.ModuleList):
    def __init__(self):
        super().__init__(nn.Linear(WIDTH, WIDTH) for _ in range(2 * len(GATHERS)))

    def forward(self, x, index):
        cases = zip(GATHERS, [*self][::2], [*self][1::2], strict=True)
        return sum(after(mix(before(x), index)).square().mean() for mix, before, after in cases)


def test_a_sum_is_not_scattered_into_while_it_is_read():
    inputs = [torch.randn(32, WIDTH), torch.randperm(32)]
    assert_matches_eager(Gathers(), inputs, budget=0, compiler="inductor")


def with_zeros(x, dimension, count, by_cat, fill=0.0):
    if not count:
        return x
    if by_cat:
        shape = [count if axis == dimension else size for axis, size in enumerate(x.shape)]
        return torch.cat([x, torch.full(shape, fill)], dimension)
    return F.pad(x, [0, 0] * (x.ndim - 1 - dimension) + [0, count], value=fill)


class PaddedHead(nn.Module):
    """Pads its output projection as Inductor does on a GPU, or nearly so."""

    def __init__(self, seed, fault):
        super().__init__()
        rng = random.Random(seed)
        self.rows, self.inner, self.columns = rng.choice([(0, 0, 3), (2, 3, 3), (0, 3, 0)])
        self.by_cat, self.fault = rng.random() < 0.5, fault
        self.body, self.weight = nn.Linear(WIDTH, WIDTH), nn.Parameter(torch.randn(WIDTH, 101))
        self.bias = nn.Parameter(torch.randn(101)) if rng.random() < 0.5 else None
        if fault:
            self.inner = self.columns = 3

    def forward(self, x, labels):
        def pad(x, dimension, count):
            return with_zeros(x, dimension, count, self.by_cat, float(self.fault == "ones"))

        left = pad(pad(self.body(x).tanh(), 0, self.rows), 1, self.inner)
        right = pad(pad(self.weight, 0, self.inner), 1, self.columns)
        if self.bias is None:
            product = left @ right
        else:
            product = torch.addmm(pad(self.bias, 0, self.columns), left, right)
        start = int(self.fault == "shifted")
        loss = F.cross_entropy(product[: len(x), start : start + 101], labels)
        return loss + product.sin().mean() if self.fault == "read whole" else loss


CASES = [(0, None), (1, None), (2, "ones"), (3, "shifted"), (4, "read whole")]
CASES += [(seed, fault) for seed in range(6, 6 + 8 * THOROUGH) for _, fault in CASES[1:]]


@pytest.mark.parametrize(("seed", "fault"), CASES)
def test_a_padded_head_keeps_its_gradients(seed, fault):
    inputs = [torch.randn(200, WIDTH), torch.randint(101, (200,))]
    assert_matches_eager(PaddedHead(seed, fault), inputs, budget=0, compiler="inductor")


@pytest.mark.parametrize("seed", range(12) if THOROUGH else [1])
def test_a_head_that_inductors_own_pass_pads_is_chunked_with_right_gradients(seed, monkeypatch):
    # The pass is meant for GPUs, but only here are there values to check without one.
    monkeypatch.setattr(pad_mm, "check_device", lambda *_: True)
    monkeypatch.setattr(pad_mm, "has_triton", lambda: True)
    monkeypatch.setattr(pad_mm, "_should_pad", lambda *_, **__: True, raising=False)
    unpadded = []
    monkeypatch.setattr(rewrite, "unpad", lambda node: unpadded.append(unpad(node)))
    rng = random.Random(seed)
    width, classes, rows = rng.choice([8, 9]), rng.choice([201, 203]), rng.choice([400, 403])
    head = nn.Linear(width, classes, bias=seed % 3 == 0)
    model = nn.Sequential(nn.Embedding(classes, width), nn.Linear(width, width), nn.Tanh(), head)
    if seed % 3 == 1:
        head.weight = model[0].weight
    tokens = torch.randint(classes, (rows,))

    def loss(tokens):
        return F.cross_entropy(model(tokens), tokens.roll(1))

    with torch._functorch.config.patch(enable_autograd_cache=False):
        given = results(model, budgeted(loss, 0, "inductor", force_shape_pad=True), tokens)
    torch.testing.assert_close(given, results(model, loss, tokens), rtol=1e-4, atol=1e-6)
    assert unpadded
    assert last_graph()["loss_chunks"] > 1
