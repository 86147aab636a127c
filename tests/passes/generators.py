"""For each rewrite, small random graphs with its pattern or something close to it."""

import random

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

SIDE = 8


class Case(nn.Module):
    """Draws one entry from each of its class's `PARTS`."""

    PARTS = ()

    def __init__(self, seed):
        super().__init__()
        rng = random.Random(seed)
        self.parts = [rng.choice(part) for part in self.PARTS]
        self.before, self.after = nn.Linear(SIDE, SIDE), nn.Linear(SIDE, SIDE)


class Cases(nn.ModuleList):
    def __init__(self, kind, seed, count):
        super().__init__(kind(seed * count + place) for place in range(count))

    def forward(self, x, index):
        return sum(case(x, index) for case in self)


_SOURCES = [
    lambda m, x: m.before(x),
    lambda m, x: m.before(x).tanh(),
    lambda m, x: m.before(x).t(),
    lambda m, x: m.before.weight,
    lambda m, x: m.before.bias.expand(SIDE, SIDE),
]
_LOOKUPS = [
    lambda h, index: h[index],
    lambda h, index: h[:, index],
    lambda h, index: h.t()[index],
    lambda h, index: h[index][index],
    lambda h, index: h[index] + h[index.flip(0)],
    lambda h, index: F.embedding(index, h),
    lambda h, index: F.embedding(index, h, padding_idx=1),
    lambda h, index: h.index_select(0, index),
    lambda h, index: h.gather(0, index[:, None].expand_as(h)),
    lambda h, index: h.flatten()[index].expand_as(h),
]
_OTHER_USES = [
    lambda h, x: h,
    lambda h, x: h.t(),
    lambda h, x: h * 2,
    lambda h, x: h.sin(),
    lambda h, x: x @ h,
    lambda h, x: F.linear(x, h),
    lambda h, x: h.view_as(h) + h,
]
_JOINS = [torch.add, torch.sub, torch.mul, lambda a, b: a * 2 + b * 2, lambda a, b: b + a.cos()]


class Scatter(Case):
    """One value is looked up and also used whole, so its gradient is a sum with a scatter."""

    PARTS = (_SOURCES, _LOOKUPS, _OTHER_USES, _JOINS, [False, True])

    def forward(self, x, index):
        source, look_up, use, join, is_looked_up_first = self.parts
        h = source(self, x)
        if is_looked_up_first:
            return self.after(join(look_up(h, index), use(h, x))).square().mean()
        return self.after(join(use(h, x), look_up(h, index))).square().mean()


class Lookup(Case):
    """A narrow table's gradient. All terms are small whole numbers, so every sum is exact."""

    PARTS = (
        [torch.bfloat16, torch.bfloat16, torch.float16, torch.float32],
        [40 * SIDE, 40 * SIDE, SIDE],
        [
            lambda index: index,
            lambda index: index * 0 + 1,
            lambda index: (index[:, None] + index).t() % SIDE,
            lambda index: index.int()[1:],
            lambda index: index[0],
        ],
        [
            lambda table, index: F.embedding(index, table),
            lambda table, index: F.embedding(index, table, padding_idx=1),
            lambda table, index: F.embedding(index, table) + F.embedding(index // 2, table),
            lambda table, index: F.embedding(index, table * 2),
            lambda table, index: F.embedding(index, table.float()),
            lambda table, index: table[index[None]],
        ],
        [False, True],
    )

    def __init__(self, seed):
        super().__init__(seed)
        dtype, rows, *_ = self.parts
        self.table = nn.Parameter(torch.randint(-1, 2, (rows, 3)).to(dtype))

    def forward(self, x, index):
        *_, spread, look_up, is_tied = self.parts
        found = look_up(self.table, spread(index)).float()
        total = (found * (found.detach().cumsum(0) % 3 - 1)).sum()
        return total + (self.table @ self.table.detach()[:2].t()).float().sum() * is_tied


class Dropout(Case):
    PARTS = (
        # Numbers are drawn in memory order, which Inductor may change.
        [_SOURCES[0], _SOURCES[1], _SOURCES[3]],
        [0.0, 0.3, 0.3, 0.9, 1.0],
        [True, True, True, False],
        [
            lambda h, result, mask: result,
            lambda h, result, mask: result.square() + h,
            lambda h, result, mask: result.t() * mask,
            lambda h, result, mask: h * mask,
            lambda h, result, mask: result.detach() * h,
            lambda h, result, mask: torch.native_dropout(h, 0.3, True)[0] - result,
        ],
        [False, False, False, True],
    )

    def forward(self, x, index):
        source, probability, is_training, use, is_checkpointed = self.parts

        def region(h):
            return use(h, *torch.native_dropout(h, probability, is_training))

        h = source(self, x)
        h = checkpoint(region, h, use_reentrant=False) if is_checkpointed else region(h)
        return self.after(h).square().mean()


def _attend(h, mask):
    allowed = mask | torch.eye(SIDE, dtype=torch.bool)
    return F.scaled_dot_product_attention(*[h[None, None]] * 3, allowed)[0, 0]


class Mask(Case):
    """A mask is made, a matmul runs, and then loops or library kernels read the mask."""

    _READERS = (
        lambda h, mask: h * mask,
        lambda h, mask: h.masked_fill(mask, 0.5),
        lambda h, mask: h.where(~mask, h.sin()),
        lambda h, mask: h * mask.sum(0),
        lambda h, mask: h * mask.any(1, keepdim=True),
        lambda h, mask: h * mask.cumsum(1),
        lambda h, mask: h * (mask + mask.t()),
        lambda h, mask: h * mask.view(torch.uint8),
        lambda h, mask: h * torch.cat([mask[4:], mask[:4]]),
        lambda h, mask: h * mask.sort(0).values,
        _attend,
    )
    PARTS = (
        [
            lambda h, index: h > 0.1,
            lambda h, index: (h > 0.1) ^ (h.t() < 0.2),
            lambda h, index: (h > 0.1).t(),
            lambda h, index: (h[0] > 0.1).expand_as(h),
            lambda h, index: (h > 0.1)[index],
            lambda h, index: h.relu().bool(),
            lambda h, index: index[:, None] >= index,
        ],
        _READERS,
        _READERS,
    )

    def forward(self, x, index):
        make, first, second = self.parts
        mask = make(h := self.before(x), index)
        return second(self.after(first(h, mask)), mask).square().mean()


def _picked(logits, labels):
    return logits.log_softmax(-1).gather(-1, labels[..., None])[..., 0]


def _entropy(logits, labels, **options):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), **options)


def _as_long_as(rows, index):
    """Their length is dynamic if the index's is."""
    return torch.cat([rows, rows[:, : len(index)]], 1) if len(index) != SIDE else rows


class Head(Case):
    PARTS = (
        [
            *[lambda logits: logits] * 3,
            lambda logits: 5 * (logits / 5).tanh(),
            lambda logits: logits - logits.amax(-1, keepdim=True),
            lambda logits: logits * torch.arange(logits.shape[1]).cos()[:, None],
            lambda logits: logits + torch.arange(logits.shape[2]).sin(),
            lambda logits: logits.flip(-1).cumsum(-1) / 50,
            lambda logits: logits * torch.arange(len(logits)).cos()[:, None, None],
            lambda logits: logits.where(logits > logits.topk(90).values[..., -1:], -9),
            lambda logits: torch.cat([logits[:, :2] * 2, logits[:, 2:]], 1),
            lambda logits: logits - logits.mean(1, keepdim=True),  # The rest mix rows.
            lambda logits: logits.roll(1, 1),
        ],
        [
            _entropy,
            lambda logits, labels: _entropy(logits, labels, ignore_index=3, reduction="sum") / 99,
            lambda logits, labels: _entropy(logits, labels, label_smoothing=0.1),
            lambda logits, labels: _entropy(logits, labels) + logits.logsumexp(-1).square().mean(),
            lambda logits, labels: -(_picked(logits, labels) * (labels % 2)).mean(),
            lambda logits, labels: _picked(logits, labels).mean(0).diff().sigmoid().mean(),
            lambda logits, labels: _entropy(logits[:, :-1], labels[:, 1:]),
            lambda logits, labels: _entropy(logits[:, 1:][:, :-2], labels[:, 3:]) + logits.mean(),
            lambda logits, labels: _entropy(logits[:, ::2], labels[:, ::2]),
            lambda logits, labels: (logits[:, 1:] - logits[:, :-1]).square().mean(),
            lambda logits, labels: _entropy(logits, labels) + logits[:, -1].sin().mean(),
            lambda logits, labels: logits.softmax(-1).mean((0, 1)).square().sum() * 100,
            lambda logits, labels: F.cross_entropy(logits.transpose(1, 2), labels) + logits.max(),
        ],
        ["bias", "no bias", "tied", "frozen", "used twice"],
        [(3, 67), (2, 64), (4, 101), (2, SIDE * 9)],
    )

    def __init__(self, seed):
        super().__init__(seed)
        *_, self.form, shape = self.parts
        self.embedding = nn.Embedding(101, SIDE)
        self.head = nn.Linear(SIDE, 101, bias=self.form == "bias")
        self.head.requires_grad_(self.form != "frozen")
        if self.form == "tied":
            self.head.weight = self.embedding.weight
        self.register_buffer("tokens", torch.randint(101, shape))

    def forward(self, x, index):
        transform, loss, *_ = self.parts
        tokens = _as_long_as(self.tokens, index)
        hidden, labels = self.before(self.embedding(tokens)).tanh(), tokens.roll(1, 1)
        total = loss(transform(self.head(hidden)), labels)
        if self.form == "used twice":
            total = total + _entropy(self.head(self.after(hidden)), labels)
        return total


class TiedHead(Head):
    """It has few rows and a deep body, so its gradient is worth making last."""

    PARTS = (*Head.PARTS[:2], ["tied"], [(1, 17), (2, 11), (3, 8)])

    def __init__(self, seed):
        super().__init__(seed)
        self.before = nn.Sequential(nn.Linear(SIDE, 3 * SIDE), nn.GELU(), nn.Linear(3 * SIDE, SIDE))


class Wide(Case):
    """Two matmuls widen the rows, and what is made of them is narrowed again."""

    PARTS = (
        [lambda x: x, lambda x: x[:, 1:], lambda x: x.transpose(0, 1), lambda x: x.flatten(0, 1)],
        [
            lambda a, b: F.silu(a) * b,
            lambda a, b: F.gelu(a) + b.detach(),
            lambda a, b: F.layer_norm(a, a.shape[-1:]) * b.sigmoid(),
            lambda a, b: F.glu(torch.cat([a, b], -1)),
            lambda a, b: torch.stack([a, b], -1).flatten(-2).chunk(2, -1)[0].relu(),
            lambda a, b: (a.unflatten(-1, (4, -1)).softmax(-2).flatten(-2)) * b,
            lambda a, b: F.dropout(a.contiguous(), 0.3) * b,
            lambda a, b: a * (b > 0.1) + b.std(-1, keepdim=True),
            lambda a, b: a * b[:1],  # The rest mix rows.
            lambda a, b: a.softmax(0) * b,
            lambda a, b: a - b.mean(),
        ],
        [
            lambda m, h: m.down(h),
            lambda m, h: m.down(h) + m.down(h.square()),
            lambda m, h: m.down(h) * h.mean(-1, keepdim=True),
            lambda m, h: m.down(h * m.down(h).sum(-1, keepdim=True).tanh()),
            lambda m, h: m.down(h) + h[..., :SIDE],
            lambda m, h: h @ m.up.weight,
            lambda m, h: m.down(m.middle(h).tanh()),
        ],
        [(), (), ("up",), ("up", "gate", "down")],
        [(3, 35), (2, 64), (1, 6 * SIDE), (SIDE, SIDE)],
    )

    def __init__(self, seed):
        super().__init__(seed)
        *_, frozen, shape = self.parts
        self.up, self.gate = nn.Linear(SIDE, 6 * SIDE), nn.Linear(SIDE, 6 * SIDE, bias=False)
        self.down, self.middle = nn.Linear(6 * SIDE, SIDE), nn.Linear(6 * SIDE, 6 * SIDE)
        for name in frozen:
            getattr(self, name).requires_grad_(False)
        self.register_buffer("rows", torch.randn(*shape, SIDE))

    def forward(self, x, index):
        arrange, mix, narrow, *_ = self.parts
        rows = arrange(self.before(_as_long_as(self.rows, index)))
        return self.after(narrow(self, mix(self.up(rows), self.gate(rows))) + rows).square().mean()
