"""A head's cross-entropy gives eager's values, in no more matmuls than eager's."""

import copy
import random

import pytest
import torch
from step.test_device_memory import Net, calls, limited, no_earlier_optimizers, steps  # noqa: F401
from support import THOROUGH
from torch import nn
from torch.nn import functional
from transformers.trainer_pt_utils import LabelSmoother

from benchmarks.flops import FlopCounter
from compile_budget.runtime.cross_entropy import Keeps, LossTiling
from compile_budget.step import loss_table

pytestmark = pytest.mark.slow
CLASSES, WIDTH, BATCH, LENGTH = 2003, 16, 3, 171
LOGITS = 4 * CLASSES * BATCH * LENGTH


def by_row(logits, labels, **named):
    return functional.cross_entropy(logits, labels, **named | {"reduction": "none"})


def by_nll(logits, labels, label_smoothing, **named):
    return functional.nll_loss(logits.log_softmax(1), labels, **named)


def picked(logits, labels, **_):
    rows = functional.log_softmax(logits, 1, dtype=torch.float32).transpose(1, -1)
    return -rows.gather(-1, labels.clamp(min=0)[:, None].transpose(1, -1))


def smoothed(logits, labels, **_):
    rows = -torch.log_softmax(logits.float(), dim=1)
    return rows.mean(1) + rows.sum(dim=1, keepdim=True)[:, 0] / 999


PARTS = {
    "layout": [
        lambda z, y: (z.view(-1, CLASSES), y.view(-1)),
        lambda z, y: (z[:, :-1].contiguous().flatten(0, 1), y[:, 1:].flatten()),
        lambda z, y: (z[..., 5::2, :].transpose(1, 2), y[:, 5::2]),
        lambda z, y: (z.permute(1, 2, 0), y.T),
        lambda z, y: (z.transpose(0, 1).reshape(-1, CLASSES), y.T.flatten()),
        lambda z, y: (z[1].unsqueeze(0).squeeze(0), y[1]),
    ],
    "function": [lambda z: z, lambda z: (z / 0.7).tanh() * 3, lambda z: 2 * z.float()],
    "ignored": [0, 0.3, 0.99],
    "ignore_index": [-100, 7],
    "reduction": ["mean", "sum"],
    "loss": [functional.cross_entropy, functional.cross_entropy, by_row, by_nll, picked, smoothed],
    "weights": [torch.ones_like, lambda x: torch.rand_like(x).sub(0.5).relu()],
    "label_smoothing": [0.0, 0.0, 0.1],
    "autocast": [False, False, True],
    "head": ["with a bias", "without", "frozen", "transposed"],
    "afterwards": [
        lambda loss: loss.backward(),
        lambda loss: (-0.3 * loss.sqrt()).backward(),
        lambda loss: [loss.backward(retain_graph=True), (2 * loss).backward()],
        lambda loss: [loss.backward(create_graph=True)],
    ],
}


class Language(nn.Module):
    def __init__(self, head="without"):
        super().__init__()
        self.blocks, self.is_transposed = Net(2).blocks, head == "transposed"
        self.head = nn.Linear(WIDTH, CLASSES, bias=head != "without")
        self.head.requires_grad_(head != "frozen")

    def forward(self, x):
        for block in self.blocks:
            x = x + block(x)
        return x @ self.head.weight.T if self.is_transposed else self.head(x)


def batch_of(ignored=0.0, ignore_index=-100):
    labels = torch.randint(CLASSES, (BATCH, LENGTH))
    is_ignored = torch.rand(labels.shape) < ignored
    return torch.randn(BATCH, LENGTH, WIDTH), labels.masked_fill(is_ignored, ignore_index)


def results(model, parts):
    torch.manual_seed(0)
    found, named = [], {x: parts[x] for x in ("ignore_index", "reduction", "label_smoothing")}
    for has_gradients in (True, False, True, True):
        x, labels = batch_of(parts["ignored"], parts["ignore_index"])
        with (
            torch.set_grad_enabled(has_gradients),
            torch.autocast("cpu", enabled=parts["autocast"]),
        ):
            given = parts["layout"](parts["function"](model(x)), labels)
            found.append(losses := parts["loss"](*given, **named))
        if has_gradients:
            weights = parts["weights"](losses) if losses.ndim else 1
            parts["afterwards"]((losses * weights).mean())
    return [*found, *(x.grad for x in model.parameters() if x.grad is not None)]


def assert_near(found, wanted, share):
    for ours, theirs in zip(found, wanted, strict=True):
        most = share * theirs.detach().nan_to_num().abs().max().item()
        torch.testing.assert_close(ours, theirs, rtol=0, atol=most, equal_nan=True)


@pytest.mark.filterwarnings("ignore:Using backward")
@pytest.mark.parametrize(
    ("seed", "compiler"),
    [(x, "eager") for x in range(200 if THOROUGH else 12)]
    + [(x, "inductor") for x in range(200, 240 if THOROUGH else 201)],
)
def test_generated_losses(seed, compiler, limited, monkeypatch):  # noqa: F811
    draw = random.Random(seed)
    parts = {name: draw.choice(values) for name, values in PARTS.items()}
    parts["loss"] = PARTS["loss"][seed // 2 % len(PARTS["loss"])]
    model = Language(parts["head"])
    wanted = results(copy.deepcopy(model), parts)
    keeps = [*Keeps][seed % 3]
    monkeypatch.setattr(loss_table, "LossTiling", lambda height, _: LossTiling(height, keeps))
    limited(LOGITS // draw.choice([1, 3]), compiler=compiler, on_miss="warn")
    assert_near(results(model, parts), wanted, 3e-2 if parts["autocast"] else 2e-5)
    assert {*calls().query("block == 'the head'")["row"]} == {"tiles"}


def loss_of(model, x, labels, **named):
    return functional.cross_entropy(model(x).flatten(0, 1), labels.flatten(), **named)


def flops_of_the_head(model, *batch, loss_of=loss_of):
    """The blocks are frozen, and their few FLOPs are left out."""
    with FlopCounter() as counter:
        loss_of(model, *batch).backward()
    return counter.flops / (2 * CLASSES * WIDTH * BATCH * LENGTH)


@pytest.mark.parametrize(("head", "matmuls"), [("without", 3), ("frozen", 2)])
def test_the_head_takes_eagers_matmuls_for_the_rows_that_count(head, matmuls, limited):  # noqa: F811
    model = Language(head)
    model.blocks.requires_grad_(False)
    for block in model.blocks:
        block.forward = torch.sin
    limit = limited(LOGITS // 2)
    for ignored in (0, 0.75):
        x, labels = batch_of(ignored)
        share = (labels >= 0).float().mean().item()
        found = flops_of_the_head(model, x.requires_grad_(), labels)
        assert matmuls * share <= found <= matmuls * (share + 0.035)
    assert steps()["peak_bytes"].max() <= limit


def masked_pick(model, x, labels):
    picks = model(x).log_softmax(-1).gather(-1, labels.clamp(min=0)[..., None])[..., 0]
    return -(picks * (labels >= 0)).mean()


def as_trainer_smooths(model, x, labels):
    return LabelSmoother(0.1)({"logits": model(x)}, labels, shift_labels=True)


@pytest.mark.parametrize(
    ("loss_of", "head", "ignored", "matmuls"),
    [
        (masked_pick, "frozen", 0.5, 2),
        (masked_pick, "without", 0, 3),
        (masked_pick, "without", 0.75, 1 + 3 / 4),
        (as_trainer_smooths, "without", 0.75, 3 / 4),
    ],
)
def test_a_loss_that_the_script_writes_out(loss_of, head, ignored, matmuls, limited):  # noqa: F811
    model, (x, labels) = Language(head), batch_of(ignored)
    model.blocks.requires_grad_(False)
    for block in model.blocks:
        block.forward = torch.sin
    tensors = [each for each in (x.requires_grad_(), model.head.weight) if each.requires_grad]

    def gradients():
        return (loss := loss_of(model, x, labels)), *torch.autograd.grad(loss, tensors)

    wanted, limit = gradients(), limited(LOGITS // 2)
    for _ in range(2):
        assert_near(gradients(), wanted, 2e-5)
    assert flops_of_the_head(model, x, labels, loss_of=loss_of) == pytest.approx(matmuls, abs=0.15)
    assert steps()["peak_bytes"].max() <= limit


def test_float16_overflows_and_vanishes_as_in_eager(limited):  # noqa: F811
    def gradients(model):
        for scale in (2**24, 2**15, 2**14, 2**13, 3.0, 5.0, 2**12, 2**14, 2**16, 2**10):
            model.zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = loss_of(model, *batch, reduction="sum")
            (scale * loss / 16).backward()
            yield model.head.weight.grad

    model, batch = Language(), batch_of(0.3)
    wanted = [*gradients(copy.deepcopy(model))]
    assert {bool(x.isfinite().all()) for x in wanted} == {True, False}
    limited(LOGITS)
    for ours, theirs in zip(gradients(model), wanted, strict=True):
        assert ours.isfinite().all() == theirs.isfinite().all()
        assert_near([ours] * bool(ours.isfinite().all()), [theirs][: ours.isfinite().all()], 5e-3)


def mean_of_sequences(model, x, labels):
    losses = by_row(model(x).flatten(0, 1), labels.flatten()).view_as(labels)
    return (losses.sum(1) / (labels >= 0).sum(1)).nanmean()


def sum_over_count(model, x, labels):
    return loss_of(model, x, labels, reduction="sum") / (labels >= 0).sum()


@pytest.mark.parametrize("keeps", Keeps)
@pytest.mark.parametrize("head", ["with a bias", "frozen"])
def test_an_ignored_row_drops_a_gradient_that_is_not_finite(head, keeps, limited, monkeypatch):  # noqa: F811
    def gradients():
        learning = [x for x in model.parameters() if x.requires_grad]
        for loss_of in (mean_of_sequences, sum_over_count, as_trainer_smooths):
            for given in (labels, torch.full_like(labels, -100), labels):
                yield from torch.autograd.grad(loss_of(model, x, given), learning)

    model, (x, labels) = Language(head), batch_of(0.2)
    labels[0] = -100
    wanted = [*gradients()]
    assert all(x.isfinite().all() for x in wanted)
    monkeypatch.setattr(loss_table, "LossTiling", lambda height, _: LossTiling(height, keeps))
    limited(LOGITS, on_miss="warn")
    assert_near([*gradients()], wanted, 2e-5)


def test_no_label_and_a_label_out_of_range(limited):  # noqa: F811
    model = Language()
    limited(LOGITS)
    x, labels = batch_of(ignored=1)
    (loss := loss_of(model, x, labels)).backward()
    assert loss.isnan()
    assert not any(x.grad.any() for x in model.parameters())
    labels[0, 0] = CLASSES
    with pytest.raises((IndexError, RuntimeError), match="out of bounds"):
        loss_of(model, x, labels)
