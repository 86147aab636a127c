"""One log row for every node of the forward."""

from __future__ import annotations

import operator
from collections import Counter
from typing import Any

from torch import fx

from compile_budget.device.layout import Layout
from compile_budget.ir.nodes import base_of
from compile_budget.ir.provenance import ModuleNames, source_line
from compile_budget.ir.sizes import tensors_in
from compile_budget.log import Row
from compile_budget.planning.explain import reasons
from compile_budget.planning.simulator import Plan
from compile_budget.translate.translation import Translation

_UNNEEDED = ("dropped", "the backward does not need it")


class Decisions:
    def __init__(self, translation: Translation, plan: Plan, names: ModuleNames) -> None:
        self.translation, self.plan, self.names = translation, plan, names
        self.reasons = reasons(plan, lambda index: str(translation.op_nodes[index]))
        self.repeats = Counter(plan.repeats)

    def rows(self) -> list[Row]:
        translation, graph = self.translation, self.plan.graph
        nodes = [
            node
            for node in translation.joint.module.graph.nodes
            if node in translation.forward_nodes
            or translation.value_of.get(node) in self.plan.saved
        ]
        rows = list(map(self._row, nodes))
        for state in sorted(translation.rng_states & self.plan.saved):
            node = translation.value_nodes[state]
            rows.append(
                self._row(node)
                | {"node": f"{node.name}_rng_state", "op": "rng_state", "dtype": "uint8"}
                | {"shape": str(graph.sizes[state]), "bytes": graph.sizes[state], "reads": ""}
                | {"decision": "saved", "reason": translation.rules[state]}
                | {"estimated_seconds": 0.0, "recomputations": 0}
            )
        return [row | {"position": position} for position, row in enumerate(rows)]

    def _row(self, node: fx.Node) -> Row:
        translation, graph = self.translation, self.plan.graph
        layouts = tensors_in(translation.layouts[node])
        index, value = translation.op_of.get(node), translation.value_of.get(node)
        if value is not None:
            size = graph.sizes[value]
        else:
            size = sum(layout.bytes for layout in layouts) if node.op != "call_function" else 0
        decision, reason = self._decide(node)
        cost_known = node not in translation.describer.unknown_costs
        if not cost_known:
            reason += "; its cost is unknown, so it is taken to be high"
        return {
            "node": node.name,
            "op": _op_label(node),
            "module": self.names.of(node),
            "source": source_line(node),
            "shape": ", ".join(map(_shape_label, layouts)),
            "dtype": ", ".join(str(x.dtype).removeprefix("torch.") for x in layouts),
            "bytes": size,
            "estimated_seconds": 0.0 if index is None else graph.ops[index].seconds,
            "cost_known": cost_known,
            "decision": decision,
            "reason": reason,
            "recomputations": 0 if index is None else self.repeats[index],
            "reads": " ".join(source.name for source in node.all_input_nodes),
        }

    def _decide(self, node: fx.Node) -> tuple[str, str]:
        translation = self.translation
        base = base_of(node)
        if base.op != "call_function":
            return "input", "a parameter, buffer, input or constant: it is in memory anyway"
        if base is not node:
            return self._decide(base)[0], f"a view of {base.name}, whose row has the bytes"
        if node in translation.value_of:
            return self._decide_value(translation.value_of[node])
        results = sorted(translation.storages([node]))
        outcomes = [self._decide_value(value) for value in results]
        for wanted in ("recomputed", "saved"):
            for value, (decision, reason) in zip(results, outcomes, strict=True):
                if decision == wanted:
                    return decision, f"for its result {translation.value_nodes[value]}: {reason}"
        return _UNNEEDED

    def _decide_value(self, value: int) -> tuple[str, str]:
        if value not in self.reasons:
            return _UNNEEDED
        decision = "saved" if value in self.plan.saved else "recomputed"
        if any(trip.value == value for trip in self.plan.trips):
            return decision, self.reasons[value]
        return decision, self.translation.rules.get(value, self.reasons[value])


def _op_label(node: fx.Node) -> str:
    if node.op != "call_function":
        return node.op
    if node.target is operator.getitem:
        return f"{_op_label(node.all_input_nodes[0])}[{node.args[1]}]"
    target: Any = node.target
    return str(target) if hasattr(target, "namespace") else target.__name__


def _shape_label(layout: Layout) -> str:
    return "x".join(map(str, layout.shape)) or "scalar"
