import gc
import os

import pytest
import torch
from support import drop_optimizers_in_hooks

from benchmarks.breadth import warm_up


def pytest_runtest_setup(item):
    if not torch.cuda.is_available():
        pytest.skip("needs CUDA: run `make test-cuda`")
    if item.get_closest_marker("needs_a_gpu") and "NULL_CUDA" in os.environ:
        pytest.skip("the null driver computes no values")


@pytest.fixture
def device():
    return "cuda"


@pytest.fixture(autouse=True)
def empty_gpu(fresh_start):
    if torch.cuda.memory_allocated() > 1 << 29:
        drop_optimizers_in_hooks()
    gc.collect()
    torch.cuda.empty_cache()
    warm_up()
    yield
    torch.cuda.set_per_process_memory_fraction(1.0)
