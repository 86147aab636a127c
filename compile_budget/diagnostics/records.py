"""Turn a chosen plan into log rows, which hold no reference to the trace."""

from __future__ import annotations

import json
from collections.abc import Sequence
from datetime import datetime, timezone

import torch
import torch.distributed as dist

from compile_budget.compat.distributed import default_store
from compile_budget.config.options import Options
from compile_budget.device import device_at
from compile_budget.diagnostics.decisions import decision_rows
from compile_budget.diagnostics.memory import peak_rows, timeline_rows
from compile_budget.diagnostics.strategies import (
    hand_over_rows,
    loss_chunks,
    tile_rows,
    transfer_rows,
    whole_rows,
)
from compile_budget.log import NOT_LOGGED, Row, new_id
from compile_budget.log.queries import file_and_line, module_label
from compile_budget.partition.choice import Choice, Request
from compile_budget.partition.evaluation import Evaluation
from compile_budget.passes import LOSS_IN_CHUNKS, REWRITES
from compile_budget.planning.bound import least_rerun_seconds, rerun_seconds
from compile_budget.verify.evaluated import EvaluationVerdict
from compile_budget.verify.staging import Stages
from compile_budget.verify.verdict import Verdict

Record = dict[str, list[Row]]  # by table name
IN_STAGES, LAZY_OUTPUTS = "backward in stages", "lazy outputs"
_OWN_RUN_ID = new_id()


def run_id() -> str:
    """Return the id that all ranks log this run under.

    The first rank to ask sets it. No rank waits for another, as some may never compile.
    """
    # These two backends have no working store.
    if not _is_distributed() or dist.get_backend() in ("fake", "mpi"):
        return _OWN_RUN_ID
    store = default_store()
    return store.compare_set("compile_budget/run_id", "", _OWN_RUN_ID).decode()


def _is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def tables_of(choice: Choice, verdict: Verdict) -> Record:
    """Return the rows that follow from the plan alone, which can be cached with its code."""
    names, stages = choice.request.capture.names, verdict.stages
    plan = choice.plan.in_stages(stages.planned) if stages else choice.plan
    tiles = tile_rows(choice.translation, choice.plan, names, choice.untiled)
    decisions = decision_rows(choice)
    return {
        "decisions": decisions,
        "timelines": timeline_rows(choice, plan, verdict.memory),
        "peaks": peak_rows(choice, plan, verdict.memory),
        "hand_overs": hand_over_rows(choice, stages) if stages else [],
        "knapsacks": _knapsack_rows(choice),
        "tiles": tiles,
        "left_whole": whole_rows(choice.left_whole, names),
        "transfers": transfer_rows(choice),
        "rewrites": [
            *(_rewrite_row(x.name, _note(choice, x.name, tiles)) for x in REWRITES),
            _stages_row(choice, stages),
        ],
        # Last, so that a graph that is listed has all its details.
        "graphs": [
            _graph_row(choice, verdict)
            | {"loss_chunks": loss_chunks(tiles), "starts_at": _start_of(decisions)}
        ],
    }


def evaluation_tables(
    evaluation: Evaluation, evaluated: EvaluationVerdict, request: Request
) -> Record:
    """Return the rows that can be cached for a graph without gradients, as `tables_of` does."""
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


def record_of(
    tables: Record, request: Request, note: str | None, warnings: Sequence[str] = ()
) -> Record:
    """Return `tables` with the columns of this run added, such as the ids, time and warnings.

    `note` says why the limit may not hold, whatever the graph's own peak. It sets `fits` to False.
    """
    main, capture = "graphs" if "graphs" in tables else "evaluations", request.capture
    graph = tables[main][0] | _run(request.name)
    graph |= {"shapes": capture.shapes, "planned_for": request.planned_for}
    graph |= {"step_id": request.step_id, "note": note, "fits": graph["fits"] and not note}
    graph |= {"warnings": [*warnings], "graph_hash": capture.signature.structure}
    graph |= {"is_part": capture.is_part, **structure_columns(request)}
    ids = {"run_id": run_id(), "graph_id": new_id()}
    tables = tables | {main: [graph]}
    if "rewrites" in tables:
        tables["rewrites"] = [*tables["rewrites"], _rewrite_row(LAZY_OUTPUTS, capture.lazy)]
    return {table: [ids | row for row in rows] for table, rows in tables.items()}


def structure_columns(request: Request) -> Row:
    """Return the columns that describe the model around a graph: its name, dtype and blocks."""
    capture = request.capture
    model = request.options.name or capture.step_name
    return {"outer_model": model, "dtype": capture.dtype, "blocks": capture.blocks or None}


def failure_record(request: Request, device: torch.device, note: str) -> Record:
    """Return the record of a graph that got no plan, with the reason in `note`."""
    return record_of({"graphs": [_setup(request.options, device) | {"fits": False}]}, request, note)


def step_row(name: str, options: Options, device: torch.device, step_id: str | None) -> Row:
    """Return the columns that every row about a whole step starts with."""
    return _run(name) | _setup(options, device) | {"run_id": run_id(), "step_id": step_id}


def rank() -> int:
    return dist.get_rank() if _is_distributed() else 0


def _run(model: str) -> Row:
    return {"created": datetime.now(timezone.utc), "rank": rank(), "model": model}


def _setup(options: Options, device: torch.device) -> Row:
    return {
        "solver": options.solver,
        "activation_memory_budget": options.activation_memory_budget,
        "peak_memory": options.peak_memory,
        "compiler": options.compiler,
        "device": device_at(device).label,
        "torch_version": str(torch.__version__),
        **option_columns(options),
    }


def option_columns(options: Options) -> Row:
    inductor = json.dumps(dict(options.inductor), default=lambda _: NOT_LOGGED, sort_keys=True)
    return {
        "mode": options.mode,
        "save": [*options.save] or None,
        "recompute": [*options.recompute] or None,
        "host_memory": options.host_memory or None,
        "lazy_outputs": options.lazy_outputs or None,
        "inductor_options": inductor if options.inductor else None,
    }


def _start_of(decisions: Sequence[Row]) -> str | None:
    """Return the module and line of a graph's first op, which tell a model's graphs apart."""
    first = next((row for row in decisions if row["decision"] != "input"), None)
    return f"{module_label(first['module'])}, {file_and_line(first['source'])}" if first else None


def _graph_row(choice: Choice, verdict: Verdict) -> Row:
    plan, plain = choice.plan, choice.stock or choice.plain
    as_booleans = _seconds_as_booleans(choice) if choice.is_plain else 0.0
    least_rerun = least_rerun_seconds(plan.graph, plan.peak)
    return _setup(choice.request.options, verdict.device) | {
        "fits": verdict.fits,
        "saved_bytes": plan.saved_bytes,
        "predicted_peak_bytes": verdict.peak,
        "saved_limit_bytes": choice.saved_limit,
        "plain_saved_bytes": plain.saved_bytes,
        "plain_peak_bytes": plain.peak,
        "estimated_seconds": plan.seconds + as_booleans,
        "recompute_seconds": max(plan.seconds - plain.seconds, 0.0),
        "least_rerun_seconds": least_rerun,
        "rerun_gap_seconds": max(rerun_seconds(plan) - least_rerun, 0.0),
        "flops": float(plain.graph.flops),
        # A loop over tiles in the backward recomputes with ops of its own, so add those.
        "recomputed_flops": float(plan.recomputed_flops + plan.graph.flops - plain.graph.flops),
        "plan_seconds": choice.plan_seconds,
        "checked_against_code": verdict.is_counted,
        "knapsack_capacity": choice.knapsack.capacity,
        "approximate": choice.knapsack.approximate,
        "plan_hash": plan.digest + ("" if choice.is_plain else "-fenced"),
    }


def _seconds_as_booleans(choice: Choice) -> float:
    """Return the time that masks cost in PyTorch's own graphs, which store them as booleans."""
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


def _knapsack_rows(choice: Choice) -> list[Row]:
    items, chosen = choice.knapsack, set(choice.knapsack.chosen)
    return [
        {"node": node.name, "weight": weight, "value": value, "chosen": index in chosen}
        for index, (node, weight, value) in enumerate(
            zip(items.nodes, items.weights, items.values, strict=True)
        )
    ]
