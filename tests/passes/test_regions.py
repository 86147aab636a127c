"""Regions other than a loss, done some rows at a time, in training and without gradients."""

import copy

import pytest
import torch
from support import (
    COMPILERS,
    Transformer,
    budgeted,
    in_turn,
    last_graph,
    measured_peak,
    peak_of,
    reasons_for_leaving_whole,
    results,
    table,
    warnings_in,
)
from torch import nn
from torch.nn.functional import cross_entropy, gelu, rms_norm, silu
from torch.utils.checkpoint import checkpoint

import compile_budget
from compile_budget.ir import tiles
from compile_budget.verify.count import Count

WIDTH, WIDE = 16, 128


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up = nn.Linear(WIDTH, WIDE, bias=False), nn.Linear(WIDTH, WIDE)
        self.down = nn.Linear(WIDE, WIDTH)

    def forward(self, x):
        return self.down(silu(self.gate(x)) * self.up(x))


class Fused(nn.Module):
    def __init__(self):
        super().__init__()
        self.both, self.down = nn.Linear(WIDTH, 2 * WIDE), nn.Linear(WIDE, WIDTH)

    def forward(self, x):
        gate, up = self.both(x).chunk(2, -1)
        return self.down(gelu(gate) * up)


class NormedInside(Gated):
    def __init__(self):
        super().__init__()
        self.gate, self.norm = None, nn.LayerNorm(WIDE)

    def forward(self, x):
        return self.down(rms_norm(self.norm(self.up(x)).relu().square(), [WIDE], eps=0.1))


class Adapted(Gated):
    def __init__(self):
        super().__init__()
        self.requires_grad_(False)
        self.a, self.b = nn.Linear(WIDTH, 2, bias=False), nn.Linear(2, WIDE, bias=False)
        self.c, self.d = nn.Linear(WIDE, 2, bias=False), nn.Linear(2, WIDTH, bias=False)

    def forward(self, x):
        hidden = silu(self.gate(x)) * (self.up(x) + 2 * self.b(self.a(x)))
        return self.down(hidden) + self.d(self.c(hidden))


class Checkpointed(Gated):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


class TimeFirst(Gated):
    def forward(self, x):
        return super().forward(x.transpose(0, 1)).transpose(0, 1)


class Net(nn.Module):
    def __init__(self, layer=Gated, layers=2):
        super().__init__()
        self.layers = nn.ModuleList(layer() for _ in range(layers))

    def forward(self, x):
        for layer in self.layers:
            x = x + layer(x - x.mean(1, keepdim=True))
        return x.square().mean()


class Speaker(Net):
    def __init__(self, layers=2, classes=500):
        super().__init__(Gated, layers)
        self.embedding, self.head = nn.Embedding(classes, WIDTH), nn.Linear(WIDTH, classes)

    def forward(self, tokens):
        x = self.embedding(tokens)
        for layer in self.layers:
            x = x + layer(x - x.mean(1, keepdim=True))
        return cross_entropy(self.head(x)[:, :-1].flatten(0, 1), tokens[:, 1:].flatten())


def rows(batch=4, length=130):
    return torch.randn(batch, length, WIDTH, requires_grad=True)


def assert_same_step(model, forward, batch):
    torch.testing.assert_close(
        results(model, forward, batch), results(model, model, batch), rtol=1e-4, atol=1e-5
    )


@pytest.mark.slow
@in_turn("layer", [Gated, Fused, NormedInside, Adapted, Checkpointed, TimeFirst])
def test_a_wide_layer_is_tiled_and_keeps_its_gradients(layer, dynamic, op_by_op):
    model = Net(layer)
    forward = budgeted(model, 0, op_by_op, dynamic)
    for batch in [rows(), rows(3, 5), rows(5, 131)][: 3 if dynamic else 1]:
        assert_same_step(model, forward, batch)
    assert reasons_for_leaving_whole() == []
    tiled = table("tiles").query("tiles > 1")["module"]
    assert {module.split(".")[1] for module in tiled} == {"0", "1"}


@pytest.mark.slow
def test_dropout_inside_a_region_draws_what_eager_draws():
    model = Net(lambda: nn.Sequential(nn.Linear(WIDTH, WIDE), nn.Dropout(), nn.Linear(WIDE, WIDTH)))
    assert_same_step(model, budgeted(model, 0), rows())


@pytest.mark.slow
def test_a_higher_limit_takes_fewer_tiles_and_at_last_none():
    model, batch, counts = Speaker(), torch.randint(500, (8, 256)), []
    for limit in ("1.2MiB", "3MiB", "9MiB", "1GiB"):
        forward = budgeted(model, peak_memory=limit, on_miss="error")
        assert measured_peak(model, forward, batch) <= last_graph()["peak_memory"]
        counts.append(last_graph()["loss_chunks"])
    assert counts[0] > counts[1] >= counts[2] > counts[3] == 1


@pytest.mark.slow
def test_tiles_whose_code_needs_more_than_simulated_are_tried_with_a_lower_aim(monkeypatch):
    over = Count.over
    monkeypatch.setattr(Count, "over", lambda *args: over(*args) * 2)
    model, batch = Speaker(), torch.randint(500, (8, 256))
    budgeted(model, 0)(batch)
    budgeted(model, peak_memory=int(1.9 * last_graph()["predicted_peak_bytes"]))(batch)
    assert last_graph()["fits"]


@pytest.mark.slow
@pytest.mark.parametrize("compiler", COMPILERS)
def test_no_smaller_batch_needs_more_than_the_plan_in_training_or_evaluation(compiler):
    model, limit = Speaker(), 1_200_000
    forward = budgeted(model, None, compiler, True, peak_memory=limit, on_miss="error")
    for shape in [(8, 256), (8, 255), (7, 129), (2, 65), (2, 4)]:
        batch = torch.randint(500, shape)
        assert_same_step(model, forward, batch)
        assert measured_peak(model, forward, batch) <= limit
        with torch.no_grad():
            torch.testing.assert_close(forward(batch), model(batch))
            assert peak_of(lambda batch=batch: forward(batch)) <= limit
    assert len(table("graphs")) == len(table("evaluations")) == 1
    assert not table("tiles")["is_loss"].all()


@pytest.mark.slow
def test_layers_that_are_alike_share_their_bodies():
    def bodies_for(layers):
        before = set(tiles.bodies)
        budgeted(Net(layers=layers), 0)(rows())
        return set(tiles.bodies) - before

    bodies_for(2)
    assert bodies_for(5) == set()


@pytest.mark.slow
@pytest.mark.parametrize("compiler", COMPILERS)
def test_in_bfloat16_the_error_is_at_most_twice_eagers(compiler):
    model, batch = Speaker(layers=1).bfloat16(), torch.randint(500, (8, 512))
    exact = copy.deepcopy(model).double()
    wanted, eager = results(exact, exact, batch), results(model, model, batch)
    ours = results(model, budgeted(model, 0, compiler), batch)
    assert table("tiles")["tiles"].max() > tiles.MAX_TILES_SUMMED_IN_16_BITS
    for name, _ in model.named_parameters():
        errors = [(each[name].double() - wanted[name]).norm() for each in (ours, eager)]
        assert errors[0] <= 2 * errors[1], name


def test_looking_for_regions_adds_no_guard():
    def loss(x):
        return model((x @ x.transpose(1, 2)).softmax(-1) @ x)

    model, batch = Net(), rows()
    torch._dynamo.mark_dynamic(batch, 0)
    forward = budgeted(loss, 0)
    for x in (batch, rows(3), rows(5)):
        forward(x).backward()
    assert len(table("graphs")) == 1


@pytest.mark.parametrize("most_rows", [4, 5, 16, 80, 112])
def test_tiles_cover_the_rows_and_none_is_larger_than_planned_or_a_single_row(most_rows):
    for count in range(2, 700):
        bounds = tiles.bounds_of(count, most_rows)
        assert [row for pair in bounds for row in range(*pair)] == [*range(count)]
        sizes = [stop - start for start, stop in bounds]
        assert 2 <= min(sizes) <= max(sizes) <= most_rows
        assert max(sizes[:2]) == max(sizes)


class TestWithoutGradients:
    @pytest.fixture(params=[torch.no_grad, torch.inference_mode])
    def mode(self, request):
        with request.param():
            yield

    @pytest.mark.usefixtures("mode")
    def test_the_limit_holds_and_is_logged(self):
        model, batch, limit = Speaker(), torch.randint(500, (8, 256)), 1 << 20
        forward = budgeted(model, peak_memory=limit, on_miss="error")
        torch.testing.assert_close(forward(batch), model(batch))
        (row,) = table("evaluations").itertuples()
        assert peak_of(lambda: forward(batch)) <= row.predicted_peak_bytes <= limit
        assert row.fits
        assert row.plain_peak_bytes > 4 * limit

    @torch.no_grad()
    def test_a_limit_out_of_reach_names_the_output_that_is_too_large(self):
        head, batch = nn.Linear(WIDTH, 500), rows()
        with pytest.raises(Exception, match=r"without gradients.*the graph returns"):
            budgeted(head, peak_memory=100_000, on_miss="error")(batch)
        assert not table("evaluations")["fits"].item()

    @torch.no_grad()
    def test_a_generous_limit_takes_no_tiles(self, tmp_path):
        budgeted(Net(), peak_memory="1GiB")(rows())
        assert table("evaluations")["fits"].item()
        assert not (tmp_path / "compile_budget_logs/tiles").exists()

    @torch.no_grad()
    def test_a_batch_that_outgrows_the_plan_is_told_of(self, caplog):
        model = Transformer(layers=1)
        forward = budgeted(model, dynamic=True, peak_memory="2MiB")
        for length in (64, 65):
            forward(model.batch(8, length))
        assert warnings_in(caplog) == []
        forward(model.batch(8, 640))
        assert "A batch of 8 x 640 needs" in warnings_in(caplog)[0]

    @torch.no_grad()
    def test_a_graph_break_is_told_of(self, caplog):
        model = Net()
        budgeted(lambda x: model((x.sin(), torch._dynamo.graph_break())[0]), peak_memory="1GiB")(
            rows()
        )
        (warning,) = warnings_in(caplog)
        assert "without gradients is several graphs" in warning

    @pytest.mark.slow
    def test_after_plan_step(self):
        model, batch, limit = Speaker(), torch.randint(500, (8, 256)), 1_300_000
        forward = budgeted(model, on_miss="error")
        compile_budget.plan_step(lambda: forward(batch).backward(), limit)
        with torch.no_grad():
            torch.testing.assert_close(forward(batch), model(batch))
            assert peak_of(lambda: forward(batch)) <= limit
