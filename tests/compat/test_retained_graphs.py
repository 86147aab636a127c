"""Plain compile's backward writes over saved tensors, which a second backward reads again."""

import pytest
import torch
from support import budgeted, results
from torch import nn

pytestmark = pytest.mark.slow


class Doubles(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2


@pytest.fixture
def model():
    return nn.Sequential(nn.Linear(32, 48), nn.Tanh(), nn.Linear(48, 32))


def assert_two_backwards_match(model, function, *inputs):
    def results(forward):
        other, loss = forward(*inputs)
        parameters = [*model.parameters()]
        return [torch.autograd.grad(loss, parameters, retain_graph=True) for _ in "12"], other

    torch.compiler.reset()
    forward = budgeted(function, compiler="inductor", peak_memory="1GiB")
    torch.testing.assert_close(results(forward), results(function))


def test_code_that_writes_over_more_is_not_taken_from_the_cache(model):
    def loss(x, returns_it):
        output = model(x)
        return output.detach() if returns_it else None, output.square().mean()

    x = torch.randn(16, 32)
    assert_two_backwards_match(model, loss, x, False)
    assert_two_backwards_match(model, loss, x, True)
    with torch._functorch.config.patch(donated_buffer=False):
        assert_two_backwards_match(model, loss, x, False)


def test_an_output_that_views_another_functions_result(model):
    x = Doubles.apply(torch.randn(16, 32, requires_grad=True))
    assert_two_backwards_match(model, lambda x: (x.view(-1), model(x).square().mean()), x)


@pytest.mark.parametrize("budget", [0, 1])
def test_compiled_autograd(budget, model):
    x = torch.randn(16, 32)
    wanted = results(model, lambda x: model(x).square().mean(), x)
    model.zero_grad()
    loss = budgeted(lambda x: model(x).square().mean(), budget)(x)
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        loss.backward()
    for name, parameter in model.named_parameters():
        torch.testing.assert_close(parameter.grad, wanted[name])
