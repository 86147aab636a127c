"""Find a device's rates once, keep them on disk, and share them among the ranks."""

from __future__ import annotations

import hashlib
import json
import logging
import math
import os
import platform
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from pathlib import Path

import torch
import torch.distributed as dist
from filelock import FileLock

from compile_budget.compat.distributed import default_store
from compile_budget.compat.private import cache_dir, write_atomic
from compile_budget.config.environment import RATES_VARIABLE
from compile_budget.device.probes import probed_rates, runs_kernels
from compile_budget.device.protocol import Device
from compile_budget.errors import UsageError
from compile_budget.planning.costs import Rates
from compile_budget.state import state

logger = logging.getLogger(__name__)
ASSUMED = "assumed"
# The least memory in which rates are measured. With less, the probes would time only the overhead
# of launching their kernels.
_MIN_CPU_ROOM = 2 << 20
_MIN_GPU_ROOM = 64 << 20  # cuBLAS takes up to 32 MiB beside the probes.


def is_calibrated(device: Device) -> bool:
    """Return whether the device's rates are set and, with several ranks, agreed among them."""
    return device.label in (state.shared_rates if _has_peers() else state.rates)


def calibrate(device: Device, room: int) -> None:
    """Set `device.rates` once per process, measuring with less than `room` bytes if needed."""
    if (label := device.label) not in state.rates:
        # A new thread is under none of the script's modes, such as autocast or a profiler.
        with ThreadPoolExecutor(1) as thread:
            state.rates[label] = thread.submit(_own_rates, device, room).result()
    if not is_calibrated(device):
        state.rates[label] = _of_the_first_rank(device)
        state.shared_rates.add(label)


def _own_rates(device: Device, room: int) -> Rates:
    given = os.environ.get(RATES_VARIABLE, "").strip()
    if given == ASSUMED or not device.is_measured:
        return device.assumed_rates
    if given and Path(given).expanduser().exists():
        return _read(device, Path(given).expanduser())
    size, half = device.probe_bytes, min(room, device.free_bytes()) // 2
    # Only a few sizes are used, so that a room that varies between runs finds the same file.
    while size > half:
        size //= 4
    if size < (_MIN_CPU_ROOM if device.is_host else _MIN_GPU_ROOM) or not runs_kernels(device):
        logger.info("The rates of %s cannot be measured, so assumed ones are used.", device.label)
        return device.assumed_rates
    path = Path(given).expanduser() if given else _cache_path(device, size)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{path}.lock"):
            if not (path.exists() and (given or _is_readable(device, path))):
                write_atomic(str(path), _text_of(probed_rates(device, size)))
    except OSError as error:
        raise UsageError(
            f"Cannot write the device's rates to {path}: {error}. Set {RATES_VARIABLE} to a file "
            f"that can be written, or to {ASSUMED}."
        ) from error
    return _read(device, path)


def _cache_path(device: Device, size: int) -> Path:
    processor = platform.machine(), torch.backends.cpu.get_cpu_capability()
    key = repr((device.label, device.is_host and processor, device.kernel_settings(), size))
    digest = hashlib.sha256(key.encode()).hexdigest()[:12]
    name = f"rates-{device.place.type}-{torch.__version__}-{digest}.json"
    return Path(cache_dir(), "compile_budget", name)


def _is_readable(device: Device, path: Path) -> bool:
    try:
        _read(device, path)
    except UsageError as error:
        logger.info("Measuring anew. %s", error)
        return False
    return True


def _text_of(rates: Rates) -> str:
    finite = {name: float(f"{x:.3g}") for name, x in asdict(rates).items() if math.isfinite(x)}
    return json.dumps(finite, indent=1) + "\n"


def _read(device: Device, path: Path) -> Rates:
    try:
        return _parsed(device, path.read_bytes())
    except (OSError, TypeError, ValueError) as error:
        raise UsageError(
            f"{path} does not hold a device's rates: {error}. Delete it to have them measured "
            f"again, or unset {RATES_VARIABLE}."
        ) from error


def _parsed(device: Device, text: bytes) -> Rates:
    rates = replace(device.assumed_rates, **json.loads(text))
    if wrong := [name for name, x in asdict(rates).items() if not x > 0]:
        raise ValueError(f"{wrong[0]} must be above 0")
    return rates


def _has_peers() -> bool:
    is_on = dist.is_available() and dist.is_initialized()
    return is_on and dist.get_world_size() > 1 and dist.get_backend() != "fake"


def _of_the_first_rank(device: Device) -> Rates:
    """Return the rates of whichever rank offered its own first, so that all ranks plan alike.

    Ranks with different plans could call their collectives in different orders. This uses the
    group's store because, unlike a collective, it waits for no rank, and some may never compile.
    """
    store, key = default_store(), f"compile_budget/{device.place.type}"
    return _parsed(device, store.compare_set(key, "", _text_of(device.rates)))  # type: ignore[arg-type]
