"""Implement `Device` for an NVIDIA GPU under torch's caching allocator."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from operator import methodcaller
from typing import Any

import torch
import torch.distributed as dist

from compile_budget.compat.patches import CUDA_GRAPH_REPLAY
from compile_budget.device import pool
from compile_budget.device.fragmentation import Fragmentation, is_native
from compile_budget.device.host import CudaLink, Link
from compile_budget.device.layout import Layout
from compile_budget.device.meter import Statistics, gpus
from compile_budget.device.protocol import Change, Device, Scratch
from compile_budget.planning import costs
from compile_budget.planning.margins import gpu_fragmentation_bytes

# For each matmul op, the names of its two factors, which may have to be copied for cuBLAS. Its own
# workspace is allocated once and stays, so it is not scratch.
_MATMUL_FACTORS = {
    "mm": ("self", "mat2"),
    "bmm": ("self", "mat2"),
    "addmm": ("mat1", "mat2"),
    "baddbmm": ("batch1", "batch2"),
    "_int_mm": ("self", "mat2"),
    "_scaled_mm": ("self", "mat2"),
    "_scaled_mm_v2": ("self", "mat2"),
}
# Collectives count as having no scratch, because NCCL's buffers bypass the allocator.
_COLLECTIVES = ("_c10d_functional", "_dtensor")
_DEFAULT_POOL = (0, 0)
# Inductor runs a graph once, then records it, and replays it from the third call on.
_CALLS_BEFORE_REPLAY = 2
# This is kept back for kernels that are loaded later and for the libraries' own buffers, which
# bypass the allocator. Too little fails outside our control, and too much is lost to training.
_LIBRARY_RESERVE_BYTES = 512 << 20
# This is kept back too if there are several ranks. NCCL allocates a group's buffers at its first
# collective, which may come after we have read the free memory.
_NCCL_RESERVE_BYTES = 1 << 30
# Torch maps and unmaps large expandable segments in pages of this size.
_EXPANDABLE_PAGE_BYTES = 20 << 20


class CudaFormulas(Device):
    """The rules for an NVIDIA GPU's memory that can be applied without having one."""

    def scratch_by_formula(self, op: Any, arguments: Mapping[str, Any]) -> Sequence[int] | None:
        if op.namespace in _COLLECTIVES:
            return ()
        if op.namespace != "aten":
            return None
        if names := _MATMUL_FACTORS.get(op._opname.removesuffix("_")):
            factors: list[Layout] = [arguments[name] for name in names]
            return [x.elements * x.dtype.itemsize for x in factors if not _suits_blas(x)]
        # These kernels convert each element as they load it.
        return () if torch.Tag.pointwise in op.tags else None

    def rounded(self, size: int) -> int:
        return pool.rounded(size)

    def slack(self, size: int, blocks: int = 1) -> int:
        large = min(blocks, size // (pool.LARGEST_SMALL + 1))
        return large * pool.LARGEST_UNSPLIT + max(blocks - 1, 0) * pool.rounded(1)

    def unusable_bytes(self, room: int) -> int:
        return gpu_fragmentation_bytes(room)


class Cuda(CudaFormulas):
    """A real CUDA device, whose allocator and driver can be queried."""

    is_measured = True

    @functools.cached_property
    def label(self) -> str:
        return f"cuda: {torch.cuda.get_device_name(self.place)}"

    @functools.cached_property
    def link(self) -> Link:
        return CudaLink(self.place)

    @property
    def has_bfloat16(self) -> bool:  # type: ignore[override]
        return torch.cuda.get_device_capability(self.place) >= (8, 0)

    def moment(self) -> Any:
        with torch.cuda.device(self.place):
            if torch.cuda.is_current_stream_capturing():
                return None
            return torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True))

    def has_reached(self, moment: Any) -> bool:
        return bool(moment.query())

    def seconds_between(self, start: Any, end: Any) -> float:
        start.synchronize()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1000

    def _speedup_in(self, op: str, dtype: torch.dtype) -> float:
        backends: Any = torch.backends
        library = backends.cudnn.conv if "conv" in op else backends.cuda.matmul
        if dtype is torch.float32 and "attention" not in op and library.fp32_precision == "tf32":
            return costs.TF32_SPEEDUP
        return super()._speedup_in(op, dtype)

    def kernel_settings(self) -> tuple[Any, ...]:
        cudnn: Any = torch.backends.cudnn
        matmul: Any = torch.backends.cuda.matmul
        return (
            (self.label, cudnn.enabled, cudnn.benchmark, cudnn.benchmark_limit),
            (cudnn.deterministic, cudnn.conv.fp32_precision, matmul.fp32_precision),
            (
                torch.are_deterministic_algorithms_enabled(),
                torch.backends.cuda.preferred_blas_library(),
            ),
        )

    def pool_bytes(self, forward: Sequence[Change], backward: Sequence[Change]) -> int | None:
        major, _ = torch.cuda.get_device_capability(self.place)
        # This is torch's default cuBLAS workspace, rounded up. It is larger from Hopper on.
        return pool.reserved_by(forward, backward, blas_workspace=(32 if major >= 9 else 9) << 20)

    def free_bytes(self) -> int:
        free, total = torch.cuda.mem_get_info(self.place)
        share = int(total * self._fraction())
        reserved = torch.cuda.memory_reserved(self.place)
        # Cached memory that shares a segment with a live block, or is a CUDA graph's, is not free.
        idle = sum(
            _idle_bytes(x) for x in self._segments() if x["segment_pool_id"] == _DEFAULT_POOL
        )
        idle += 0 if is_native() else reserved - torch.cuda.memory_allocated(self.place)
        return max(min(free, share - reserved) + idle, 0)

    def _fraction(self) -> float:
        """Return the process's memory fraction. Unset, cudaMallocAsync reports far more than 1."""
        return min(torch.cuda.get_per_process_memory_fraction(self.place), 1.0)

    def total_bytes(self) -> int:
        return torch.cuda.mem_get_info(self.place)[1]

    def available_bytes(self, allocated: int) -> int:
        free, total = torch.cuda.mem_get_info(self.place)
        share = int(total * self._fraction())
        # Both reserves are capped at a share of the total, so that a small GPU stays usable.
        kept_back = self.reserve_bytes() + min(_NCCL_RESERVE_BYTES, total // 20) * _has_peers()
        return min(torch.cuda.memory_reserved(self.place) + free - kept_back, share)

    def reserve_bytes(self) -> int:
        return min(_LIBRARY_RESERVE_BYTES, self.total_bytes() // 50)

    @contextmanager
    def confined_to(self, limit: int) -> Iterator[None]:
        before = self._fraction()
        share = min(limit / self.total_bytes(), before)
        torch.cuda.set_per_process_memory_fraction(share, self.place)
        self.empty_cache()
        try:
            yield
        finally:
            torch.cuda.set_per_process_memory_fraction(before, self.place)

    def fragmentation(self) -> Fragmentation:
        return Fragmentation(self.place)

    def empty_cache(self) -> None:
        torch.cuda.empty_cache()

    def bytes_allocated_by(self, kernel: Callable[[], object]) -> Scratch:
        """Return the sum of the kernel's requests. Unlike its peak, that ignores what is cached."""
        kernel()  # The first call also pays for autotuning and for cuBLAS's lasting workspace.
        if not is_native():  # cudaMallocAsync does not count requests.
            return Scratch(self.peak_bytes(kernel), 0)
        before = torch.cuda.memory_stats(self.place)
        kernel()
        after = torch.cuda.memory_stats(self.place)
        keys = ("requested_bytes.all.allocated", "allocation.all.allocated")
        return Scratch(*(after[key] - before[key] for key in keys))

    def peak_bytes(self, function: Callable[[], object]) -> int:
        """Return the peak of `function`, plus the pools of the CUDA graphs that it replays.

        A replay allocates nothing, but the graph holds its whole pool.
        """
        pools, replay = set(), CUDA_GRAPH_REPLAY.current()

        def recording_replay(graph: torch.cuda.CUDAGraph) -> None:
            pools.add(graph.pool())
            replay(graph)

        torch.cuda.reset_peak_memory_stats(self.place)
        start = torch.cuda.memory_allocated(self.place)
        with CUDA_GRAPH_REPLAY.replaced_by(recording_replay):
            function()
        held = sum(s["total_size"] for s in self._segments() if s["segment_pool_id"] in pools)
        return int(torch.cuda.max_memory_allocated(self.place) - start + held)

    def event_bytes(self) -> Callable[[Any], int] | None:
        in_use = sum(torch.cuda.memory_reserved(gpu) > 0 for gpu in gpus())
        return methodcaller("cuda_memory_usage") if in_use <= 1 and is_native() else None

    def statistics(self) -> Statistics | None:
        found = torch.cuda.memory_stats_as_nested_dict(self.place)["allocated_bytes"]["all"]
        return Statistics(found["peak"], found["current"])

    def reset_statistics(self) -> None:
        torch.cuda.reset_peak_memory_stats(self.place)

    def steps_to_settle(self) -> int:
        has_graphs = any(s["segment_pool_id"] != _DEFAULT_POOL for s in self._segments())
        return _CALLS_BEFORE_REPLAY if has_graphs else 0

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.place)

    def _segments(self) -> list[dict[str, Any]]:
        index = torch.cuda.current_device() if self.place.index is None else self.place.index
        segments = torch.cuda.memory_snapshot() if is_native() else ()
        return [segment for segment in segments if segment["device"] == index]


def _has_peers() -> bool:
    is_on = dist.is_available() and dist.is_initialized()
    return is_on and dist.get_world_size() > 1 and "nccl" in dist.get_backend_config()


def _idle_bytes(segment: Mapping[str, Any]) -> int:
    """Return the bytes of a cached segment that could go back to the driver.

    That is all of an unused segment, or the whole pages of an expandable one's free blocks.
    """
    if not segment["active_size"]:
        return int(segment["total_size"])
    free = (x["size"] for x in segment["blocks"] if x["state"] == "inactive")
    pages = (max(size // _EXPANDABLE_PAGE_BYTES - 1, 0) for size in free)
    return _EXPANDABLE_PAGE_BYTES * sum(pages) if segment["is_expandable"] else 0


def _suits_blas(matrices: Layout) -> bool:
    """Return whether the rows or the columns are contiguous. If not, cuBLAS needs a copy."""
    (rows, columns), (down, across) = matrices.shape[-2:], matrices.strides[-2:]
    by_rows = (across == 1 or columns == 1) and (down >= columns or rows == 1)
    by_columns = (down == 1 or rows == 1) and (across >= rows or columns == 1)
    return by_rows or by_columns
