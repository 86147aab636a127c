"""Define the rates of a roofline cost model, and their defaults for a device not yet timed."""

from __future__ import annotations

import math
from dataclasses import dataclass

# An op of unknown cost is priced like a matmul with an inner dimension of 4,096. The price
# is high so that a solver recomputes such an op only when it has little choice.
UNKNOWN_FLOPS_PER_ELEMENT = 8192
# The assumed speed of a GPU's matmul in TF32, as a multiple of its speed in float32.
TF32_SPEEDUP = 5.0
# malloc reuses smaller blocks. A larger one is mapped anew, and faults on every page.
_LARGEST_REUSED_BLOCK = 32 << 20


@dataclass(frozen=True)
class Rates:
    """The speeds of a device. Each rate is per second, and `launch` is in seconds per kernel."""

    flops: float  # FLOPs of a matmul in float32
    bytes: float  # bytes read or written in device memory
    elements: float  # simple arithmetic operations in generated code
    booleans: float  # booleans stored or loaded by generated code
    mapped_bytes: float  # bytes of large new buffers whose pages are faulted in
    link: float  # bytes copied between the device and the host
    launch: float
    # What an element costs, in simple arithmetic operations.
    transcendental_weight: float
    tanh_weight: float
    random_weight: float
    gather_weight: float
    pooling_weight: float
    # The speed of a matmul in these dtypes, as a multiple of its speed in float32.
    bfloat16_speedup: float = 1.0
    float16_speedup: float = 1.0
    # The FLOP rate of these kernels, as a multiple of a matmul's in the same dtype.
    attention_speedup: float = 1.0
    convolution_speedup: float = 1.0
    depthwise_speedup: float = 1.0  # a convolution with one input channel in each group

    def speedup_in(self, dtype: str) -> float:
        """Return how many times faster a matmul is in the dtype of this name than in float32."""
        by_name = {"torch.bfloat16": self.bfloat16_speedup, "torch.float16": self.float16_speedup}
        return by_name.get(dtype, 1.0)

    def softmax_seconds(self, flops: float, head_width: int) -> float:
        """Return the time of the softmax in an attention of this many FLOPs.

        Each score takes about one exponential, and 4 FLOPs for each channel of a head.
        """
        return flops / (4 * head_width) * self.transcendental_weight / self.elements

    def allocation_seconds(self, size: int) -> float:
        """Return the time that page faults add to the first write of a buffer of `size` bytes."""
        return size / self.mapped_bytes if size > _LARGEST_REUSED_BLOCK else 0.0

    def kernel_seconds(self, flops: float, moved_bytes: float, speedup: float) -> float:
        """Return the time of one kernel, whose FLOPs run at `speedup` times the float32 rate."""
        return self.launch + flops / (self.flops * speedup) + moved_bytes / self.bytes


# `benchmarks/costs.py` fits `flops`, `bytes`, `elements` and `transcendental_weight`.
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
