"""Find an output projection and its loss, and tell whether they can be done some rows at a time.

Every tensor here is seen as a matrix with one row for each row of the projection. A *wide* one
has a column for each class, as logits do.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import torch
from torch import fx

from compile_budget.ir.hazards import hazard_of
from compile_budget.ir.nodes import must_save, op_name
from compile_budget.passes.interface import Declined

aten = torch.ops.aten
# A transformer's own MLP widens by 4, and dropping whole blocks serves better there.
_LEAST_WIDENING = 5
# Each chunk reads the whole weight again, and adds to the compile time.
MOST_CHUNKS = 16
_RESHAPES = (
    *(aten.view.default, aten._unsafe_view.default, aten.alias.default),
    *(aten.unsqueeze.default, aten.squeeze.dim, aten.squeeze.dims),
)
_REDUCTIONS = (aten.amax.default, aten.sum.dim_IntList, aten.mean.dim, aten.argmax.default)
_INDEXED = (aten.gather.default, aten.scatter.value, aten.scatter.src)


class Role(Enum):
    """How some rows of an op's result come from the same rows of its inputs."""

    RESHAPE = auto()
    POINTWISE = auto()
    EXPAND = auto()
    CONSTANT = auto()
    REDUCTION = auto()  # along each row
    INDEXED = auto()  # along each row
    PRODUCT = auto()  # with a matrix that all rows share


def shape_of(node: Any) -> tuple[int, ...] | None:
    """None unless it is a plain tensor of a fixed size."""
    value = node.meta.get("val") if isinstance(node, fx.Node) else None
    if not isinstance(value, torch.Tensor) or value.layout is not torch.strided:
        return None
    return tuple(value.shape) if all(type(size) is int for size in value.shape) else None


def transposed(node: fx.Node) -> fx.Node | None:
    """The matrix of which this node is the transpose."""
    dimensions: Any = node.args[1] if node.target is aten.permute.default else ()
    return node.all_input_nodes[0] if list(dimensions) == [1, 0] else None


@dataclass(frozen=True)
class Rows:
    count: int

    def has_columns(self, node: Any) -> bool:
        """Whether its last dimension runs along a row."""
        shape = shape_of(node)
        return bool(shape) and shape is not None and math.prod(shape[:-1]) == self.count

    def width(self, node: Any) -> int | None:
        shape = shape_of(node)
        if shape is None or not (self.has_columns(node) or math.prod(shape) == self.count):
            return None
        return math.prod(shape) // self.count

    def is_shared(self, operand: fx.Node, reader: fx.Node) -> bool:
        """Whether broadcasting gives every row of the reader the same operand."""
        shape = shape_of(operand)
        return (
            shape is not None and math.prod(shape[:-1] if self.has_columns(reader) else shape) == 1
        )

    def role(self, node: fx.Node) -> Role | None:
        sources, target = node.all_input_nodes, node.target
        if node.op != "call_function" or hazard_of(node) or self.width(node) is None:
            return None
        if target in _RESHAPES:
            return Role.RESHAPE if self.width(sources[0]) else None
        if target is aten.full.default:
            return None if sources else Role.CONSTANT
        if target in (aten.mm.default, aten.addmm.default):
            has_bias_per_row = target is aten.addmm.default and not self.is_shared(sources[0], node)
            is_product = self.has_columns(node.args[-2]) and not has_bias_per_row
            return Role.PRODUCT if is_product else None
        if target in _REDUCTIONS:
            return Role.REDUCTION if self._runs_along_rows(node) else None
        if target in _INDEXED:
            is_indexed = self._runs_along_rows(node) and all(map(self.has_columns, sources))
            return Role.INDEXED if is_indexed else None
        if not all(self._lines_up(source, node) for source in sources):
            return None
        if target is aten.expand.default:
            return Role.EXPAND
        is_tagged = torch.Tag.pointwise in getattr(target, "tags", ())
        return Role.POINTWISE if is_tagged or op_name(node) == "convert_element_type" else None

    def _lines_up(self, operand: fx.Node, reader: fx.Node) -> bool:
        has_rows = self.has_columns(operand) if self.has_columns(reader) else self.width(operand)
        return bool(has_rows) or self.is_shared(operand, reader)

    def _runs_along_rows(self, node: fx.Node) -> bool:
        source = node.all_input_nodes[0]
        last = len(shape_of(source) or ()) - 1
        return self.has_columns(source) and node.args[1:2] in (
            *((dimension,) for dimension in (last, -1)),
            *(([dimension],) for dimension in (last, -1)),
        )


@dataclass(frozen=True)
class Logits:
    rows: Rows
    bytes: int
    chunks: int
    wide: frozenset[fx.Node]
    # The ops that read wide tensors and make others: row by row, or as a sum over all rows.
    by_row: frozenset[fx.Node]
    totals: frozenset[fx.Node]


def logits_in(graph: fx.Graph, forward: set[str], least_bytes: int) -> Logits:
    """Around the largest matmul among the nodes with these names."""
    products = [n for n in graph.nodes if n.name in forward and op_name(n) in ("mm", "addmm")]
    head = max(reversed(products), key=lambda n: math.prod(shape_of(n) or [0]), default=None)
    if head is None or not (shape := shape_of(head)) or not (given := shape_of(head.args[-2])):
        raise Declined("the forward has no matmul of a fixed size")
    rows, classes = Rows(shape[0]), shape[1]
    if classes < _LEAST_WIDENING * given[1] or rows.count < MOST_CHUNKS or not rows.role(head):
        raise Declined(f"the largest matmul, {head.name}, is not shaped like an output projection")
    size = head.meta["val"].numel() * head.meta["val"].element_size()
    if size < least_bytes:
        raise Declined(f"the logits, {head.name}, are a small part of the peak")

    wide = _connected(head, rows)
    by_row: set[fx.Node] = set()
    totals: set[fx.Node] = set()
    for node in wide:
        for reader in (user for user in node.users if user not in wide):
            if reader.op == "output" and node.name in forward:
                continue
            if transposed(reader) and all(_multiplies(u, reader, 0) for u in reader.users):
                totals.update(reader.users)
            elif _multiplies(reader, node, 1) or _adds_up_rows(reader, rows):
                totals.add(reader)
            elif rows.role(reader) and not (op_name(reader) == "addmm" and reader.args[1] != node):
                by_row.add(reader)
            else:
                raise Declined(f"{reader.name} needs all the rows of {node.name} at once")
    if any(map(must_save, wide)):
        raise Declined("a rule asks to save the logits")
    # Little is gained once a chunk is as small as the projection's input.
    chunks = min(classes // given[1], MOST_CHUNKS)
    return Logits(rows, size, chunks, frozenset(wide), frozenset(by_row), frozenset(totals))


def is_widening(product: fx.Node) -> bool:
    """Whether its sizes could be those of an output projection or of one of its gradients."""
    sizes = [size for factor in product.args[-2:] for size in shape_of(factor) or (1,)]
    return max(sizes) >= (_LEAST_WIDENING - 1) * min(sizes)


def _connected(head: fx.Node, rows: Rows) -> set[fx.Node]:
    wide, stack = {head}, [head]
    while stack:
        node = stack.pop()
        for other in (*node.users, *(() if node is head else node.all_input_nodes)):
            is_wide = other not in wide and rows.width(other) == rows.width(head)
            if is_wide and rows.role(other) not in (None, Role.PRODUCT):
                wide.add(other)
                stack.append(other)
    return wide


def _multiplies(reader: fx.Node, operand: fx.Node, place: int) -> bool:
    """Whether the reader is a matmul that has the operand in this place, and only there."""
    is_product = reader.target is aten.mm.default and shape_of(reader) is not None
    return is_product and reader.args[place] is operand and reader.args[1 - place] is not operand


def _adds_up_rows(node: fx.Node, rows: Rows) -> bool:
    """As the gradient of a bias does."""
    if node.target is aten.sum.default:
        return True
    if node.target is not aten.sum.dim_IntList or not rows.has_columns(node.args[0]):
        return False
    dimensions: Any = node.args[1]
    return sorted(dimensions or ()) == list(range(len(shape_of(node.args[0]) or ()) - 1))
