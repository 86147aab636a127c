"""An accelerator that we know nothing more of. Its plans rest on sizes alone."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch

from compile_budget.device.protocol import Change, Scratch
from compile_budget.errors import UsageError
from compile_budget.planning import costs


class Unmeasured:
    rates = costs.ACCELERATOR
    is_host = False
    is_measured = False
    has_free_zeros = False
    rng_state_bytes = 0

    def __init__(self, place: torch.device) -> None:
        self.place = place

    @property
    def label(self) -> str:
        return self.place.type

    def speedup(self, op: str, dtype: torch.dtype) -> float:
        return costs.SPEEDUP_BY_ITEMSIZE.get(dtype.itemsize, 1.0)

    def kernel_settings(self) -> tuple[Any, ...]:
        return ()

    def scratch_by_formula(self, op: Any, arguments: Mapping[str, Any]) -> Sequence[int] | None:
        return None

    def rounded(self, size: int) -> int:
        return size

    def slack(self, size: int, blocks: int = 1) -> int:
        return 0

    def pool_bytes(self, forward: Sequence[Change], backward: Sequence[Change]) -> int | None:
        return None

    def free_bytes(self) -> int:
        return 0

    def zeros(self, size: int) -> torch.Tensor:
        return torch.zeros(size, dtype=torch.uint8, device=self.place)

    def taken_by(self, kernel: Callable[[], object]) -> Scratch:
        return Scratch(self.peak_bytes(kernel), 0)

    def peak_bytes(self, function: Callable[[], object]) -> int:
        raise UsageError(f"Cannot measure memory on {self.place}. Use a CPU or CUDA.")

    def steps_to_settle(self) -> int:
        return 0

    def synchronize(self) -> None:
        torch.get_device_module(self.place).synchronize()

    def random_state(self) -> torch.Tensor:
        own = torch.get_device_module(self.place).get_rng_state(self.place)
        return torch.cat([torch.get_rng_state(), own])

    def forked_random_state(self) -> AbstractContextManager[None]:
        return torch.random.fork_rng([self.place], device_type=self.place.type)
