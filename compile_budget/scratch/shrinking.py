"""Derive smaller calls of a kernel, like those that the same model makes on a smaller batch."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from typing import Any

from compile_budget.compat.autograd import real_tensors
from compile_budget.compat.private import FakeTensorMode
from compile_budget.device.layout import Layout
from compile_budget.ir.sizes import described, tensors_in
from compile_budget.scratch.calls import KernelCall, with_operands

logger = logging.getLogger(__name__)
# Libraries choose other kernels for a batch of one, and for sizes that are small or unaligned.
# Those would say nothing about the original call's scratch, so shrinking stays clear of them.
_LEAST_BATCH, _LEAST_SIZE, _ALIGNMENT = 2, 128, 16
# Arguments whose names start with these have no batch dimension.
_UNBATCHED_ARGUMENTS = ("weight", "bias", "running_", "save_")
# The sizes of these ops depend on each other, so halving all equal ones is not valid.
_COUPLED_SIZES = (
    "conv",
    "pool",
    "upsample",
    "_pad",
    "_fft",
    "group_norm",
    "scaled_mm",
    "grouped_mm",
    "glu",
)


def ever_smaller(call: KernelCall) -> Iterator[KernelCall]:
    """Yield ever smaller valid versions of `call`, halving the batch and then the largest size."""
    for halved in (_with_half_the_batch, _with_half_the_largest):
        while (arguments := halved(call)) and (smaller := _checked(call, arguments)):
            yield (call := smaller)


def _with_half_the_batch(call: KernelCall) -> dict[str, Any] | None:
    first = call.operands[0].shape
    if len(first) < 3 or first[0] < 2 * _LEAST_BATCH:
        return None

    def halved(layout: Layout) -> Layout:
        has_batch = layout.shape[:1] == first[:1]
        return _resized(layout, (first[0] // 2, *layout.shape[1:])) if has_batch else layout

    return {
        name: value if name.startswith(_UNBATCHED_ARGUMENTS) else with_operands(value, halved)
        for name, value in call.arguments.items()
    } | ({"N": first[0] // 2} if "N" in call.arguments else {})


def _with_half_the_largest(call: KernelCall) -> dict[str, Any] | None:
    largest = max((size for layout in call.operands for size in layout.shape), default=0)
    if largest < 2 * _LEAST_SIZE or any(word in call.name for word in _COUPLED_SIZES):
        return None

    def halved(value: Any) -> Any:
        if isinstance(value, Layout):
            return _resized(value, halved(value.shape))
        if isinstance(value, tuple):
            return tuple(map(halved, value))
        is_largest = type(value) is int and value == largest
        return largest // 2 // _ALIGNMENT * _ALIGNMENT if is_largest else value

    return {name: halved(value) for name, value in call.arguments.items()}


def _resized(layout: Layout, shape: tuple[int, ...]) -> Layout:
    """Return `layout` with a new shape, but the same stride order, broadcasts and gaps.

    Those decide whether a kernel copies the tensor.
    """
    strides, old_span, span = list(layout.strides), 1, 1
    moving = [axis for axis, size in enumerate(layout.shape) if size > 1 and strides[axis]]
    for axis in sorted(moving, key=strides.__getitem__):
        if span != old_span:
            spans, gap = divmod(strides[axis], old_span)
            # A row that was padded to be aligned must stay so.
            strides[axis] = (span // _ALIGNMENT + 1) * _ALIGNMENT if gap else span * spans
        old_span, span = layout.strides[axis] * layout.shape[axis], strides[axis] * shape[axis]
    return layout._replace(shape=shape, strides=tuple(strides))


def _checked(call: KernelCall, arguments: dict[str, Any]) -> KernelCall | None:
    """Return the call with these arguments, or None if torch rejects them or its results grow."""
    with real_tensors(), FakeTensorMode():
        try:
            fakes = {name: with_operands(value, Layout.blank) for name, value in arguments.items()}
            results = tensors_in(described(call.op(**fakes))) if call.results else []
        except (RuntimeError, AssertionError, IndexError, ValueError) as error:
            logger.debug("%s has no smaller form: %s", call.op, error)
            return None
    smaller = KernelCall(call.op, arguments, results)
    return smaller if smaller.result_bytes <= call.result_bytes else None
