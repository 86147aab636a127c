"""The head and its loss, wherever the script computes that."""

import copy

import pytest
import torch
from step.test_device_memory import Net, calls, limited, no_earlier_optimizers, steps  # noqa: F401
from support import table, warnings_in
from torch import nn
from torch.nn import functional

pytestmark = pytest.mark.slow

CLASSES, ROWS = 4000, 512
LOGITS = 4 * CLASSES * ROWS


class Language(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks, self.head = Net(2).blocks, nn.Linear(16, CLASSES)

    def forward(self, x):
        for block in self.blocks:
            x = x + block(x)
        return self.head(x)


def gradients(model, loss_of):
    torch.manual_seed(0)
    for _ in range(2):
        logits = model(torch.randn(2, ROWS // 2, 16))
        loss_of(logits, torch.randint(CLASSES, (2, ROWS // 2))).backward()
    return {name: x.grad for name, x in model.named_parameters()}


def shifted(logits, ids):
    return functional.cross_entropy(logits[:, :-1].transpose(1, 2), ids[:, 1:])


def chosen(logits, ids):
    return logits.float().softmax(-1).gather(-1, ids[..., None]).sum(1).sigmoid().mean()


@pytest.mark.parametrize("loss_of", [shifted, chosen])
def test_a_loss_outside_the_model_needs_less_than_the_logits(loss_of, limited, caplog):  # noqa: F811
    model = Language()
    wanted = gradients(copy.deepcopy(model), loss_of)
    limit = limited(LOGITS * 3 // 4)
    torch.testing.assert_close(gradients(model, loss_of), wanted)
    assert steps()["peak_bytes"].max() <= limit
    assert calls().query("block == 'the head'")["module"].iloc[0] == "head"
    assert loss_of is shifted or table("tiles")["source"].str.contains("test_head.py").all()
    assert not warnings_in(caplog)


def hooked(logits, ids):
    logits.register_hook(lambda gradient: 2 * gradient)
    return shifted(logits, ids)


def overwritten(logits, ids):
    logits[..., :5] = -1
    return shifted(logits.div_(0.7), ids)


def used_twice(logits, ids):
    return shifted(logits, ids) + logits.topk(2).values.mean() + logits.logsumexp(-1).mean()


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x)
    backward = staticmethod(lambda _, gradient: -gradient)


def through_a_function(logits, ids):
    return shifted(Reversed.apply(logits), ids)


@pytest.mark.parametrize("loss_of", [hooked, overwritten, used_twice, through_a_function])
def test_any_other_use_of_the_logits_gives_eagers_gradients(loss_of, limited):  # noqa: F811
    model = Language()
    wanted = gradients(copy.deepcopy(model), loss_of)
    limited(5 * LOGITS, on_miss="warn")
    torch.testing.assert_close(gradients(model, loss_of), wanted)


def test_logits_that_are_reduced_after_an_update_are_the_forwards(limited):  # noqa: F811
    def predictions(model):
        logits, optimizer = model(x), torch.optim.SGD(model.parameters(), 10.0)
        shifted(logits, ids).backward()
        optimizer.step()
        return logits.logsumexp(-1), logits.argmax(-1)

    model, x, ids = Language(), torch.randn(2, ROWS // 2, 16), torch.randint(9, (2, ROWS // 2))
    wanted = predictions(copy.deepcopy(model))
    limited(4 * LOGITS)
    torch.testing.assert_close(predictions(model), wanted)
    assert "the head" in {*calls()["block"]}


def hooked_late(model, logits, loss):
    logits.retain_grad()
    logits.register_hook(lambda gradient: gradient.clamp(-1e-4, 1e-4))
    torch.optim.SGD([nn.Parameter(torch.ones(1))]).step()
    (loss + logits.logsumexp(-1).mean()).backward()
    return logits.grad


def at_its_node(model, logits, loss):
    logits.grad_fn.register_prehook(lambda gradients: (-gradients[0],))
    loss.backward()


def differentiated(model, logits, loss):
    (gradient,) = torch.autograd.grad(loss, logits, create_graph=True)
    gradient.square().sum().backward()
    return gradient


@pytest.mark.parametrize("look", [hooked_late, at_its_node, differentiated])
def test_the_logits_gradient_can_be_had_after_a_loss_in_tiles(look, limited):  # noqa: F811
    def results():
        model.zero_grad()
        logits = model(x)
        return look(model, logits, shifted(logits, ids)), [x.grad for x in model.parameters()]

    model, x, ids = Language(), torch.randn(2, ROWS // 2, 16), torch.randint(9, (2, ROWS // 2))
    wanted = results()
    limited(5 * LOGITS, on_miss="warn")
    torch.testing.assert_close(results(), wanted)
    assert "the head" in {*calls()["block"]}


def test_weights_that_are_frozen_for_the_forward_alone(limited, monkeypatch):  # noqa: F811
    def results():
        model.zero_grad()
        for part in (parts := (model.head, model.blocks[1])):
            part.requires_grad_(False)
        logits = model(x)
        for part in parts:
            part.requires_grad_(True)
        shifted(logits, ids).backward()
        return [x.grad for x in model.parameters()]

    model, x, ids = Language(), torch.randn(2, ROWS // 2, 16), torch.randint(9, (2, ROWS // 2))
    wanted = results()
    limited(5 * LOGITS)
    monkeypatch.setattr("compile_budget.step.problem._UNMEASURED_BLOCKS", 0)
    torch.testing.assert_close(results(), wanted)
    assert "checkpoint" in {*calls()["row"]}
