"""Scripts that look inside their blocks, or keep state there."""

import pytest
import torch
from integrations.architectures import decoder
from step.test_device_memory import calls, limited, no_earlier_optimizers, steps  # noqa: F401
from support import warnings_in
from torch import nn
from torch.autograd import forward_ad

pytestmark = pytest.mark.slow

TIGHT, ROOMY = 4 << 20, 256 << 20


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down, self.state = nn.Linear(32, 128), nn.Linear(128, 32), {"scale": 1.0}

    def forward(self, x):
        return x + self.down(self.up(x).tanh().sin())


class Untraceable(Block):
    def forward(self, x):
        self.state["scale"] = 0.9 * self.state["scale"] + 0.1 * x.std().item()
        return super().forward(x) * self.state["scale"]


class Averaging(Untraceable):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(1024, 32))

    def forward(self, x):
        self.mean.data.lerp_(x.detach().flatten(0, 1), 0.1)
        return super().forward(x)


def plainly(model, x):
    return model(x).square().mean()


def with_a_hook_on_an_activation(model, x):
    seen = vars(model).setdefault("seen", [])
    if not model[1].up._forward_hooks:
        model[1].up.register_forward_hook(lambda *call: seen.append(call[2]))
    seen.clear()
    loss = plainly(model, x)
    seen[0].register_hook(torch.neg)
    return loss + sum(each.square().mean() for each in seen)


def with_a_gradient_penalty(model, x):
    loss = plainly(model, x.requires_grad_())
    return loss + torch.autograd.grad(loss, x, create_graph=True)[0].norm()


def with_other_weights(model, x):
    weights = {name: 1.5 * each for name, each in model.named_parameters()}
    return torch.func.functional_call(model, weights, x).square().mean()


def with_a_tangent(model, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(model(forward_ad.make_dual(x, x))).tangent.square().mean()


def trained(block, loss_of):
    torch.manual_seed(0)
    model = nn.Sequential(*(block() for _ in range(4)))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(4):
        optimizer.zero_grad()
        loss_of(model, torch.randn(4, 256, 32)).backward()
        optimizer.step()
    return [x.grad for x in model.parameters()], model.state_dict(), [x.state for x in model]


@pytest.mark.parametrize(
    ("block", "loss_of", "room"),
    [
        (Block, with_a_hook_on_an_activation, ROOMY),
        (Block, with_a_gradient_penalty, ROOMY),
        (Block, with_a_tangent, ROOMY),
        (Averaging, plainly, ROOMY),
        (Untraceable, with_other_weights, TIGHT),
        (Untraceable, plainly, TIGHT),
    ],
)
def test_the_results_are_eagers(block, loss_of, room, limited):  # noqa: F811
    wanted = trained(block, loss_of)
    limited(room)
    torch.testing.assert_close(trained(block, loss_of), wanted)
    if room == TIGHT:
        assert steps()["fits"].all()
        assert "checkpoint" in {*calls()["row"]}


def test_the_routers_of_untraceable_experts_are_collected_once(limited, caplog):  # noqa: F811
    def results():
        torch.manual_seed(0)
        model = decoder("Mixtral", num_local_experts=4, experts_implementation="eager")
        ids = torch.randint(1000, (2, 128))
        (output := model(input_ids=ids, labels=ids, output_router_logits=True)).loss.backward()
        return output.router_logits, [x.grad for x in model.parameters()]

    wanted = results()
    limited(16 << 20)
    torch.testing.assert_close(results(), wanted)
    assert not warnings_in(caplog)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_torchs_encoder_keeps_its_fast_path(limited):  # noqa: F811
    layer = nn.TransformerEncoderLayer(32, 4, 128, batch_first=True)
    model = nn.ModuleList([nn.Embedding(500, 32), nn.TransformerEncoder(layer, 2)]).eval()
    model.forward = lambda x: model[1](model[0](x), src_key_padding_mask=x == 0)
    ids = torch.randint(1, 500, (4, 16)).tril(10)
    with torch.no_grad():
        wanted = model(ids)
        limited(ROOMY)
        torch.testing.assert_close(model(ids), wanted)
