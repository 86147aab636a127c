"""Locate the example log, and explain what is wrong with a path that is not a log's folder."""

from __future__ import annotations

import shlex
from pathlib import Path

from compile_budget.errors import UsageError
from compile_budget.log.schema import SCHEMAS

EXAMPLE = Path(__file__).parent.parent / "example"
_REMEDY = "Give the log's folder, such as compile_budget_logs"


def command_that_fills(log_dir: Path, command: str = "compare gpt2") -> str:
    """Return a shell command that would write a log to `log_dir`."""
    return f"compile-budget {command} --log-dir {shlex.quote(str(log_dir.absolute()))}"


def missing(log_dir: Path) -> str | None:
    """Return a message if `log_dir` does not exist. The caller appends a command to it."""
    return None if log_dir.exists() else f"{log_dir} does not exist. {_REMEDY}, or fill it:"


def require_a_log(log_dir: Path, may_be_missing: bool = False) -> None:
    """Raise `UsageError` if `log_dir` is missing, is a file, or is one table of a log."""
    if (message := missing(log_dir)) and not may_be_missing:
        problem = f"{message} {command_that_fills(log_dir)}"
    elif log_dir.is_file():
        problem = f"{log_dir} is a file. {_REMEDY}."
    elif log_dir.absolute().name in SCHEMAS and any(log_dir.glob("*.parquet")):
        problem = f"{log_dir} is one table of a log. Give {log_dir.parent}."
    else:
        return
    raise UsageError(printable(problem))


def printable(text: str) -> str:
    """Escape the control characters in `text`, which a terminal would otherwise obey."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
