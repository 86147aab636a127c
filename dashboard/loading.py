"""Read tables for a page.

Most Streamlit elements render Markdown. Anything from the log therefore goes only into
`st.text`, `st.code`, `st.dataframe`, select boxes and charts, which do not.
"""

from __future__ import annotations

import shlex
from pathlib import Path

import pandas as pd
import streamlit as st

from compile_budget.log.queries import read_table


def load(log_dir: Path, table: str, graph_id: str | None = None) -> pd.DataFrame:
    result = read_table(log_dir, table, graph_id)
    if result.skipped:
        st.warning("Some files were left out:")
        st.text("\n".join(result.skipped))
    return result.rows


def show_how_to_fill(log_dir: Path, what: str) -> None:
    st.info(f"This log has no {what} yet. This command adds some:")
    st.code(f"compile-budget compare gpt2 --log-dir {shlex.quote(str(log_dir))}", language="bash")


def as_text_cells(rows: pd.DataFrame) -> pd.DataFrame:
    """A table can be downloaded, and a spreadsheet would run a cell that starts like a formula."""
    texts = rows.select_dtypes(exclude=["number", "bool"]).columns
    return rows.assign(
        **{column: rows[column].replace(r"^([=+\-@\t\r])", r"'\1", regex=True) for column in texts}
    )
