"""What every page shares: the menu, the files that were left out, and the watch for new runs."""

from __future__ import annotations

import functools
from pathlib import Path

import streamlit as st

from compile_budget.log.reader import DETAIL_TABLES, SUMMARY_TABLES, Log

from . import compare_page, decisions_page, diff_page, live_solving, solvers_page

_PAGES = {
    "Compare": compare_page.show,
    "Decisions": decisions_page.show,
    "Diff": diff_page.show,
    "Solvers": solvers_page.show,
}
_WATCH_SECONDS = 5
_STYLE = """<style>
[data-testid="stMainBlockContainer"] {padding: 3.9rem 2.5rem 3rem; max-width: 100rem}
[data-testid="stText"] {overflow-wrap: anywhere}
/* A chart's data view has a download of its own, which would not keep formulas as text. */
[data-testid="stElementToolbarButton"]:has([aria-label="Show data"]) {display: none}
.st-key-winner [data-testid="stText"] span {font-size: 1.6rem; font-weight: 600}
</style>"""


@functools.cache
def _log_at(folder: Path) -> Log:
    return Log(folder)


def warm_up(folder: Path) -> None:
    live_solving.start_server()
    log = _log_at(folder)
    for table in SUMMARY_TABLES:
        log.rows(table)
    for table in DETAIL_TABLES:
        log.index(table)


def show(folder: Path) -> None:
    st.set_page_config(page_title="compile_budget", layout="wide")
    st.html(_STYLE)
    log = _log_at(folder)
    pages = [
        st.Page(functools.partial(page, log), title=title, url_path=title.lower())
        for title, page in _PAGES.items()
    ]
    page = st.navigation(pages, position="top")
    drawn_at = log.last_change()
    notice = st.empty()
    page.run()
    if skipped := log.skipped():
        files = "1 file was" if len(skipped) == 1 else f"{len(skipped):,} files were"
        with notice.expander(f"{files} left out", len(skipped) <= 3, icon=":material/warning:"):
            st.text("\n".join(skipped))
    _redraw_on_change(log, drawn_at)


@st.fragment(run_every=_WATCH_SECONDS)
def _redraw_on_change(log: Log, drawn_at: tuple[int, ...]) -> None:
    # Called inline it only starts the timer, so a busy log cannot redraw the page without pause.
    was_called_before = st.session_state.get("watching") is drawn_at
    st.session_state["watching"] = drawn_at
    if was_called_before and log.last_change() != drawn_at:
        st.rerun()
