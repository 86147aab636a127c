"""Compile a workload's model whole, by block or checkpointed, without changing the model."""

from __future__ import annotations

import copy
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from compile_budget.codegen.compilers import stock_backend
from compile_budget.errors import UsageError
from compile_budget.tools.bench.measure import Forward

_CONTAINERS = (nn.ModuleList, nn.Sequential)


def plain_backend(compiler: str) -> Any:
    """Return the backend of plain compile, which is `torch.compile` with its defaults.

    It is not given by name, since under `enable()` the name "inductor" stands for this package.
    """
    return stock_backend(1.0, compiler)


def compiled(model: nn.Module, backend: Any, per_block: bool = False) -> Forward:
    """Return the model compiled for static shapes, whole or one block at a time."""
    if not per_block:
        return torch.compile(model, backend=backend, dynamic=False)
    twin = copy_sharing_tensors(model)
    if not (names := block_names(twin)):
        raise UsageError(
            "--per-block found no ModuleList or Sequential of blocks in the model. Leave it out."
        )
    # Wrapped, because Dynamo skips torch.nn's own modules when they are compiled in place.
    for name in names:
        wrapped: Any = torch.compile(twin.get_submodule(name), backend=backend, dynamic=False)
        twin.set_submodule(name, wrapped)
    return twin


def block_names(model: nn.Module) -> list[str]:
    blocks = set(find_blocks(model))
    return [name for name, each in model.named_modules(remove_duplicate=False) if each in blocks]


def find_blocks(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the blocks: the members of the outermost lists of modules that have submodules."""
    for child in module.children():
        is_composite = next(child.children(), None) is not None
        is_member = isinstance(module, _CONTAINERS) and not isinstance(child, nn.ModuleList)
        if is_member and is_composite and not _only_groups_blocks(child):
            yield child
        else:
            yield from find_blocks(child)


def _only_groups_blocks(module: nn.Module) -> bool:
    """Return whether the module holds nothing but a list of blocks of one class."""
    first, *others = module.children()
    if others or not isinstance(first, _CONTAINERS):
        return False
    return len({type(block) for block in first}) == 1


@functools.cache
def _checkpointed_class(block_class: Any) -> Any:
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return checkpoint(block_class.forward, self, *args, use_reentrant=False, **kwargs)

    return type(block_class.__name__, (block_class,), {"forward": forward})


def copy_sharing_tensors(model: nn.Module) -> nn.Module:
    """Return a copy of the model that shares its parameters and buffers."""
    return copy.deepcopy(model, {id(x): x for x in (*model.parameters(), *model.buffers())})


def checkpointed(model: nn.Module) -> nn.Module | None:
    """Return a copy of the model with each block checkpointed, or None if it has no blocks."""
    twin = copy_sharing_tensors(model)
    blocks = list(dict.fromkeys(find_blocks(twin)))
    for block in blocks:
        block_class: Any = type(block)
        block.__class__ = _checkpointed_class(block_class)
    return twin if blocks else None
