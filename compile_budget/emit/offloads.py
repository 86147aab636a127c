"""Write the nodes that offload saved values to the host and fetch them back."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable

import torch
from torch import fx

from compile_budget.ir.nodes import call_like
from compile_budget.ir.sizes import layout_of
from compile_budget.ir.symbols import product, shape_of
from compile_budget.ir.transfers import ARRIVED, FETCH, SEND, SENT
from compile_budget.planning.simulator import Plan
from compile_budget.translate.translation import Translation

aten = torch.ops.aten


class OffloadWriter:
    """The writer of a plan's offloads into one new graph, a forward or a backward.

    `latest` maps the joint graph's nodes to the new graph's, and is updated when a value returns.
    """

    def __init__(
        self, translation: Translation, plan: Plan, latest: dict[fx.Node, fx.Node], host_bytes: int
    ) -> None:
        self._latest, self._host_bytes = latest, host_bytes
        self.handles: dict[fx.Node, fx.Node] = {}
        self.nodes = {translation.value_nodes[offload.value] for offload in plan.offloads}
        self._flat: dict[fx.Node, fx.Node] = {}
        # For each slot, the (order, method, node) entries to write before it. Waits come after all
        # copies in their direction have started, so that copies overlap.
        self._due: dict[int, list[tuple[int, Callable[[fx.Node], None], fx.Node]]] = defaultdict(
            list
        )
        for value, computed, absences in plan.offloads:
            node = translation.value_nodes[value]
            self._due[computed + 1].append((0, self._send, node))
            self._due[absences[0].leaves + 1].append((1, self._wait_until_sent, node))
            for _, returns, needed in absences:
                self._due[returns].append((2 + needed, self._fetch, node))
                self._due[needed].append((len(plan.memory) + 2, self._wait_until_arrived, node))

    def take_handle(self, node: fx.Node, placeholder: fx.Node) -> None:
        """Turn the backward's placeholder for an offloaded node into one for its handle."""
        with (example := placeholder.meta["val"]).fake_mode:
            placeholder.meta = {"val": example.new_empty(1, dtype=torch.uint8)}
        self.handles[node] = placeholder
        del self._latest[node]

    def write_before(self, slot: int) -> None:
        """Append the copies and waits that are due before this slot."""
        for _, write, node in sorted(self._due[slot], key=lambda due: due[0]):
            write(node)

    def _send(self, node: fx.Node) -> None:
        value = self._latest[node]
        ordered = call_like(value, aten.permute.default, value, _order_in_memory(node))
        flat = self._flat[node] = call_like(value, aten.view.default, ordered, [-1])
        self.handles[node] = call_like(value, SEND, flat, self._host_bytes)

    def _wait_until_sent(self, node: fx.Node) -> None:
        handle = self.handles[node]
        self.handles[node] = call_like(handle, SENT, handle, self._flat.pop(node))

    def _fetch(self, node: fx.Node) -> None:
        handle, size = self.handles[node], product(shape_of(node))
        self._flat[node] = call_like(handle, FETCH, handle, size, node.meta["val"].dtype)

    def _wait_until_arrived(self, node: fx.Node) -> None:
        flat, order, shape = self._flat.pop(node), _order_in_memory(node), shape_of(node)
        flat = call_like(flat, ARRIVED, flat)
        ordered = call_like(flat, aten.view.default, flat, [shape[axis] for axis in order])
        back = [order.index(axis) for axis in range(len(order))]
        self._latest[node] = call_like(flat, aten.permute.default, ordered, back)


def _order_in_memory(node: fx.Node) -> list[int]:
    strides = layout_of(node.meta["val"]).strides
    return sorted(range(len(strides)), key=lambda axis: -strides[axis])
