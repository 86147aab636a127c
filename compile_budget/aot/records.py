"""A choice as log rows, free of any reference to the trace."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from datetime import datetime, timezone
from typing import Any

import torch

from compile_budget.aot import ranks
from compile_budget.aot.choice import Choice
from compile_budget.aot.decisions import Decisions
from compile_budget.aot.masks import seconds_as_booleans
from compile_budget.aot.provenance import ModuleNames
from compile_budget.aot.subject import Subject
from compile_budget.device import device_at, main_device
from compile_budget.log.schema import Row
from compile_budget.log.writer import new_id
from compile_budget.options import Options
from compile_budget.planning.explain import live_in, timeline

Record = dict[str, list[Row]]


def tables_of(choice: Choice, names: ModuleNames) -> Record:
    """The columns that come from the plan, and are the same in every run that makes it."""
    return {
        "decisions": Decisions(choice.translation, choice.plan, names).rows(),
        "timelines": _timeline_rows(choice),
        "peaks": _peak_rows(choice, names),
        "knapsacks": _knapsack_rows(choice),
        # Last, so that a graph that is listed has all its details.
        "graphs": [_graph_row(choice)],
    }


def record_of(tables: Record, model: str, context: Mapping[str, Any]) -> Record:
    """`context` holds the graph's columns that do not come from its plan."""
    graph = tables["graphs"][0] | _run(model) | dict(context)
    if graph["peak_memory"] is None:
        graph["note"] = None
    graph["fits"] = graph["fits"] and not graph["note"]
    ids = {"run_id": context["run_id"], "graph_id": new_id()}
    tables = tables | {"graphs": [graph]}
    return {table: [ids | row for row in rows] for table, rows in tables.items()}


def failure_record(
    options: Options, subject: Subject, inputs: Sequence[Any], context: Mapping[str, Any]
) -> Record:
    device = main_device(x.device for x in inputs if isinstance(x, torch.Tensor)).place
    row = _run(options.name or subject.name) | _setup(options, device)
    return {"graphs": [row | dict(context) | {"graph_id": new_id(), "fits": False}]}


def step_row(name: str, options: Options, device: torch.device, step_id: str) -> Row:
    return _run(name) | _setup(options, device) | {"run_id": ranks.run_id(), "step_id": step_id}


def _run(model: str) -> Row:
    return {"created": datetime.now(timezone.utc), "rank": ranks.rank(), "model": model}


def _setup(options: Options, device: torch.device) -> Row:
    return {
        "solver": options.solver,
        "activation_memory_budget": options.activation_memory_budget,
        "peak_memory": options.peak_memory,
        "compiler": options.compiler,
        "device": device_at(device).label,
        "torch_version": str(torch.__version__),
    }


def _graph_row(choice: Choice) -> Row:
    options, plan = choice.options, choice.plan
    as_booleans = 0.0 if choice.is_fenced else seconds_as_booleans(choice.translation, plan)
    return _setup(options, choice.translation.device.place) | {
        "fits": choice.fits,
        "saved_bytes": plan.saved_bytes,
        "predicted_peak_bytes": choice.peak,
        "saved_limit_bytes": choice.saved_limit,
        "plain_saved_bytes": choice.plain.saved_bytes,
        "plain_peak_bytes": choice.plain.peak,
        "estimated_seconds": plan.seconds + as_booleans,
        "recompute_seconds": choice.extra_seconds,
        "flops": float(choice.plain.graph.flops),
        "recomputed_flops": float(choice.recomputed_flops),
        "loss_chunks": choice.loss_chunks,
        "plan_seconds": choice.plan_seconds,
        "checked_against_code": choice.count is not None,
        "knapsack_capacity": choice.knapsack.capacity,
        "approximate": choice.knapsack.approximate,
        "plan_hash": plan.digest + ("" if choice.is_plain else "-fenced"),
    }


def _timeline_rows(choice: Choice) -> list[Row]:
    plan, nodes = choice.plan, choice.translation.op_nodes
    parts = {
        f"{kind}_bytes": sizes.tolist() for kind, sizes in timeline(plan, choice.memory).items()
    }
    rows = []
    for slot, total in enumerate(choice.memory.tolist()):
        last_node = nodes[plan.schedule.steps[plan.schedule.slot_first_step[slot + 1] - 1]]
        rows.append(
            {column: sizes[slot] for column, sizes in parts.items()}
            | {"step": slot, "total_bytes": total, "node": last_node.name if last_node else ""}
            | {"phase": "forward" if slot < plan.turn_slot else "backward"}
        )
    return rows


def _peak_rows(choice: Choice, names: ModuleNames) -> list[Row]:
    rows = []
    for value, kind in live_in(choice.plan, int(choice.memory.argmax())):
        node = choice.translation.value_nodes[value]
        size = choice.plan.graph.sizes[value]
        rows.append({"node": node.name, "module": names.of(node), "kind": kind, "bytes": size})
    return rows


def _knapsack_rows(choice: Choice) -> list[Row]:
    items, chosen = choice.knapsack, set(choice.knapsack.chosen)
    return [
        {"node": node.name, "weight": weight, "value": value, "chosen": index in chosen}
        for index, (node, weight, value) in enumerate(
            zip(items.nodes, items.weights, items.values, strict=True)
        )
    ]
