"""Small random models: branches, views, updates, indexing, masks, noise, norms, heads, losses."""

import random

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

WIDTH, CLASSES = 8, 48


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


def _permutation(a):
    return (torch.arange(WIDTH, device=a.device) * 3 + 1) % WIDTH


def _repeats(a):
    return torch.arange(WIDTH, device=a.device) ** 2 % WIDTH


def _put(_, a, b):
    result = a.clone()
    result[:, _permutation(a)[:3]] = b[:, :3]
    return result


def _labels(a):
    return (torch.arange(len(a) * WIDTH, device=a.device) * 7 % CLASSES).view(-1, WIDTH)


def _log_probability(logits, labels):
    return logits.log_softmax(-1).gather(-1, labels[..., None]).mean((1, 2))


def _cross_entropy(logits, labels, **options):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), **options)


def _preference(m, a, b):
    chosen, rejected = (_log_probability(m.head(x), _labels(a)) for x in (a, b))
    return -F.logsigmoid(chosen - rejected).mean()


def _tied(m, a, b):
    hidden = a + F.embedding(_labels(a).flip(0), m.head.weight)
    return _cross_entropy(m.head(hidden), _labels(a))


def _logits_used_twice(m, a, b):
    logits = m.head(a)
    return _cross_entropy(logits, _labels(a)) + logits.logsumexp(-1).square().mean() / 10


LOSSES = {
    "squares": lambda m, a, b: a.square().mean() + b.mean(),
    "sum": lambda m, a, b: (a * b).sum() / 100,
    "cross entropy": lambda m, a, b: _cross_entropy(m.head(a), _labels(a)),
    "ignored labels": lambda m, a, b: _cross_entropy(m.head(a), _labels(a), ignore_index=7),
    "shifted": lambda m, a, b: _cross_entropy(m.head(a)[:, :-1], _labels(a)[:, 1:]),
    "preference": _preference,
    "tied": _tied,
    "logits used twice": _logits_used_twice,
}
STEPS = {
    "index": lambda m, a, b: a[:, _repeats(a)],
    "residual index": lambda m, a, b: a + a[:, _permutation(a)],
    "index of another": lambda m, a, b: a + b[..., _repeats(a)],
    "gather": lambda m, a, b: a + a.gather(1, _repeats(a)[:, None].expand_as(a)),
    "scatter": lambda m, a, b: a.scatter(
        2, _permutation(a)[:4].expand(len(a), WIDTH, 4), b[..., :4]
    ),
    "scatter add": lambda m, a, b: a.scatter_add(2, _repeats(a).expand_as(a), b),
    "index add": lambda m, a, b: a.index_add(1, _repeats(a), b),
    "index put": _put,
    "where": lambda m, a, b: torch.where(a > 0.123, a, b),
    "masked fill": lambda m, a, b: a.masked_fill(_repeats(a) > _permutation(a)[:, None], 0.5),
    "shared mask": lambda m, a, b: m.other(a * (mask := b > 0.123)) * mask,
    "square": lambda m, a, b: (a * a).tanh(),
    "native dropout": lambda m, a, b: torch.native_dropout(a.contiguous(), 0.3, True)[0],
    "linear": lambda m, a, b: m.linear(a),
    "other linear": lambda m, a, b: m.other(a),
    "tied embedding": lambda m, a, b: (
        a + F.embedding((b + m.ramp % 300).argmax(-1), m.linear.weight)
    ),
    "frozen": lambda m, a, b: m.frozen(a),
    "wide": lambda m, a, b: F.gelu(m.head(a)) @ m.head.weight,
    "wide gate": lambda m, a, b: (m.head(a) * m.head(b).sigmoid()) @ m.head.weight.detach(),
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
    def __init__(self, seed, most_steps=16):
        super().__init__()
        rng = random.Random(seed)
        self.program = [
            (rng.choice(list(STEPS)), index, rng.randint(0, index))
            for index in range(rng.randint(2, most_steps))
        ]
        self.loss, self.head = rng.choice(list(LOSSES)), nn.Linear(WIDTH, CLASSES)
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
        return LOSSES[self.loss](self, values[-1].tanh(), values[len(values) // 2].tanh())
