"""The stored results. Each is written as soon as it is measured, so a stopped run keeps them."""

import json
import os
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

ROOT = Path(__file__).parent.parent
FILE = ROOT / "benchmarks" / "results.json"
Rows = list[dict[str, Any]]


def load() -> dict[str, Any]:
    return json.loads(FILE.read_text()) if FILE.exists() else {}


def store(section: str, name: str, value: Any, device: str | None = None) -> None:
    import torch

    from compile_budget.device import device_at
    from compile_budget.tools.bench.rows import machine

    label = device_at(torch.device(device or "cpu")).label
    if device == "cuda" and "NULL_CUDA" in os.environ:
        label = "the null CUDA driver"
    where = f"torch {torch.__version__}, {label}, {machine()}"
    with FileLock(FILE.with_suffix(".lock")):
        stored = load()
        stored.setdefault(section, {})[name] = value
        stored.setdefault("machines", {})[name] = where
        partial = FILE.with_suffix(".partial")
        partial.write_text(json.dumps(stored, indent=1) + "\n")
        partial.replace(FILE)


def with_range(samples: Any) -> str:
    return f"{np.median(samples):.2f} ({min(samples):.2f}-{max(samples):.2f})"
