"""Compare sizes that may be symbolic without adding a guard, and create nodes for them."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

IntLike = Any  # an int or a SymInt
_OPERATORS: dict[str, Any] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Min": torch.sym_min,
    "Max": torch.sym_max,
}


def plain(size: IntLike) -> IntLike:
    """Return the size as an int if guards have left it only one value, and else unchanged."""
    is_settled = isinstance(size, torch.SymInt) and size.node.expr.is_Integer
    return int(size.node.expr) if is_settled else size


def shape_of(node: fx.Node) -> list[IntLike]:
    """Return the shape of the node's result, or of its first result if it has several."""
    value = node.meta["val"]
    return [*map(plain, (value[0] if isinstance(value, (list, tuple)) else value).shape)]


def is_static(sizes: Iterable[IntLike]) -> bool:
    return all(type(plain(size)) is int for size in sizes)


def equal(first: IntLike, second: IntLike) -> bool:
    """Return whether two sizes are known to be equal for all inputs."""
    first, second = plain(first), plain(second)
    if type(first) is int or type(second) is int:
        return type(first) is type(second) and first == second
    return bool(statically_known_true(first == second))


def all_equal(first: Sequence[IntLike], second: Sequence[IntLike]) -> bool:
    return len(first) == len(second) and all(map(equal, first, second))


def product(sizes: Iterable[IntLike]) -> IntLike:
    return plain(functools.reduce(operator.mul, sizes, 1))


def is_contiguous(shape: Sequence[IntLike], strides: Sequence[IntLike]) -> bool:
    return all(
        equal(size, 1) or equal(strides[axis], product(shape[axis + 1 :]))
        for axis, size in enumerate(shape)
    )


class NoSuchSize(LookupError):
    """Raised when a symbolic size cannot be computed from the graph's inputs."""


def node_for(size: IntLike, graph: fx.Graph) -> fx.Node | int:
    """Return a static size as an int, and a symbolic one as a node that computes it.

    New nodes go at the insertion point and read only the graph's inputs, or `NoSuchSize` is raised.
    """
    size = plain(size)
    return size if type(size) is int else _from_inputs(size.node.expr, graph)


def _from_inputs(expression: Any, graph: fx.Graph) -> Any:
    if expression.is_Integer:
        return int(expression)
    inputs = [(node, node.meta.get("val")) for node in graph.find_nodes(op="placeholder")]
    for node, value in inputs:
        if isinstance(value, torch.SymInt) and value.node.expr == expression:
            return node
    operation, arguments = _OPERATORS.get(type(expression).__name__), expression.args
    if expression.is_Pow and expression.exp.is_Integer and expression.exp > 0:
        operation, arguments = operator.mul, [expression.base] * int(expression.exp)
    if operation:
        parts = (_from_inputs(argument, graph) for argument in arguments)
        return functools.reduce(functools.partial(_call, graph, operation), parts)
    for node, value in inputs:
        for axis, size in enumerate(value.shape if isinstance(value, torch.Tensor) else ()):
            if isinstance(size, torch.SymInt) and size.node.expr == expression:
                return _call(graph, torch.ops.aten.sym_size.int, node, axis)
    raise NoSuchSize(f"the size {expression} does not follow from the graph's inputs")


def _call(graph: fx.Graph, operation: Any, *args: Any) -> fx.Node:
    node, values = graph.call_function(operation, args), fx.map_arg(args, lambda x: x.meta["val"])
    is_size = operation is torch.ops.aten.sym_size.int
    node.meta["val"] = values[0].shape[values[1]] if is_size else operation(*values)
    return node
