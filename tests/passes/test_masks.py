import pytest
import torch
from support import budgeted, held_by_autograd, last_graph, measured_peak, results
from torch import nn
from torch.utils.checkpoint import checkpoint

from compile_budget.emit import writer
from compile_budget.translate.translation import Translation

pytestmark = pytest.mark.slow


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(32, 64), nn.Linear(64, 64)
        self.dropout = nn.Dropout(0.3)

    def forward(self, x):
        hidden = self.dropout(self.first(x).relu())
        is_large = hidden > 0.5
        output = self.dropout(self.second(hidden)).masked_fill(is_large, 0)
        return output.square().mean(), is_large


def test_masks_are_held_as_bytes_with_plain_compiles_results_and_memory():
    model, x = Masked(), torch.randn(256, 32)
    options = {"compiler": "inductor", "peak_memory": "1GiB", "solver": "dp"}
    plain, ours = torch.compile(model), budgeted(model, **options)
    saved = []

    def pack(tensor):
        saved.append(tensor.dtype)
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        _, is_large = ours(x)
    assert is_large.dtype is torch.bool
    assert saved.count(torch.uint8) >= 2
    assert saved.count(torch.bool) <= 1, "only the mask that is also returned"

    def loss(x):
        return ours(x)[0]

    torch.testing.assert_close(results(model, loss, x), results(model, lambda x: plain(x)[0], x))
    assert held_by_autograd(model, loss, x) == last_graph()["saved_bytes"]
    assert measured_peak(model, loss, x) <= last_graph()["predicted_peak_bytes"]


def test_a_remade_mask_that_waits_does_not_hold_what_it_was_made_from():
    class SharedMask(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList(nn.Linear(256, 256) for _ in range(4))

        def forward(self, x):
            keep = checkpoint(lambda x: self.layers[0](x) > 0, x, use_reentrant=False)
            for layer in self.layers[1:]:
                x = layer(x).where(keep, 0)
            return x.sum()

    model, x = SharedMask().requires_grad_(False), torch.randn(1024, 256, requires_grad=True)
    forward = budgeted(model, 0, compiler="inductor")
    assert measured_peak(model, forward, x) < 2.6 * x.nbytes


def test_what_the_code_holds_longer_than_planned_is_counted(monkeypatch):
    """With no value forced into a buffer, the last loop inlines the mask and reads its source."""

    class MasksLate(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.save_for_backward(x.cumsum(0), weight)
            return x.sum()

        @staticmethod
        def backward(ctx, gradient):
            source, weight = ctx.saved_tensors
            mask = source > gradient
            return (mask.float() @ weight @ weight.T).where(mask, 0), None

    def without_barriers(self, leaving, after_kernel):
        self.graph.call_function(writer.BARRIER, ([], after_kernel))

    monkeypatch.setattr(writer._Writer, "_barrier", without_barriers)
    monkeypatch.setattr(Translation, "masks", frozenset())
    weight, x = torch.randn(256, 1024), torch.randn(1024, 256, requires_grad=True)
    with torch._functorch.config.patch(enable_autograd_cache=False):
        forward = budgeted(
            lambda *xs: MasksLate.apply(*xs), compiler="inductor", peak_memory="1GiB", solver="dp"
        )
        peak = measured_peak(nn.Module(), forward, x, weight)
    assert peak <= last_graph()["predicted_peak_bytes"]
