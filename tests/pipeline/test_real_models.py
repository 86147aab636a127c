"""What real models contain. Each trains for a few steps beside an uncompiled twin."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support import (
    COMPILERS,
    Transformer,
    budgeted,
    last_graph,
    measured_peak,
    results,
    table,
    warnings_in,
)
from torch import nn

from compile_budget.emit import writer
from compile_budget.pipeline import partitioner
from compile_budget.planning.frontier import Frontier

pytestmark = pytest.mark.slow

WIDTH = 16


def mlp():
    return nn.Sequential(nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH))


class Tied(nn.Module):
    def __init__(self, vocabulary=40):
        super().__init__()
        self.embedding, self.body = nn.Embedding(vocabulary, WIDTH), mlp()
        self.head = nn.Linear(WIDTH, vocabulary, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, x):
        tokens = x.argmax(-1).flatten()
        return F.cross_entropy(self.head(self.body(self.embedding(tokens))), tokens)


class UnusedOutputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = mlp(), mlp()

    def forward(self, x):
        hidden = self.first(x)
        return hidden.square().mean(), self.second(hidden), hidden.argmax(-1), None


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x.tanh()

    @staticmethod
    def backward(context, gradient):
        return -gradient * context.saved_tensors[0].cos()


@torch.library.custom_op("tests::cube", mutates_args=())
def cube(x: torch.Tensor) -> torch.Tensor:
    return x**3


cube.register_fake(torch.empty_like)
cube.register_autograd(
    lambda context, gradient: 3 * gradient * context.saved_tensors[0] ** 2,
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


class CustomOps(UnusedOutputs):
    def forward(self, x):
        return self.second(cube(Reversal.apply(self.first(x)))).square().mean()


class MaskedAttention(UnusedOutputs):
    def forward(self, x):
        q, k = self.first(x)[:, None], self.second(x)[:, None]
        padding = (x[..., 0] > -1)[:, None, None] | torch.eye(x.shape[1], dtype=torch.bool)
        first = F.scaled_dot_product_attention(q, k, k, attn_mask=padding)
        return F.scaled_dot_product_attention(first, k, q, attn_mask=q @ k.mT).square().mean()


class Expert(nn.Linear):
    def forward(self, x):
        return super().forward(super().forward(x).tanh())


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(WIDTH, 2)
        self.experts = nn.ModuleList(Expert(WIDTH, WIDTH) for _ in range(2))

    def forward(self, x):
        x = x.flatten(0, 1)
        weights, chosen = self.router(x).softmax(-1).max(-1)
        result = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            (rows,) = torch.where(chosen == index)
            result = result.index_add(0, rows, expert(x[rows]) * weights[rows, None])
        return result.square().mean()


class Modes(nn.Sequential):
    def __init__(self):
        super().__init__(mlp(), nn.BatchNorm1d(8), nn.Dropout(0.3), mlp())

    def forward(self, x):
        return super().forward(x).square().mean()


class DenseBranches(nn.Linear):
    """Thirty pointwise branches that each feed the next few, on which a search can hang."""

    def __init__(self):
        super().__init__(WIDTH, WIDTH)

    def forward(self, x):
        branches = [super().forward(x)]
        for _ in range(30):
            branches.append((sum(branches[-3:]) / 3).sin())
        return branches[-1].square().mean()


def train(model, forward, make_batch=lambda: torch.randn(4, 8, WIDTH)):
    """Accumulates over two batches, runs one backward twice, and evaluates between steps."""
    torch.manual_seed(1)
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.05), []

    def loss():
        output = forward(make_batch())
        losses.append(output[0] if isinstance(output, tuple) else output)
        return losses[-1]

    for _ in range(3):
        model.train()
        loss().backward(retain_graph=True)
        losses[-1].backward()
        loss().backward()
        optimizer.step()
        optimizer.zero_grad()
        if isinstance(model, Modes):
            model.eval()
            with torch.no_grad():
                loss()
    return torch.stack(losses).detach(), model.state_dict()


def assert_trains_like_eager(model, **options):
    twin = copy.deepcopy(model)
    given = train(model, budgeted(model, **options))
    torch.testing.assert_close(given, train(twin, twin), rtol=1e-4, atol=1e-4)


MODELS = [Tied, UnusedOutputs, CustomOps, MaskedAttention, Experts, Modes, DenseBranches]


@pytest.mark.parametrize(
    ("build", "compiler"),
    [(build, "eager") for build in MODELS]
    + [(build, "inductor") for build in (UnusedOutputs, CustomOps, MaskedAttention)],
)
def test_trains_like_eager(build, compiler):
    assert_trains_like_eager(build(), budget=0, compiler=compiler)
    assert table("graphs")["note"].isna().all()


def test_a_tied_embedding_has_one_gradient_at_a_time():
    model, x = Tied(vocabulary=8192), torch.randn(1, 4, WIDTH)
    forward = budgeted(model, compiler="inductor", peak_memory=int(1.7 * model.head.weight.nbytes))
    assert measured_peak(model, forward, x) <= last_graph()["predicted_peak_bytes"]
    assert last_graph()["fits"]
    torch.testing.assert_close(results(model, forward, x), results(model, model, x))


def test_logits_are_remade_so_that_their_gradient_can_take_their_place():
    model, x = Tied(vocabulary=1024), torch.randn(8, 64, WIDTH)
    limit = int(1.3 * 8 * 64 * 1024 * 4)
    assert measured_peak(model, budgeted(model, compiler="inductor", peak_memory=limit), x) <= limit


def test_experts_in_one_graph_say_that_their_size_is_a_guess(caplog):
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert_trains_like_eager(Experts(), peak_memory="1GiB")
        assert len(table("graphs")) == 1
        assert not any("guess" in warning for warning in warnings_in(caplog))
        model = nn.Linear(4, 4)
        with torch._dynamo.config.patch(capture_scalar_outputs=True):
            forward = budgeted(lambda n: model(torch.ones(n.item(), 4)).sum(), peak_memory="1GiB")
            forward(torch.tensor(3)).backward()
    assert "rests on a guess" in caplog.text


def test_max_autotune_as_torch_compiles_own_argument():
    model = Tied()
    twin = copy.deepcopy(model)
    forward = torch.compile(model, backend="budgeted", mode="max-autotune")
    torch.testing.assert_close(train(model, forward), train(twin, twin), rtol=1e-4, atol=1e-4)
    assert table("graphs")["checked_against_code"].all()


def test_transformers_own_checkpointing_already_switched_on():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "vocab_size": 32}
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(num_hidden_layers=2, use_cache=False, **sizes)
    )
    model.gradient_checkpointing_enable()
    twin = copy.deepcopy(model)

    def trained(model, forward):
        return train(model, lambda x: forward(x, labels=x).loss, lambda: torch.randint(32, (2, 8)))

    torch.testing.assert_close(trained(model, budgeted(model, 0.2)), trained(twin, twin))
    assert table("graphs")["note"].isna().all()


def fail(*_, **__):
    raise KeyError("a fault in the planner")


@pytest.mark.parametrize("compiler", COMPILERS)
@pytest.mark.parametrize(
    ("site", "solver"),
    [((Frontier, "lowest"), "peak"), ((writer._Writer, "write"), "dp")],
    ids=["plan", "emit"],
)
@torch._functorch.config.patch(enable_autograd_cache=False)
@pytest.mark.falls_back
def test_a_planner_that_fails_leaves_right_gradients_a_warning_and_a_log(
    site, solver, compiler, monkeypatch, caplog
):
    monkeypatch.setattr(*site, fail)
    model, x = nn.Sequential(nn.Linear(8, 8, bias=False), nn.Dropout()), torch.randn(8, 8)
    loss = budgeted(model, compiler=compiler, solver=solver)(x.requires_grad_()).sum()
    loss.backward()
    torch.testing.assert_close((x.grad * x).sum(), loss)
    (warning,), (graph,) = warnings_in(caplog), table("graphs").to_dict("records")
    assert "KeyError: 'a fault in the planner'" in warning
    assert graph["note"] in warning
    assert not graph["fits"]


@pytest.mark.falls_back
def test_a_planner_that_fails_is_an_error_if_a_miss_is(monkeypatch):
    monkeypatch.setattr(partitioner, "Planner", fail)
    model = Transformer(1)
    with pytest.raises(Exception, match="The planner failed"):
        budgeted(model, on_miss="error")(model.batch())
