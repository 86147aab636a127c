"""The words for what a row asked for."""

from __future__ import annotations

import shlex
from pathlib import Path
from typing import Any

import pandas as pd

from compile_budget.config.options import HIRSCHBERG
from compile_budget.units import format_bytes


def limit_label(budget: Any, peak_memory: Any) -> str:
    """What a row asked for; empty for a baseline."""
    if pd.notna(peak_memory):
        return format_bytes(int(peak_memory))
    return f"{budget:g}" if pd.notna(budget) else ""


def short_name(text: str) -> str:
    return text.replace(HIRSCHBERG, "hirschberg")


def setting_label(solver: str, budget: Any, peak_memory: Any) -> str:
    return f"{short_name(solver)} {limit_label(budget, peak_memory)}".strip()


def command_that_fills(log_dir: Path) -> str:
    return f"compile-budget compare gpt2 --log-dir {shlex.quote(str(log_dir.absolute()))}"
