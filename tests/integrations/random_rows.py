"""Generated models, trained with rows that are drawn at random, against eager.

PYTHONPATH=. python tests/integrations/random_rows.py COMPILER FIRST_SEED END
"""

import copy
import random
import sys
import uuid
from contextlib import contextmanager
from unittest import mock

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

WIDTH, CLASSES, PLANS = 16, 200, 2


class Mlp(nn.Module):
    def __init__(self, rng):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 6 * WIDTH), nn.Linear(6 * WIDTH, WIDTH)
        self.inner, self.outer = (nn.Dropout(rng.choice([0.0, 0.2])) for _ in "12")

    def forward(self, x):
        return self.outer(self.down(self.inner(functional.gelu(self.up(x)))))


class Attention(nn.Module):
    def __init__(self, rng):
        super().__init__()
        self.qkv, self.dropout = nn.Linear(WIDTH, 3 * WIDTH), rng.choice([0.0, 0.0, 0.2])

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(q, k, v, None, self.dropout, True)
        return attended.transpose(1, 2).flatten(2)


class Convolution(nn.Module):
    def __init__(self, _):
        super().__init__()
        self.conv, self.norm = (
            nn.Conv1d(WIDTH, WIDTH, 3, padding=1, bias=False),
            nn.BatchNorm1d(WIDTH),
        )

    def forward(self, x):
        return self.norm(self.conv(x.mT)).tanh().mT


class DropPath(nn.Linear):
    def __init__(self, _):
        super().__init__(WIDTH, WIDTH)

    def forward(self, x):
        return super().forward(x).sin() * x.new_empty(len(x), 1, 1).bernoulli_(0.7)


class Averaging(nn.Linear):
    """It reads a buffer that it then overwrites."""

    def __init__(self, _):
        super().__init__(WIDTH, WIDTH)
        self.register_buffer("mean", torch.zeros(WIDTH))

    def forward(self, x):
        y = (super().forward(x) + self.mean).tanh()
        self.mean.lerp_(y.detach().float().mean((0, 1)), 0.5)
        return y


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, power):
        ctx.power, ctx.lower = power, x ** (power - 2)
        ctx.save_for_backward(x)
        return ctx.lower * x * x

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.power * ctx.lower * ctx.saved_tensors[0], None


class WithAFunction(nn.Linear):
    def __init__(self, _):
        super().__init__(WIDTH, WIDTH)

    def forward(self, x):
        return Cube.apply(super().forward(x).tanh(), 3)


class Untraceable(nn.Linear):
    """It draws from Python's generator, and counts its calls."""

    def __init__(self, _):
        super().__init__(WIDTH, WIDTH)
        self.calls = 0

    def forward(self, x):
        torch._dynamo.graph_break()
        self.calls += 1
        return (super().forward(x) * (random.random() + 1 / self.calls)).tanh()


class Block(nn.Module):
    def __init__(self, seed):
        super().__init__()
        rng = random.Random(seed)
        parts = rng.sample([Mlp, Mlp, Attention, Convolution, DropPath, Averaging], 2)
        parts += [Untraceable] * (rng.random() < 0.2)
        parts += [WithAFunction] * (random.Random(-seed).random() < 0.4)
        self.norm, self.parts = nn.LayerNorm(WIDTH), nn.ModuleList(part(rng) for part in parts)
        self.returns_more, self.saves_its_output = rng.random() < 0.3, rng.random() < 0.4

    def forward(self, x, scale):
        y = self.norm(x)
        for part in self.parts:
            x = x + (y := part(y)) * scale
        x = x.tanh() if self.saves_its_output else x
        return (x, y.square().mean(), scale) if self.returns_more else x


LOSSES = [
    lambda logits, ids: functional.cross_entropy(logits.float().view(-1, CLASSES), ids.flatten()),
    lambda logits, ids: functional.cross_entropy(
        logits[:, :-1].reshape(ids[:, 1:].numel(), CLASSES),
        ids[:, 1:].flatten(),
        label_smoothing=0.1,
    ),
    lambda logits, ids: -(logits / 0.7).log_softmax(-1).gather(-1, ids[..., None]).mean(),
    lambda logits, ids: (
        (5 * torch.tanh(logits / 5)).logsumexp(-1).mean() + logits.sum(-1).mean() / 99
    ),
]


class Model(nn.Module):
    def __init__(self, rng):
        super().__init__()
        seed = rng.random()
        self.embedding, self.head = nn.Embedding(CLASSES, WIDTH), nn.Linear(WIDTH, CLASSES)
        self.blocks = nn.ModuleList(Block(seed) for _ in range(4))
        self.scale = nn.Parameter(torch.full((WIDTH,), 0.5))
        self.order = rng.choice([[0, 1, 2, 3], [0, 1, 2, 3], [0, 1, 1, 2, 3, 0]])
        self.is_checkpointed, self.loss = rng.random() < 0.2, rng.randrange(len(LOSSES))
        self.embedding.requires_grad_(rng.random() < 0.7)
        if self.embedding.weight.requires_grad and rng.random() < 0.3:
            self.head.weight = self.embedding.weight

    def forward(self, ids):
        x, extra = self.embedding(ids), 0
        for place in self.order:
            block = self.blocks[place]
            x = (
                checkpoint(block, x, self.scale, use_reentrant=False)
                if self.is_checkpointed
                else block(x, self.scale)
            )
            if block.returns_more:
                x, extra = x[0], extra + x[1]
        return LOSSES[self.loss](self.head(x), ids) + extra


@contextmanager
def random_rows(rng):
    """Every table gets its lowest plan and others, and every call any row that it could take."""
    from compile_budget.integrations import model
    from compile_budget.step import choose, problem, selecting

    def solution(selector):
        table = selector.call.table
        while table.trace and table.can_compile and len(table.plans) < PLANS:
            pick = (
                (lambda found: rng.choice(found.predictions(table.caller))) if table.plans else None
            )
            selector.compile(selector.call, pick, uuid.uuid4().hex)
        return selector.problem.solve()

    def any_choice(items, *_):
        rows = [rng.randrange(len(item.costs)) for item in items]
        can_go = (i for i, x in enumerate(items) if x.input_bytes and x.costs[rows[i]].kept >= 0)
        dropped = {i for i in can_go if rng.random() < 0.4} | {
            i for i, x in enumerate(items) if x.is_dropped
        }
        needs = [rng.choice([0, 1 << 30]) for _ in items]
        return choose.Selection(rows, frozenset(dropped), 1 << 30, len(items) - 1, 1.0, needs)

    with (
        mock.patch.object(selecting.Selector, "solution", solution),
        mock.patch.object(problem, "choose", any_choice),
        mock.patch.object(model, "_SMALL_LOGITS", 0),
    ):
        yield


def trained(model, seed):
    """Each micro-batch's loss and gradients, what the hooks saw, and the state at the end."""
    rng, found, seen = random.Random(seed), {}, []
    uses_autocast, hooks, retains = rng.random() < 0.3, rng.randrange(4), rng.random() < 0.2
    if hooks == 1:
        model.blocks[1].register_forward_pre_hook(lambda _, args: (args[0] * 0.9, args[1]))
        model.blocks[2].register_forward_hook(lambda *_: seen.append(1))
    if hooks == 2:
        model.blocks[2].norm.register_forward_hook(lambda *call: call[2] * 1.1)
    for name, parameter in model.named_parameters() if hooks == 3 else ():
        if parameter.requires_grad:
            parameter.register_hook(lambda gradient: gradient * 0.5)
            parameter.register_post_accumulate_grad_hook(lambda _, name=name: seen.append(name))
    for step in range(6):
        torch.manual_seed(step), random.seed(step)
        with torch.autocast("cpu", torch.bfloat16, uses_autocast):
            loss = model(torch.randint(CLASSES, (3, rng.randint(20, 40))))
        if retains:
            loss.backward(retain_graph=True)
        loss.backward()
        found |= {f"loss {step}": loss.detach(), f"next random number {step}": torch.rand(1)}
        found |= {
            f"{name} {step}": x.grad.clone()
            for name, x in model.named_parameters()
            if x.grad is not None
        }
        if step % 2:
            model.zero_grad()
    counts = [getattr(part, "calls", 0) for part in model.modules()]
    return (
        found | dict(model.named_buffers()),
        (sorted(seen), counts),
        0.08 if uses_autocast else 2e-4,
    )


def check(seed, compiler, **options):
    import compile_budget

    torch.manual_seed(seed)
    model = Model(random.Random(seed))
    twin = copy.deepcopy(model)
    twin.is_checkpointed = False  # torch's checkpoint would update the buffers twice.
    wanted, events, tolerance = trained(twin, seed)
    with (
        compile_budget.enable(device_memory="4GiB", compiler=compiler, **options),
        random_rows(random.Random(seed)),
    ):
        given, our_events, _ = trained(model, seed)
    assert (given.keys(), our_events) == (wanted.keys(), events)
    for name, value in wanted.items():
        error = (given[name] - value).double().norm()
        assert error <= tolerance * (value.double().norm() + 1e-2), f"{name} of seed {seed}"


if __name__ == "__main__":
    sys.path[0] += "/.."
    import conftest  # noqa: F401
    from pipeline.test_host_memory import Cpu, LateLink

    Cpu.link = LateLink()
    for seed in range(int(sys.argv[2]), int(sys.argv[3])):
        check(seed, sys.argv[1], log_dir=None, host_memory="64MiB")
        print("seed", seed, "is right")
