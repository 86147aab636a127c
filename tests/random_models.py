"""Small random models: branches, skips, views, in-place updates, noise, norms, shared layers."""

import random

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

WIDTH = 8


def _update_buffer(model, a, _):
    result = a * model.running.cos()
    model.running.mul_(0.5).add_(a.detach().mean((0, 1)))
    return result


def _overwrite_slice(_, a, b):
    result = a * 1
    result[..., :3] = b[..., 3:6].sin()
    return result


def _add_noise(_, a, b):
    # Numbers are drawn in memory order, which Inductor may change.
    order = {"memory_format": torch.contiguous_format}
    return a * torch.rand_like(a, **order) + torch.randn_like(b, **order)


def _attend(_, a, b):
    return F.scaled_dot_product_attention(a[:, None], b[:, None], b[:, None])[:, 0]


STEPS = {
    "linear": lambda m, a, b: m.linear(a),
    "other linear": lambda m, a, b: m.other(a),
    "tied embedding": lambda m, a, b: (
        a + F.embedding((b + m.ramp % 300).argmax(-1), m.linear.weight)
    ),
    "frozen": lambda m, a, b: m.frozen(a),
    "add": lambda m, a, b: a + b,
    "gate": lambda m, a, b: a * b.sigmoid(),
    "tanh": lambda m, a, b: a.tanh(),
    "gelu": lambda m, a, b: F.gelu(a),
    "in place": lambda m, a, b: (a * 2).add_(b).tanh_(),
    "slice update": _overwrite_slice,
    "buffer": _update_buffer,
    "transpose": lambda m, a, b: a.transpose(1, 2),
    "split": lambda m, a, b: torch.cat([a.chunk(2, -1)[1], b.chunk(2, -1)[0]], -1),
    "broadcast": lambda m, a, b: a.mean(1, keepdim=True).expand_as(b) + b,
    "softmax": lambda m, a, b: a.softmax(-1),
    "sort": lambda m, a, b: (a + m.ramp).sort(-1).values / 100,
    "cumsum": lambda m, a, b: a.cumsum(1) / WIDTH,
    "layer norm": lambda m, a, b: m.layer_norm(a + m.ramp / 100),
    "batch norm": lambda m, a, b: m.batch_norm(a + m.ramp / 100),
    "convolution": lambda m, a, b: m.convolution(a[..., None])[..., 0],
    "matmul": lambda m, a, b: (a @ b).tanh(),
    "attention": _attend,
    "detach": lambda m, a, b: a * b.detach().tanh(),
    "dropout": lambda m, a, b: F.dropout(a, 0.3),
    "noise": _add_noise,
    "checkpoint": lambda m, a, b: checkpoint(m.region, a, use_reentrant=False),
}


class RandomModel(nn.Module):
    def __init__(self, seed):
        super().__init__()
        rng = random.Random(seed)
        self.program = [
            (rng.choice(list(STEPS)), index, rng.randint(0, index))
            for index in range(rng.randint(3, 16))
        ]
        self.linear, self.other = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH, bias=False)
        self.frozen = nn.Linear(WIDTH, WIDTH).requires_grad_(False)
        self.layer_norm, self.batch_norm = nn.LayerNorm(WIDTH), nn.BatchNorm1d(WIDTH)
        self.convolution = nn.Conv2d(WIDTH, WIDTH, 3, padding=1)
        self.region = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Dropout(0.2), nn.Tanh())
        self.register_buffer("running", torch.randn(WIDTH))
        # Keeps sorting free of ties and norms away from zero variance.
        self.register_buffer("ramp", torch.arange(WIDTH) * 100.0)

    def forward(self, x):
        values = [self.linear(x)]
        for name, first, second in self.program:
            values.append(STEPS[name](self, values[first], values[second]))
        return values[-1].tanh().square().mean() + values[len(values) // 2].mean()
