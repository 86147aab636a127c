"""Read concrete sizes and layouts from symbolic shapes, without adding a guard."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property, partial
from typing import Any

import torch
from torch import fx, nn

from compile_budget.compat.dynamo import hints_in
from compile_budget.compat.private import make_contiguous_strides_for
from compile_budget.device import device_at, main_device
from compile_budget.device.layout import Layout
from compile_budget.device.protocol import Device

# The size to plan for if it depends on data and has no upper bound. It is only a guess, and the
# user is warned: one too large recomputes more than is needed, and one too small breaks the limit.
GUESSED_SIZE = 4096
# No real dimension is this long. A bound above it, such as the int64 maximum, means "unbounded".
_MAX_REAL_UPPER_BOUND = 1 << 40


class _PlannedSizes:
    """The numbers that dynamic sizes stand for, with a cache of evaluated expressions."""

    def __init__(self, sizes: Sequence[tuple[torch.SymInt, int]]) -> None:
        self.sizes = sizes
        self.known: dict[Any, int] = {}

    @cached_property
    def symbols(self) -> dict[Any, int]:
        """The largest value of each symbol at which no size exceeds its planned number.

        It is computed late, because tracing may still turn a size into `8 * other`.
        """
        values: dict[Any, int] = {}
        for size, wanted in self.sizes:
            expression = size.node.expr
            if len(expression.free_symbols) == 1:
                (symbol,) = expression.free_symbols
                key = partial(expression.subs, symbol)
                largest = bisect_right(range(1, wanted + 1), wanted, key=key)
                values[symbol] = min(largest, values.get(symbol, largest))
        return values


_planned: ContextVar[_PlannedSizes | None] = ContextVar("compile_budget_sizes", default=None)


@contextmanager
def planned_sizes(sizes: Sequence[tuple[torch.SymInt, int]]) -> Iterator[None]:
    """Make `concrete` use the given numbers for these dynamic sizes, and not the traced batch's."""
    token = _planned.set(_PlannedSizes(sizes) if sizes else None)
    try:
        yield
    finally:
        _planned.reset(token)


def is_ragged(size: Any) -> bool:
    """Return whether the size is a nested tensor's ragged dimension."""
    return isinstance(size, torch.SymInt) and size.node.is_nested_int()


def concrete(number: Any) -> int:
    """Return the number that is planned for this size, without adding a guard.

    For a data-dependent size that is its upper bound, or `GUESSED_SIZE` if it has none.
    """
    if not isinstance(number, torch.SymInt):
        return int(number)
    planned, node = _planned.get(), number.node
    if is_ragged(number):
        return 1  # The values of a nested tensor are an input of their own, with a real size.
    if planned is None:
        return _evaluated(node, {}) if node.hint is None else int(node.hint)
    if node.expr not in planned.known:
        planned.known[node.expr] = _evaluated(node, planned.symbols)
    return planned.known[node.expr]


def _evaluated(node: Any, planned: dict[Any, int]) -> int:
    hints, known = hints_in(node.shape_env), {}
    for symbol in node.expr.free_symbols:
        bound = _upper_bound(node.shape_env, symbol) or GUESSED_SIZE
        known[symbol] = planned.get(symbol, hints.get(symbol, bound))
    value = int(node.expr.subs(known))
    return value if node.hint is not None else max(value, 0)


def _upper_bound(shape_env: Any, symbol: Any) -> int | None:
    upper = shape_env.bound_sympy(symbol).upper
    return int(upper) if upper < _MAX_REAL_UPPER_BOUND else None


def sizes_of(tensor: torch.Tensor) -> Sequence[Any]:
    """Return the shape, which may hold symbols. For a nested tensor, return that of its values."""
    return tensor._values.shape if tensor.layout is torch.jagged else tensor.shape  # type: ignore[attr-defined]


def has_guessed_sizes(graph: fx.Graph) -> bool:
    """Return whether any tensor's size depends on data and has no upper bound."""
    values = (node.meta.get("val") for node in graph.nodes)
    sizes = (size for x in values if isinstance(x, torch.Tensor) for size in sizes_of(x))
    return any(
        size.node.shape_env.is_unbacked_symint(symbol)
        and _upper_bound(size.node.shape_env, symbol) is None
        for size in sizes
        if isinstance(size, torch.SymInt) and size.node.hint is None
        for symbol in size.node.expr.free_symbols
    )


def layout_of(tensor: torch.Tensor) -> Layout:
    """Return the tensor's shape, strides, dtype and device at the planned sizes."""
    shape = tuple(map(concrete, tensor.shape))
    # A sparse tensor is counted as if it were dense.
    strides = (
        tuple(map(concrete, tensor.stride()))
        if tensor.layout is torch.strided
        else make_contiguous_strides_for(shape)
    )
    device = getattr(tensor, "fake_device", None) or tensor.device
    return Layout(shape, tuple(strides), tensor.dtype, device)


class Layouts(dict[fx.Node, Any]):
    """A cache from each node to its example value, with every tensor replaced by a `Layout`."""

    def __init__(self, meta_key: str = "val") -> None:
        self._meta_key = meta_key

    def __missing__(self, node: fx.Node) -> Any:
        self[node] = described(node.meta.get(self._meta_key))
        return self[node]


def described(value: Any) -> Any:
    """Replace the tensors in a value with layouts, symbols with numbers, containers with tuples."""
    if isinstance(value, torch.Tensor):
        return layout_of(value)
    if isinstance(value, (list, tuple)):
        return tuple(map(described, value))
    if isinstance(value, dict):
        return tuple(map(described, value.values()))
    if isinstance(value, torch.SymInt):
        return concrete(value)
    if isinstance(value, (torch.SymFloat, torch.SymBool)):
        return value.node.hint or value.node.pytype(0)
    return value


def tensors_in(value: Any) -> list[Layout]:
    """Return the layouts in a result of `described` as a flat list."""
    if isinstance(value, Layout):
        return [value]
    if isinstance(value, (list, tuple)):
        return [layout for part in value for layout in tensors_in(part)]
    return []


def allocated_bytes(layout: Layout) -> int:
    """Return the bytes that the device's allocator hands out for this tensor, after rounding."""
    return device_at(layout.device).rounded(layout.bytes)


def device_of(values: Iterable[Any]) -> Device:
    """Return the main device of the tensors among these values."""
    return main_device(x.device for x in values if isinstance(x, torch.Tensor))


def gradient_bytes(values: Iterable[Any]) -> int:
    """Return the bytes of the gradients of the distinct trained parameters among these values."""
    trained = {x for x in values if isinstance(x, nn.Parameter) and x.requires_grad}
    return sum(layout_of(getattr(x, "_local_tensor", x)).touched_bytes for x in trained)
