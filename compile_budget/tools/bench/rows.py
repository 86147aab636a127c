"""Build and log the rows of the `measurements` table."""

from __future__ import annotations

import os
from collections.abc import Sequence
from datetime import datetime, timezone

import torch

from compile_budget.config.options import Options
from compile_budget.device import device_at
from compile_budget.diagnostics.messages import cause_of
from compile_budget.diagnostics.records import Record, option_columns, run_id
from compile_budget.log import Row
from compile_budget.log.appending import append
from compile_budget.log.queries import limit_label
from compile_budget.log.schema import BASELINES
from compile_budget.tools.bench.measure import is_out_of_memory
from compile_budget.tools.bench.workloads import Workload


def label_of(row: Row) -> str:
    """Return a set-up's name, such as "peak 0.5", from its solver and its limit."""
    limit = limit_label(row.get("activation_memory_budget"), row.get("peak_memory"))
    return f"{row['solver']} {limit}".strip()


def failure_row(error: Exception) -> Row:
    """Return the `status` and `error` columns of a set-up that raised `error`."""
    return {
        "status": "out_of_memory" if is_out_of_memory(error) else "failed",
        "error": cause_of(error),
    }


def workload_columns(workload: Workload) -> Row:
    dtype = str(next(workload.model.parameters()).dtype).removeprefix("torch.")
    return {"device": device_at(workload.device).label, "shapes": workload.shapes, "dtype": dtype}


def machine() -> str:
    """Describe this machine by its processor and not its name, so that like ones are compared."""
    return f"{os.cpu_count()} cores of {torch.cpu.get_capabilities()['cpu_name']}"


def logged(options: Options, model: str, row: Row) -> Row:
    """Add the columns that describe this run to `row`, write it to the log, and return it."""
    row = row | ({} if row["solver"] in BASELINES else option_columns(options))
    row |= {
        "machine": machine(),
        "run_id": run_id(),
        "created": datetime.now(timezone.utc),
        "model": model,
        "compiler": options.compiler,
        "torch_version": str(torch.__version__),
        "threads": torch.get_num_threads(),
    }
    append(options.log_dir, {"measurements": [row]})
    return row


def totals(records: Sequence[Record]) -> Row:
    """Return the columns of `measurements` that sum up the records of a step's graphs.

    With several graphs there is no predicted peak, as no one graph's prediction describes the step.
    """
    graphs = [record["graphs"][0] for record in records]
    sums = ("saved_bytes", "recomputed_flops", "plan_seconds")
    return {column: sum(graph.get(column, 0) for graph in graphs) for column in sums} | {
        "graph_ids": [graph["graph_id"] for graph in graphs],
        "predicted_peak_bytes": graphs[0].get("predicted_peak_bytes") if len(graphs) == 1 else None,
        "fits": all(graph["fits"] for graph in graphs),
    }
