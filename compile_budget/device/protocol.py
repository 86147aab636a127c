"""What the backend needs to know of a device, and what is assumed of an unknown accelerator."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch

from compile_budget.device.fragmentation import Fragmentation
from compile_budget.device.host import Link
from compile_budget.device.meter import Statistics
from compile_budget.errors import UsageError
from compile_budget.planning import costs
from compile_budget.state import state


class Change(NamedTuple):
    """One allocation, or with a negative size its release."""

    block: int
    bytes: int


class Scratch(NamedTuple):
    bytes: int
    blocks: int  # how many requests they are made in, where the allocator may enlarge each


class Device:
    assumed_rates = costs.ACCELERATOR
    # The most memory that timing its rates takes. It is several times its largest cache.
    probe_bytes = 1 << 30
    has_bfloat16 = True
    # The host's generated code is C++, and running out of its memory ends the process.
    is_host = False
    # Whether its allocator can be watched, and so whether kernels can be tried on it.
    is_measured = False
    has_free_zeros = False  # which take no memory until they are written
    rng_state_bytes = 0  # of this device's memory, for a saved generator state

    def __init__(self, place: torch.device) -> None:
        self.place = place

    @property
    def label(self) -> str:
        return self.place.type

    @property
    def link(self) -> Link | None:
        """To host memory in which its values can wait."""
        return None

    @property
    def rates(self) -> costs.Rates:
        return state.rates.get(self.label, self.assumed_rates)  # type: ignore[no-any-return]

    def speedup(self, op: str, dtype: torch.dtype) -> float:
        """Of a library kernel's arithmetic in this dtype, over `rates.flops`."""
        rates = self.rates
        kinds = {
            "attention": rates.attention_speedup,
            "depthwise": rates.depthwise_speedup,
            "convolution": rates.convolution_speedup,
        }
        return next((y for x, y in kinds.items() if x in op), 1.0) * self._speedup_in(op, dtype)

    def _speedup_in(self, op: str, dtype: torch.dtype) -> float:
        if dtype.itemsize == 1 and not self.is_host:  # Matrix units take twice as many of these.
            return 2 * self.rates.float16_speedup
        return self.rates.speedup_in(str(dtype))

    def moment(self) -> Any:
        """Return a mark of when the work that has been started so far will have ended."""
        return time.perf_counter()

    def has_reached(self, moment: Any) -> bool:
        return True

    def seconds_between(self, start: Any, end: Any) -> float:
        """It waits until the device has reached both moments."""
        return end - start  # type: ignore[no-any-return]

    def kernel_settings(self) -> tuple[Any, ...]:
        """The flags that choose among a library's kernels, and so set their scratch memory."""
        return ()

    def scratch_by_formula(self, op: Any, arguments: Mapping[str, Any]) -> Sequence[int] | None:
        """The blocks that a kernel takes while it runs, or None if it must be tried."""
        return None

    def rounded(self, size: int) -> int:
        """The least that the allocator hands out for a request."""
        return size

    def slack(self, size: int, blocks: int = 1) -> int:
        """How much more it may hand out for requests of this total, by what it has cached."""
        return 0

    def pool_bytes(self, forward: Sequence[Change], backward: Sequence[Change]) -> int | None:
        """What a step holds for good if it is captured for replay, or None if none can be."""
        return None

    def free_bytes(self) -> int:
        return 0

    def total_bytes(self) -> int:
        raise UsageError(f"device_memory needs a CPU or CUDA, not {self.place}. Use peak_memory.")

    def available_bytes(self, allocated: int) -> int:
        """What this process can hold in all, of which it has allocated so much."""
        return self.total_bytes()

    def reserve_bytes(self) -> int:
        """What `available_bytes` keeps back for kernels that are loaded later."""
        return 0

    def unusable_bytes(self, room: int) -> int:
        """How much of the room for a step the allocator may lose between its blocks."""
        return 0

    def least_unusable_bytes(self, room: int) -> int:
        """A step that cannot spare even this is not tried."""
        return self.unusable_bytes(room) // 2

    def confined_to(self, limit: int) -> AbstractContextManager[None]:
        """Inside, the allocator keeps its cache within the limit too."""
        return nullcontext()

    def fragmentation(self) -> Fragmentation | None:
        """If its allocator cuts cached blocks up, what can stop that."""
        return None

    def empty_cache(self) -> None:
        pass

    def zeros(self, size: int) -> torch.Tensor:
        """Bytes for a kernel to read."""
        return torch.zeros(size, dtype=torch.uint8, device=self.place)

    def taken_by(self, kernel: Callable[[], object]) -> Scratch:
        """At least what a call has allocated at once. It leaves the user's statistics alone."""
        return Scratch(self.peak_bytes(kernel), 0)

    def peak_bytes(self, function: Callable[[], object]) -> int:
        """The most allocated at once, above the level at the start. It may reset statistics."""
        raise UsageError(f"Cannot measure memory on {self.place}. Use a CPU or CUDA.")

    def event_bytes(self) -> Callable[[Any], int] | None:
        """Reads one of the profiler's events. None if they cannot show this device alone."""
        return None

    def statistics(self) -> Statistics | None:
        """The most that was ever allocated, and what is now, if the allocator keeps count."""
        return None

    def reset_statistics(self) -> None:
        pass

    def steps_to_settle(self) -> int:
        """How many more steps compiled code may need before it allocates as it always will."""
        return 0

    def synchronize(self) -> None:
        torch.get_device_module(self.place).synchronize()

    def generator_states(self) -> list[torch.Tensor]:
        """Of every generator that its ops may draw from."""
        own = (
            [] if self.is_host else [torch.get_device_module(self.place).get_rng_state(self.place)]
        )
        return [torch.get_rng_state(), *own]

    def set_generator_states(self, states: Sequence[torch.Tensor]) -> None:
        torch.set_rng_state(states[0])
        for own in states[1:]:
            torch.get_device_module(self.place).set_rng_state(own, self.place)

    def random_state(self) -> torch.Tensor:
        return torch.cat(self.generator_states())

    def forked_random_state(self) -> AbstractContextManager[None]:
        if self.is_host:
            return torch.random.fork_rng([])
        return torch.random.fork_rng([self.place], device_type=self.place.type)
