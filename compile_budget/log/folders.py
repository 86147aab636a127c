"""Which folders to read, and what to say of one that is no log."""

from __future__ import annotations

import shlex
from pathlib import Path

from compile_budget.errors import UsageError
from compile_budget.log.schema import SCHEMAS

EXAMPLE = Path(__file__).parent.parent / "example"
_REMEDY = "Give the log's folder, such as compile_budget_logs"


def command_that_fills(log_dir: Path, command: str = "compare gpt2") -> str:
    return f"compile-budget {command} --log-dir {shlex.quote(str(log_dir.absolute()))}"


def missing(log_dir: Path) -> str | None:
    return None if log_dir.exists() else f"{log_dir} does not exist. {_REMEDY}, or fill it:"


def require_a_log(log_dir: Path, may_be_missing: bool = False) -> None:
    if (lack := missing(log_dir)) and not may_be_missing:
        problem = f"{lack} {command_that_fills(log_dir)}"
    elif log_dir.is_file():
        problem = f"{log_dir} is a file. {_REMEDY}."
    elif log_dir.absolute().name in SCHEMAS and any(log_dir.glob("*.parquet")):
        problem = f"{log_dir} is one table of a log. Give {log_dir.parent}."
    else:
        return
    raise UsageError(printable(problem))


def printable(text: str) -> str:
    """A terminal would obey the control characters in a name."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
