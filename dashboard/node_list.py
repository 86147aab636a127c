"""A plan's nodes: the map by layer and op, the list, and one node with its reason."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import pandas as pd
import streamlit as st

from compile_budget.log import Row
from compile_budget.log.queries import module_label
from compile_budget.log.schema import SCHEMAS
from compile_budget.units import format_bytes

from . import address, plan_charts, plan_data, widgets
from .names import short_modules
from .tables import NODE_WIDTH, Column, unit_for

_DECISIONS = ("saved", "recomputed", "dropped", "input", plan_data.IN_TILES, plan_data.ON_THE_HOST)
_ALL = "all"
# A taller map is split, so that its headings are on the screen with its rows.
_MOST_LAYERS_UNDER_ONE_HEADING = 24
# The other saved values that a chain starts from are only counted, to keep the sentence short.
_MOST_STARTS_NAMED = 8


def show(plan: Row, nodes: pd.DataFrame) -> None:
    """Draw the map, the filters, the list and the chosen node, for the rows of `nodes_frame`."""
    _show_map(plan, nodes)
    st.subheader("Nodes", anchor=False)
    filters = _ask_filters(nodes)
    rows = plan_data.filtered(nodes, filters).sort_values("bytes", ascending=False, kind="stable")
    unit = unit_for(rows["bytes"].nlargest(1))
    left, right = st.columns([10, 8], gap="medium")
    with left:
        columns = {
            "node": Column("Node", widest=NODE_WIDTH),
            "decided": Column("Decision"),
            "size": Column(unit.name, "%.3f"),
            "place": Column("Module"),
            "family": Column("Op", widest=NODE_WIDTH),
        }
        places = short_modules(nodes["module"], 28)[rows.index]
        shown = rows.assign(size=rows["bytes"] / unit.bytes, place=places)
        wanted = nodes[nodes["node"] == address.value("node")]
        node = widgets.pick_row("node", shown, rows["node"], columns, 488)
        where = ", in {} and {}".format(*filters.cell) if filters.cell else ""
        size = format_bytes(int(rows["bytes"].sum()))
        st.text(f"{len(rows):,} of {len(nodes):,} nodes, {size}{where}")
        buttons = st.container(horizontal=True)
        widgets.download(buttons, rows[SCHEMAS["decisions"].names], "decisions.csv")
        if filters.cell:
            buttons.button("List all cells", on_click=address.choose, args=[["cell"]])
    with right.container(border=True, key="node"):
        if len(wanted) and address.is_new():
            widgets.scroll_to("node")
        if len(wanted) and wanted.index[0] not in rows.index:
            st.caption("The filters hide this node from the list.")
            address.show("node", address.value("node"))
            node = wanted.iloc[0]
        if node is None:
            st.caption("No node matches these filters.")
        else:
            _show_node(nodes, node)


def _show_map(plan: Row, nodes: pd.DataFrame) -> None:
    unit = unit_for(nodes["bytes"][nodes["decision"].isin(_DECISIONS[:2])].nlargest(1))
    cells = plan_data.layer_map(nodes, unit)
    if cells.empty:
        return
    st.subheader("Saved or recomputed, by layer and op", anchor=False)
    tiled, hosted = (round(cells[x].sum() * unit.bytes) for x in ("tiled", "hosted"))
    on_host = (
        f"{plan_charts.HOSTED} marks what waits on the host, {format_bytes(hosted)}."
        if hosted
        else "The plan itself offloads nothing. Device shows whole calls that wait on the host."
    )
    st.caption(
        f"Figures are {unit.name}. {plan_charts.TILED} marks what is made in tiles, "
        f"{format_bytes(tiled)} in all. {on_host} Click a cell to list its nodes."
    )
    ops, chosen = [*cells["column"].unique()], address.values("cell")
    layers = pd.factorize(cells["layer"])[0]
    parts = math.ceil((layers.max() + 1) / _MOST_LAYERS_UNDER_ONE_HEADING)
    for part, own in cells.groupby(layers * parts // (layers.max() + 1)):
        key = f"map {plan['graph_id']} {part} {chosen}"
        on_select = functools.partial(_list_the_cell, key)
        widgets.chart(plan_charts.layer_map(own, ops, unit, chosen), on_select=on_select, key=key)


def _list_the_cell(key: str) -> None:
    """Filter the list to the cell that was clicked in the map whose widget has this key."""
    for cell in st.session_state[key].selection.get(plan_charts.CELL, ()):
        address.choose(["node"], cell=[cell["layer"], cell["column"]])


def _ask_several(
    place: Any, title: str, options: Sequence[str], default: Sequence[str] = ()
) -> list[str]:
    """Draw a box for several choices, and return them. An empty list stands for all options."""
    name = title.lower()
    given = address.values(name)
    chosen = [each for each in given or default if each in options]
    bound = address.bound(name, chosen, lambda picked: picked or _ALL)
    place.multiselect(title, options, placeholder=f"All {name}s", **bound)
    address.show(name, *given)
    return chosen


def _ask_filters(nodes: pd.DataFrame) -> plan_data.Filters:
    places = st.columns([8, 5, 8, 4], vertical_alignment="bottom")
    decisions = _ask_several(places[0], "Decision", _DECISIONS, _DECISIONS[:2])
    families = _ask_several(places[1], "Op", sorted(nodes["family"].unique()))
    text, hides_views = address.value("search"), not address.value("views")
    hint = "Node, op, module, source line or reason"
    places[2].text_input("Search", placeholder=hint, **address.bound("search", text))
    bound = address.bound("views", hides_views, lambda hides: "" if hides else "shown")
    places[3].toggle("Hide views", help="Views and other nodes that own no memory.", **bound)
    for name in ("search", "views", "cell"):
        address.show(name, *address.values(name))
    cell = address.values("cell")
    where = (cell[0], cell[1]) if len(cell) == 2 else None
    return plan_data.Filters(decisions, families, text, hides_views, where)


def _show_node(nodes: pd.DataFrame, node: pd.Series) -> None:
    st.caption("Click any row to see its node here.")
    cost = f"{node['op_seconds'] * 1e3:.3g} ms for this op alone, estimated"
    if node["op_reruns"]:
        cost += f"; it runs {node['op_reruns'] + 1} times in a step"
    widgets.show_facts(
        {
            "Node": f"{node['node']} = {node['op']}",
            "Module": module_label(node["module"]),
            "Shape": f"{node['shape']} {node['dtype']}, {format_bytes(int(node['bytes']))}",
            "Cost": cost if node["cost_known"] else "unknown, so taken to be high",
            "Decision": f"{node['decided']}: {node['reason']}",
            "Source": widgets.source_text(node["source"]),
        }
    )
    if node["decision"] != "input":
        _show_chain(plan_data.recompute_chain(nodes, node["node"]))


def _show_chain(chain: plan_data.RecomputeChain) -> None:
    ops = chain.rerun[(chain.rerun["bytes"] > 0) | (chain.rerun["estimated_seconds"] > 0)]
    starts = chain.starts_from["node"][chain.starts_from["decision"] == "saved"].tolist()
    if len(starts) > _MOST_STARTS_NAMED:
        starts[_MOST_STARTS_NAMED:] = [f"and {len(starts) - _MOST_STARTS_NAMED:,} more"]
    st.text(
        f"Its chain is {len(ops):,} op{'' if len(ops) == 1 else 's'}, an estimated "
        f"{ops['estimated_seconds'].sum() * 1e3:.3g} ms in all. It starts from "
        + (f"these saved values: {', '.join(starts)}." if starts else "no saved value.")
    )
    if len(ops) > 1:
        columns = {
            "node": Column("Chain, costliest first", widest=NODE_WIDTH),
            "ms": Column("ms", "%.3f"),
            "place": Column("Module"),
        }
        ops = ops.sort_values("estimated_seconds", ascending=False, kind="stable")
        place = short_modules(ops["module"], 28)
        widgets.table(ops.assign(ms=ops["estimated_seconds"] * 1e3, place=place), columns, 218)
    st.caption(
        "The chain remakes it from the saved values alone. A time in the decision is the "
        "planner's: only what this node adds, given all that is in memory at that moment."
    )
