"""The error that ends a batch for which there is no room."""

from __future__ import annotations

import torch

from compile_budget.device.protocol import Device
from compile_budget.errors import BudgetError
from compile_budget.units import format_bytes

# Trainer, accelerate and Lightning try a smaller batch only after an error with such words.
_KNOWN_WORDS = {True: "DefaultCPUAllocator: can't allocate memory", False: "CUDA out of memory"}


class OutOfMemoryBudgetError(BudgetError, torch.OutOfMemoryError):
    """A batch does not fit. Batch size finders catch it as they catch the allocator's error."""


def refusal(name: str, message: str, device: Device) -> OutOfMemoryBudgetError:
    known = _KNOWN_WORDS[device.is_host]
    return OutOfMemoryBudgetError(
        f"{name}: {message}\nTo a batch size finder, this means: {known}."
    )


def is_torchs(error: BaseException | None) -> bool:
    """Return whether it is the allocator's own out-of-memory error."""
    return isinstance(error, torch.OutOfMemoryError) and not isinstance(error, BudgetError)


def ran_out(name: str, where: str, limit: int, device: Device) -> OutOfMemoryBudgetError:
    message = (
        f"device_memory {format_bytes(limit)} ran out {where}. Use a smaller batch, a shorter "
        "length or a higher limit. The allocator's own figures are in the error above."
    )
    return refusal(name, message, device)
