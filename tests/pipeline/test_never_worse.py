"""The peak solver never needs more than plain compile, and is plain compile where that fits."""

import pytest
import torch
import torch.nn.functional as F
from support import SkipNet, Transformer, budgeted, last_graph, measured_peak, some_of
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

pytestmark = pytest.mark.slow


class TwoPasses(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Embedding(203, 16), nn.Tanh(), nn.Linear(16, 203))

    def likelihood(self, tokens):
        logits = super().forward(tokens).log_softmax(-1)
        return logits.gather(-1, tokens.roll(1, 1)[..., None])[..., 0].mean(1)

    def forward(self, pair):
        return -F.logsigmoid(self.likelihood(pair[0]) - self.likelihood(pair[1])).mean()

    def batch(self):
        return torch.randint(203, (2, 3, 67))


class LongChain(nn.Linear):
    """Plain compile's backward writes over the saved tensor, which leaves nothing to gain."""

    def __init__(self):
        super().__init__(8, 24)

    def forward(self, x):
        return super().forward(x).tanh().sin().exp().sum()

    def batch(self):
        return torch.randn(16384, 8)


def plain(model, compiler):
    return torch.compile(model, backend="aot_eager" if compiler == "eager" else compiler)


MODELS = [TwoPasses, LongChain, Transformer, SkipNet]
CASES = [
    *((build, "eager") for build in MODELS),
    *((build, "inductor") for build in some_of(MODELS, 0)),
]


@pytest.mark.parametrize(("build", "compiler"), CASES)
def test_no_limit_gives_a_higher_peak(build, compiler, device):
    model = build().to(device)
    x = model.batch().to(device)
    most = measured_peak(model, plain(model, compiler), x)
    for options in ({"budget": 0}, {"budget": 0.99}, {"peak_memory": 1}, {"peak_memory": "1GiB"}):
        assert measured_peak(model, budgeted(model, compiler=compiler, **options), x) <= most


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ops = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.ops += [] if op.is_view or "view" in str(op) else [op]
        return op(*args, **kwargs or {})


def backward_calls(forward, x):
    forward(x).backward()
    loss = forward(x)
    with Calls() as calls:
        loss.backward()
    return calls.ops


@pytest.mark.parametrize(("build", "compiler"), CASES)
def test_a_limit_that_plain_compile_just_meets_runs_its_very_kernels(build, compiler, device):
    model = build().to(device)
    x = model.batch().to(device)
    theirs = plain(model, compiler)
    limit = measured_peak(model, theirs, x) + 16  # for the scalars that a caller may hold
    if device == "cuda":
        # Whether the allocator hands a block out whole depends on what ran before.
        budgeted(model, 1, compiler)(x)
        bound = int(last_graph()["predicted_peak_bytes"])
        assert bound <= 1.02 * limit + (4 << 20)
        limit = bound
    ours = budgeted(model, compiler=compiler, peak_memory=limit, on_miss="error")
    assert measured_peak(model, ours, x) == measured_peak(model, theirs, x)
    assert backward_calls(ours, x) == backward_calls(theirs, x) != []
    assert last_graph()["plain_peak_bytes"] == last_graph()["predicted_peak_bytes"]
