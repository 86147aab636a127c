"""Models for which PyTorch's own budget gives wrong gradients, and two that it gets right."""

import copy

import torch
import torch.nn.functional as F
from support import assert_matches_eager, budgeted
from torch import nn
from torch.utils.checkpoint import checkpoint

WIDTH = 32


def drop_path(x):
    return x * x.new_empty(x.shape[0], 1).bernoulli_(0.5)


def attention_dropout(x):
    keys = torch.ones(1, 2, len(x), WIDTH // 2, device=x.device)
    values = x.view(1, len(x), 2, -1).transpose(1, 2)
    mixed = F.scaled_dot_product_attention(keys, keys, values, dropout_p=0.5)
    return mixed.transpose(1, 2).reshape_as(x)


NOISES = {
    "dropout": lambda x: F.dropout(x, 0.5),
    "rand_like": lambda x: x * torch.rand_like(x),
    "drop_path": drop_path,
    "attention_dropout": attention_dropout,
}


class LinearInInput(nn.Module):
    """Whatever the noise, the loss is linear in x, so (x.grad * x).sum() equals it."""

    def __init__(self, noise, checkpointed=False):
        super().__init__()
        self.noise, self.checkpointed = noise, checkpointed
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(3))

    def block(self, layer, x):
        return self.noise(layer(x))

    def forward(self, x):
        for layer in self.layers:
            if self.checkpointed:
                x = checkpoint(self.block, layer, x, use_reentrant=False)
            else:
                x = self.block(layer, x)
        return x.sum()


class UpdatesBuffer(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.register_buffer("shift", torch.randn(WIDTH))

    def forward(self, x):
        hidden = torch.tanh(self.first(x) + self.shift)
        self.shift.add_(1)
        return self.second(hidden).square().mean()


class UpdatesInput(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(WIDTH, WIDTH)

    def forward(self, x, aux):
        loss = (self.linear(x) * aux.sin()).square().mean()
        aux.add_(1)
        return loss


class Squared(nn.Sequential):
    def forward(self, x):
        return super().forward(x).square().mean()


class Autocast(Squared):
    def forward(self, x):
        with torch.autocast(x.device.type, torch.bfloat16):
            return super().forward(x).float()


def _around(middle, container=Squared, wrap=lambda layer: layer):
    return container(wrap(nn.Linear(WIDTH, WIDTH)), middle, nn.Tanh(), nn.Linear(WIDTH, WIDTH))


def dropout_on_ones(device, **options):
    x = torch.ones(64, WIDTH, device=device, requires_grad=True)
    output = budgeted(lambda x: F.dropout(x, 0.5), **options)(x)
    output.sum().backward()
    assert 0 < output.count_nonzero() < output.numel()
    assert torch.equal(x.grad, output)


def generator_states(device):
    return [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if device == "cuda" else [])]


def linear_in_input(noise, checkpointed=False):
    def check(device, **options):
        x = torch.randn(64, WIDTH, device=device, requires_grad=True)
        model = LinearInInput(noise, checkpointed).to(device)
        loss = budgeted(model, **options)(x)
        states = generator_states(device)
        loss.backward()
        assert all(map(torch.equal, states, generator_states(device)))
        for tensor in (x, *model.parameters()):
            torch.testing.assert_close((tensor.grad * tensor).sum(), loss, rtol=1e-3, atol=1e-3)

    return check


def like_eager(build, inputs=1, tolerance=1e-4):
    def check(device, **options):
        batch = [torch.randn(64, WIDTH, device=device) for _ in range(inputs)]
        assert_matches_eager(copy.deepcopy(build()).to(device), batch, tolerance, **options)

    return check


spectral_norm = nn.utils.parametrizations.spectral_norm
FAULTS = {
    "dropout_on_ones": dropout_on_ones,
    **{name: linear_in_input(noise) for name, noise in NOISES.items()},
    "checkpointed_dropout": linear_in_input(NOISES["dropout"], checkpointed=True),
    "checkpointed_drop_path": linear_in_input(drop_path, checkpointed=True),
    "updated_buffer": like_eager(UpdatesBuffer),
    "updated_input": like_eager(UpdatesInput, inputs=2),
    "spectral_norm": like_eager(lambda: _around(nn.Identity(), wrap=spectral_norm)),
    "legacy_spectral_norm": like_eager(lambda: _around(nn.Identity(), wrap=nn.utils.spectral_norm)),
    "batch_norm": like_eager(lambda: _around(nn.BatchNorm1d(WIDTH))),
    "autocast": like_eager(lambda: _around(nn.GELU(), Autocast), tolerance=2e-3),
}
