"""Quantized weights give eager's values in every row."""

import copy
import logging
import random

import pytest
import torch
from step.test_device_memory import calls, limited, no_earlier_optimizers, steps  # noqa: F401
from support import THOROUGH, table, warnings_in
from torch import nn
from torch.nn import functional

import compile_budget
from benchmarks.quantized import KINDS, quantized

pytestmark = pytest.mark.slow
WIDTH, WIDE, ROWS = 64, 512, 600
CASES = [("nf4, double", "inductor"), ("torchao nf4", "eager"), ("int8", "eager")]
if THOROUGH:
    CASES = [(kind, compiler) for kind in KINDS for compiler in ("inductor", "eager")] * 3


class Adapted(nn.Module):
    def __init__(self, kind, given, made, draw):
        super().__init__()
        self.base_layer = quantized(nn.Linear(given, made, draw.random() < 0.5), kind)
        self.lora = nn.Sequential(nn.Linear(given, 4, False), nn.Linear(4, made, False))
        self.has_lora = draw.random() < 0.7

    def forward(self, x):
        return self.base_layer(x) + self.lora(x) if self.has_lora else self.base_layer(x)


class Block(nn.Module):
    def __init__(self, kind, draw):
        super().__init__()
        self.scale = nn.Parameter(3 * torch.randn(WIDTH))  # It makes outliers in some columns.
        self.gate, self.up = (Adapted(kind, WIDTH, WIDE, draw) for _ in range(2))
        self.down = Adapted(kind, WIDE, WIDTH, draw)

    def forward(self, x):
        given = self.scale * x.tanh()
        return x + self.down(functional.silu(self.gate(given)) * self.up(given))


def results(model):
    torch.manual_seed(0)
    found = []
    for length in (ROWS // 2, ROWS // 2, ROWS // 2 - 7):
        model.zero_grad()
        x = torch.randn(2, length, WIDTH, requires_grad=True)
        (loss := model(x).square().mean()).backward()
        found += [loss, x.grad, *(x.grad for x in model.parameters() if x.grad is not None)]
    with torch.no_grad():
        return [*found, model(x)]


@pytest.mark.parametrize(("seed", "case"), [*enumerate(CASES)], ids=str)
def test_generated_blocks_under_a_tight_limit(seed, case, limited, caplog):  # noqa: F811
    kind, compiler = case
    model = nn.Sequential(*(Block(kind, random.Random(seed)) for _ in range(2)))
    # A CPU runs the 8-bit kernels of a GPU only outside training.
    model.train(kind != "int8" or seed % 3 == 1)
    wanted = copy.deepcopy([x.detach() for x in results(model)])
    limited(4 * 4 * ROWS * WIDE, compiler=compiler, on_miss="warn")
    for ours, theirs in zip(results(model), wanted, strict=True):
        # Where rounding tips an 8-bit activation over, one element differs by a whole step.
        share = 1e-5 if model.training else 2e-3
        assert (ours - theirs).norm() <= share * theirs.norm()
    assert {*calls()["row"]} & {"plan", "plan, checkpointed"}
    assert len(table("tiles"))
    assert not [x for x in warnings_in(caplog) if "device_memory" not in x]


@pytest.mark.parametrize("kind", ["nf4", "int8"])
def test_a_bias_and_an_autocast_of_other_dtypes_than_the_layers(kind, limited, caplog):  # noqa: F811
    caplog.set_level(logging.INFO, "compile_budget")
    model = nn.Sequential(*(Block(kind, random.Random(0)) for _ in range(2)))
    for block in model:
        block.up.base_layer.bias = nn.Parameter(torch.ones(WIDE).double(), requires_grad=False)
    twin = copy.deepcopy(model)
    with torch.autocast("cpu"):
        wanted = twin(x := torch.randn(2, 8, WIDTH)).sum()
        limited(1 << 30)
        found = model(x).sum()
    (found + wanted).backward()
    ours, theirs = model[0].scale.grad, twin[0].scale.grad
    assert (ours - theirs).norm() < 0.02 * theirs.norm()
    assert "not compiled" not in caplog.text


def test_disable_gives_the_8_bit_layers_their_own_forward_back(limited):  # noqa: F811
    model = nn.Sequential(*(Block("int8", random.Random(0)) for _ in range(2)))
    own = (kind := type(model[0].up.base_layer)).forward
    limited(1 << 30)
    model(torch.randn(2, 8, WIDTH)).sum().backward()
    assert kind.forward is not own
    compile_budget.disable()
    assert kind.forward is own
