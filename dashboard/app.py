"""The script that Streamlit runs. Its arguments are the log's folders."""

# The Solvers page's child processes import this file too, and must not draw anything.
if __name__ == "__main__":
    import sys
    from pathlib import Path

    from compile_budget.dashboard.navigation import show

    show([*map(Path, sys.argv[1:])])
