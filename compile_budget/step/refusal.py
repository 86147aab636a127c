"""Build the out-of-memory error for a batch that cannot fit under the limit."""

from __future__ import annotations

import torch

from compile_budget.device.protocol import Device
from compile_budget.errors import BudgetError
from compile_budget.units import format_bytes

# Trainer, accelerate and Lightning try a smaller batch only after an error with such words. The key
# is whether the device is a CPU.
_OUT_OF_MEMORY_PHRASES = {
    True: "DefaultCPUAllocator: can't allocate memory",
    False: "CUDA out of memory",
}


class OutOfMemoryBudgetError(BudgetError, torch.OutOfMemoryError):
    """A batch does not fit. Batch size finders catch it as they catch the allocator's error."""


def refusal(name: str, message: str, device: Device) -> OutOfMemoryBudgetError:
    """Return the error for the model `name`, worded so that batch size finders recognise it."""
    known = _OUT_OF_MEMORY_PHRASES[device.is_host]
    return OutOfMemoryBudgetError(
        f"{name}: {message}\nTo a batch size finder, this means: {known}."
    )


def is_allocator_oom(error: BaseException | None) -> bool:
    """Return whether the error is the allocator's own out-of-memory error, and not ours."""
    return isinstance(error, torch.OutOfMemoryError) and not isinstance(error, BudgetError)


def out_of_memory_error(
    name: str, where: str, limit: int, device: Device
) -> OutOfMemoryBudgetError:
    """Return our error for an allocation that failed. `where` is a phrase: "in the backward"."""
    message = (
        f"device_memory {format_bytes(limit)} ran out {where}. Use a smaller batch, a shorter "
        "length or a higher limit. The allocator's own figures are in the error above."
    )
    return refusal(name, message, device)
