"""The baseline that people write by hand: every block under `torch.utils.checkpoint`."""

from __future__ import annotations

import copy
import functools
from collections.abc import Iterator
from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint

_CONTAINERS = (nn.ModuleList, nn.Sequential)


def find_blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The composite members of the outermost lists of modules."""
    for child in module.children():
        is_composite = next(child.children(), None) is not None
        is_member = isinstance(module, _CONTAINERS) and not isinstance(child, nn.ModuleList)
        if is_member and is_composite and not _only_groups_blocks(child):
            yield child
        else:
            yield from find_blocks(child)


def _only_groups_blocks(module: nn.Module) -> bool:
    """True for a stage that is nothing but a list of like blocks."""
    first, *others = module.children()
    if others or not isinstance(first, _CONTAINERS):
        return False
    return len({type(block) for block in first}) == 1


@functools.cache
def _checkpointed_class(block_class: Any) -> Any:
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return checkpoint(block_class.forward, self, *args, use_reentrant=False, **kwargs)

    return type(block_class.__name__, (block_class,), {"forward": forward})


def twin_of(model: nn.Module) -> nn.Module:
    """A copy that shares the model's tensors."""
    return copy.deepcopy(model, {id(x): x for x in (*model.parameters(), *model.buffers())})


def checkpointed(model: nn.Module) -> nn.Module | None:
    """None if the model has no blocks."""
    twin = twin_of(model)
    blocks = list(dict.fromkeys(find_blocks(twin)))
    for block in blocks:
        block_class: Any = type(block)
        block.__class__ = _checkpointed_class(block_class)
    return twin if blocks else None
