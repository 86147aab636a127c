import gc
import logging

import pytest
import torch
from support import (
    COMPILERS,
    Transformer,
    assert_matches_eager,
    budgeted,
    held_by_autograd,
    last_graph,
    measured_peak,
    only_if_thorough,
    run_python,
    some_of,
    table,
)
from torch import nn

from compile_budget.config.options import KNAPSACKS


@pytest.mark.slow
def test_resolves_by_name_and_prints_one_line_by_default():
    result = run_python(
        "import torch\n"
        "model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh())\n"
        "compiled = torch.compile(model, backend='budgeted', options={'compiler': 'eager'})\n"
        "compiled(torch.ones(2, 4)).sum().backward()"
    )
    (line,) = [line for line in result.stderr.splitlines() if "[compile_budget]" in line]
    for part in (
        "Sequential",
        "solver peak",
        "budget 0.5",
        "saves",
        "predicted peak",
        "extra time",
    ):
        assert part in line


def test_two_models_keep_their_own_settings_and_torch_keeps_its_own():
    configs = (torch._functorch.config, torch._inductor.config, torch._dynamo.config)
    tight, loose = Transformer(2), Transformer(2)
    before = [config.get_config_copy() for config in configs]
    forwards = {tight: budgeted(tight, 0.1, solver="ilp"), loose: budgeted(loose, 0.9, solver="dp")}
    held = [held_by_autograd(model, forward, model.batch()) for model, forward in forwards.items()]
    assert table("graphs").sort_values("created")["saved_bytes"].tolist() == held
    assert held[0] < held[1]
    assert [config.get_config_copy() for config in configs] == before


def test_an_edited_options_dict_is_not_mistaken_for_the_old_one():
    model, options = Transformer(1), {"compiler": "eager"}
    for budget in (0.9, 0.2, 0.2):
        options["activation_memory_budget"] = budget
        torch.compile(model, backend="budgeted", options=options)(model.batch()).backward()
    assert sorted(table("graphs")["activation_memory_budget"]) == [0.2, 0.9]


def test_a_changed_global_budget_is_followed():
    model = Transformer(1)
    for budget in (0.7, 0.3):
        with torch._functorch.config.patch(activation_memory_budget=budget):
            budgeted(model)(model.batch()).backward()
    assert sorted(table("graphs")["activation_memory_budget"]) == [0.3, 0.7]


@pytest.mark.skipif(
    not hasattr(torch.autograd.graph, "region_activation_memory_budget"), reason="needs torch 2.13"
)
def test_a_budget_in_the_models_code_is_followed():
    model = Transformer(1)

    def forward(x):
        with torch.autograd.graph.region_activation_memory_budget(0.25):
            return model(x)

    budgeted(forward, 0.9)(model.batch()).backward()
    assert last_graph()["activation_memory_budget"] == 0.25


@pytest.mark.parametrize("compiler", COMPILERS)
def test_under_a_share_inference_with_nothing_to_tile_passes_through(compiler, tmp_path):
    model, x = nn.Linear(4, 4), torch.randn(2, 4)
    with torch.no_grad():
        torch.testing.assert_close(budgeted(model, 0, compiler)(x), model(x))
    assert not (tmp_path / "compile_budget_logs").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"solver": "best"}, "Choose from: peak"),
        ({"max_autotun": True}, "Did you mean 'max_autotune'"),
        ({"max_autotune": "yes"}, "Inductor refuses"),
        ({"allow_buffer_reuse": True}, "would undo the memory plan"),
        ({"cpp.cxx": ("no-such-compiler",)}, 'compiler="eager"'),
    ],
)
def test_bad_options_fail_on_the_first_call(options, message):
    with pytest.raises(Exception, match=message):
        torch.compile(nn.Linear(4, 4), backend="budgeted", options=options)(torch.ones(2, 4))


def test_inductor_options_pass_through():
    seen = []
    options = {"post_grad_custom_post_pass": seen.append}
    budgeted(nn.Linear(4, 4), compiler="inductor", **options)(torch.ones(2, 4)).sum().backward()
    assert len(seen) == 2


@pytest.mark.slow
def test_budget_one_is_plain_compile():
    model = Transformer(1)
    x = model.batch()
    plain = measured_peak(model, torch.compile(model), x)
    assert measured_peak(model, budgeted(model, 1, "inductor"), x) == plain
    assert last_graph()["predicted_peak_bytes"] == pytest.approx(plain, rel=0.15)


@pytest.mark.parametrize("solver", KNAPSACKS)
@pytest.mark.slow
def test_knapsack_solvers_keep_real_saved_bytes_within_the_budget(solver):
    model = Transformer(2)
    x = model.batch()
    plain = held_by_autograd(model, torch.compile(model, backend="aot_eager"), x)
    for budget in some_of((0, 0.15, 0.4, 0.7), KNAPSACKS.index(solver)):
        held = held_by_autograd(model, budgeted(model, budget, solver=solver), x)
        assert (budget - 0.2) * plain <= held <= budget * plain
        assert last_graph()["fits"]


def test_says_when_what_must_be_kept_exceeds_the_budget(caplog):
    model = Transformer(1, dropout=0.5)
    budgeted(model, 0, solver="dp")(model.batch()).backward()
    assert not last_graph()["fits"]
    (warning,) = [r.getMessage() for r in caplog.records if r.levelno == logging.WARNING]
    assert "must be kept" in warning
    assert "blocks.0.mlp.3" in warning
    assert "draws random numbers" in warning


@pytest.mark.parametrize("compiler", ["eager", pytest.param("inductor", marks=only_if_thorough)])
def test_dynamic_shapes_stay_dynamic(compiler):
    model = Transformer(1)
    for length in (24, 40):
        options = {"budget": 0.1, "compiler": compiler, "dynamic": True}
        assert_matches_eager(model, [model.batch(3, length)], **options)
    assert len(table("graphs")) == 1


class PicksRows(nn.Sequential):
    def forward(self, x):
        return super().forward(x[(x[:, 0] > 0).nonzero()[:, 0]]).square().sum()


@pytest.mark.parametrize("compiler", COMPILERS)
def test_data_dependent_sizes(compiler):
    model = PicksRows(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 8))
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert_matches_eager(model, [torch.randn(64, 8)], budget=0, compiler=compiler)
    assert len(table("graphs")) == 1


@pytest.mark.parametrize("compiler", COMPILERS)
def test_a_nested_compile_region_trains_and_is_said_to_be_out_of_reach(compiler, caplog):
    class Nested(Transformer):
        def forward(self, x):
            return region(region(x, weight := self.blocks[0].out.weight), weight).square().mean()

    region = torch.compiler.nested_compile_region(lambda x, weight: (x @ weight).tanh())
    model = Nested(1)
    x = model.batch().requires_grad_()
    assert_matches_eager(model, [x], budget=0, compiler=compiler)
    assert len(table("graphs")) == 1
    assert "nested_compile_region" in caplog.text


@pytest.mark.slow
def test_retain_graph_after_an_ordinary_backward():
    model = Transformer(1)
    forward, x = budgeted(model, compiler="inductor", peak_memory="900KiB"), model.batch()
    once = torch.autograd.grad(forward(x), list(model.parameters()))
    loss = forward(x)
    for _ in range(2):
        again = torch.autograd.grad(loss, list(model.parameters()), retain_graph=True)
        torch.testing.assert_close(again, once)


def test_a_backward_that_updates_a_buffer():
    class Counting(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, total):
            ctx.save_for_backward(total)
            return x.sin()

        @staticmethod
        def backward(ctx, gradient):
            ctx.saved_tensors[0].add_(gradient.sum().detach())
            return gradient, None

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(*(nn.Linear(8, 8) for _ in range(4)))
            self.register_buffer("total", torch.zeros(()))

        def forward(self, x):
            for layer in self.layers:
                x = layer(x).tanh()
            return Counting.apply(x, self.total).square().sum()

    model = Model()
    assert_matches_eager(model, [torch.randn(256, 8)], budget=0)
    assert last_graph()["recomputed_flops"] > 0


def test_a_compile_leaves_the_garbage_collector_as_it_was():
    before, model = gc.get_threshold(), Transformer()
    budgeted(model, 0.5)(model.batch())
    assert gc.get_threshold() == before
