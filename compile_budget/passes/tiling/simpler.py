"""Rewrite ops for which `axes` has no rule in terms of ops for which it has one."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.proxy_tensor import make_fx

from compile_budget.compat.private import (
    decomposition_table,
    detect_fake_mode,
    enable_python_dispatcher,
)
from compile_budget.ir.hazards import is_symbolic, is_view
from compile_budget.ir.nodes import argument_of, builder_like, inherit, op_name
from compile_budget.ir.symbols import equal, is_static, node_for, product, shape_of
from compile_budget.passes.tiling.axes import reduced_axes
from compile_budget.passes.tiling.edges import laid_out_like, reshaped
from compile_budget.passes.tiling.rows import RowAxes

aten = torch.ops.aten
Make = Callable[..., fx.Node]
# Only `compiler="eager"` leaves these whole.
_DECOMPOSED = ("_loss", "cross_entropy", "native_layer_norm", "rms_norm")


def simplify(node: fx.Node, rows: RowAxes) -> bool:
    """Replace the node's uses with simpler ops that follow it, and return whether that was done.

    `rows` are those of a wide operand. The node stays in the graph, unused.
    """
    name, make = op_name(node), builder_like(node)
    form = _SIMPLER_FORMS.get(
        name, _decomposed if any(word in name for word in _DECOMPOSED) else None
    )
    with node.graph.inserting_before(node.next):
        if form is None or (replacement := form(node, rows, make)) is None:
            return False
        if not isinstance(replacement, (list, tuple)):
            _replace(node, replacement)
        for user in [*node.users]:
            _replace(user, replacement[user.args[1]])
            node.graph.erase_node(user)
    return True


def _replace(node: fx.Node, replacement: Any) -> None:
    is_stored = isinstance(node.meta["val"], torch.Tensor) and not is_view(node)
    if is_stored and not (node.target is operator.getitem and is_view(node.all_input_nodes[0])):
        replacement = laid_out_like(node, replacement)
    for user in [*node.users]:
        user.args, user.kwargs = fx.map_arg(
            (user.args, user.kwargs), lambda x: replacement if x is node else x
        )


def _size(node: fx.Node, *_: Any) -> Any:
    return node_for(node.meta["val"], node.graph)


def _index_as_bounds(index: Any) -> tuple[Any, Any] | None:
    return (index, index + 1 or sys.maxsize) if isinstance(index, int) else None


def _select(node: Any, _: RowAxes, make: Make) -> Any:
    source, axis, index = node.args
    bounds = _index_as_bounds(index)
    return bounds and make(aten.squeeze.dim, make(aten.slice.Tensor, source, axis, *bounds), axis)


def _select_scatter(node: Any, _: RowAxes, make: Make) -> Any:
    if op_name(node) == "select_backward":
        whole, (part, _, axis, index) = _zeros_like(node, make), node.args
    else:
        whole, part, axis, index = node.args
    if (bounds := _index_as_bounds(index)) is None:
        return None
    return make(
        aten.slice_scatter.default, whole, make(aten.unsqueeze.default, part, axis), axis, *bounds
    )


def _slice_backward(node: Any, _: RowAxes, make: Make) -> Any:
    part, _, *place = node.args
    return make(aten.slice_scatter.default, _zeros_like(node, make), part, *place)


def _zeros_like(node: fx.Node, make: Make) -> fx.Node:
    value = node.meta["val"]
    return make(aten.full.default, shape_of(node), 0, dtype=value.dtype, device=value.device)


def _split(node: Any, _: RowAxes, make: Make) -> Any:
    source, axis = node.args[0], argument_of(node, "dim")
    is_unbound = op_name(node) == "unbind"
    stops = [*accumulate(1 if is_unbound else x.shape[axis] for x in node.meta["val"])]
    parts = (make(aten.slice.Tensor, source, axis, a, b) for a, b in pairwise([0, *stops]))
    return [make(aten.squeeze.dim, x, axis) if is_unbound else x for x in parts]


def _stack(node: Any, _: RowAxes, make: Make) -> Any:
    axis = argument_of(node, "dim")
    parts = [make(aten.unsqueeze.default, part, axis) for part in node.args[0]]
    return make(aten.cat.default, parts, axis)


def _cat(node: Any, rows: RowAxes, make: Make) -> Any:
    """Rewrite a concatenation of slices of the same rows as scatters into zeros."""
    if not rows.cuts:
        return None
    axis, whole, start = argument_of(node, "dim"), _zeros_like(node, make), 0
    for part in node.args[0]:
        if part.meta["val"].dtype != whole.meta["val"].dtype or not shape_of(part)[1:]:
            return None
        stop = start + shape_of(part)[axis]
        whole, start = make(aten.slice_scatter.default, whole, part, axis, start, stop), stop
    return whole


def _bmm(node: Any, _: RowAxes | None, make: Make) -> Any:
    """Rewrite a `bmm` with one shared weight as an `mm`.

    PyTorch repeats a frozen weight for each sequence if the input is not contiguous.
    """
    if not has_one_weight(node):
        return None
    left, right = node.args
    *leading, columns = shape_of(left)
    weight = make(aten.select.int, right, 0, 0)
    rows = reshaped(left, [product(leading), columns], make)
    return make(aten.view.default, make(aten.mm.default, rows, weight), shape_of(node))


def has_one_weight(node: Any) -> bool:
    """Return whether the node is a `bmm` whose right operand is the same for the whole batch."""
    if node.target is not aten.bmm.default:
        return False
    right = node.args[1].meta["val"]
    return is_static(right.shape[1:]) and (equal(right.stride(0), 0) or equal(right.shape[0], 1))


def _reduce_in_two_steps(node: Any, rows: RowAxes, make: Make) -> Any:
    """Reduce within each row first, and then over the small result of that."""
    name, source, value = op_name(node), node.args[0], node.meta["val"]
    if not isinstance(value, torch.Tensor) or len(node.all_input_nodes) > 1:
        return None
    axes, shape = sorted(reduced_axes(node)), shape_of(source)
    columns = [axis for axis in axes if axis not in rows.axes and not equal(shape[axis], 1)]
    if not (columns or name == "mean") or set(axes).isdisjoint(rows.axes):
        return None
    if name in ("sum", "mean"):
        is_float = value.dtype.is_floating_point
        dtype = torch.promote_types(value.dtype, torch.float32) if is_float else value.dtype
        for over in filter(None, (columns, axes)):
            source = make(aten.sum.dim_IntList, source, over, True, dtype=dtype)
        if name == "mean":
            source = make(aten.div.Tensor, source, product(shape[axis] for axis in axes))
        if dtype != value.dtype:
            source = make(torch.ops.prims.convert_element_type.default, source, value.dtype)
    else:
        extreme = aten.amax.default if "max" in name else aten.amin.default
        source = make(extreme, make(extreme, source, columns, True), axes, True)
    return reshaped(source, shape_of(node), make)


def _index_as_gather(node: Any, _: RowAxes, make: Make) -> Any:
    """Rewrite `x[arange(len(x)), labels]` as a gather, and its gradient as a scatter."""
    whole, indices, *others = node.args
    if len(shape_of(whole)) != 2 or len(indices) != 2 or None in indices:
        return None
    (rows, classes), (counting, labels) = shape_of(whole), indices
    is_one_each = all(len(shape_of(x)) == 1 and equal(shape_of(x)[0], rows) for x in indices)
    if not (is_one_each and _is_arange(counting)) or labels.meta["val"].dtype != torch.int64:
        return None
    wrapped = make(aten.add.Tensor, labels, classes)
    labels = make(aten.where.self, make(aten.lt.Scalar, labels, 0), wrapped, labels)
    labels = make(aten.unsqueeze.default, labels, 1)
    if not others:
        return make(aten.squeeze.dim, make(aten.gather.default, whole, 1, labels), 1)
    if others[1:] != [True] or len(shape_of(others[0])) != 1:
        return None
    values = make(aten.unsqueeze.default, make(aten.expand.default, others[0], [rows]), 1)
    return make(aten.scatter_add.default, whole, 1, labels, values)


def _is_arange(node: fx.Node) -> bool:
    is_iota = op_name(node) == "iota" and (node.kwargs["start"], node.kwargs["step"]) == (0, 1)
    return is_iota or node.target is aten.arange.default


def _decomposed(node: Any, *_: Any) -> Any:
    """Inline PyTorch's decomposition of the op, or return None if it has no pure one."""
    if (function := decomposition_table.get(node.target)) is None:
        return None
    sources = node.all_input_nodes
    values = [source.meta["val"] for source in sources]

    def call(*given: Any) -> Any:
        by_source = dict(zip(sources, given, strict=True))
        args, kwargs = fx.map_arg((node.args, node.kwargs), by_source.__getitem__)
        result = function(*args, **kwargs)
        return [*result] if isinstance(result, tuple) else result

    with detect_fake_mode(values), enable_python_dispatcher():  # type: ignore[union-attr]
        traced = make_fx(call)(*values).graph
    traced.eliminate_dead_code()
    if any(x.op == "get_attr" or (x.op == "call_function" and x.is_impure()) for x in traced.nodes):
        return None
    copies: dict[fx.Node, Any] = dict(
        zip(traced.find_nodes(op="placeholder"), sources, strict=True)
    )
    for each in (x for x in traced.nodes if x.op == "call_function"):
        if is_symbolic(each) and isinstance(each.meta["val"], torch.SymInt):
            copies[each] = node_for(each.meta["val"], node.graph)
        else:
            copies[each] = inherit(node.graph.node_copy(each, copies.__getitem__), node)
    return fx.map_arg(traced.output_node().args[0], copies.__getitem__)


_SIMPLER_FORMS: dict[str, Callable[[Any, Any, Make], Any]] = {
    **dict.fromkeys(("sym_size", "sym_numel", "sym_stride"), _size),
    **dict.fromkeys(("select_scatter", "select_backward"), _select_scatter),
    **dict.fromkeys(("split", "split_with_sizes", "unsafe_split", "unbind"), _split),
    **dict.fromkeys(("sum", "mean", "amax", "amin", "max", "min"), _reduce_in_two_steps),
    **dict.fromkeys(("index", "index_put"), _index_as_gather),
    **{"select": _select, "slice_backward": _slice_backward, "stack": _stack},
    **{"cat": _cat, "bmm": _bmm},
}
