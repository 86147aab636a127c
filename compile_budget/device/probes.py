"""Time a few kernels on a device, to find the rates by which plans are priced."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from compile_budget.device.protocol import Device
from compile_budget.planning.costs import Rates

# A probe yields ever larger kernels, each with the FLOPs or bytes of one call.
Kernels = Iterator[tuple[Callable[[], object], float]]
# No probe starts after this, so that all have ended within three seconds.
_LAST_START_SECONDS = 1.8
# A kernel that takes this long is large enough. Without this bound, a dtype that the device only
# emulates would take seconds.
_MIN_KERNEL_SECONDS = 0.004
# A kernel is timed at least the fewest times, so that one disturbed run does not count. A long
# enough one is repeated until these seconds or the most repeats are spent. More would lower the
# noise, but leave less time for the later probes.
_REPEAT_SECONDS, _FEWEST_REPEATS, _MOST_REPEATS = 0.1, 3, 40
_HEAD_WIDTH = 64  # a common size of attention heads, which the fused kernels support
# The script's choice of attention kernel holds for all threads, and may be unable to run the probe.
# So the probe names its own.
_ATTENTION_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
# A copy of this size takes about a millisecond. It is no larger because torch keeps that much
# pinned memory afterwards.
_MAX_COPY_BYTES = 16 << 20


def runs_kernels(device: Device) -> bool:
    """Return False for a driver that only poses as a device, whose times mean nothing."""
    return torch.ones((), dtype=torch.uint8, device=device.place).item() == 1


def probed_rates(device: Device, room: int) -> Rates:
    """Return the device's rates, measured with at most `room` bytes of its memory.

    A rate that there is no time to measure keeps its assumed ratio to the float32 matmul.
    """
    assumed, last_start = device.assumed_rates, time.perf_counter() + _LAST_START_SECONDS
    matmul = _rate(device, _matmuls(device, torch.float32, room))
    flops = matmul / device.speedup("mm", torch.float32)
    moved = _rate(device, _additions(device, room))
    # Generated loops are bound by the vector units on a CPU, and by memory on a GPU.
    pace = flops / assumed.flops if device.is_host else moved / assumed.bytes
    rates = replace(
        assumed,
        flops=flops,
        bytes=moved,
        elements=assumed.elements * pace,
        booleans=assumed.booleans * pace,
    )
    for name, probe in _further_probes(device, room):
        if time.perf_counter() < last_start:
            rates = replace(rates, **{name: probe(rates)})
    return rates


def _further_probes(device: Device, room: int) -> Iterator[tuple[str, Callable[[Rates], float]]]:
    """Yield a field of `Rates`, and what measures it, given the rates that are known by then."""

    def speedup(kernels: Kernels) -> Callable[[Rates], float]:
        return lambda rates: _rate(device, kernels) / rates.flops

    def of_attention(rates: Rates) -> float:
        """The cost model prices the exponentials apart, so they are taken out."""
        with sdpa_kernel(_ATTENTION_KERNELS):
            seconds_per_flop = 1 / _rate(device, _attentions(device, usual, room))
        seconds_per_flop -= min(rates.softmax_seconds(1, _HEAD_WIDTH), seconds_per_flop / 2)
        return 1 / (seconds_per_flop * rates.flops * rates.speedup_in(str(usual)))

    narrow = [torch.bfloat16] * device.has_bfloat16 + [torch.float16]
    usual = torch.float32 if device.is_host else narrow[0]
    for dtype in narrow:
        yield f"{str(dtype).removeprefix('torch.')}_speedup", speedup(_matmuls(device, dtype, room))
    if device.link:
        yield "link", lambda _: _rate(device, _copies_to_the_host(device, room))
    yield "attention_speedup", of_attention
    if device.is_host:  # On a GPU, cuDNN alone can take seconds to load.
        yield "convolution_speedup", speedup(_convolutions(device, room, is_depthwise=False))
        yield "depthwise_speedup", speedup(_convolutions(device, room, is_depthwise=True))


def _rate(device: Device, kernels: Kernels) -> float:
    """Return the work per second of the first kernel that is long enough, or of the largest."""
    rate = math.nan
    for kernel, work in kernels:
        kernel()  # The first call loads code and touches new memory.
        times = [_seconds(device, kernel)]
        is_long = times[0] >= _MIN_KERNEL_SECONDS
        while len(times) < _FEWEST_REPEATS or (
            is_long and sum(times) < _REPEAT_SECONDS and len(times) < _MOST_REPEATS
        ):
            times.append(_seconds(device, kernel))
        # Other work on the machine only ever adds time.
        rate = work / min(times)
        del kernel  # Free its tensors before the next kernel's are allocated.
        device.empty_cache()  # A library's lasting workspace would pin a whole cached segment.
        if min(times) >= _MIN_KERNEL_SECONDS:
            break
    return rate


def _seconds(device: Device, kernel: Callable[[], object]) -> float:
    start = device.moment()
    kernel()
    return max(device.seconds_between(start, device.moment()), 1e-9)


def _values(device: Device, dtype: torch.dtype, *shape: int) -> torch.Tensor:
    """Return random values. Equal ones would draw less power, and run at too high a clock."""
    generator = torch.Generator(device.place).manual_seed(0)
    return torch.empty(shape, dtype=dtype, device=device.place).uniform_(-1, 1, generator=generator)


def _doubling(first: int, bytes_at: Callable[[int], float], room: int) -> list[int]:
    """Return `first` and its doublings, as far as their `bytes_at` fits in `room`."""
    return [first << power for power in range(12) if not power or bytes_at(first << power) <= room]


def _matmuls(device: Device, dtype: torch.dtype, room: int) -> Kernels:
    def at(side: int) -> Any:
        left, right, out = (_values(device, dtype, side, side) for _ in range(3))
        return lambda: torch.mm(left, right.T, out=out), 2 * side**3

    # The library may pack both factors, or widen them.
    return map(at, _doubling(64, lambda side: 6 * 4 * side**2, room))


def _additions(device: Device, room: int) -> Kernels:
    """Yield one addition as large as possible, because a smaller one would time a cache."""
    if device.is_host:
        # Even the whole room may fit in a CPU's cache, so exceed it. A compile takes more anyway.
        parts = torch.from_numpy(np.ones((3, device.probe_bytes // 16), np.float32))
    else:
        parts = torch.ones(3, room // 16, dtype=torch.float32, device=device.place)
    yield lambda: torch.add(parts[0], parts[1], out=parts[2]), parts.nbytes


def _copies_to_the_host(device: Device, room: int) -> Kernels:
    link, size = device.link, min(room // 2, _MAX_COPY_BYTES)
    assert link is not None
    copies = [(link.allocate(size), device.zeros(size))]
    yield lambda: link.start(copies)(), size


def _attentions(device: Device, dtype: torch.dtype, room: int) -> Kernels:
    heads = 2 if device.is_host else 32

    def at(length: int) -> Any:
        shape = 1, heads, length, _HEAD_WIDTH
        given: Any = [_values(device, dtype, *shape).requires_grad_() for _ in range(3)]

        def both_passes() -> None:
            result = functional.scaled_dot_product_attention(*given)
            torch.autograd.grad(result, given, result.detach())

        # Two matmuls in the forward, and five in the backward.
        return both_passes, 7 * 2 * heads * length**2 * _HEAD_WIDTH

    def most_bytes(length: int) -> int:
        """Return a bound on the probe's memory, with the scores that an unfused kernel holds."""
        return 4 * heads * length * (16 * _HEAD_WIDTH + 4 * length)

    # Each new shape can cost a GPU's library a search for its kernel.
    lengths = _doubling(16, most_bytes, room)
    return map(at, lengths if device.is_host else lengths[-1:])


def _convolutions(device: Device, room: int, is_depthwise: bool) -> Kernels:
    channels, window, inner = (64, 5, 1) if is_depthwise else (64, 3, 64)

    def at(side: int) -> Any:
        shapes = (2, channels, side, side), (channels, inner, window, window)
        given: Any = [_values(device, torch.float32, *shape) for shape in shapes]
        given = [x.to(memory_format=torch.channels_last).requires_grad_() for x in given]

        def both_passes() -> None:
            result = functional.conv2d(
                given[0], given[1], padding=window // 2, groups=channels // inner
            )
            torch.autograd.grad(result, given, result.detach())

        return both_passes, 3 * 2 * given[0].numel() * inner * window**2

    return map(at, _doubling(4, lambda side: 8 * 4 * 2 * channels * side**2 + (1 << 20), room))
