"""The docs' tables of solvers on real models, from the example log."""

from typing import Any

from benchmarks.results import Rows
from benchmarks.setups import is_steady
from compile_budget.config.options import OWN_KNAPSACKS, PEAK
from compile_budget.log.comparisons import Comparison, comparisons
from compile_budget.log.folders import EXAMPLE
from compile_budget.log.queries import short_name
from compile_budget.log.reader import Log
from compile_budget.log.schema import CHECKPOINT, EAGER, PLAIN
from compile_budget.log.settings import Setting
from compile_budget.units import GIB, MIB

_SOLVERS = (*OWN_KNAPSACKS, PEAK)


def _of(comparison: Comparison, solver: str) -> list[Setting]:
    return [setting for setting in comparison.settings if setting.solver == solver]


def _lowest(comparison: Comparison, has_times: bool) -> dict[str, str]:
    row = {"model": comparison.model}
    for solver in (CHECKPOINT, *_SOLVERS):
        best = min(_of(comparison, solver), key=lambda each: (each.peak_bytes, each.time_ratio))
        row[short_name(solver)] = f"{comparison.peak_ratio(best):.2f}"
        row[short_name(solver)] += f" / {best.time_ratio:.2f}" * has_times
    return row


def _at_limits(comparison: Comparison, has_times: bool) -> Rows:
    rows: dict[int, dict[str, str]] = {}
    for setting in (x for solver in _SOLVERS for x in _of(comparison, solver) if x.peak_memory):
        limit, plain = setting.peak_memory, comparison.plain.peak_bytes
        named = {"model": comparison.model, "limit, MiB": f"{limit // MIB} ({limit / plain:.2f})"}
        quartiles = f"{setting.time_ratio_q1:.2f}-{setting.time_ratio_q3:.2f}"
        met = f"{setting.time_ratio:.2f} ({quartiles})" if has_times else "met"
        rows.setdefault(limit, named)[short_name(setting.solver)] = (
            met if setting.peak_bytes <= limit else f"✗ {setting.peak_bytes / MIB:.0f}"
        )
    return [*rows.values()]


def _at_real_size(comparison: Comparison, plans: dict[str, dict[str, Any]]) -> dict[str, str]:
    row = {"model": f"{comparison.model}, {comparison.shapes.partition(',')[0]}"}
    for solver in (EAGER, PLAIN, CHECKPOINT, *_SOLVERS):
        (setting,) = _of(comparison, solver)
        cell = f"{setting.peak_bytes / GIB:.2f}" if setting.peak_bytes else setting.verdict()
        for plan in map(plans.get, setting.graph_ids):
            cell += f" ({plan['recomputed_flops'] / plan['flops']:.0%})"
        row[short_name(solver)] = cell
    return row


def tables(against_itself: dict[str, Any]) -> dict[str, Rows]:
    log = Log(EXAMPLE)
    found = sorted(comparisons(log), key=lambda each: each.model.lower())
    timed = [each for each in found if each.measured]
    plans = {plan["graph_id"]: plan for plan in log.rows("graphs")}
    has_times = {name: is_steady(again["time_ratio"]) for name, again in against_itself.items()}
    return {
        "solvers-lowest": [_lowest(each, has_times[each.model]) for each in timed],
        "solvers-limits": [
            row for each in timed for row in _at_limits(each, has_times[each.model])
        ],
        "solvers-real-size": [_at_real_size(x, plans) for x in found if not x.measured],
    }
