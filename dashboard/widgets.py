"""Page parts that several pages use.

Most Streamlit elements render Markdown. Text from the log therefore goes only into `st.text`,
`st.code`, `st.dataframe`, select boxes and charts, which do not.
"""

from __future__ import annotations

import re
import threading
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd
import streamlit as st

from compile_budget.config.options import DEFAULT_LOG_DIR
from compile_budget.log.folders import EXAMPLE, command_that_fills, missing
from compile_budget.log.reader import Log

from . import address
from .tables import Column, as_csv, as_text_cells, column_width
from .vega import Spec

_ROW_HEIGHT = 30
_SCROLL = """<script>
if (!window.hasScrolled) {
  window.hasScrolled = true;
  const show = () => document.querySelector(".st-key-KEY")?.scrollIntoView({block: "center"});
  const timer = setInterval(show, 250), stop = () => clearInterval(timer);
  for (const event of ["wheel", "pointerdown", "keydown"]) addEventListener(event, stop, true);
  setTimeout(stop, 4000);
}
</script>"""
# A download waits this long for a redraw to start, and at most this long for it to end. The first
# delays every download, so it is short. The second only keeps a failed redraw from blocking it.
_SECONDS_TO_START, _SECONDS_TO_DRAW = 0.3, 20


def show_how_to_fill(log: Log, lack: str, flags: str = "") -> None:
    """Say what the log lacks, and show a `compare` command with these `flags` that adds it."""
    if absent := missing(log.folder):
        st.container(border=True).text(absent)
    st.info(
        f"{'' if absent else lack} This command adds results, and they appear here by themselves:"
    )
    show_command(log, f"compare gpt2 {flags}".strip())


def show_command(log: Log, command: str) -> None:
    """Show the `compile-budget` command that writes to this log, and offer the example."""
    folder = log.folder if log.folder != EXAMPLE else Path(DEFAULT_LOG_DIR)
    st.code(command_that_fills(folder, command), "bash", wrap_lines=True)
    st.caption('It needs transformers, which `pip install ".[models]"` adds.')
    if EXAMPLE not in log.folders:
        st.button(
            "Open the example: five solvers on real models",
            on_click=lambda: address.choose(["model", "plan"], example="1", view="across"),
            type="primary",
        )


def show_warnings(texts: Iterable[str]) -> None:
    for text in texts:
        with st.container(border=True, horizontal=True, wrap=False):
            st.markdown(":orange[:material/warning:]", width="content")
            st.text(text, width="stretch")


def show_facts(facts: Mapping[str, str | None]) -> None:
    """Show each fact beside its title, and leave out the empty ones. Titles are Markdown."""
    with st.container(gap="xxsmall"):
        for title, fact in facts.items():
            if fact:
                with st.container(horizontal=True, wrap=False):
                    st.markdown(f"**{title}**", width=84)
                    st.text(fact, width="stretch")


def source_text(source: Any) -> str:
    """Return a logged source as its file and line number, with the code on a line of its own."""
    is_known = isinstance(source, str) and source
    return re.sub(r"(:\d+:) ", r"\1\n", source, count=1) if is_known else "not in this log"


def chart(spec: Spec, **options: Any) -> Any:
    """Draw a chart at its container's width. `options` go to `st.vega_lite_chart`."""
    return st.vega_lite_chart(spec=spec, width="stretch", **options)


def table(
    rows: pd.DataFrame, columns: Mapping[str, Column], tallest: int = 420, **options: Any
) -> Any:
    """Draw these `columns` of `rows`, in a table that scrolls if it is over `tallest` pixels.

    `options` go to `st.dataframe`, whose result is returned.
    """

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


def pick_row(
    name: str, rows: pd.DataFrame, ids: pd.Series, columns: Mapping[str, Column], tallest: int
) -> pd.Series | None:
    """Draw a table in which a click picks a row, and return that row, or the first until then.

    The query parameter `name` holds the row's entry in `ids`. An empty table returns None.
    """
    known, wanted = ids.tolist(), address.value(name)
    table_id = f"{name} {hash(tuple(known))}"
    key = f"{table_id} {st.session_state.setdefault(table_id, 0)}"
    marked = st.session_state[key].selection.cells if key in st.session_state else ()
    # After Back the marked row is out of date, and only a table with a new key forgets it.
    if any(known[row] != wanted for row, _ in marked):
        st.session_state[table_id] += 1
        key = f"{table_id} {st.session_state[table_id]}"

    def on_select() -> None:
        for row, _ in st.session_state[key].selection.cells:
            address.choose(**{name: known[row]})

    table(rows, columns, tallest, on_select=on_select, selection_mode="single-cell", key=key)
    address.show(name, wanted if wanted in known else "")
    return rows.iloc[known.index(wanted) if wanted in known else 0] if known else None


@dataclass
class _Download:
    """The rows behind a tab's download button, which are read only when it is clicked."""

    rows: pd.DataFrame = field(default_factory=pd.DataFrame)
    is_current: threading.Event = field(default_factory=threading.Event)

    def csv(self) -> str:
        # The click may also have left a text box, whose change the page has yet to draw.
        time.sleep(_SECONDS_TO_START)
        self.is_current.wait(_SECONDS_TO_DRAW)
        return as_csv(self.rows)


def _offer() -> _Download:
    return st.session_state.setdefault("download", _Download())


def hold_downloads() -> None:
    """Make a download wait until the page that is being drawn has called `download` again."""
    _offer().is_current.clear()


def download(place: Any, rows: pd.DataFrame, file_name: str) -> None:
    """Draw a button in the container `place` that downloads `rows` as CSV. A page can have one."""
    offer = _offer()
    offer.rows = rows
    offer.is_current.set()
    place.download_button(
        "Download CSV",
        offer.csv,
        file_name,
        "text/csv",
        key="download button",
        on_click="ignore",
        icon=":material/download:",
    )


def scroll_to(key: str) -> None:
    """Bring the container with this key into view, once the charts above it have their height."""
    script = _SCROLL.replace("KEY", key)
    st.html(script, unsafe_allow_javascript=True)
