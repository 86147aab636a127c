"""The script that Streamlit runs. Its one argument is the log's folder."""

import sys
from functools import partial
from pathlib import Path

import streamlit as st

from compile_budget.dashboard import compare_page, decisions_page
from compile_budget.options import DEFAULT_LOG_DIR

log_dir = Path(sys.argv[1] if len(sys.argv) > 1 else DEFAULT_LOG_DIR)
st.set_page_config(page_title="compile_budget", layout="wide")
pages = [
    st.Page(partial(compare_page.show, log_dir), title="Compare", url_path="compare", default=True),
    st.Page(partial(decisions_page.show, log_dir), title="Decisions", url_path="decisions"),
]
st.navigation(pages, position="top").run()
