"""Define the log's tables. docs/log.md says what each column means."""

from __future__ import annotations

import pyarrow as pa

from compile_budget.log import OPTION_COLUMNS

VERSION = 1
VERSION_KEY = b"compile_budget_schema_version"
# The values of `measurements.solver` that are not solvers of ours.
EAGER, PLAIN, CHECKPOINT = BASELINES = ("eager", "torch.compile", "checkpoint")
# The parts into which a row of `device_steps` divides its predicted peak.
DEVICE_PARTS = (
    "parameters",
    "state",
    "other",
    "gradients",
    "activations",
    "temporaries",
    "outside",
)

_TEXT, _INT, _FLOAT, _BOOL = pa.string(), pa.int64(), pa.float64(), pa.bool_()
_TEXTS = pa.list_(_TEXT)
_GRAPH = {"run_id": _TEXT, "graph_id": _TEXT}
_REGION = {"region": _TEXT, "module": _TEXT, "source": _TEXT, "bytes": _INT}
_STRUCTURE = {"outer_model": _TEXT, "dtype": _TEXT, "blocks": _TEXTS}
_OPTIONS = dict(zip(OPTION_COLUMNS, (_TEXT, _TEXTS, _TEXTS, _INT, _BOOL, _TEXT), strict=True))
_SETUP = {
    "created": pa.timestamp("us", tz="UTC"),
    "model": _TEXT,
    "solver": _TEXT,
    "activation_memory_budget": _FLOAT,
    "peak_memory": _INT,
    "compiler": _TEXT,
    "device": _TEXT,
    "torch_version": _TEXT,
    "fits": _BOOL,
    "saved_bytes": _INT,
    "predicted_peak_bytes": _INT,
    "recomputed_flops": _FLOAT,
    "plan_seconds": _FLOAT,
    **_OPTIONS,
}
_STEP_COLUMNS = (
    *("created", "model", "solver", "peak_memory", "compiler", "device", "torch_version"),
    *("fits", "predicted_peak_bytes", *OPTION_COLUMNS),
)
_COLUMNS = {
    "graphs": _GRAPH
    | _SETUP
    | {
        "rank": _INT,
        "saved_limit_bytes": _INT,
        "plain_saved_bytes": _INT,
        "plain_peak_bytes": _INT,
        "estimated_seconds": _FLOAT,
        "recompute_seconds": _FLOAT,
        "least_rerun_seconds": _FLOAT,
        "rerun_gap_seconds": _FLOAT,
        "flops": _FLOAT,
        "loss_chunks": _INT,
        "checked_against_code": _BOOL,
        "knapsack_capacity": _INT,
        "approximate": _BOOL,
        "plan_hash": _TEXT,
        "shapes": _TEXT,
        "planned_for": _TEXT,
        "step_id": _TEXT,
        "note": _TEXT,
        "warnings": _TEXTS,
        "graph_hash": _TEXT,
        "starts_at": _TEXT,
        "is_part": _BOOL,
        **_STRUCTURE,
    },
    "steps": {"run_id": _TEXT, "step_id": _TEXT}
    | {column: _SETUP[column] for column in _STEP_COLUMNS}
    | {
        "rank": _INT,
        "plain_peak_bytes": _INT,
        "estimated_seconds": _FLOAT,
        "recompute_seconds": _FLOAT,
        "graphs": _INT,
        "calls": _INT,
        "graph_ids": _TEXTS,
        "note": _TEXT,
        "warnings": _TEXTS,
        **_STRUCTURE,
    },
    "measured_steps": {"run_id": _TEXT, "step_id": _TEXT}
    | {column: _SETUP[column] for column in (*_STEP_COLUMNS, "activation_memory_budget")}
    | {
        "rank": _INT,
        "graph_ids": _TEXTS,
        "shapes": _TEXT,
        "peak_bytes": _INT,
        "inside_bytes": _INT,
        "outside_bytes": _INT,
        "earlier_gradient_bytes": _INT,
        "starts_late": _BOOL,
        "calls": _INT,
        "note": _TEXT,
    },
    "device_steps": {"run_id": _TEXT, "step_id": _TEXT}
    | {column: _SETUP[column] for column in _STEP_COLUMNS if column != "peak_memory"}
    | {"rank": _INT, "batch": _INT, "phase": _TEXT, "shapes": _TEXT, "graph_ids": _TEXTS}
    | {"replanned": _BOOL, "device_memory": _INT, "device_bytes": _INT, "peak_bytes": _INT}
    | {f"{part}_bytes": _INT for part in DEVICE_PARTS}
    | {"note": _TEXT, "warnings": _TEXTS, "recomputed_share": _FLOAT}
    | {"on_miss": _TEXT, "enough_bytes": _INT},
    "outlines": {"run_id": _TEXT, "step_id": _TEXT}
    | {column: _SETUP[column] for column in ("created", "model", "solver", "device", "host_memory")}
    | {"is_estimate": _BOOL, "card": _TEXT, "device_memory": _INT, "dtype": _TEXT}
    | {"batch_size": _INT, "length": _INT, "most_positions": _INT, "resident_bytes": _INT}
    | {"earlier_gradient_bytes": _INT, "update_bytes": _INT, "moved_bytes": _INT}
    | {"flops_per_second": _FLOAT, "bytes_per_second": _FLOAT, "outline": _TEXT},
    "timings": {"run_id": _TEXT, "step_id": _TEXT}
    | {column: _SETUP[column] for column in ("created", "model", "device", "torch_version")}
    | {"rank": _INT, "batch": _INT, "shapes": _TEXT, "graph_ids": _TEXTS, "is_steady": _BOOL}
    | {"seconds": _FLOAT, "estimated_seconds": _FLOAT},
    "calls": _GRAPH
    | {"step_id": _TEXT, "model": _TEXT, "batch": _INT, "position": _INT, "module": _TEXT}
    | {"block": _TEXT, "row": _TEXT, "input": _TEXT, "input_bytes": _INT, "kept_bytes": _INT}
    | {"flops": _FLOAT, "recomputed_flops": _FLOAT},
    "decisions": _GRAPH
    | {
        "position": _INT,
        "node": _TEXT,
        "op": _TEXT,
        "module": _TEXT,
        "source": _TEXT,
        "shape": _TEXT,
        "dtype": _TEXT,
        "bytes": _INT,
        "estimated_seconds": _FLOAT,
        "cost_known": _BOOL,
        "decision": _TEXT,
        "reason": _TEXT,
        "recomputations": _INT,
        "reads": _TEXT,
        "tiles": _INT,
        "on_host": _BOOL,
    },
    "timelines": _GRAPH
    | {
        "step": _INT,
        "phase": _TEXT,
        "node": _TEXT,
        "total_bytes": _INT,
        "saved_bytes": _INT,
        "recomputed_bytes": _INT,
        "gradients_bytes": _INT,
        "temporaries_bytes": _INT,
    },
    "hand_overs": _GRAPH
    | {"stage": _INT, "step": _INT, "parameter": _TEXT, "bytes": _INT, "is_planned": _BOOL}
    | {"module": _TEXT, "source": _TEXT},
    "peaks": _GRAPH
    | {"node": _TEXT, "module": _TEXT, "kind": _TEXT, "bytes": _INT}
    | {"op": _TEXT, "source": _TEXT, "shape": _TEXT, "parameter": _TEXT},
    "knapsacks": _GRAPH | {"node": _TEXT, "weight": _INT, "value": _FLOAT, "chosen": _BOOL},
    "rewrites": _GRAPH | {"rewrite": _TEXT, "places": _INT, "reason": _TEXT},
    "tiles": _GRAPH
    | _REGION
    | {"step": _INT, "phase": _TEXT, "is_loss": _BOOL, "rows": _INT, "tiles": _INT}
    | {"estimated_seconds": _FLOAT, "whole_bytes": _INT, "extra_seconds": _FLOAT},
    "left_whole": _GRAPH | _REGION | {"op": _TEXT, "reason": _TEXT},
    "transfers": _GRAPH
    | {"node": _TEXT, "module": _TEXT, "source": _TEXT, "bytes": _INT}
    | {"made": _INT, "leaves": _INT, "returns": _INT, "needed": _INT, "estimated_seconds": _FLOAT},
    "evaluations": _GRAPH
    | {column: _SETUP[column] for column in (*_STEP_COLUMNS, "activation_memory_budget")}
    | {
        "rank": _INT,
        "plain_peak_bytes": _INT,
        "checked_against_code": _BOOL,
        "shapes": _TEXT,
        "planned_for": _TEXT,
        "step_id": _TEXT,
        "note": _TEXT,
        "warnings": _TEXTS,
    },
    "measurements": {"run_id": _TEXT}
    | _SETUP
    | {
        "status": _TEXT,
        "error": _TEXT,
        "shapes": _TEXT,
        "dtype": _TEXT,
        "threads": _INT,
        "per_block": _BOOL,
        "peak_bytes": _INT,
        "step_seconds": _FLOAT,
        "step_seconds_q1": _FLOAT,
        "step_seconds_q3": _FLOAT,
        "time_ratio": _FLOAT,
        "time_ratio_q1": _FLOAT,
        "time_ratio_q3": _FLOAT,
        "timed_against": _TEXT,
        "rounds": _INT,
        "compile_seconds": _FLOAT,
        "compile_rss_bytes": _INT,
        "solve_rss_bytes": _INT,
        "gradient_check": _TEXT,
        "gradient_error": _FLOAT,
        "same_plan_as": _TEXT,
        "step_id": _TEXT,
        "graph_ids": _TEXTS,
        "machine": _TEXT,
        "blocks": _TEXTS,
        "cpu_share": _FLOAT,
        "self_ratio": _FLOAT,
    },
}
SCHEMAS = {
    table: pa.schema(columns, metadata={VERSION_KEY: str(VERSION)})
    for table, columns in _COLUMNS.items()
}
