"""Compile a workload's model, whole or block by block, and leave the model as it was."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from compile_budget.aot.compilers import stock_backend
from compile_budget.bench.checkpointing import find_blocks, twin_of
from compile_budget.bench.measure import Forward
from compile_budget.errors import UsageError


def plain_backend(compiler: str) -> Any:
    """Not by name, since under `enable()` the name "inductor" stands for us."""
    return stock_backend(1.0, compiler)


def compiled(model: nn.Module, backend: Any, per_block: bool = False) -> Forward:
    if not per_block:
        return torch.compile(model, backend=backend, dynamic=False)
    twin = twin_of(model)
    blocks = set(find_blocks(twin))
    if not blocks:
        raise UsageError(
            "--per-block found no ModuleList or Sequential of blocks in the model. Leave it out."
        )
    for path, module in list(twin.named_modules(remove_duplicate=False)):
        # Wrapped, because Dynamo skips torch.nn's own modules when they are compiled in place.
        if module in blocks:
            wrapped: Any = torch.compile(module, backend=backend, dynamic=False)
            twin.set_submodule(path, wrapped)
    return twin
