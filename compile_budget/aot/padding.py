"""Inductor pads a card's matmuls to aligned sizes before we see the graph."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch import fx
from torch._inductor.fx_passes import pad_mm

from compile_budget.aot.logits import shape_of
from compile_budget.aot.sizes import concrete
from compile_budget.aot.workspace import LEAST_ALLOWANCE
from compile_budget.device import device_at

aten = torch.ops.aten
# Halving keeps a size's remainder by this, so that it stays as unaligned as it was.
_ALIGNMENT = 16


@contextmanager
def timed_within(allowance: int) -> Iterator[None]:
    """It times each product with and without padding. A large one is timed at a smaller size."""
    should_pad = pad_mm.should_pad

    def within(match: Any, left: Any, right: Any, op: Any, input: Any = None) -> bool:
        if not (device := device_at(left.device)).is_host:
            room = min(max(allowance, LEAST_ALLOWANCE), device.free_bytes())
            left, right, input = _fitting(room, left, right, input)
        return bool(should_pad(match, left, right, op, input))

    with mock.patch.object(pad_mm, "should_pad", within):
        yield


def _fitting(room: int, left: Any, right: Any, bias: Any) -> tuple[Any, Any, Any]:
    given = (*left.shape, right.shape[-1])

    def needed(sizes: list[int]) -> int:
        *batch, rows, inner, columns = sizes
        elements = math.prod(batch) * (rows * inner + inner * columns + rows * columns)
        return int(2 * elements * left.element_size())

    if needed([*map(concrete, given)]) <= room:
        return left, right, bias
    # A dynamic size is never padded.
    sizes = [x if type(x) is int else -(-concrete(x) // _ALIGNMENT) * _ALIGNMENT for x in given]
    while needed(sizes) > room and (largest := max(sizes)) >= 4 * _ALIGNMENT:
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
