"""What every page shares: the menu, the files that were left out, and the watch for new runs."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import streamlit as st

from compile_budget.log.folders import EXAMPLE
from compile_budget.log.reader import Log

from . import (
    address,
    compare_page,
    decisions_page,
    device_page,
    diff_page,
    fit_page,
    live_solving,
    solvers_page,
    widgets,
)

_PAGES = {
    "Fit": fit_page.show,
    "Compare": compare_page.show,
    "Device": device_page.show,
    "Decisions": decisions_page.show,
    "Diff": diff_page.show,
    "Solvers": solvers_page.show,
}
_SEEN: tuple[Literal["visible", "hidden"], ...] = ("visible", "hidden")
# Each open tab checks the log this often. A shorter time would show runs sooner but cost more CPU.
_WATCH_SECONDS = 5
_STYLE = """<style>
[data-testid="stMainBlockContainer"] {padding: 3.9rem 2.5rem 3rem; max-width: 100rem}
[data-testid="stText"] {overflow-wrap: anywhere}
[data-testid="stElementContainer"]:has([data-testid="stHtml"]) {display: none}
/* A chart's data view has a download of its own, which would not keep formulas as text. */
[data-testid="stElementToolbarButton"]:has([aria-label="Show data"]) {display: none}
.st-key-winner [data-testid="stText"] span {font-size: 1.6rem; font-weight: 600}
</style>"""


@functools.cache
def _log_at(*folders: Path) -> Log:
    return Log(*folders)


def warm_up(folders: Sequence[Path]) -> None:
    """Start the solvers' fork server and read the log, so that the first visit is quick."""
    live_solving.start_server()
    _log_at(*folders).skipped()


def show(folders: Sequence[Path]) -> None:
    """Draw the menu and the open page for the log in `folders`, on each run of the script."""
    st.set_page_config(page_title="compile_budget", layout="wide")
    st.html(_STYLE)
    pages = {title: st.Page(_nothing, title=title, url_path=title.lower()) for title in _PAGES}
    home = _home(folders)
    # The home page would have no path of its own, and would not be found by its name.
    is_by_name = (st.context.url or "").endswith(f"/{home.lower()}")
    twins = [
        st.Page(_nothing, title=home, url_path=path, default=path == "home", visibility=seen)
        for path, seen in zip(
            ("home", home.lower()), _SEEN[:: -1 if is_by_name else 1], strict=True
        )
    ]
    pages[home] = twins[is_by_name]
    title = st.navigation([*pages.values(), twins[not is_by_name]], position="top").title
    address.read(title, pages)
    widgets.hold_downloads()
    log = _log_at(*dict.fromkeys([*folders, *[EXAMPLE] * bool(address.value("example"))]))
    if EXAMPLE in folders:  # A copy of the address then shows the same on any other server.
        address.show("example", "1")
    drawn_at, notice = log.last_change(), st.empty()
    if EXAMPLE in log.folders and EXAMPLE not in folders:
        st.button("Close the example", on_click=address.choose, args=[["example", "model", "plan"]])
    _PAGES[title](log)
    address.write()
    if skipped := log.skipped():
        files = "1 file was" if len(skipped) == 1 else f"{len(skipped):,} files were"
        with notice.expander(f"{files} left out", len(skipped) <= 3, icon=":material/warning:"):
            st.text("\n".join(skipped))
    _redraw_on_change(log, drawn_at)


def _home(folders: Sequence[Path]) -> str:
    """Return the title of the home page: Fit if the log has a job for it, or else Compare.

    A tab keeps its first home page, so that the links in it stay valid.
    """
    if "home" not in st.session_state:
        given = [*folders, *[EXAMPLE] * bool(st.query_params.get("example"))]
        can_answer = _log_at(*dict.fromkeys(given)).rows("outlines")
        st.session_state["home"] = (
            "Fit" if can_answer and "view" not in st.query_params else "Compare"
        )
    return str(st.session_state["home"])


def _nothing() -> None:
    """Stand in for a page, which is drawn only once the address has said which logs it shows."""


@st.fragment(run_every=_WATCH_SECONDS)
def _redraw_on_change(log: Log, drawn_at: tuple[object, ...]) -> None:
    # Called inline it only starts the timer, so a busy log cannot redraw the page without pause.
    was_called_before = st.session_state.get("watching") is drawn_at
    st.session_state["watching"] = drawn_at
    if was_called_before and log.last_change() != drawn_at:
        st.rerun()
