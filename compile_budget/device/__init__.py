"""All that differs between devices, behind one protocol."""

from __future__ import annotations

import functools
from collections.abc import Iterable

import torch

from compile_budget.device.cpu import Cpu
from compile_budget.device.cuda import Cuda
from compile_budget.device.protocol import Device
from compile_budget.device.unmeasured import Unmeasured

HOST = torch.device("cpu")
_KINDS: dict[str, type[Cpu | Cuda]] = {"cpu": Cpu, "cuda": Cuda}


@functools.cache
def device_at(place: torch.device) -> Device:
    return _KINDS.get(place.type, Unmeasured)(place)


def main_device(places: Iterable[torch.device]) -> Device:
    """A graph on an accelerator may also hold a few scalars on the host."""
    return device_at(next((place for place in places if place != HOST), HOST))


def cards() -> list[torch.device]:
    return [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
