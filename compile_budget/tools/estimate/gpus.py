"""List common GPUs with the figures that NVIDIA publishes. This module needs no torch."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import NamedTuple

from compile_budget.errors import UsageError
from compile_budget.planning.costs import ACCELERATOR, Rates
from compile_budget.units import MIB

# The shares of its published FLOPs and bandwidth that a GPU reaches in training, and attention's
# rate over a matmul's. All three are guesses.
_FLOPS_UTILIZATION, _BANDWIDTH_UTILIZATION, _ATTENTION_OVER_MATMUL = 0.65, 0.8, 0.7
# The driver and the CUDA context take about 600 MiB, and `"auto"` keeps back 512.
_RESERVED_BYTES = 1112 * MIB
# By PCIe generation: about four fifths of the nominal rate of 16 lanes, to allow for overhead.
_PCIE_GB_PER_SECOND = {3: 12, 4: 25, 5: 50}


class GpuSpec(NamedTuple):
    """The memory and the peak rates of one model of GPU."""

    name: str
    mib: int  # as `nvidia-smi` shows it
    float32_tflops: float
    half_tflops: float  # on tensor cores, dense, with sums in float32
    gb_per_second: float  # memory bandwidth
    pcie: int  # the generation
    source: str  # where the figures were published
    has_bfloat16: bool = True

    @property
    def limit(self) -> int:
        """Roughly the bytes that `device_memory="auto"` comes to on an otherwise idle GPU."""
        return self.mib * MIB - _RESERVED_BYTES

    @property
    def rates(self) -> Rates:
        """The rates that the cost model assumes for this GPU."""
        speedup, moved = self.half_tflops / self.float32_tflops, self.gb_per_second * 1e9
        return replace(
            ACCELERATOR,
            flops=_FLOPS_UTILIZATION * self.float32_tflops * 1e12,
            bytes=_BANDWIDTH_UTILIZATION * moved,
            booleans=_BANDWIDTH_UTILIZATION * moved,
            elements=self.float32_tflops * 1e12 / 2,
            link=_PCIE_GB_PER_SECOND[self.pcie] * 1e9,
            bfloat16_speedup=speedup,
            float16_speedup=speedup,
            attention_speedup=_ATTENTION_OVER_MATMUL,
        )


GPUS = (
    GpuSpec("T4", 15360, 8.1, 65, 300, 3, "NVIDIA T4 datasheet", has_bfloat16=False),
    GpuSpec("L4", 23034, 30.3, 121, 300, 4, "NVIDIA L4 datasheet"),
    GpuSpec("A10", 23028, 31.2, 125, 600, 4, "NVIDIA A10 datasheet"),
    GpuSpec("RTX-3090", 24576, 35.6, 71, 936, 4, "NVIDIA Ampere GA102 whitepaper"),
    GpuSpec("RTX-4090", 24564, 82.6, 165.2, 1008, 4, "NVIDIA Ada GPU architecture whitepaper"),
    GpuSpec(
        "RTX-5090", 32607, 104.8, 209.5, 1792, 5, "NVIDIA RTX Blackwell architecture whitepaper"
    ),
    GpuSpec("A100-40GB", 40960, 19.5, 312, 1555, 4, "NVIDIA A100 datasheet"),
    GpuSpec("L40S", 46068, 91.6, 362, 864, 4, "NVIDIA L40S datasheet"),
    GpuSpec("A100-80GB", 81920, 19.5, 312, 2039, 4, "NVIDIA A100 datasheet, SXM"),
    GpuSpec("H100", 81559, 67, 989, 3350, 5, "NVIDIA H100 datasheet, SXM"),
    GpuSpec("H200", 143771, 67, 989, 4800, 5, "NVIDIA H200 datasheet, SXM"),
)
# This GPU's rates are used when the user gives only a size.
DEFAULT_GPU = next(gpu for gpu in GPUS if gpu.name == "A100-80GB")


def gpu_named(name: str) -> GpuSpec:
    """Return the GPU called `name`, ignoring case, punctuation and words such as "NVIDIA"."""

    def normalized(text: str) -> str:
        return re.sub(r"nvidia|geforce|tesla|rtx|gb|[\W_]", "", text.lower())

    found = next((gpu for gpu in GPUS if normalized(gpu.name) == normalized(name)), None)
    if found is None:
        raise UsageError(
            f"Unknown --card {name!r}. Choose from: {', '.join(gpu.name for gpu in GPUS)}. "
            "For any other, give its size, as in --device-memory 24GiB."
        )
    return found
