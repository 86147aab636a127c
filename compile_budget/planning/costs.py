"""Roofline constants. They are fixed, not timed, so that every process plans alike."""

from __future__ import annotations

from dataclasses import dataclass

# An op of unknown cost is priced like a matmul with an inner dimension of 4,096.
UNKNOWN_FLOPS_PER_ELEMENT = 8192


@dataclass(frozen=True)
class Rates:
    """Per second, except `launch`. Only their ratios shape a plan."""

    flops: float
    half_precision_flops: float
    bytes: float
    elements: float
    launch: float
    # What an element costs, in simple arithmetic operations.
    transcendental_weight: float
    random_weight: float
    gather_weight: float

    def kernel_seconds(self, flops: float, moved_bytes: float, half_precision: bool) -> float:
        rate = self.half_precision_flops if half_precision else self.flops
        return self.launch + flops / rate + moved_bytes / self.bytes


CPU = Rates(
    flops=80e9,
    half_precision_flops=80e9,
    bytes=20e9,
    elements=20e9,
    launch=2e-6,
    transcendental_weight=24,
    random_weight=240,
    gather_weight=16,
)
ACCELERATOR = Rates(
    flops=50e12,
    half_precision_flops=500e12,
    bytes=2.5e12,
    elements=20e12,
    launch=4e-6,
    transcendental_weight=12,
    random_weight=60,
    gather_weight=4,
)
