"""Keep CUDA's caching allocator from cutting up its large blocks.

A saved tensor that is cut from a larger block pins all of it, and near the limit a fifth of the
room is lost that way. A block that stays whole can always go back to the driver.
"""

from __future__ import annotations

import torch

from compile_budget.units import MIB

_LEAST_MIB = 21  # Smaller blocks share segments of 20 MiB.


class Splitting:
    def __init__(self) -> None:
        self._is_ours = torch.cuda.get_allocator_backend() == "native"
        if self._is_ours:
            settings = torch.cuda.memory._snapshot()["allocator_settings"]
            self._users_own = settings["PYTORCH_CUDA_ALLOC_CONF"]
            self._is_ours = settings["max_split_size"] < 0 and not settings["expandable_segments"]
        self._whole_from: int | None = None
        self._calls = 0

    def stop(self) -> None:
        if not self._is_ours or self._whole_from == _LEAST_MIB:
            return
        # A large segment may stay cut for good, so each further look waits twice as long.
        self._calls = 1 if self._whole_from is None else self._calls + 1
        if self._calls.bit_count() > 1:
            return
        torch.cuda.empty_cache()
        # The allocator takes any free block of that size for a segment, so none may be a part.
        cut = (x["total_size"] for x in torch.cuda.memory_snapshot() if len(x["blocks"]) > 1)
        self._set(max(max(cut, default=0) // MIB + 1, _LEAST_MIB))

    def allow(self) -> None:
        if self._whole_from is not None:
            self._set(None)

    def _set(self, size: int | None) -> None:
        ours = f"max_split_size_mb:{size}" if size else ""
        torch._C._accelerator_setAllocatorSettings(",".join(filter(None, (self._users_own, ours))))
        self._whole_from = size
