"""Roofline constants. They are fixed, not timed, so that every process plans alike."""

from __future__ import annotations

import math
from dataclasses import dataclass

# An op of unknown cost is priced like a matmul with an inner dimension of 4,096.
UNKNOWN_FLOPS_PER_ELEMENT = 8192
# Of an accelerator's matrix units, over its float32 arithmetic.
SPEEDUP_BY_ITEMSIZE, TF32_SPEEDUP = {2: 10.0, 1: 20.0}, 5.0
# malloc reuses smaller blocks. A larger one is mapped anew, and faults on every page.
_LARGEST_REUSED_BLOCK = 32 << 20


@dataclass(frozen=True)
class Rates:
    """Per second, except `launch`. Only their ratios shape a plan."""

    flops: float
    bytes: float
    elements: float
    booleans: float  # stored or loaded by generated code
    mapped_bytes: float  # of large new buffers
    link: float  # bytes between the device and the host
    launch: float
    # What an element costs, in simple arithmetic operations.
    transcendental_weight: float
    tanh_weight: float
    random_weight: float
    gather_weight: float
    pooling_weight: float

    def allocation_seconds(self, size: int) -> float:
        return size / self.mapped_bytes if size > _LARGEST_REUSED_BLOCK else 0.0

    def kernel_seconds(self, flops: float, moved_bytes: float, speedup: float) -> float:
        return self.launch + flops / (self.flops * speedup) + moved_bytes / self.bytes


# `benchmarks/costs.py` fits the first three and the weight of transcendentals.
CPU = Rates(
    flops=110e9,
    bytes=10e9,
    elements=15e9,
    booleans=1e8,
    mapped_bytes=1.5e9,
    link=10e9,
    launch=2e-6,
    transcendental_weight=8,
    tanh_weight=32,
    random_weight=128,
    gather_weight=16,
    pooling_weight=64,
)
ACCELERATOR = Rates(
    flops=50e12,
    bytes=2.5e12,
    elements=20e12,
    booleans=2.5e12,
    mapped_bytes=math.inf,
    link=25e9,  # PCIe 4 with 16 lanes
    launch=4e-6,
    transcendental_weight=12,
    tanh_weight=12,
    random_weight=60,
    gather_weight=4,
    pooling_weight=4,
)
