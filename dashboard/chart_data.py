"""Log rows reshaped for the pages, apart from any drawing."""

from __future__ import annotations

import pandas as pd

from compile_budget.log.queries import limit_label
from compile_budget.solvers import HIRSCHBERG
from compile_budget.units import MIB


def short_names(solvers: pd.Series) -> pd.Series:
    return solvers.str.replace(HIRSCHBERG, "hirschberg")


def limits(rows: pd.DataFrame) -> list[str]:
    return list(map(limit_label, rows["activation_memory_budget"], rows["peak_memory"]))


def run_labels(measurements: pd.DataFrame) -> dict[str, str]:
    """One model's runs, newest first. A run has one device, batch and dtype."""
    runs = (
        measurements.sort_values("created", ascending=False)
        .drop_duplicates("run_id")
        .fillna({"device": "", "dtype": "", "shapes": ""})
    )
    return {
        run.run_id: f"{run.created:%Y-%m-%d %H:%M:%S} UTC · {run.device} · {run.dtype} · "
        f"{run.compiler} · inputs {run.shapes}"
        for run in runs.itertuples()
    }


def graph_labels(graphs: pd.DataFrame) -> dict[str, str]:
    graphs = graphs.sort_values("created", ascending=False)
    rows = zip(graphs.itertuples(), short_names(graphs["solver"]), limits(graphs), strict=True)
    return {
        graph.graph_id: f"{solver} {limit} · {graph.device} · {graph.graph_id}"
        for graph, solver, limit in rows
    }


def points(run: pd.DataFrame) -> pd.DataFrame:
    """Times come from the paired ratios, so that drift between set-ups does not show as a cost."""
    run = run.sort_values("created")
    references = run[run["time_ratio"].notna()].head(1)["step_seconds"]
    scale = 1e3 * float(references.iloc[0]) if len(references) else float("nan")
    notes = run["error"].fillna(("same plan as " + short_names(run["same_plan_as"])).fillna(""))
    return pd.DataFrame(
        {
            "solver": short_names(run["solver"]),
            "limit": limits(run),
            "peak": run["peak_bytes"] / MIB,
            "predicted": run["predicted_peak_bytes"] / MIB,
            "time": run["time_ratio"] * scale,
            "time_q1": run["time_ratio_q1"] * scale,
            "time_q3": run["time_ratio_q3"] * scale,
            "ratio": run["time_ratio"],
            "gradients": run["gradient_check"].fillna(""),
            "status": run["status"].where(~run["fits"].eq(False), "does not fit"),
            "note": notes,
        }
    )


def filtered(decisions: pd.DataFrame, kinds: list[str], ops: list[str], text: str) -> pd.DataFrame:
    keep = decisions["decision"].isin(kinds)
    if ops:
        keep &= decisions["op"].isin(ops)
    if text:
        columns = (decisions[column] for column in ("node", "op", "module", "source", "reason"))
        found = [column.str.contains(text, case=False, regex=False) for column in columns]
        keep &= pd.concat(found, axis=1).any(axis=1)
    return decisions[keep]
