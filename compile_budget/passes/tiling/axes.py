"""Work out which axes of an op's result hold the rows of its operands, and the reverse."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from enum import Enum, auto
from typing import Any

import torch
from torch import fx

from compile_budget.compat.private import OpOverload
from compile_budget.ir.hazards import hazard_of, is_view
from compile_budget.ir.nodes import argument_of, op_name
from compile_budget.ir.quantized import INT8_MM
from compile_budget.ir.sizes import concrete
from compile_budget.ir.symbols import all_equal, equal, is_static, product, shape_of
from compile_budget.passes.tiling.rows import Cut, RowAxes, bounds_of

aten = torch.ops.aten
RESHAPES = {"view", "_unsafe_view", "reshape", "squeeze", "unsqueeze"}
PRODUCTS = (aten.mm.default, aten.addmm.default, INT8_MM)
FILLED = {"full", "zeros", "ones", "new_zeros", "new_ones", "new_full"}
_POINTWISE = {
    *("convert_element_type", "_to_copy", "alias", "detach", "fma", "expand", "copy", "fill"),
    *("masked_fill", "zeros_like", "ones_like", "full_like", "native_dropout_backward"),
    *("silu_backward", "gelu_backward", "threshold_backward", "softplus_backward"),
    *("leaky_relu_backward", "elu_backward", "hardtanh_backward", "mish_backward"),
    *("hardswish_backward", "log_sigmoid_backward", "gelu", "silu", "mish", "softplus"),
    *("leaky_relu", "elu", "hardtanh", "hardswish"),
}
REDUCTIONS = {
    *("sum", "mean", "prod", "amax", "amin", "max", "min", "argmax", "argmin", "any", "all"),
    *("var", "var_mean", "std", "logsumexp", "linalg_vector_norm"),
}
_DIVISIONS = {"div", "floor_divide", "remainder", "fmod"}
# Each works along its `dim`, and treats every other axis alike.
_ALONG_ONE_DIM = {
    *("_softmax", "_log_softmax", "_softmax_backward_data", "_log_softmax_backward_data"),
    *("gather", "scatter", "scatter_add", "scatter_reduce", "cumsum", "cumprod", "logcumsumexp"),
    *("sort", "topk", "cat", "slice", "slice_scatter", "flip", "rev", "glu", "glu_backward"),
    "prepare_softmax_online",
}


class Whole(Enum):
    """The way in which an op reads an operand that does not have all the axes of the rows."""

    SHARED = auto()  # all rows read the same
    BROADCAST = auto()  # it has some of the axes, as a weight for each sequence does


# For each operand of an op, the rows of it that the op reads.
Needs = dict[fx.Node, RowAxes | Whole]
# For each axis of an operand, the result's axis that it runs along, if any.
Links = list[tuple[fx.Node, list[int | None]]]


def tensor_operands(node: fx.Node) -> list[fx.Node]:
    """Return the node's inputs, except those that are symbolic integers."""
    return [x for x in node.all_input_nodes if not isinstance(x.meta.get("val"), torch.SymInt)]


def result_rows(node: fx.Node, operand: fx.Node, rows: RowAxes) -> RowAxes | None:
    """Return where the node's result holds the rows that `operand` has at `rows`.

    Return None unless each row of the result comes from the same row of the operand.
    """
    if not _is_pure_and_dense(node):
        return None
    if op_name(node) in RESHAPES:
        found = _reshaped(operand, node, rows)
    elif _is_unit_step_slice(node) and _axis(node) in rows.axes and operand is node.args[0]:
        found = _rows_of_part(node, operand, node, rows) if op_name(node) == "slice" else rows
    elif op_name(node) == "slice_scatter" and operand is node.args[1] and _is_cut(node, rows):
        found = _rows_of_whole(node, node, rows)
    else:
        links = next((axes for x, axes in _axis_links(node) or () if x is operand), None)
        axes = [links[axis] for axis in rows.axes] if links else [None]
        found = None if None in axes else rows.at(axes)
    return found if found and found.fits(node) else None


def needs_of(node: fx.Node, rows: RowAxes) -> Needs | None:
    """Return what the node reads of each operand to compute these rows of its result.

    Return None if it needs other rows too, or is not known to work row by row.
    """
    if not (_is_pure_and_dense(node) and rows.fits(node)):
        return None
    name, first = op_name(node), node.args[0] if node.args else None
    if rows.cuts and name in _DIVISIONS and not node.meta["val"].is_floating_point():
        return None  # Rows that were sliced away are zeros, and an integer division would fail.
    pairs: list[tuple[Any, Any]]
    if name in FILLED:
        pairs = []
    elif name in RESHAPES:
        assert isinstance(first, fx.Node)
        pairs = [(first, _reshaped(node, first, rows))]
    elif name == "slice" and _is_unit_step_slice(node) and _is_cut(node, rows, node):
        pairs = [(first, _rows_of_whole(node, first, rows))]
    elif name == "slice_scatter" and _is_unit_step_slice(node) and _axis(node) in rows.axes:
        pairs = [(first, rows), (node.args[1], _rows_of_part(node, node, node.args[1], rows))]
    elif (links := _axis_links(node)) is None:
        return None
    else:
        pairs = [(x, _operand_rows(node, x, axes, rows)) for x, axes in links]
    needs = dict(pairs)
    for operand, need in pairs:
        if need is None or repr(need) != repr(needs[operand]) or not _can_supply(operand, need):
            return None
    return needs if name in FILLED or len(needs) == len(tensor_operands(node)) else None


def total_needs(node: fx.Node, operand: fx.Node, rows: RowAxes) -> dict[fx.Node, RowAxes] | None:
    """Return the rows of each operand if the node sums over all rows, and else None.

    The gradient of a weight or a bias is such a sum. `rows` are those of `operand`.
    """
    if node.target is aten.mm.default:
        left, right = node.args
        needs: Any = {left: rows.at([1]), right: rows.at([0])}
        is_total = len(needs) == 2 and needs[operand].axes == rows.axes
        return needs if is_total and is_static(shape_of(node)) else None
    is_total = node.target is aten.sum.dim_IntList and set(rows.axes) <= reduced_axes(node)
    return {operand: rows} if is_total else None


def reduced_axes(node: fx.Node) -> set[int]:
    """Return the axes of its input that a reduction reduces, as non-negative numbers."""
    rank = len(shape_of(node.all_input_nodes[0]))
    given = argument_of(node, "dim", argument_of(node, "dims"))
    axes = [given] if isinstance(given, int) else given or range(rank)
    return {axis % max(rank, 1) for axis in axes}


def _is_pure_and_dense(node: fx.Node) -> bool:
    """Return whether it is a pure op on dense tensors and integers, with no data-dependent size."""
    is_op = isinstance(node.target, OpOverload) or node.target is operator.getitem
    if not is_op or hazard_of(node):
        return False
    values = [each.meta.get("val") for each in (node, *tensor_operands(node))]
    tensors = [x for v in values for x in (v if isinstance(v, (list, tuple)) else [v])]
    return all(
        isinstance(x, torch.Tensor) and x.layout is torch.strided and all(map(_has_hint, x.shape))
        for x in tensors
    )


def _has_hint(size: Any) -> bool:
    return isinstance(size, int) or size.node.hint is not None


def _can_supply(operand: fx.Node, need: RowAxes | Whole) -> bool:
    if need is Whole.SHARED:
        value = operand.meta["val"]
        return isinstance(value, torch.Tensor) and is_static([*value.shape, *value.stride()])
    return need is Whole.BROADCAST or need.fits(operand)


def _operand_rows(
    node: fx.Node, operand: fx.Node, links: Sequence[int | None], rows: RowAxes
) -> RowAxes | Whole | None:
    shape = shape_of(operand)
    own = {to: axis for axis, to in enumerate(links) if not equal(shape[axis], 1)}
    found = rows.at(own[axis] for axis in rows.axes if axis in own)
    if len(found.axes) == len(rows.axes):
        return found if all_equal(found.sizes(operand), rows.sizes(node)) else None
    if node.target in PRODUCTS:
        return None if found.axes else Whole.SHARED
    if not _is_pointwise(node):
        return None
    if not found.axes:
        return Whole.SHARED
    return Whole.BROADCAST if found.fits(operand) and not found.is_wide(operand) else None


def is_elementwise(node: fx.Node) -> bool:
    """Return whether the node is pointwise, a view or a fill, which fused code need not store."""
    return _is_pointwise(node) or is_view(node) or op_name(node) in FILLED


def _is_pointwise(node: fx.Node) -> bool:
    is_tagged = torch.Tag.pointwise in getattr(node.target, "tags", ())
    return is_tagged or op_name(node) in _POINTWISE or node.target is operator.getitem


def _axis_links(node: fx.Node) -> Links | None:
    """Return how each operand's axes map to the result's, or None if the op has no rule here."""
    name, operands, rank = op_name(node), tensor_operands(node), len(shape_of(node))

    def broadcast(operand: Any) -> tuple[fx.Node, list[int | None]]:
        return operand, [*range(rank - len(shape_of(operand)), rank)]

    if node.target is operator.getitem:
        values = operands[0].meta["val"]
        return [broadcast(operands[0])] if len({x.ndim for x in values}) == 1 else None
    if _is_pointwise(node):
        return [*map(broadcast, operands)]
    if node.target in PRODUCTS:
        args: Any = node.args
        return [
            *map(broadcast, filter(None, args[:-2])),
            (args[-2], [0, None]),
            (args[-1], [None, 1]),
        ]
    if name in ("permute", "t", "transpose"):
        order = _permutation(node, rank)
        return [(operands[0], [order.index(axis) for axis in range(rank)])]
    if name in REDUCTIONS and len(operands) == 1:
        given, gone = len(shape_of(operands[0])), reduced_axes(node)
        kept = [axis for axis in range(given) if axis not in gone or given == rank]
        return [(operands[0], [None if x in gone else kept.index(x) for x in range(given)])]
    if name == "constant_pad_nd":
        pads: Any = node.args[1]
        along = {rank - 1 - place // 2 for place, pad in enumerate(pads) if pad != 0}
    elif name in _ALONG_ONE_DIM and all(len(shape_of(x)) == rank for x in operands):
        given_axes = argument_of(node, "dim", argument_of(node, "dims"))
        along = {x % rank for x in ([given_axes] if isinstance(given_axes, int) else given_axes)}
    else:
        return None
    return [(x, [None if axis in along else axis for axis in range(rank)]) for x in operands]


def _permutation(node: fx.Node, rank: int) -> list[int]:
    args: Any = node.args
    if op_name(node) == "permute":
        return [axis % rank for axis in args[1]]
    order, (first, second) = [*range(rank)], args[1:] or (0, -1)
    order[first], order[second] = order[second], order[first]
    return order


def _reshaped(source: fx.Node, target: fx.Node, rows: RowAxes) -> RowAxes | None:
    """Return where `target`, a reshape of `source`, holds the rows, or None if it mixes them.

    Both shapes split into runs of axes with equal sizes. Each run must hold only rows, or none.
    """
    before, after = (
        [(axis, size) for axis, size in enumerate(shape_of(node)) if not equal(size, 1)]
        for node in (source, target)
    )
    moved: dict[int, list[int]] = {}
    while before and after:
        old, new = [before.pop(0)], [after.pop(0)]
        while (gap := _elements(old) - _elements(new)) and (before if gap < 0 else after):
            (old if gap < 0 else new).append((before if gap < 0 else after).pop(0))
        if not equal(*(product(size for _, size in run) for run in (old, new))):
            return None
        axes = tuple(axis for axis, _ in old)
        if not set(axes).isdisjoint(rows.axes):
            place = rows.axes.index(axes[0]) if axes[0] in rows.axes else len(rows.axes)
            if rows.axes[place : place + len(axes)] != axes:
                return None
            moved[axes[0]] = [axis for axis, _ in new]
    return None if before or after else rows.at(x for a in rows.axes for x in moved.get(a, ()))


def _elements(run: Sequence[tuple[int, Any]]) -> int:
    return int(product(concrete(size) for _, size in run))


def _is_unit_step_slice(node: fx.Node) -> bool:
    return op_name(node) in ("slice", "slice_scatter") and argument_of(node, "step") == 1


def _axis(node: fx.Node) -> int:
    return int(argument_of(node, "dim") % len(shape_of(node)))


def _bounds(node: fx.Node) -> tuple[Any, Any]:
    return bounds_of(argument_of(node, "start"), argument_of(node, "end"))


def _rows_of_part(node: fx.Node, whole: fx.Node, part: Any, rows: RowAxes) -> RowAxes:
    """Return the rows of the part that a slice takes out of `whole`, or puts into it."""
    axis, sizes = _axis(node), tuple(rows.sizes(whole))
    place, length = rows.axes.index(axis), shape_of(part)[axis]
    if equal(length, sizes[place]):
        return rows
    axes = [each for each in rows.axes if each != axis or not equal(length, 1)]
    return rows.at(axes)._replace(cuts=(*rows.cuts, Cut(sizes, place, *_bounds(node), length)))


def _is_cut(node: fx.Node, rows: RowAxes, part: Any = None) -> bool:
    """Return whether the node slices an axis that holds rows in the tensor around this part."""
    part = part or node.args[1]
    is_dropped = rows.cuts and equal(rows.cuts[-1].length, 1)
    is_single = is_dropped and equal(shape_of(part)[_axis(node)], 1)
    return _is_unit_step_slice(node) and (_axis(node) in rows.axes or bool(is_single))


def _rows_of_whole(node: fx.Node, whole: Any, rows: RowAxes) -> RowAxes | None:
    """Undo `_rows_of_part`. Return None if the last cut in `rows` is not this node's slice."""
    part: Any = node if op_name(node) == "slice" else node.args[1]
    axis = _axis(node)
    if equal(shape_of(part)[axis], shape_of(whole)[axis]):
        return rows
    if not rows.cuts:
        return None
    axes = [each for each in rows.axes if each != axis]
    axes.insert(rows.cuts[-1].place, axis)
    found = rows.at(axes)._replace(cuts=rows.cuts[:-1])
    return found if _rows_of_part(node, whole, part, found).key == rows.key else None
