"""Hide all that differs between a CPU and a GPU behind the `Device` interface."""

from __future__ import annotations

import functools
from collections.abc import Iterable

import torch

from compile_budget.device.cpu import Cpu
from compile_budget.device.cuda import Cuda
from compile_budget.device.meter import HOST
from compile_budget.device.protocol import Device
from compile_budget.device.simulated import SimulatedGpu

_KINDS: dict[str, type[Device]] = {"cpu": Cpu, "cuda": Cuda, "meta": SimulatedGpu}


@functools.cache
def device_at(place: torch.device) -> Device:
    """Return the one `Device` for a `torch.device`. The meta device stands for a simulated GPU."""
    return _KINDS.get(place.type, Device)(place)


def main_device(places: Iterable[torch.device]) -> Device:
    """Return the first accelerator among `places`, or else the CPU.

    A graph on an accelerator may also hold a few scalars on the host.
    """
    return device_at(next((place for place in places if place != HOST), HOST))
