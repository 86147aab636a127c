"""The rates of a roofline model, and those that are assumed until a device has been timed."""

from __future__ import annotations

import math
from dataclasses import dataclass

# An op of unknown cost is priced like a matmul with an inner dimension of 4,096.
UNKNOWN_FLOPS_PER_ELEMENT = 8192
# Of an accelerator's matrix units, over its float32 arithmetic.
TF32_SPEEDUP = 5.0
# malloc reuses smaller blocks. A larger one is mapped anew, and faults on every page.
_LARGEST_REUSED_BLOCK = 32 << 20


@dataclass(frozen=True)
class Rates:
    """Per second, except `launch`."""

    flops: float  # of a matmul in float32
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
    # Of a matmul in these dtypes, over one in float32.
    bfloat16_speedup: float = 1.0
    float16_speedup: float = 1.0
    # Of these kernels' FLOPs, over a matmul's in the same dtype.
    attention_speedup: float = 1.0
    convolution_speedup: float = 1.0
    depthwise_speedup: float = 1.0  # of a convolution with one input channel in each group

    def speedup_in(self, dtype: str) -> float:
        """Return that of a matmul in the dtype with this name, over one in float32."""
        by_name = {"torch.bfloat16": self.bfloat16_speedup, "torch.float16": self.float16_speedup}
        return by_name.get(dtype, 1.0)

    def softmax_seconds(self, flops: float, head_width: int) -> float:
        """Attention has about one exponential for each score, which takes 4 FLOPs a channel."""
        return flops / (4 * head_width) * self.transcendental_weight / self.elements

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
    bfloat16_speedup=10,
    float16_speedup=10,
)
