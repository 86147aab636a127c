"""The Diff page: two plans of one graph, side by side."""

from __future__ import annotations

from collections.abc import Callable

import pandas as pd
import streamlit as st

from compile_budget.log import Row
from compile_budget.log.plans import is_planned, warnings_of
from compile_budget.log.queries import ceiling, module_label
from compile_budget.log.reader import Log
from compile_budget.units import format_bytes

from . import address, diff_data, moves, pickers, plan_charts, plan_data, widgets
from .names import short_modules
from .plan_labels import label_of, outcome
from .tables import NODE_WIDTH, Column, unit_for
from .widgets import chart

_FIGURES: dict[str, tuple[str, Callable[[float], str]]] = {
    "predicted_peak": ("Predicted peak", lambda size: ceiling(int(size))),
    "saved": ("Saved for backward", lambda size: format_bytes(int(size))),
    "predicted_seconds": ("Predicted time", lambda seconds: f"{seconds * 1e3:,.1f} ms"),
    "measured_peak": ("Measured peak", lambda size: ceiling(int(size))),
    "measured_time": ("Measured time ratio", "{:.2f}".format),
}


def show(log: Log) -> None:
    """Draw the Diff page for the two plans that the reader picks."""
    if not (picked := pickers.pick_plan(log, "Plan A")):
        return
    a, plans = picked
    if not (is_planned(a) and (others := diff_data.partners(a, plans))):
        lack = "A diff needs two plans of one graph, on one device and at one size."
        edited = " The model's other plans differ in one of those." * (len(plans) > 1)
        widgets.show_how_to_fill(log, lack + edited, "--solvers peak --budgets 0.5,0.2")
        return
    # A plan B that was chosen stays, unless the new plan A cannot be set against it.
    if any(x["graph_id"] == address.value("other") and x not in others for x in plans):
        address.show("other", stays=False)
    default = diff_data.most_unlike(a, others)
    b = pickers.pick_among(st.columns([2, 5])[1], "Plan B", "other", others, default)
    _show_figures(a, b, log)
    _show_timelines(log, a, b)
    _show_moves(*(moves.moves_of(plan, log) for plan in (a, b)))
    decisions = [log.details("decisions", plan["graph_id"]) for plan in (a, b)]
    if any(rows.empty for rows in decisions):
        st.warning("The log has no readable decisions for one of these plans.")
        return
    _show_flips(diff_data.flips(*map(plan_data.nodes_frame, decisions)))


def _show_figures(a: Row, b: Row, log: Log) -> None:
    measurements = log.rows("measurements")
    before, after = (diff_data.figures(x, outcome(x, log), measurements) for x in (a, b))
    for place, (name, (title, write)) in zip(st.columns(5), _FIGURES.items(), strict=True):
        old, new = before[name], after[name]
        if old is None or new is None:
            continue
        is_changed = write(old) != write(new)
        change = f"{new / old - 1:+.1%}" if old and is_changed else None
        # A change in measured time gets no colour, as it may be noise.
        place.metric(
            f"{title} of B",
            write(new),
            change or ("more" if is_changed else "same"),
            "inverse" if is_changed and name != "measured_time" else "off",
            delta_arrow="auto" if is_changed else "off",
            delta_description=f"A: {write(old)}",
        )


def _show_timelines(log: Log, a: Row, b: Row) -> None:
    timelines = [log.details("timelines", plan["graph_id"]) for plan in (a, b)]
    if any(timeline.empty for timeline in timelines):
        st.warning("The log has no readable timeline for one of these plans.")
        return
    unit = unit_for(plan["predicted_peak_bytes"] for plan in (a, b))
    steps = [plan_data.timeline_steps(timeline, unit) for timeline in timelines]
    lines = [plan_data.reference_lines(plan, unit) for plan in (a, b)]
    lines = [each[each["is_limit"]] for each in lines]
    top = max(map(plan_charts.highest, steps, lines))
    for index, place in enumerate(st.columns(2, gap="medium")):
        plan = (a, b)[index]
        with place:
            st.text(f"{'AB'[index]}: {label_of(plan)}, {outcome(plan, log).verdict()}")
            hand_overs = log.details("hand_overs", (a, b)[index]["graph_id"])
            stages = plan_data.stages_frame(hand_overs, unit)
            chart(plan_charts.timeline(steps[index], lines[index], stages, unit, top))
            widgets.show_warnings(warnings_of(plan))


def _show_moves(a: pd.DataFrame, b: pd.DataFrame) -> None:
    if (found := moves.changed(a, b)).empty:
        return
    st.subheader("Tiles, hand-overs and the host that differ", anchor=False)
    unit = unit_for(found["spared"].dropna())
    rows = moves.with_units(found, unit).assign(place=short_modules(found["module"]))
    widgets.table(rows, {"plan": Column("In")} | moves.columns(unit), tallest=248)
    st.caption(moves.EXPLAINED)


def _show_flips(flips: pd.DataFrame) -> None:
    st.subheader("Nodes that flipped", anchor=False)
    if flips.empty:
        st.info("Both plans save and recompute the same nodes.")
        return
    change, hosted = flips["saved_bytes_change"], int(flips["host_bytes_change"].sum())
    on_the_host = f" {'AB'[hosted > 0]} has {format_bytes(abs(hosted))} more on the host."
    summary, button = st.columns([5, 1], vertical_alignment="center")
    summary.text(
        f"{len(flips):,} nodes differ. B saves {(change > 0).sum():,} that A does not "
        f"({format_bytes(int(change[change > 0].sum()))}), and A saves {(change < 0).sum():,} that "
        f"B does not ({format_bytes(int(-change[change < 0].sum()))}), on the device."
        + on_the_host
        * bool(hosted)
    )
    widgets.download(button, flips, "flips.csv")
    unit = unit_for(change.abs().nlargest(1))
    columns = {
        "node": Column("Node", widest=NODE_WIDTH),
        "a": Column("In A"),
        "b": Column("In B"),
        "size": Column(f"Saved ({unit.name})", "%+.2f"),
        "ms": Column("Time (ms)", "%+.3f"),
        "place": Column("Module"),
    }
    shown = flips.assign(
        place=short_modules(flips["module"]),
        a=diff_data.with_reruns(flips["decided_a"], flips["recomputations_a"]),
        b=diff_data.with_reruns(flips["decided_b"], flips["recomputations_b"]),
        size=change.where(change != 0) / unit.bytes,
        ms=flips["seconds_change"].where(flips["seconds_change"] != 0) * 1e3,
    )
    node = widgets.pick_row("node", shown, shown["node"], columns, 428)
    st.caption("Changes are from A to B. Times are the cost model's, for each op on its own.")
    left, right = st.columns(2, gap="medium")
    if node is not None:
        with left.container(border=True, key="node"):
            reasons = {side: node[f"reason_{side.lower()}"] for side in "AB"}
            facts = {
                "Node": f"{node['node']} = {node['op']}",
                "Module": module_label(node["module"]),
            }
            facts |= {
                f"In {side}": f"{node[side.lower()]}: {x}" for side, x in reasons.items() if x
            }
            widgets.show_facts(facts | {"Source": widgets.source_text(node["source"])})
    totals = diff_data.saved_change_by_op(flips, unit)
    if len(totals):
        with right:
            chart(plan_charts.flips_by_op(totals, unit))
