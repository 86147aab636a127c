"""What each knapsack solver takes on the example log's graphs, as the Solvers page measures it."""

import argparse

from benchmarks import results
from compile_budget.dashboard import live_solving, solver_data
from compile_budget.log.folders import EXAMPLE
from compile_budget.log.reader import Log
from compile_budget.units import GIB

_MOST_SECONDS = 60


def measure(_: argparse.Namespace) -> None:
    """The capacity is half of the items' weight."""
    log, rows = Log(EXAMPLE), []
    graphs = {plan["model"]: plan for plan in log.rows("graphs") if plan["solver"] == "dp"}
    live_solving.start_server()
    for model in sorted(graphs, key=str.lower):
        items = log.details("knapsacks", graphs[model]["graph_id"])
        weights = items["weight"].tolist()
        instance = live_solving.LoggedKnapsack(weights, items["value"].tolist(), sum(weights) // 2)
        *_, answers = live_solving.solve_with_each(instance, _MOST_SECONDS, 4 * GIB)
        solved = solver_data.results(instance, answers).set_index("solver")
        cells = {name: f"{x.solve_ms:,.0f} / {x.ram_mib:.1f}" for name, x in solved.iterrows()}
        gap = {"greedy's gap": f"{solved['gap_percent']['greedy']:.2f}%"}
        rows.append({"model": model, "items": len(items)} | cells | gap)
    results.store("tables", "real-knapsacks", rows)
