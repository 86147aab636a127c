"""Show that a compile is under way, and for how long."""

from __future__ import annotations

import importlib.util
import logging
import sys
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from compile_budget.diagnostics.records import rank

logger = logging.getLogger(__name__)


@contextmanager
def showing(what: str, is_brief: bool = False) -> Iterator[None]:
    """Show `what` while the body runs: as a passing line on a terminal, or else as log lines.

    Work that `is_brief` gets no log lines.
    """
    if rank() or not logger.isEnabledFor(logging.INFO):
        yield
    elif sys.stderr.isatty() and importlib.util.find_spec("rich"):
        with _without_bars(), _progress_line(what):
            yield
    elif is_brief:
        yield
    else:
        start = time.monotonic()
        say(f"{what} ...")
        yield
        say(f"{what} took {time.monotonic() - start:.0f} s")


def say(text: str) -> None:
    """Log a line at level INFO without breaking tqdm's bars."""
    with _without_bars():
        logger.info("%s", text)


def _without_bars() -> AbstractContextManager[Any]:
    """Return a context that takes tqdm's bars off the screen and redraws them afterwards."""
    tqdm = sys.modules.get("tqdm")
    return tqdm.tqdm.external_write_mode(sys.stderr, nolock=True) if tqdm else nullcontext()


def _progress_line(what: str) -> AbstractContextManager[Any]:
    # Training does not need Rich unless it has a terminal to draw on.
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
    progress = Progress(
        *columns,
        console=Console(stderr=True),
        transient=True,
        refresh_per_second=2,
        redirect_stdout=False,
    )
    progress.add_task(f"[compile_budget] {what}", total=None)
    return progress
