"""Implement `Device` for the host's processor and memory."""

from __future__ import annotations

import mmap
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from operator import methodcaller
from typing import Any

import torch

from compile_budget.compat.private import get_nnpack_enabled
from compile_budget.config import host
from compile_budget.device.layout import Layout
from compile_budget.device.meter import is_profiled, memory_events
from compile_budget.device.protocol import Device, Scratch
from compile_budget.planning import costs

# Tensors may take this share of free memory. The rest is left for compiling, Python and heap
# fragmentation, because running out of host memory kills the process.
_SHARE_FOR_TENSORS = 0.75
_COLLECTIVES_IN_PLACE = ("all_reduce", "broadcast", "wait_tensor")


class Cpu(Device):
    """The host. Its allocations are measured with the profiler, as its allocator keeps no count."""

    assumed_rates = costs.CPU
    probe_bytes = 64 << 20
    is_host = True
    is_measured = True
    has_free_zeros = True
    rng_state_bytes = torch.get_rng_state().numel()

    def kernel_settings(self) -> tuple[Any, ...]:
        mkldnn: Any = torch.backends.mkldnn
        return (
            (mkldnn.enabled, mkldnn.deterministic, get_nnpack_enabled()),
            (mkldnn.matmul.fp32_precision, mkldnn.conv.fp32_precision),
            (torch.are_deterministic_algorithms_enabled(), torch.get_num_threads()),
        )

    def scratch_by_formula(self, op: Any, arguments: Mapping[str, Any]) -> Sequence[int] | None:
        if op.namespace != "_c10d_functional":
            return None
        if op._opname.startswith(_COLLECTIVES_IN_PLACE):
            return ()
        # Gloo gathers and scatters through a flat copy of all the ranks' parts.
        ranks = arguments["group_size"] if "gather" in op._opname else 1
        given = arguments.get("input")
        return (given.bytes * ranks,) if isinstance(given, Layout) else None

    def free_bytes(self) -> int:
        return host.free_bytes()

    def total_bytes(self) -> int:
        return host.total_bytes()

    def available_bytes(self, allocated: int) -> int:
        """Return `allocated` plus this rank's part of the machine's free memory."""
        return allocated + int(self.free_bytes() * _SHARE_FOR_TENSORS / host.local_ranks())

    def zeros(self, size: int) -> torch.Tensor:
        """Return a private mapping, whose pages all share one zero page until they are written."""
        return torch.frombuffer(
            mmap.mmap(-1, size or 1, access=mmap.ACCESS_COPY), dtype=torch.uint8
        )

    def bytes_allocated_by(self, kernel: Callable[[], object]) -> Scratch:
        if not is_profiled():
            return Scratch(self.peak_bytes(kernel), 0)
        # A thread can run only one profiler, so measure in another thread.
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(self.bytes_allocated_by, kernel).result()

    def event_bytes(self) -> Callable[[Any], int] | None:
        return methodcaller("cpu_memory_usage")

    def peak_bytes(self, function: Callable[[], object]) -> int:
        with memory_events() as events:
            function()
        return max(accumulate((event.cpu_memory_usage() for event in events), initial=0))
