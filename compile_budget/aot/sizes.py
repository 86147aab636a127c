"""Concrete sizes for symbolic shapes, read without adding a guard."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import fx

# For a size that depends on data and has no known upper bound.
_UNBOUNDED_SIZE = 4096


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @property
    def elements(self) -> int:
        return torch.Size(self.shape).numel()

    @property
    def bytes(self) -> int:
        """From its first element to its last."""
        if 0 in self.shape:
            return 0
        last = sum((size - 1) * step for size, step in zip(self.shape, self.strides, strict=True))
        return (last + 1) * self.dtype.itemsize

    @property
    def touched_bytes(self) -> int:
        return min(self.elements * self.dtype.itemsize, self.bytes)

    @property
    def order(self) -> tuple[tuple[int, int], ...]:
        """Equal for tensors that are laid out alike."""
        return tuple(pair for pair in zip(self.shape, self.strides, strict=True) if pair[0] != 1)


def concrete(number: Any) -> int:
    """The size in the batch being compiled; for a data-dependent size, its upper bound."""
    if not isinstance(number, torch.SymInt):
        return int(number)
    if number.node.hint is not None:
        return int(number.node.hint)
    shape_env, expression = number.node.shape_env, number.node.expr
    hints = getattr(shape_env, "backed_var_to_val", None) or shape_env.var_to_val
    known = {}
    for symbol in expression.free_symbols:
        upper = shape_env.bound_sympy(symbol).upper
        known[symbol] = hints.get(symbol, upper if upper < 1 << 40 else _UNBOUNDED_SIZE)
    return max(int(expression.subs(known)), 0)


def layout_of(tensor: torch.Tensor) -> Layout:
    shape = tuple(map(concrete, tensor.shape))
    # A sparse tensor is counted as if it were dense.
    strides = (
        tuple(map(concrete, tensor.stride()))
        if tensor.layout is torch.strided
        else torch._prims_common.make_contiguous_strides_for(shape)
    )
    device = getattr(tensor, "fake_device", None) or tensor.device
    return Layout(shape, tuple(strides), tensor.dtype, device)


class Layouts(dict[fx.Node, Any]):
    """Per node, its example value with each tensor replaced by a `Layout`."""

    def __missing__(self, node: fx.Node) -> Any:
        self[node] = _described(node.meta.get("val"))
        return self[node]


def _described(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return layout_of(value)
    if isinstance(value, (list, tuple)):
        return tuple(map(_described, value))
    if isinstance(value, dict):
        return tuple(map(_described, value.values()))
    if isinstance(value, torch.SymInt):
        return concrete(value)
    if isinstance(value, (torch.SymFloat, torch.SymBool)):
        return value.node.hint or value.node.pytype(0)
    return value


def tensors_in(described: Any) -> list[Layout]:
    if isinstance(described, Layout):
        return [described]
    if isinstance(described, (list, tuple)):
        return [layout for part in described for layout in tensors_in(part)]
    return []


def allocated_bytes(layout: Layout) -> int:
    """What the device's allocator hands out for this tensor."""
    size = layout.bytes
    if layout.device.type != "cuda":
        return size
    return -(-size // 512) * 512
