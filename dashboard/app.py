"""The script that Streamlit runs. Its one argument is the log's folder."""

# The Solvers page's child processes import this file too, and must not draw anything.
if __name__ == "__main__":
    import sys
    from pathlib import Path

    from compile_budget.dashboard.navigation import show

    show(Path(sys.argv[1]))
