"""Corrections where Inductor would compute wrong values, and a query about tensor layouts."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import fx
from torch._inductor.dependencies import MemoryDep
from torch._inductor.fx_utils import get_node_storage

from compile_budget.compat.patches import RESIZE_LOOP, RESIZING_KEEPS_ORDER, WRITTEN_IN_PLACE

# Inductor makes these two ops in-place without checking what else they read.
_PUTS = (torch.ops.aten.index_put.default, torch.ops.aten._unsafe_index_put.default)


@contextmanager
def without_known_faults() -> Iterator[None]:
    """Correct two faults that give wrong values, for the Inductor compiles inside this context.

    See `WRITTEN_IN_PLACE` and `RESIZE_LOOP` in `patches.py`.
    """
    ops, resize = WRITTEN_IN_PLACE.current(), RESIZE_LOOP.current()
    checked = {put: replace(ops[put], extra_check=_reads_elsewhere) for put in _PUTS}

    def resize_in_order(loop: Any, *args: Any, **kwargs: Any) -> None:
        waits_for = [read for read in loop.read_writes.reads if not isinstance(read, MemoryDep)]
        resize(loop, *args, **kwargs)
        for read in waits_for:
            loop.add_fake_dep(read)
        loop.set_read_writes(loop.read_writes.rename(loop.mutation_renames))

    with (
        WRITTEN_IN_PLACE.replaced_by(ops | checked),
        RESIZE_LOOP.replaced_by(resize if RESIZING_KEEPS_ORDER else resize_in_order),
    ):
        yield


def _reads_elsewhere(node: fx.Node) -> bool:
    """Return whether none of the put's other arguments shares memory with its target.

    Inductor would do `h.index_add(0, index, h)` in place, and read what it has overwritten.
    """
    target: Any = node.args[0]
    sources: list[fx.Node] = []
    fx.map_arg((node.args[1:], node.kwargs), sources.append)
    return get_node_storage(target) not in map(get_node_storage, sources)


def is_dense(tensor: torch.Tensor) -> bool:
    """Return whether the tensor is known to have no gaps or overlaps, without adding a guard.

    Call it only where `SHARES_KERNELS` is true.
    """
    return bool(torch._prims_common.is_non_overlapping_and_dense_or_false(tensor))
