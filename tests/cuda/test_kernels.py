"""Kernels that only a GPU has: which may run again, and at what price."""

import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from support import assert_matches_eager, budgeted, last_decisions, last_graph
from torch import nn

from benchmarks.cuda_models import KINDS


def repeats_of(op):
    decisions = last_decisions()
    rows = decisions[decisions["op"].str.contains(op)]
    assert len(rows)
    return rows["recomputations"].sum()


class Denoising(nn.Module):
    def __init__(self, kind):
        super().__init__()
        with torch.device("cuda"):
            self.inner, self.batch = KINDS[kind].build(3, True, size=(8, 256, 128))

    def forward(self):
        return self.inner(**self.batch)["loss"]


PURE = {"flex_attention": "flex_attention", "Triton kernel": "triton_kernel"}


@pytest.mark.parametrize("kind", PURE)
def test_a_pure_kernel_is_recomputed(kind):
    budgeted(Denoising(kind), 0, "inductor")().backward()
    assert repeats_of(PURE[kind]) > 0


@pytest.mark.needs_a_gpu
@pytest.mark.parametrize("kind", PURE)
def test_and_gives_eagers_gradients(kind):
    assert_matches_eager(Denoising(kind), [], 1e-3, budget=0, compiler="inductor")


@triton.jit
def _count(counter):
    tl.atomic_add(counter, 1.0)


@triton.jit
def _counted(values, results, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(results + at, tl.load(values + at))
    _count(results)


def test_a_triton_kernel_whose_helper_uses_atomics_runs_once():
    layers = nn.ModuleList(nn.Linear(256, 256) for _ in range(4)).cuda()

    def loss(x):
        for layer in layers:
            scale = torch.zeros_like(x)
            _counted[(len(x),)](x.detach(), scale, BLOCK=256)
            x = layer(x) * scale
        return x.sum()

    budgeted(loss, 0, "inductor")(torch.randn(4096, 256, device="cuda")).backward()
    assert repeats_of("triton_kernel") == 0


def estimated_seconds(loss, *inputs):
    torch.compiler.reset()
    budgeted(loss, 1)(*inputs)
    return last_graph()["estimated_seconds"]


def factors(dtype, *groups):
    x = torch.randn(8192, 2048, device="cuda", dtype=dtype, requires_grad=True)
    return x, torch.randn(*groups, 2048, 2048, device="cuda", dtype=dtype)


def test_a_grouped_matmul_costs_about_what_one_matmul_of_its_size_does():
    if torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("the GPU has no grouped matmul")
    ends = torch.arange(1, 5, device="cuda", dtype=torch.int32) * 2048
    grouped = estimated_seconds(
        lambda x, w: F.grouped_mm(x, w, offs=ends).sin().sum(), *factors(torch.bfloat16, 4)
    )
    single = estimated_seconds(lambda x, w: (x @ w).sin().sum(), *factors(torch.bfloat16))
    assert grouped == pytest.approx(single, rel=0.2)


def test_tf32_is_cheaper(request):
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))

    def cost(precision):
        torch.set_float32_matmul_precision(precision)
        return estimated_seconds(lambda x, w: (x @ w).sum(), *factors(torch.float32))

    assert cost("high") < cost("highest") / 2
