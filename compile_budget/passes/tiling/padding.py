"""Inductor pads a card's matmuls to aligned sizes before we see the graph."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

aten = torch.ops.aten
# A padded matmul is faster, so only one that is shaped like an output projection is unpadded.
_LEAST_WIDENING = 4


def shape_of(node: Any) -> tuple[int, ...] | None:
    """None unless it is a plain tensor of a fixed size."""
    value = node.meta.get("val") if isinstance(node, fx.Node) else None
    if not isinstance(value, torch.Tensor) or value.layout is not torch.strided:
        return None
    return tuple(value.shape) if all(type(size) is int for size in value.shape) else None


def is_widening(product: fx.Node) -> bool:
    sizes = [size for factor in product.args[-2:] for size in shape_of(factor) or (1,)]
    return max(sizes) >= _LEAST_WIDENING * min(sizes)


def padded_products(graph: fx.Graph) -> list[fx.Node]:
    products = (n for n in graph.nodes if n.target in (aten.mm.default, aten.addmm.default))
    return [node for node in products if _unpadded(node)]


def unpad(product: fx.Node) -> None:
    """The product keeps its name, and takes the place of the slices that trimmed it."""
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
    """The operands before their padding, and the slices that cut the result back."""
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
    """What the node was before zeros were put after its last row or column."""
    args: Any = node.args
    if node.target is aten.constant_pad_nd.default and args[2:] in ((), (0,)):
        is_trailing = all(type(x) is int and x >= 0 for x in args[1]) and not any(args[1][::2])
        return args[0] if is_trailing else node
    if node.target is aten.cat.default and len(args[0]) == 2:
        first, zeros = args[0]
        return first if zeros.target is aten.full.default and zeros.args[1] == 0 else node
    return node
