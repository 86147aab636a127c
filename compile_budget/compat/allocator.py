"""Read and change the settings of CUDA's caching allocator while the process runs."""

from __future__ import annotations

import torch


def allocator_settings() -> str:
    """Return the settings in force, in the form of `PYTORCH_ALLOC_CONF`."""
    return str(torch.cuda.memory._snapshot()["allocator_settings"]["PYTORCH_CUDA_ALLOC_CONF"])


def set_allocator_settings(settings: str) -> None:
    """Apply settings that are given in the form of `PYTORCH_ALLOC_CONF`."""
    torch._C._accelerator_setAllocatorSettings(settings)
