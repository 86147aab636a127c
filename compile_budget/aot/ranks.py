"""This process's place among several."""

from __future__ import annotations

import torch.distributed as dist

from compile_budget.log.writer import new_id

_OWN_RUN_ID = new_id()


def _is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def rank() -> int:
    return dist.get_rank() if _is_distributed() else 0


def run_id() -> str:
    """The first rank to ask names the run. No rank waits, as some may never compile."""
    # These two backends have no working store.
    if not _is_distributed() or dist.get_backend() in ("fake", "mpi"):
        return _OWN_RUN_ID
    store = dist.distributed_c10d._get_default_store()
    return store.compare_set("compile_budget/run_id", "", _OWN_RUN_ID).decode()
