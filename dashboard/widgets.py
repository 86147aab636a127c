"""Page parts that several pages use.

Most Streamlit elements render Markdown. Text from the log therefore goes only into `st.text`,
`st.code`, `st.dataframe`, select boxes and charts, which do not.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import pandas as pd
import streamlit as st

from compile_budget.log import Row
from compile_budget.log.plans import graph_plans
from compile_budget.log.queries import command_that_fills
from compile_budget.log.reader import Log

from .plan_data import plan_labels
from .tables import Column, as_csv, as_text_cells, column_width
from .vega import Spec

T = TypeVar("T")
_ROW_HEIGHT = 30


def show_how_to_fill(log: Log, lack: str, flags: str = "") -> None:
    st.info(f"{lack} This command adds some, and they appear here by themselves:")
    st.code(f"{command_that_fills(log.folder)} {flags}".strip(), "bash", wrap_lines=True)


def pick(place: Any, title: str, options: Mapping[str, T], key: str, index: int = 0) -> T:
    """The choice lasts from page to page, for as long as it is among the options."""
    return options[place.selectbox(title, options, index, key=key, persist_state="session")]


def pick_model(place: Any, models: Sequence[str]) -> str:
    return pick(place, "Model", {model: model for model in models}, "model")


def logged_plans(log: Log) -> list[Row]:
    return graph_plans(log.rows("graphs"), log.rows("steps"))


def pick_plan(plans: Sequence[Row]) -> Row:
    left, right = st.columns([1, 2])
    model = pick_model(left, [plan["model"] for plan in plans])
    return pick(right, "Plan", plan_labels([p for p in plans if p["model"] == model]), "plan")


def chart(spec: Spec, **options: Any) -> Any:
    return st.vega_lite_chart(spec=spec, width="stretch", **options)


def table(
    rows: pd.DataFrame, columns: Mapping[str, Column], tallest: int = 420, **options: Any
) -> Any:
    def config(name: str, column: Column) -> Any:
        width = column_width(rows[name], column)
        if column.number_format:
            return st.column_config.NumberColumn(
                column.title, format=column.number_format, width=width
            )
        return st.column_config.TextColumn(column.title, width=width)

    return st.dataframe(
        as_text_cells(rows[list(columns)]),
        column_config={name: config(name, column) for name, column in columns.items()},
        hide_index=True,
        placeholder="",
        row_height=_ROW_HEIGHT,
        height="content" if _ROW_HEIGHT * (len(rows) + 1) < tallest else tallest,
        **options,
    )


def download(place: Any, rows: pd.DataFrame, file_name: str) -> None:
    place.download_button(
        "Download CSV",
        lambda: as_csv(rows),
        file_name,
        "text/csv",
        on_click="ignore",
        icon=":material/download:",
        width="stretch",
    )
