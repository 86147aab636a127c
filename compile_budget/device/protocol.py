"""What the backend needs to know of a device."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import torch

from compile_budget.planning.costs import Rates


class Change(NamedTuple):
    """One allocation, or with a negative size its release."""

    block: int
    bytes: int


class Scratch(NamedTuple):
    bytes: int
    blocks: int  # how many requests they are made in, where the allocator may enlarge each


class Device(Protocol):
    place: torch.device
    rates: Rates
    # The host's generated code is C++, and running out of its memory ends the process.
    is_host: bool
    # Whether its allocator can be watched, and so whether kernels can be tried on it.
    is_measured: bool
    has_free_zeros: bool  # which take no memory until they are written
    rng_state_bytes: int  # of this device's memory, for a saved generator state

    @property
    def label(self) -> str: ...

    def speedup(self, op: str, dtype: torch.dtype) -> float:
        """Of a library kernel's arithmetic in this dtype, over `rates.flops`."""

    def kernel_settings(self) -> tuple[Any, ...]:
        """The flags that choose among a library's kernels, and so set their scratch memory."""

    def scratch_by_formula(self, op: Any, arguments: Mapping[str, Any]) -> Sequence[int] | None:
        """The blocks that a kernel takes while it runs, or None if it must be tried."""

    def rounded(self, size: int) -> int:
        """The least that the allocator hands out for a request."""

    def slack(self, size: int, blocks: int = 1) -> int:
        """How much more it may hand out for requests of this total, by what it has cached."""

    def pool_bytes(self, forward: Sequence[Change], backward: Sequence[Change]) -> int | None:
        """What a step holds for good if it is captured for replay, or None if none can be."""

    def free_bytes(self) -> int: ...

    def zeros(self, size: int) -> torch.Tensor:
        """Bytes for a kernel to read."""

    def taken_by(self, kernel: Callable[[], object]) -> Scratch:
        """At least what a call has allocated at once. It leaves the user's statistics alone."""

    def peak_bytes(self, function: Callable[[], object]) -> int:
        """The most allocated at once, above the level at the start. It may reset statistics."""

    def steps_to_settle(self) -> int:
        """How many more steps compiled code may need before it allocates as it always will."""

    def synchronize(self) -> None: ...

    def random_state(self) -> torch.Tensor:
        """Of every generator that its ops may draw from."""

    def forked_random_state(self) -> AbstractContextManager[None]: ...
