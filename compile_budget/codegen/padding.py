"""Limit the memory that Inductor takes when it benchmarks whether to pad a matmul.

Inductor times each matmul with and without padding. One that is too large for the allowance is
timed at a smaller size.
"""

from __future__ import annotations

import functools
import math
from contextlib import AbstractContextManager
from typing import Any

from compile_budget.compat.patches import SHOULD_PAD
from compile_budget.device import device_at
from compile_budget.ir.sizes import concrete
from compile_budget.scratch.workspace import LEAST_ALLOWANCE

# Shrinking keeps a size's remainder modulo this, so that it stays as unaligned as it was.
_ALIGNMENT = 16


def limit_padding_benchmarks(allowance: int) -> AbstractContextManager[Any]:
    """Return a context in which those benchmarks take about `allowance` bytes of a GPU at most."""
    should_pad = SHOULD_PAD.current()
    # Asking the device is slow.
    free_on = functools.cache(lambda place: device_at(place).free_bytes())

    def within(match: Any, left: Any, right: Any, op: Any, input: Any = None) -> bool:
        if not device_at(left.device).is_host:
            free = min(max(allowance, LEAST_ALLOWANCE), free_on(left.device))
            left, right, input = _shrunk_to_fit(free, left, right, input)
        return bool(should_pad(match, left, right, op, input))

    return SHOULD_PAD.replaced_by(within)


def _shrunk_to_fit(free: int, left: Any, right: Any, bias: Any) -> tuple[Any, Any, Any]:
    """Return a matmul's fake operands, shrunk until their benchmark fits in `free` bytes."""
    given = (*left.shape, right.shape[-1])

    def needed(sizes: list[int]) -> int:
        *batch, rows, inner, columns = sizes
        elements = math.prod(batch) * (rows * inner + inner * columns + rows * columns)
        # The benchmark holds the tensors both padded and unpadded.
        return int(2 * elements * left.element_size())

    if needed([*map(concrete, given)]) <= free:
        return left, right, bias
    # Inductor never pads a dynamic size, so its stand-in is aligned.
    sizes = [x if type(x) is int else -(-concrete(x) // _ALIGNMENT) * _ALIGNMENT for x in given]
    while needed(sizes) > free and (largest := max(sizes)) >= 4 * _ALIGNMENT:
        sizes[sizes.index(largest)] = largest - largest // (2 * _ALIGNMENT) * _ALIGNMENT
    *batch, rows, inner, columns = sizes
    with left.fake_mode:
        return (
            _matrices_like(left, batch, rows, inner),
            _matrices_like(right, batch, inner, columns),
            None if bias is None else bias.new_empty(columns),
        )


def _matrices_like(example: Any, batch: list[int], rows: int, columns: int) -> Any:
    if concrete(example.stride(-1)) == 1:
        return example.new_empty(*batch, rows, columns)
    return example.new_empty(*batch, columns, rows).mT
