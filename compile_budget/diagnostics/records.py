"""A choice as log rows, free of any reference to the trace."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import datetime, timezone

import torch
import torch.distributed as dist

from compile_budget.config.options import Options
from compile_budget.device import device_at
from compile_budget.diagnostics.decisions import Decisions
from compile_budget.diagnostics.strategies import loss_chunks, tile_rows, transfer_rows, whole_rows
from compile_budget.ir.nodes import input_position
from compile_budget.log import UNNAMED_BYTES, Row, new_id
from compile_budget.partition.choice import Choice, Request
from compile_budget.partition.evaluation import Evaluation
from compile_budget.passes import LOSS_IN_CHUNKS, REWRITES
from compile_budget.planning.explain import live_in, timeline
from compile_budget.planning.simulator import Bytes, Plan
from compile_budget.verify.evaluated import Evaluated
from compile_budget.verify.staging import Stages
from compile_budget.verify.verdict import Verdict

Record = dict[str, list[Row]]
IN_STAGES, LAZY_OUTPUTS = "backward in stages", "lazy outputs"
_OWN_RUN_ID = new_id()


def run_id() -> str:
    """The first rank to ask names the run. No rank waits, as some may never compile."""
    # These two backends have no working store.
    if not _is_distributed() or dist.get_backend() in ("fake", "mpi"):
        return _OWN_RUN_ID
    store = dist.distributed_c10d._get_default_store()
    return store.compare_set("compile_budget/run_id", "", _OWN_RUN_ID).decode()


def _is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def tables_of(choice: Choice, verdict: Verdict) -> Record:
    """The columns that come from the plan, and are the same in every run that makes it."""
    names, stages = choice.request.capture.names, verdict.stages
    plan = choice.plan.in_stages(stages.planned) if stages else choice.plan
    tiles = tile_rows(choice.translation, choice.plan, names)
    return {
        "decisions": Decisions(choice.translation, choice.plan, names).rows(),
        "timelines": _timeline_rows(choice, plan, verdict.memory),
        "peaks": _peak_rows(choice, plan, verdict.memory),
        "hand_overs": _hand_over_rows(choice, stages) if stages else [],
        "knapsacks": _knapsack_rows(choice),
        "tiles": tiles,
        "left_whole": whole_rows(choice.left_whole, names),
        "transfers": transfer_rows(choice.translation, choice.plan, names),
        "rewrites": [
            *(_rewrite_row(x.name, _note(choice, x.name, tiles)) for x in REWRITES),
            _stages_row(choice, stages),
        ],
        # Last, so that a graph that is listed has all its details.
        "graphs": [_graph_row(choice, verdict) | {"loss_chunks": loss_chunks(tiles)}],
    }


def evaluation_tables(evaluation: Evaluation, evaluated: Evaluated, request: Request) -> Record:
    names = request.capture.names
    row = _setup(request.options, evaluated.device) | {
        "fits": evaluated.fits,
        "predicted_peak_bytes": evaluated.peak,
        "plain_peak_bytes": evaluation.plain_peak if evaluation.plan.tilings else evaluated.peak,
        "checked_against_code": evaluated.is_counted,
    }
    return {
        "tiles": tile_rows(evaluation.translation, evaluation.plan, names),
        "left_whole": whole_rows(evaluation.left_whole, names),
        "evaluations": [row],
    }


def record_of(tables: Record, request: Request, note: str | None) -> Record:
    """`note` says why the limit may not hold, whatever the graph's own peak."""
    *_, main = tables
    graph = tables[main][0] | _run(request.name)
    graph |= {"shapes": request.capture.shapes, "planned_for": request.planned_for}
    graph |= {"step_id": request.step_id, "note": note, "fits": graph["fits"] and not note}
    ids = {"run_id": run_id(), "graph_id": new_id()}
    tables = tables | {main: [graph]}
    if "rewrites" in tables:
        tables["rewrites"] = [*tables["rewrites"], _rewrite_row(LAZY_OUTPUTS, request.capture.lazy)]
    return {table: [ids | row for row in rows] for table, rows in tables.items()}


def failure_record(request: Request, device: torch.device, note: str) -> Record:
    return record_of({"graphs": [_setup(request.options, device) | {"fits": False}]}, request, note)


def step_row(name: str, options: Options, device: torch.device, step_id: str | None) -> Row:
    return _run(name) | _setup(options, device) | {"run_id": run_id(), "step_id": step_id}


def _run(model: str) -> Row:
    rank = dist.get_rank() if _is_distributed() else 0
    return {"created": datetime.now(timezone.utc), "rank": rank, "model": model}


def _setup(options: Options, device: torch.device) -> Row:
    return {
        "solver": options.solver,
        "activation_memory_budget": options.activation_memory_budget,
        "peak_memory": options.peak_memory,
        "compiler": options.compiler,
        "device": device_at(device).label,
        "torch_version": str(torch.__version__),
    }


def _graph_row(choice: Choice, verdict: Verdict) -> Row:
    plan, plain = choice.plan, choice.plain
    as_booleans = _seconds_as_booleans(choice) if choice.is_plain else 0.0
    return _setup(choice.request.options, verdict.device) | {
        "fits": verdict.fits,
        "saved_bytes": plan.saved_bytes,
        "predicted_peak_bytes": verdict.peak,
        "saved_limit_bytes": choice.saved_limit,
        "plain_saved_bytes": plain.saved_bytes,
        "plain_peak_bytes": plain.peak,
        "estimated_seconds": plan.seconds + as_booleans,
        "recompute_seconds": max(plan.seconds - plain.seconds, 0.0),
        "flops": float(plain.graph.flops),
        # A backward's loop over tiles has ops of its own for making things again.
        "recomputed_flops": float(plan.recomputed_flops + plan.graph.flops - plain.graph.flops),
        "plan_seconds": choice.plan_seconds,
        "checked_against_code": verdict.is_counted,
        "knapsack_capacity": choice.knapsack.capacity,
        "approximate": choice.knapsack.approximate,
        "plan_hash": plan.digest + ("" if choice.is_plain else "-fenced"),
    }


def _seconds_as_booleans(choice: Choice) -> float:
    """What the masks cost in PyTorch's own graphs, which hold them as booleans."""
    graph, schedule, masks = choice.plan.graph, choice.plan.schedule, choice.translation.masks
    read = [copy for inputs in schedule.slot_inputs for copy in inputs]
    values = (schedule.copy_value[copy] for copy in (*read, *set(read)))
    return sum(graph.sizes[value] for value in values if value in masks) / graph.rates.booleans


def _note(choice: Choice, name: str, tiles: Sequence[Row]) -> int | str:
    note = "plain compile's own graphs run" if choice.is_plain else choice.rewrites[name]
    return loss_chunks(tiles) if name == LOSS_IN_CHUNKS and isinstance(note, int) else note


def _rewrite_row(name: str, note: int | str) -> Row:
    places, reason = (note, None) if isinstance(note, int) else (0, note)
    return {"rewrite": name, "places": places, "reason": reason}


def _stages_row(choice: Choice, stages: Stages | None) -> Row:
    if stages and stages.planned:
        return {"rewrite": IN_STAGES, "places": len(stages.planned) + 1, "reason": None}
    reason = "only a call that adds to gradients has several" if stages and stages.optional else ""
    reason = choice.request.why_one_stage or reason or "one stage is enough"
    return {"rewrite": IN_STAGES, "places": 0, "reason": reason}


def _hand_over_rows(choice: Choice, stages: Stages) -> list[Row]:
    """The last stage has whatever the others left."""
    plan, names = choice.plan, choice.request.capture.parameters
    if not (groups := stages.planned or stages.optional):
        return []
    ends = [*plan.stage_ends(groups), len(plan.memory) - 1]
    numbers = {parameter: number for number, group in enumerate(groups) for parameter in group}
    translation = choice.translation
    layouts = {input_position(x): translation.layouts[x] for x in translation.joint.info.inputs}
    staged = (
        (numbers.get(x, len(groups)), x) for x in stages.outlets.takers.values() if x in names
    )
    return [
        {"stage": number + 1, "step": ends[number], "parameter": names[parameter]}
        | {"bytes": layouts[parameter].touched_bytes, "is_planned": bool(stages.planned)}
        for number, parameter in sorted(staged)
    ]


def _timeline_rows(choice: Choice, plan: Plan, memory: Bytes) -> list[Row]:
    nodes, kinds = choice.translation.op_nodes, timeline(plan, memory)
    parts = {f"{kind}_bytes": sizes.tolist() for kind, sizes in kinds.items()}
    rows = []
    for slot, total in enumerate(memory.tolist()):
        last_node = nodes[plan.schedule.steps[plan.schedule.slot_first_step[slot + 1] - 1]]
        rows.append(
            {column: sizes[slot] for column, sizes in parts.items()}
            | {"step": slot, "total_bytes": total, "node": last_node.name if last_node else ""}
            | {"phase": "forward" if slot < plan.turn_slot else "backward"}
        )
    return rows


def _peak_rows(choice: Choice, plan: Plan, memory: Bytes) -> list[Row]:
    """They add up to the peak, and by kind to the timeline's figures."""
    slot, names = int(memory.argmax()), choice.request.capture.names
    left = {kind: int(sizes[slot]) for kind, sizes in timeline(plan, memory).items()}
    rows = []
    for value, kind in live_in(plan, slot):
        node = choice.translation.value_nodes[value]
        # The code may have freed or overwritten what the simulator still holds.
        if size := min(plan.graph.sizes[value], left[kind]):
            rows.append({"node": node.name, "module": names.of(node), "kind": kind, "bytes": size})
            left[kind] -= size
    unnamed = {"node": UNNAMED_BYTES, "module": ""}
    return rows + [unnamed | {"kind": kind, "bytes": size} for kind, size in left.items() if size]


def _knapsack_rows(choice: Choice) -> list[Row]:
    items, chosen = choice.knapsack, set(choice.knapsack.chosen)
    return [
        {"node": node.name, "weight": weight, "value": value, "chosen": index in chosen}
        for index, (node, weight, value) in enumerate(
            zip(items.nodes, items.weights, items.values, strict=True)
        )
    ]
