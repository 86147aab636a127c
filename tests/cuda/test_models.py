"""Whole models keep their limit, from the call that compiles them on."""

import pytest
import torch
from support import THOROUGH, budgeted, last_graph, some_of, warnings_in

from benchmarks import real_size
from benchmarks.breadth import PRECISIONS, SHARE, figures_of, peaks
from benchmarks.cuda_models import KINDS
from compile_budget.tools.bench.models import BUILTINS
from compile_budget.tools.bench.workloads import Sizing, find
from compile_budget.units import GIB


def assert_kept(limit, measured, most_error=0.1):
    graph = last_graph()
    assert graph["fits"]
    assert graph["checked_against_code"]
    assert max(measured) <= limit
    assert measured[-1] <= graph["predicted_peak_bytes"] <= (1 + most_error) * measured[-1]


# With the step's peak above parameters and inputs, in GiB.
@pytest.mark.timeout(1200)
@pytest.mark.parametrize(
    ("job", "limit"),
    some_of([("3B, all weights, 2 x 4,096", 10), ("8B, LoRA, 1 x 65,536, masked", 30)], 0),
)
def test_llama_at_its_real_size(job, limit):
    if torch.cuda.mem_get_info()[0] < 2 * limit * GIB:
        pytest.skip("the GPU is too small")
    options = {"peak_memory": limit * GIB}
    measured = real_size.peaks_of(real_size.JOBS[job], backend="budgeted", options=options)
    assert_kept(limit * GIB, measured)
    # Only the long job's logits alone are over its limit.
    assert (last_graph()["loss_chunks"] > 1) == real_size.JOBS[job].has_lora


@pytest.mark.parametrize("name", BUILTINS if THOROUGH else ("llama", "unet"))
def test_a_built_in_model(name, caplog):
    workload = find(name, Sizing(8 * BUILTINS[name].batch_size, device="cuda"))()
    limit = int(0.5 * peaks(workload.model, lambda: workload.step(workload.model))[1])
    forward = budgeted(workload.model, compiler="inductor", peak_memory=limit)
    # Their tensors take a few MiB each, beside which the allocator's allowance is large.
    assert_kept(limit, peaks(workload.model, lambda: workload.step(forward)), most_error=0.2)
    assert warnings_in(caplog) == []


LIKE_A_BUILT_IN = ("grouped-query decoder", "encoder", "encoder-decoder", "ViT")
SLOWEST = ("max-autotune", "sliding-window decoder")
IN_KERNEL_TESTS = ("flex_attention", "Triton kernel")


def breadth():
    """Each kind once, masked, in one precision or the other."""
    for offset, (name, kind) in enumerate(KINDS.items()):
        if name in (*LIKE_A_BUILT_IN, *IN_KERNEL_TESTS, *SLOWEST) and not THOROUGH:
            continue
        for precision in PRECISIONS if THOROUGH else [PRECISIONS[offset % 2]]:
            yield name, precision, kind.takes_a_mask


@pytest.mark.parametrize(("name", "precision", "is_masked"), [*breadth()])
def test_a_kind_of_model(name, precision, is_masked, caplog):
    # A CUDA graph's pool shrinks less than what is allocated in it.
    figures = figures_of(name, precision, is_masked, 0.9 if name == "reduce-overhead" else SHARE)
    assert figures.fits
    assert max(figures.first, figures.later) <= figures.limit
    assert 0 <= figures.error <= 0.1
    # Under autocast, transformers runs the experts in a custom op.
    assert [text for text in warnings_in(caplog) if "grouped_mm_fallback" not in text] == []
