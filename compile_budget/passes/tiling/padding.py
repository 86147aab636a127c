"""Undo the padding that Inductor adds to a GPU's matmuls before we see the graph.

It pads to aligned sizes, which hides the rows of a loss from the search for regions.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

aten = torch.ops.aten
# A padded matmul is faster, so only one that is shaped like an output projection is unpadded. A
# lower ratio would slow ordinary layers, and a higher one would miss small vocabularies.
_MIN_LONGEST_TO_SHORTEST_SIDE = 4


def shape_of(node: Any) -> tuple[int, ...] | None:
    """Return the node's shape, or None unless it is a strided tensor of a static size."""
    value = node.meta.get("val") if isinstance(node, fx.Node) else None
    if not isinstance(value, torch.Tensor) or value.layout is not torch.strided:
        return None
    return tuple(value.shape) if all(type(size) is int for size in value.shape) else None


def is_widening(product: fx.Node) -> bool:
    """Return whether the matmul's dimensions are as uneven as an output projection's."""
    sizes = [size for factor in product.args[-2:] for size in shape_of(factor) or (1,)]
    return max(sizes) >= _MIN_LONGEST_TO_SHORTEST_SIDE * min(sizes)


def padded_products(graph: fx.Graph) -> list[fx.Node]:
    """Return the matmuls whose operands are padded with zeros in a way that `unpad` can undo."""
    products = (n for n in graph.nodes if n.target in (aten.mm.default, aten.addmm.default))
    return [node for node in products if _unpadded(node)]


def unpad(product: fx.Node) -> None:
    """Remove a matmul's padding in place. It keeps its name and replaces the slices after it."""
    found = _unpadded(product)
    assert found is not None
    (operands, slices), padded = found, product.all_input_nodes
    product.args = tuple(operands)
    with (example := product.meta["val"]).fake_mode:
        product.meta["val"] = example.new_empty(shape_of(slices[-1] if slices else product))
    for node in reversed(slices):
        node.replace_all_uses_with(product)
        product.graph.erase_node(node)
    for node in padded:
        if not node.users:
            product.graph.erase_node(node)


def _unpadded(product: fx.Node) -> tuple[list[fx.Node], list[fx.Node]] | None:
    """Return the operands before padding and the slices that trim the result, or else None."""
    given: Any = product.args
    operands = [*map(_without_zeros, given)]
    shapes: list[Any] = [shape_of(node) for node in operands]
    if operands[-2:] == [*given[-2:]] or None in shapes:
        return None
    *bias, (rows, inner), (other_inner, columns) = shapes
    # A padded bias that is shorter than a row would be broadcast in place of its zeros.
    is_bias_whole = operands[0] is given[0] or all(each[-1] == columns for each in bias)
    if (
        inner != other_inner
        or not is_bias_whole
        or any(x not in ((), (1,), (columns,)) for x in bias)
    ):
        return None
    end, slices = product, []
    while shape_of(end) != (rows, columns):
        end = next(iter(end.users)) if len(end.users) == 1 else product
        if (
            end.target is not aten.slice.Tensor
            or end.args[2] != 0
            or end.args[4:] not in ((), (1,))
        ):
            return None
        slices.append(end)
    return operands, slices


def _without_zeros(node: fx.Node) -> fx.Node:
    """Return what the node was before zeros were appended to its rows or columns."""
    args: Any = node.args
    if node.target is aten.constant_pad_nd.default and args[2:] in ((), (0,)):
        is_trailing = all(type(x) is int and x >= 0 for x in args[1]) and not any(args[1][::2])
        return args[0] if is_trailing else node
    if node.target is aten.cat.default and len(args[0]) == 2:
        first, zeros = args[0]
        return first if zeros.target is aten.full.default and zeros.args[1] == 0 else node
    return node
