"""Define `Device`, the interface through which the backend asks about memory and time."""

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

    block: int  # the number that pairs a release with its allocation
    bytes: int


class Scratch(NamedTuple):
    """The temporary memory that a kernel allocates while it runs."""

    bytes: int
    blocks: int  # the number of allocations, each of which the allocator may enlarge


class Device:
    """One device's speed, allocator and random state.

    The defaults here are what is assumed of an unknown accelerator. `place` is the `torch.device`.
    """

    assumed_rates = costs.ACCELERATOR
    # The most memory that measuring its rates may take. It is several times the largest cache, so
    # that the probes time memory and not the cache.
    probe_bytes = 1 << 30
    has_bfloat16 = True
    # The host's generated code is C++, and running out of its memory ends the process.
    is_host = False
    # Whether its allocator can be watched, and so whether kernels can be tried on it.
    is_measured = False
    has_free_zeros = False  # whether `zeros` takes no memory until it is written
    rng_state_bytes = 0  # what a saved generator state takes of this device's memory

    def __init__(self, place: torch.device) -> None:
        self.place = place

    @property
    def label(self) -> str:
        """The name under which its rates are stored, and which the log shows."""
        return self.place.type

    @property
    def link(self) -> Link | None:
        """The link over which its tensors are offloaded to host memory, or None if it has none."""
        return None

    @property
    def rates(self) -> costs.Rates:
        """Its measured rates, or the assumed ones if it has not been calibrated."""
        return state.rates.get(self.label, self.assumed_rates)  # type: ignore[no-any-return]

    def speedup(self, op: str, dtype: torch.dtype) -> float:
        """Return the FLOP rate of the kernel `op` in `dtype`, as a multiple of `rates.flops`."""
        rates = self.rates
        kinds = {
            "attention": rates.attention_speedup,
            "depthwise": rates.depthwise_speedup,
            "convolution": rates.convolution_speedup,
        }
        return next((y for x, y in kinds.items() if x in op), 1.0) * self._speedup_in(op, dtype)

    def _speedup_in(self, op: str, dtype: torch.dtype) -> float:
        # Matrix units run 8-bit types twice as fast as 16-bit ones.
        if dtype.itemsize == 1 and not self.is_host:
            return 2 * self.rates.float16_speedup
        return self.rates.speedup_in(str(dtype))

    def moment(self) -> Any:
        """Return a marker, like a CUDA event, for the end of the work that is queued so far."""
        return time.perf_counter()

    def has_reached(self, moment: Any) -> bool:
        return True

    def seconds_between(self, start: Any, end: Any) -> float:
        """Wait until the device has reached both moments, and return the time between them."""
        return end - start  # type: ignore[no-any-return]

    def kernel_settings(self) -> tuple[Any, ...]:
        """Return the flags that choose a library's kernels, and so affect their scratch memory."""
        return ()

    def scratch_by_formula(self, op: Any, arguments: Mapping[str, Any]) -> Sequence[int] | None:
        """Return the sizes of a kernel's scratch allocations, or None if they must be measured."""
        return None

    def rounded(self, size: int) -> int:
        """Return the fewest bytes that the allocator hands out for a request of `size` bytes."""
        return size

    def slack(self, size: int, blocks: int = 1) -> int:
        """Return how much more the allocator may hand out, depending on what it has cached.

        `size` is the total of `blocks` requests.
        """
        return 0

    def pool_bytes(self, forward: Sequence[Change], backward: Sequence[Change]) -> int | None:
        """Return the size of the pool that these allocations hold if captured as CUDA graphs.

        Return None if the device cannot capture graphs.
        """
        return None

    def free_bytes(self) -> int:
        """Return how much more this process could allocate right now."""
        return 0

    def total_bytes(self) -> int:
        raise UsageError(f"device_memory needs a CPU or CUDA, not {self.place}. Use peak_memory.")

    def available_bytes(self, allocated: int) -> int:
        """Return how much this process can hold in all, including the `allocated` bytes."""
        return self.total_bytes()

    def reserve_bytes(self) -> int:
        """Return what `available_bytes` keeps back for kernels that are loaded later."""
        return 0

    def unusable_bytes(self, room: int) -> int:
        """Return how much of a step's `room` the allocator may lose to fragmentation."""
        return 0

    def least_unusable_bytes(self, room: int) -> int:
        """Return an optimistic `unusable_bytes`. A step that cannot spare this is not tried."""
        return self.unusable_bytes(room) // 2

    def confined_to(self, limit: int) -> AbstractContextManager[None]:
        """Return a context in which the allocator, cache included, stays within `limit` bytes."""
        return nullcontext()

    def fragmentation(self) -> Fragmentation | None:
        """Return the controls against fragmentation, or None if its allocator needs none."""
        return None

    def empty_cache(self) -> None:
        pass

    def zeros(self, size: int) -> torch.Tensor:
        """Return `size` zero bytes for a kernel to read."""
        return torch.zeros(size, dtype=torch.uint8, device=self.place)

    def bytes_allocated_by(self, kernel: Callable[[], object]) -> Scratch:
        """Run `kernel`, and return an upper bound on what it had allocated at once.

        Where the allocator allows, this leaves the user's peak statistics alone.
        """
        return Scratch(self.peak_bytes(kernel), 0)

    def peak_bytes(self, function: Callable[[], object]) -> int:
        """Run `function`, and return its peak above the starting level. Statistics may be reset."""
        raise UsageError(f"Cannot measure memory on {self.place}. Use a CPU or CUDA.")

    def event_bytes(self) -> Callable[[Any], int] | None:
        """Return a function that gives the bytes of a profiler's memory event on this device.

        Return None if the events cannot show this device alone.
        """
        return None

    def statistics(self) -> Statistics | None:
        """Return the allocator's peak and current bytes, or None if it keeps no count."""
        return None

    def reset_statistics(self) -> None:
        pass

    def steps_to_settle(self) -> int:
        """Return how many more steps compiled code may need before its allocations are steady."""
        return 0

    def synchronize(self) -> None:
        torch.get_device_module(self.place).synchronize()

    def generator_states(self) -> list[torch.Tensor]:
        """Return the state of every default generator that its ops may draw from."""
        own = (
            [] if self.is_host else [torch.get_device_module(self.place).get_rng_state(self.place)]
        )
        return [torch.get_rng_state(), *own]

    def set_generator_states(self, states: Sequence[torch.Tensor]) -> None:
        torch.set_rng_state(states[0])
        for own in states[1:]:
            torch.get_device_module(self.place).set_rng_state(own, self.place)

    def random_state(self) -> torch.Tensor:
        """Return all the generator states as one tensor."""
        return torch.cat(self.generator_states())

    def forked_random_state(self) -> AbstractContextManager[None]:
        if self.is_host:
            return torch.random.fork_rng([])
        return torch.random.fork_rng([self.place], device_type=self.place.type)
