"""A choice as log rows, free of any reference to the trace."""

from __future__ import annotations

import hashlib
from datetime import datetime, timezone

import torch
import torch.distributed as dist

from compile_budget.aot.choose import Choice
from compile_budget.aot.decisions import Decisions
from compile_budget.aot.dynamo import Subject
from compile_budget.log.schema import Row
from compile_budget.log.writer import new_id
from compile_budget.planning.explain import live_in, timeline

Record = dict[str, list[Row]]


def device_label(device: torch.device) -> str:
    return f"cuda: {torch.cuda.get_device_name(device)}" if device.type == "cuda" else device.type


def record_of(choice: Choice, subject: Subject, run_id: str) -> Record:
    tables = {
        "decisions": Decisions(choice.translation, choice.plan, subject.names).rows(),
        "timelines": _timeline_rows(choice),
        "peaks": _peak_rows(choice, subject),
        "knapsacks": _knapsack_rows(choice),
        # Last, so that a graph that is listed has all its details.
        "graphs": [_graph_row(choice, subject)],
    }
    ids = {"run_id": run_id, "graph_id": new_id()}
    return {table: [ids | row for row in rows] for table, rows in tables.items()}


def _graph_row(choice: Choice, subject: Subject) -> Row:
    options, plan = choice.options, choice.plan
    program = (plan.schedule.steps, plan.schedule.last_slot, choice.fenced)
    return {
        "created": datetime.now(timezone.utc),
        "rank": dist.get_rank() if dist.is_available() and dist.is_initialized() else 0,
        "model": options.name or subject.name,
        "solver": options.solver,
        "activation_memory_budget": options.activation_memory_budget,
        "peak_memory": options.peak_memory,
        "compiler": options.compiler,
        "device": device_label(choice.translation.device),
        "torch_version": str(torch.__version__),
        "fits": choice.fits,
        "saved_bytes": plan.saved_bytes,
        "predicted_peak_bytes": choice.peak,
        "saved_limit_bytes": choice.saved_limit,
        "plain_saved_bytes": choice.plain.saved_bytes,
        "plain_peak_bytes": choice.plain.peak,
        "estimated_seconds": plan.seconds,
        "recompute_seconds": choice.extra_seconds,
        "flops": float(sum(op.flops for op in plan.graph.ops)),
        "recomputed_flops": float(plan.recomputed_flops),
        "plan_seconds": choice.plan_seconds,
        "checked_against_code": choice.checked_against_code,
        "knapsack_capacity": choice.knapsack.capacity,
        "approximate": choice.knapsack.approximate,
        "plan_hash": hashlib.sha256(repr(program).encode()).hexdigest()[:16],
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


def _peak_rows(choice: Choice, subject: Subject) -> list[Row]:
    rows = []
    for value, kind in live_in(choice.plan, int(choice.memory.argmax())):
        node = choice.translation.value_nodes[value]
        size = choice.plan.graph.sizes[value]
        rows.append(
            {"node": node.name, "module": subject.names.of(node), "kind": kind, "bytes": size}
        )
    return rows


def _knapsack_rows(choice: Choice) -> list[Row]:
    items, chosen = choice.knapsack, set(choice.knapsack.chosen)
    return [
        {"node": node.name, "weight": weight, "value": value, "chosen": index in chosen}
        for index, (node, weight, value) in enumerate(
            zip(items.nodes, items.weights, items.values, strict=True)
        )
    ]
