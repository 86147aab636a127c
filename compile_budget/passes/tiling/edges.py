"""Convert between a tensor as the graph has it and the list of rows that a loop takes or gives.

A list of rows is a contiguous tensor whose first axis counts the rows. Each function adds nodes at
the graph's insertion point.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import fx

from compile_budget.ir.nodes import builder_like
from compile_budget.ir.sizes import layout_of
from compile_budget.ir.symbols import IntLike, all_equal, equal, is_contiguous, shape_of
from compile_budget.passes.tiling.rows import RowAxes

aten = torch.ops.aten
Make = Callable[..., fx.Node]


def reshaped(node: fx.Node, shape: Sequence[IntLike], make: Make) -> fx.Node:
    """Return a node for a contiguous tensor of this shape, which is a copy only if it must be."""
    if not is_contiguous(shape_of(node), node.meta["val"].stride()):
        node = make(aten.clone.default, node, memory_format=torch.contiguous_format)
    return node if all_equal(shape_of(node), shape) else make(aten.view.default, node, [*shape])


def _permuted(node: fx.Node, order: Sequence[int], make: Make) -> fx.Node:
    return node if [*order] == sorted(order) else make(aten.permute.default, node, [*order])


def _inverse(order: Sequence[int]) -> list[int]:
    return [order.index(axis) for axis in range(len(order))]


def laid_out_like(wanted: fx.Node, node: fx.Node) -> fx.Node:
    """Return `node` with the stride order of `wanted`, on which later views and the caller rely."""
    example, make = wanted.meta["val"], builder_like(wanted)
    strides = zip(example.shape, example.stride(), node.meta["val"].stride(), strict=True)
    if all(equal(size, 1) or equal(first, second) for size, first, second in strides):
        return node
    steps = layout_of(example).strides
    order = sorted(range(example.ndim), key=lambda axis: -steps[axis])
    ordered = _permuted(node, order, make)
    return _permuted(reshaped(ordered, shape_of(ordered), make), _inverse(order), make)


def as_list(node: fx.Node, rows: RowAxes, make: Make) -> fx.Node:
    """Return the node as a list of all rows, with zeros for those that were sliced away."""
    row_shape, value = rows.row_shape(node), node.meta["val"]
    node = _permuted(node, [*rows.axes, *rows.others(node)], make)
    for sizes, place, start, stop, length in reversed(rows.cuts):
        part = reshaped(node, [*sizes[:place], length, *sizes[place + 1 :], *row_shape], make)
        like = {"dtype": value.dtype, "device": value.device}
        zeros = make(aten.full.default, [*sizes, *row_shape], 0, **like)
        node = make(aten.slice_scatter.default, zeros, part, place, start, stop)
    return reshaped(node, [rows.total, *row_shape], make)


def from_list(listed: fx.Node, wanted: fx.Node, rows: RowAxes) -> fx.Node:
    """Undo `as_list`: return the rows in `listed` with the shape and strides of `wanted`."""
    make, row_shape = builder_like(wanted), rows.row_shape(wanted)
    for sizes, place, start, stop, _ in rows.cuts:
        whole = reshaped(listed, [*sizes, *row_shape], make)
        listed = make(aten.slice.Tensor, whole, place, start, stop)
    ordered = reshaped(listed, [*rows.sizes(wanted), *row_shape], make)
    order = _inverse([*rows.axes, *rows.others(wanted)])
    return laid_out_like(wanted, _permuted(ordered, order, make))


def presence(rows: RowAxes, device: torch.device, make: Make) -> fx.Node:
    """Return a list with one boolean for each row, which is false if the row was sliced away."""
    sizes, place, _, _, length = rows.cuts[-1]
    shape = [*sizes[:place], length, *sizes[place + 1 :]]
    present = make(aten.full.default, shape, True, dtype=torch.bool, device=device)
    return as_list(present, rows.at(range(len(shape))), make)
