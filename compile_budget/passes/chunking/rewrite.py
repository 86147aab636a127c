"""Rewrite the joint graph to do an output projection and its loss some rows at a time.

The forward and the backward each get their own pass over the chunks. Logits that the model
returns stay whole, and the backward makes its chunks anew so that it need not keep them.
"""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx
from torch._inductor.pattern_matcher import stable_topological_sort
from torch.utils.checkpoint import CheckpointPolicy

from compile_budget.ir.hazards import hazard_of
from compile_budget.ir.nodes import RULE_KEY, STAYS_KEY, call_like, is_backward
from compile_budget.ir.ops import ACCUMULATES_KEY, SCATTERS_INTO_KEY
from compile_budget.passes.chunking.logits import (
    Logits,
    Role,
    is_widening,
    logits_in,
    shape_of,
    transposed,
)
from compile_budget.passes.chunking.padding import padded_products, unpad
from compile_budget.passes.interface import Context, Declined
from compile_budget.passes.scatters import unmask_scatters

aten = torch.ops.aten
_TAGS = ("recompute", "ac_graph_id", RULE_KEY)
_LEAST_CLASSES_PER_ROW = 4


def chunk_the_loss(graph: fx.Graph, context: Context) -> tuple[fx.Graph, int]:
    """A rewritten copy, and its number of chunks."""
    graph, logits = _unpadded_copy(graph, context)
    _chunk(graph, logits, context, late={})
    return graph, logits.chunks


def finish_a_tied_head_last(graph: fx.Graph, context: Context) -> tuple[fx.Graph, int]:
    """A tied head's gradient would wait through the whole backward for the embedding's.

    In this copy the projection's input waits, and the chunks are made once more at the end.
    """
    graph, logits = _unpadded_copy(graph, context)
    late = {
        total: sum_
        for total in logits.totals
        if total.target is aten.mm.default and is_backward(total) and (sum_ := _later_sum(total))
    }
    if not late:
        raise Declined("the head's gradient is added to no other")
    if max(shape_of(next(iter(late))) or ()) < _LEAST_CLASSES_PER_ROW * logits.rows.count:
        raise Declined("the head's gradient is little larger than its input")
    _chunk(graph, logits, context, late)
    return graph, len(late)


def _later_sum(node: fx.Node) -> fx.Node | None:
    """Past views and casts."""
    while len(node.users) == 1:
        (node,) = node.users
        if len(node.all_input_nodes) > 1:
            return (
                node if node.target is aten.add.Tensor or SCATTERS_INTO_KEY in node.meta else None
            )
    return None


def _unpadded_copy(graph: fx.Graph, context: Context) -> tuple[fx.Graph, Logits]:
    joint = context.joint
    assert joint is not None
    forward_names = {node.name for node in joint.forward_nodes(())}
    if not padded_products(graph):  # Most graphs decline, and need no copy.
        logits_in(graph, forward_names, context.least_bytes)
    graph = copy.deepcopy(graph)
    for product in padded_products(graph):
        if is_widening(product):
            unpad(product)
    return graph, logits_in(graph, forward_names, context.least_bytes)


def _chunk(graph: fx.Graph, logits: Logits, context: Context, late: dict[fx.Node, fx.Node]) -> None:
    """`late` has the totals that are made just before some node, and not with the others."""
    joint = context.joint
    assert joint is not None
    forward_names = {node.name for node in joint.forward_nodes(())}
    forward = {node for node in graph.nodes if node.name in forward_names}
    incoming_names = {node.name for node in joint.info.tangents_closure}
    for is_forward in (True, False):
        nodes = list(graph.nodes)
        readers = logits.by_row | logits.totals
        ends = [node for node in nodes if node in readers and (node in forward) == is_forward]
        if not ends:
            continue
        # Whatever lies between them may be moved.
        for node in filter(hazard_of, nodes[nodes.index(ends[0]) : nodes.index(ends[-1])]):
            raise Declined(f"{node.name} lies inside the loss, and must not be moved")
        whole = _ancestors(graph.output_node(), logits.wide) if is_forward else set()
        remade = set() if is_forward else {n for n in logits.wide if n.name not in incoming_names}
        split = (logits.wide - whole) | _following(ends, logits)
        for total in (end for end in ends if end in late):
            # With equal bounds, PyTorch would merge these chunks with the others.
            again = replace(logits, chunks=logits.chunks + 1)
            _rewrite(again, [total], split, remade, before=late[total])
            for node in set(graph.nodes).difference(nodes):
                node.meta[STAYS_KEY] = True
        if ends := [end for end in ends if end not in late]:
            _rewrite(logits, ends, split, remade, before=ends[-1].next)
        stable_topological_sort(graph)
    unmask_scatters(graph)


def _ancestors(start: fx.Node, among: frozenset[fx.Node]) -> set[fx.Node]:
    found, stack = set(), [start]
    while stack:
        sources = [n for n in stack.pop().all_input_nodes if n in among and n not in found]
        found.update(sources)
        stack += sources
    return found


def _following(ends: Sequence[fx.Node], logits: Logits) -> set[fx.Node]:
    """Row statistics and what is made from them, which a chunk may need again."""
    found = set(logits.by_row.intersection(ends))
    stack = list(found)
    while stack:
        users = [u for u in stack.pop().users if u not in found and u not in logits.wide]
        users = [u for u in users if logits.rows.role(u) not in (None, Role.PRODUCT)]
        found.update(users)
        stack += users
    return found


def _rewrite(
    logits: Logits,
    ends: Sequence[fx.Node],
    split: frozenset[fx.Node],
    remade: set[fx.Node],
    before: fx.Node,
) -> None:
    graph, count, chunks = ends[0].graph, logits.rows.count, logits.chunks
    parts: dict[fx.Node, list[fx.Node]] = {end: [] for end in ends}
    with graph.inserting_before(before):
        for index in range(chunks):
            bounds = count * index // chunks, count * (index + 1) // chunks
            chunk = _Chunk(logits, split, remade, *bounds)
            for end, made in parts.items():
                if end in logits.totals:
                    made[:] = [chunk.added_to(made[0] if made else None, end)]
                else:
                    made.append(chunk.of(end))
        for end, made in parts.items():
            joined = made[0] if end in logits.totals else call_like(end, aten.cat.default, made)
            end.replace_all_uses_with(call_like(end, aten.view.default, joined, shape_of(end)))


class _Chunk:
    """Makes the nodes for one range of rows. Each is a matrix."""

    def __init__(
        self,
        logits: Logits,
        split: frozenset[fx.Node],
        remade: set[fx.Node],
        start: int,
        stop: int,
    ) -> None:
        self._rows, self._split, self._remade = logits.rows, split, remade
        self._start, self._stop = start, stop
        self._made: dict[fx.Node, fx.Node] = {}

    def of(self, node: Any) -> fx.Node:
        if node not in self._made:
            self._made[node] = self._computed(node) if node in self._split else self._sliced(node)
        return self._made[node]

    def added_to(self, total: fx.Node | None, end: fx.Node) -> fx.Node:
        first: Any = end.args[0]
        if end.target is not aten.mm.default:
            over = [0, 1] if end.target is aten.sum.default else [0]
            part = call_like(end, aten.sum.dim_IntList, self.of(first), over, **end.kwargs)
            return part if total is None else call_like(end, aten.add.Tensor, total, part)
        upright = transposed(first) or call_like(end, aten.permute.default, first, [1, 0])
        factors = (
            call_like(end, aten.permute.default, self.of(upright), [1, 0]),
            self.of(end.args[1]),
        )
        if total is None:
            return call_like(end, aten.mm.default, *factors)
        total = call_like(end, aten.addmm.default, total, *factors)
        total.meta[ACCUMULATES_KEY] = True
        return total

    def _sliced(self, node: fx.Node) -> fx.Node:
        if len(shape_of(node) or ()) != 2 or not self._rows.has_columns(node):
            width = self._rows.width(node)
            if not node.meta["val"].is_contiguous():
                node = call_like(
                    node, aten.clone.default, node, memory_format=torch.contiguous_format
                )
            node = call_like(node, aten.view.default, node, [self._rows.count, width])
        return call_like(node, aten.slice.Tensor, node, 0, self._start, self._stop)

    def _computed(self, node: fx.Node) -> fx.Node:
        role, (first, *others) = self._rows.role(node), node.args
        size = [self._stop - self._start, self._rows.width(node)]
        if role is Role.RESHAPE:
            return self.of(first)
        if role is Role.CONSTANT:
            return call_like(node, node.target, size, *others, **node.kwargs)
        args: Any
        kwargs: Any = node.kwargs
        if role is Role.EXPAND:
            args = self._operand(first, node), size
        elif role is Role.REDUCTION:
            args = self.of(first), 1 if node.target is aten.argmax.default else [1], True
        elif role is Role.INDEXED:
            args = self.of(first), 1, *fx.map_arg(others[1:], self.of)
        elif role is Role.PRODUCT:
            args = *node.args[:-2], self.of(node.args[-2]), node.args[-1]
        else:
            args, kwargs = fx.map_arg((node.args, kwargs), lambda x: self._operand(x, node))
            kwargs = {key: value for key, value in kwargs.items() if key != "memory_format"}
        part = call_like(node, node.target, *args, **kwargs)
        part.meta |= {key: node.meta[key] for key in _TAGS if key in node.meta}
        if node in self._remade and role is not Role.EXPAND:
            part.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
            part.meta[RULE_KEY] = "the backward makes each chunk of the logits anew"
        return part

    def _operand(self, source: Any, reader: fx.Node) -> fx.Node:
        if not self._rows.is_shared(source, reader):
            return self.of(source)
        shape = shape_of(source) or ()
        return (
            call_like(reader, aten.view.default, source, shape[-1:]) if len(shape) > 2 else source
        )
