"""Build the log's `decisions` table: whether each forward node is saved or recomputed, and why."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator

from torch import fx

from compile_budget.diagnostics.naming import described, traced_name
from compile_budget.ir.nodes import RULE_KEY, base_of, must_recompute
from compile_budget.ir.provenance import ModuleNames
from compile_budget.ir.sizes import tensors_in
from compile_budget.log import Row
from compile_budget.partition.choice import Choice
from compile_budget.passes.tiling.loops import LOOP_KEY
from compile_budget.planning.explain import rate, reasons
from compile_budget.planning.simulator import Plan
from compile_budget.translate.translation import Translation

_UNNEEDED = ("dropped", "the backward does not need it")
_DECIDED = ("decision", "reason", "recomputations", "on_host")


def decision_rows(choice: Choice) -> list[Row]:
    """Return a row for each node of the forward as it was traced.

    A plan with tiles therefore lists the same nodes as one without.
    """
    rows = _Decisions(choice.translation, choice.plan, choice.request.capture.names).rows()
    if choice.plan.tilings:
        rows = [*_rows_as_traced(choice, rows)]
    return [row | {"position": position} for position, row in enumerate(rows)]


def _rows_as_traced(choice: Choice, rows: list[Row]) -> Iterator[Row]:
    """Translate the rows of a tiled graph into rows for the nodes that its loops replace."""
    plan, untiled, names = choice.plan, choice.untiled, choice.request.capture.names
    # For each node, the loops that compute it: their tile count, and whether they are in the
    # backward.
    runs = defaultdict(list)
    for slot, tiling in sorted(plan.tilings.items()):
        for name in choice.translation.node_in(plan, slot).meta[LOOP_KEY].stands_for:
            runs[name].append((tiling.tiles, slot > plan.boundary_slot))
    planned = {row["node"]: row for row in rows}
    for node in filter(untiled.forward_nodes.__contains__, untiled.joint.module.graph.nodes):
        row, own = _facts(node, untiled, names), planned.pop(node.name, None)
        row |= {key: own[key] for key in ("bytes", *_DECIDED)} if own else _decided(*_UNNEEDED)
        if node.name in runs and row["decision"] != "input":
            row |= _in_tiles(node, row, runs[node.name], is_whole=own is not None)
        elif not own:
            row["reason"] = "the loops over tiles do without it"
        yield row
    yield from (row for row in planned.values() if row["bytes"] and row["decision"] != "dropped")


def _in_tiles(node: fx.Node, row: Row, runs: list[tuple[int, bool]], is_whole: bool) -> Row:
    """Return the columns that change for a node that is computed in loops over tiles."""
    tiles, reruns = max(runs)[0], sum(is_backward for _, is_backward in runs)
    if is_whole and (row["decision"] != "dropped" or not reruns):
        return {"tiles": tiles, "recomputations": reruns} if reruns < len(runs) else {}
    first = next((count for count, is_backward in runs if not is_backward), None)
    how = f"the forward makes it {_in(first)}" if first else "the forward does without it"
    again = f"the backward makes it {_in(runs[-1][0])}" if reruns else _UNNEEDED[1]
    if reruns and must_recompute(node) and RULE_KEY in node.meta:
        again += f": {node.meta[RULE_KEY]}"
    elif reruns and row["bytes"]:
        again += f": recomputing it costs {rate(reruns * row['estimated_seconds'], row['bytes'])}"
    decided = _decided("recomputed" if reruns else "dropped", f"{how}, and {again}", reruns)
    return decided | {"tiles": tiles}


def _in(tiles: int) -> str:
    return f"in {tiles} tiles" if tiles > 1 else "whole"


def _decided(decision: str, reason: str, recomputations: int = 0, on_host: bool = False) -> Row:
    return dict(zip(_DECIDED, (decision, reason, recomputations, on_host), strict=True))


def _facts(node: fx.Node, translation: Translation, names: ModuleNames) -> Row:
    """Return a node's columns that do not depend on the plan."""
    index, value = translation.op_of.get(node), translation.value_of.get(node)
    if value is not None:
        size = translation.graph.sizes[value]
    else:
        layouts = tensors_in(translation.layouts[node])
        size = sum(layout.bytes for layout in layouts) if node.op != "call_function" else 0
    return described(node, translation, names) | {
        "bytes": size,
        "estimated_seconds": 0.0 if index is None else translation.graph.ops[index].seconds,
        "cost_known": node not in translation.describer.unknown_costs,
        "reads": " ".join(source.name for source in node.all_input_nodes),
        "tiles": 0,
    }


class _Decisions:
    """The builder of the decision rows for one plan."""

    def __init__(self, translation: Translation, plan: Plan, names: ModuleNames) -> None:
        self.translation, self.plan, self.names = translation, plan, names
        self.reasons = reasons(plan, lambda index: str(translation.op_nodes[index]))
        self.repeats = Counter(plan.repeats)
        self.hosted = {offload.value for offload in plan.offloads}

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
                | {"estimated_seconds": 0.0, **_decided("saved", translation.rules[state])}
            )
        return rows

    def _row(self, node: fx.Node) -> Row:
        translation = self.translation
        row = _facts(node, translation, self.names) | {"node": traced_name(node)}
        decision, reason = self._decide(node)
        reruns = self.repeats[translation.op_of.get(node, -1)]
        if reruns and decision == "dropped":
            decision, reason = "recomputed", "it is on the way to what the backward needs"
        if not row["cost_known"]:
            reason += "; its cost is unknown, so it is taken to be high"
        is_hosted = translation.value_of.get(node) in self.hosted
        return row | _decided(decision, reason, reruns, is_hosted)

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
        if value in self.hosted:
            return decision, self.reasons[value]
        return decision, self.translation.rules.get(value, self.reasons[value])
