"""Replace the part of a region that lies in the forward, or in the backward, with loops."""

from __future__ import annotations

import operator
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from compile_budget.ir.hazards import hazard_of, is_view
from compile_budget.ir.nodes import (
    RULE_KEY,
    builder_like,
    inherit,
    must_recompute,
    must_save,
    names_of,
)
from compile_budget.ir.sizes import concrete
from compile_budget.ir.tiles import TILES, bodies
from compile_budget.passes.interface import Declined
from compile_budget.passes.tiling.axes import PRODUCTS
from compile_budget.passes.tiling.bodies import BodyWriter
from compile_budget.passes.tiling.edges import from_list, laid_out_like
from compile_budget.passes.tiling.regions import Region

LOOP_KEY = "compile_budget_loop"
_TAGS = ("recompute", "ac_graph_id", RULE_KEY)


class Loop(NamedTuple):
    """The metadata of a loop's node, stored under `LOOP_KEY`."""

    region: str  # the name of its first matmul
    is_loss: bool
    widening: float  # the width of what it holds at once, divided by the edge width
    stands_for: tuple[str, ...]  # the nodes whose work it does


class Side:
    """The part of a region that lies in the forward, or the part that lies in the backward.

    `forward` has the forward's nodes, and `is_forward` says which of the two parts this is.
    """

    def __init__(self, region: Region, forward: Collection[fx.Node], is_forward: bool) -> None:
        self.region, self._forward, self._is_forward = region, forward, is_forward
        # Readers outside the region, each with the wide node that it needs whole.
        self.blockers = {
            reader: node
            for node in sorted(self._alive(region.wide))
            for reader in node.users
            if not region.holds(reader) and self._has(node if reader.op == "output" else reader)
        }
        self._whole = set(self.blockers.values())
        for node in sorted(self._alive(region.rows), reverse=True):
            if node in self._whole:
                self._whole.update(x for x in node.all_input_nodes if x in region.rows)

    def _has(self, node: fx.Node) -> bool:
        return (node in self._forward) == self._is_forward

    @staticmethod
    def _alive(nodes: Collection[fx.Node]) -> Iterator[fx.Node]:
        return (node for node in nodes if not node._erased)

    def exits(self) -> list[fx.Node]:
        """Return the nodes that compute something narrow from something wide, in graph order."""
        region = self.region
        narrow = self._alive((region.rows.keys() | region.totals.keys()) - region.wide)
        own = (x for x in narrow if self._has(x) and x not in self._whole)
        return sorted(x for x in own if not region.wide.isdisjoint(x.all_input_nodes))

    def together(self, exits: Sequence[fx.Node]) -> list[fx.Node]:
        """Return the first exit, and all narrow nodes that the same pass over the rows computes."""
        region, wanted = self.region, set(exits)
        inside: dict[fx.Node, None] = {}  # It also gets the wide nodes computed from them.
        later: set[fx.Node] = set()
        node, last = exits[0], max(exits[-1], *(x for e in exits for x in _getitems(e)), exits[0])
        while node is not last.next:
            read = [x for x in node.all_input_nodes if x in inside]
            is_next = region.holds(node) and node not in self._whole and self._has(node)
            is_next &= node.target is operator.getitem or all(map(self._is_passed_on, read))
            is_next &= node.target not in PRODUCTS or not region.wide.isdisjoint(
                node.all_input_nodes
            )
            if not later.isdisjoint(node.all_input_nodes) or (read and not is_next):
                later.add(node)
            elif read or node in wanted:
                inside[node] = None
            node = node.next
        return [node for node in inside if node not in region.wide]

    def _is_passed_on(self, node: fx.Node) -> bool:
        rows = self.region.rows.get(node)
        is_statistic = rows is not None and rows.is_thin(node) and node.target not in PRODUCTS
        return is_statistic or node in self.region.wide

    def loop(
        self, inside: Sequence[fx.Node], context: Any, is_loss: bool, before: fx.Node | None = None
    ) -> fx.Node | None:
        """Replace these nodes with one loop and return it, or None if that would save no memory.

        The loop goes ahead of `before`, or else after the last of the nodes. Raise `Declined` if a
        rule or a hazard forbids it.
        """
        region, graph, like = self.region, inside[0].graph, inside[-1]
        end = before or like.next
        results = [
            x for x in self._read_elsewhere(inside) if isinstance(x.meta["val"], torch.Tensor)
        ]
        writer = BodyWriter(region, set(inside), self._whole, like, context.fuses)
        with graph.inserting_before(end):
            for node in results:
                writer.add_result(node)
            if not (widening := _widening(writer, region, results, context.fuses)):
                return None
            if any(map(must_save, region.wide.intersection(writer.made))):
                raise Declined("a rule asks to save what is inside it")
            if before is None:
                _check_movable(results, end)
            body = writer.body(context.settings)
            bodies.setdefault(body.digest, body)
            rows = concrete(region.rows[region.seeds[0]].total)
            loop = builder_like(like)(TILES, body.digest, rows, *writer.inputs)
            loop.meta |= {
                key: region.seeds[0].meta[key]
                for key in ("nn_module_stack", "stack_trace")
                if key in region.seeds[0].meta
            }
            done = sorted({name for x in (*inside, *writer.made) for name in names_of(x)})
            loop.meta[LOOP_KEY] = Loop(region.seeds[0].name, is_loss, widening, tuple(done))
            for node in filter(must_recompute, results):
                loop.meta |= _tags(node)
            for index, node in enumerate(results):
                part = inherit(graph.call_function(operator.getitem, (loop, index)), node)
                part.meta |= _tags(node) | {"val": loop.meta["val"][index]}
                if node in region.rows:
                    node.replace_all_uses_with(from_list(part, node, region.rows[node]))
                else:
                    node.replace_all_uses_with(laid_out_like(node, part))
        for node in sorted({*inside, *writer.made}, reverse=True):
            if not node.users:
                graph.erase_node(node)
        _move_readers_after(loop, end)
        return loop

    def _read_elsewhere(self, inside: Sequence[fx.Node]) -> list[fx.Node]:
        """Return the nodes of `inside` that the loop must return.

        A wide reader does not count if only the loop's nodes read it, as it is erased with them.
        """
        gone = set(inside)
        for node in sorted(self._alive(self.region.wide), reverse=True):
            if gone.issuperset(node.users):
                gone.add(node)
        return [node for node in inside if not gone.issuperset(node.users)]


def _getitems(node: fx.Node) -> list[fx.Node]:
    return [user for user in node.users if user.target is operator.getitem]


def _tags(node: fx.Node) -> dict[str, Any]:
    return {key: node.meta[key] for key in _TAGS if key in node.meta}


def _widening(writer: BodyWriter, region: Region, results: Sequence[fx.Node], fuses: bool) -> float:
    """Return the width that the loop stores over the edge width, or 0 if it saves no memory.

    Generated code stores little but the results of matmuls.
    """
    computed = [(x, rows) for x, rows in writer.made.items() if rows.is_wide(x) and not is_view(x)]
    stored = [rows.width(x) for x, rows in computed if x.target in PRODUCTS]
    width = sum(stored) or max((rows.width(x) for x, rows in computed if not fuses), default=0)
    leaving = max((region.rows[x].width(x) for x in results if x in region.rows), default=0)
    return width / region.rows[region.seeds[0]].edge if width > leaving else 0.0


def _readers_before(sources: Collection[fx.Node], end: fx.Node) -> list[fx.Node]:
    found, stack = set(), [*sources]
    while stack:
        readers = [x for x in stack.pop().users if x < end and x not in found]
        found.update(readers)
        stack += readers
    return sorted(found)


def _check_movable(results: Collection[fx.Node], end: fx.Node) -> None:
    for node in filter(hazard_of, _readers_before(results, end)):
        raise Declined(f"{node.name} lies inside it, and must not be moved")


def _move_readers_after(loop: fx.Node, end: fx.Node) -> None:
    readers = _readers_before([loop], end)
    if loop in readers:
        raise LookupError(f"{loop.name} would read its own result.")
    for node in sorted(readers, key=lambda node: node < loop):
        end.prepend(node)
