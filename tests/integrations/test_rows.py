"""Gradients under every kind of row, and under mixtures of them."""

import copy
import functools
from contextlib import contextmanager
from operator import attrgetter, itemgetter
from unittest import mock

import pytest
import torch
from integrations.random_rows import Untraceable, check
from pipeline.test_host_memory import link  # noqa: F401
from step.test_device_memory import Net, calls, limited, steps, train  # noqa: F401
from support import THOROUGH, drop_optimizers_in_hooks, leave_out_strays, warnings_in
from torch import nn
from torch.utils.checkpoint import checkpoint

from compile_budget.step import problem
from compile_budget.step.choose import Selection

pytestmark = pytest.mark.slow

ROWS = {"eager", "checkpoint", "plan", "plan, checkpointed"}


@pytest.mark.parametrize(
    ("compiler", "seeds"),
    [
        *(("eager", range(x, x + 3)) for x in range(0, 60 if THOROUGH else 6, 3)),
        *(("inductor", [x]) for x in (range(12) if THOROUGH else (0, 3))),
    ],
)
def test_random_rows_of_random_models(compiler, seeds, link):  # noqa: F811
    for seed in seeds:
        check(seed, compiler, host_memory="64MiB")
    assert {*calls()["row"]} >= ROWS
    assert {*calls()["input"]} >= {"device", "host"}


class WithAGenerator(nn.Linear):
    def __init__(self, is_hidden):
        super().__init__(16, 16)
        self.generator = generator = torch.Generator().manual_seed(0)
        self.find = (lambda _: generator) if is_hidden else attrgetter("generator")

    def forward(self, x):
        return super().forward(x) * torch.rand(x.shape, generator=self.find(self))


def with_generators(is_hidden):
    torch.manual_seed(0)
    model = Net(6)
    for block in model.blocks:
        block.append(WithAGenerator(is_hidden))
    return model


def test_a_blocks_own_generator_is_replayed(limited):  # noqa: F811
    wanted = train(with_generators(False), [128] * 3)
    limited(3 << 20)
    assert train(with_generators(False), [128] * 3) == pytest.approx(wanted, rel=1e-5)
    assert "checkpoint" in {*calls()["row"]}


def test_a_block_that_does_not_repeat_itself_is_never_recomputed(limited, caplog):  # noqa: F811
    train(twin := with_generators(True), [128])
    limited(3 << 20, on_miss="warn")
    train(model := with_generators(True), [128])
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    assert {*calls()["row"]} == {"eager"}
    assert "is never recomputed" in warnings_in(caplog)[0]


def test_an_input_that_is_overwritten_after_the_call_is_an_error_as_in_eager(limited):  # noqa: F811
    model = Net(6, between=lambda block, x: (block(x), x.detach().mul_(2))[0])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        train(copy.deepcopy(model), [128])
    limited(3 << 20)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        train(model, [128])


class Sine(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0].cos()


def test_a_checkpoint_frees_what_a_traced_autograd_function_saved(limited, caplog):  # noqa: F811
    model = Net(8)
    for block in model.blocks:
        block[1].forward = lambda x: Sine.apply(x)
    wanted = train(copy.deepcopy(model), [128] * 3)
    limited(2 << 20)
    assert train(model, [128] * 3) == pytest.approx(wanted, rel=1e-5)
    assert "checkpoint" in {*calls()["row"]}
    assert calls()["graph_id"].notna().any()
    assert not warnings_in(caplog)


def test_an_untraced_block_with_a_batch_norm_is_recomputed(limited, caplog):  # noqa: F811
    model = Net(6)
    for block in model.blocks:
        block.extend([nn.BatchNorm1d(128), Untraceable(None)])
    limited(3 << 20)
    train(model, [128] * 2)
    assert "checkpoint" in {*calls()["row"]}
    assert not warnings_in(caplog)


def test_a_double_backward_through_a_traced_autograd_function(limited):  # noqa: F811
    def gradients():
        model.zero_grad()
        (slope,) = torch.autograd.grad(model(x), x, create_graph=True)
        slope.square().sum().backward()
        return [each.grad for each in model.parameters()]

    model, x = Net(2), torch.randn(2, 8, 16, requires_grad=True)
    for block in model.blocks:
        block[1].forward = lambda x: Sine.apply(x)
    wanted = gradients()
    limited(1 << 30)
    torch.testing.assert_close(gradients(), wanted, rtol=1e-4, atol=1e-9)


class WithABuffer(nn.Module):
    def __init__(self, buffer):
        super().__init__()
        self.register_buffer("table", buffer)

    def forward(self, x):
        torch._dynamo.graph_break()
        return x.tanh()


@pytest.mark.parametrize(
    "buffer",
    [
        lambda: torch.ones(256, 64, dtype=torch.complex64),
        lambda: torch.ones(256, 64, dtype=torch.complex128).conj(),
        lambda: torch.ones(256, 256, dtype=torch.uint32),
        lambda: torch.eye(64).to_sparse(),
    ],
    ids=["complex", "conjugate", "unsigned", "sparse"],
)
def test_an_untraced_block_with_any_kind_of_buffer_is_recomputed(buffer, limited):  # noqa: F811
    model, buffer = Net(6), buffer()
    for block in model.blocks:
        block.append(WithABuffer(buffer))
    wanted = train(copy.deepcopy(model), [128] * 2)
    limited(3 << 20)
    assert train(model, [128] * 2) == pytest.approx(wanted, rel=1e-5)
    assert "checkpoint" in {*calls()["row"]}


@contextmanager
def with_rows(pick, drops_inputs=False):
    """Each call takes the row that `pick` finds among its costs."""

    def chosen(items, *_):
        rows = [item.costs.index(pick(item.costs)) for item in items]
        dropped = {
            i for i, x in enumerate(items) if x.is_dropped or (drops_inputs and x.input_bytes)
        }
        return Selection(rows, frozenset(dropped), 1 << 30, 0, 1.0, [0] * len(items))

    with mock.patch.object(problem, "choose", chosen):
        yield


def offloading(costs):
    return max(costs, key=attrgetter("host"))


def gradients_of(model, loss):
    model.zero_grad()
    loss().backward()
    return [x.grad for x in model.parameters()]


@pytest.mark.parametrize("drops_inputs", [False, True])
def test_overwriting_an_input_that_was_given_up_is_an_error(drops_inputs, link, limited):  # noqa: F811
    def forward(x):
        held = [x]
        for block in model.blocks:
            held.append(block(held[-1]))
        held[2].detach().mul_(2)
        return held[-1].sum()

    model = Net(5)
    model.forward = forward
    limited(1 << 30, host_memory=0 if drops_inputs else "64MiB")
    with (
        with_rows(itemgetter(-1) if drops_inputs else offloading, drops_inputs),
        pytest.raises(RuntimeError, match="modified by an inplace operation"),
    ):
        model(model.batch()).backward()


def test_a_weight_that_is_a_blocks_input_is_not_offloaded(link, limited):  # noqa: F811
    model = Net(3)
    model.latents = nn.Parameter(model.batch())
    wanted = gradients_of(model, lambda: model(model.latents))
    limited(1 << 30, host_memory="64MiB")
    with with_rows(offloading):
        torch.testing.assert_close(gradients_of(model, lambda: model(model.latents)), wanted)
    assert "host" in {*calls()["input"]}


def test_a_second_forward_while_dropped_inputs_wait(limited):  # noqa: F811
    def loss():
        first = model(x)
        model(x[:1]).backward()
        return first + model(x.flip(0) + 1)

    def with_a_step_between():
        first = model(x)
        torch.autograd.grad(first, model.blocks[-1][0].bias, retain_graph=True)
        return first + model(x + 1)

    model = Net(6)
    model.forward = lambda x: functools.reduce(lambda h, block: block(h), model.blocks, x).sum()
    x, losses = model.batch(), (loss, with_a_step_between) * 2
    wanted = [gradients_of(model, each) for each in losses]
    limited(1 << 30)
    with with_rows(itemgetter(-1), drops_inputs=True):
        torch.testing.assert_close([gradients_of(model, each) for each in losses], wanted)
    assert "recomputed" in {*calls()["input"]}


def test_a_reentrant_checkpoint_of_a_closure_with_an_unassigned_variable(limited):  # noqa: F811
    def between(block, x):
        result = checkpoint(lambda x: block(x) if block else result, x, use_reentrant=True)
        return result

    model = Net(between=between)
    x = model.batch().requires_grad_()
    wanted = gradients_of(model, lambda: model(x))
    limited(1 << 30)
    torch.testing.assert_close(gradients_of(model, lambda: model(x)), wanted)


def test_a_refusal_claims_nothing_that_untraced_blocks_have_not_shown(limited):  # noqa: F811
    model = Net(6)
    for block in model.blocks:
        block.append(WithABuffer(torch.ones(1)))
    drop_optimizers_in_hooks()
    leave_out_strays()
    limited(3 << 20)
    with pytest.raises(torch.OutOfMemoryError, match="blocks that have not run yet"):
        train(model, [128], size=1024)
    with pytest.raises(torch.OutOfMemoryError, match="A smaller batch may fit too"):
        train(model, [128] * 2, size=26)
    train(model, [128] * 2, size=2)
    assert steps()["fits"].iloc[-1]
