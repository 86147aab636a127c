"""Where Inductor by itself would compute wrong values."""

from __future__ import annotations

from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import torch
from torch import fx
from torch._inductor.fx_utils import get_node_storage

from compile_budget.compat.patches import WRITTEN_IN_PLACE

_PUTS = (torch.ops.aten.index_put.default, torch.ops.aten._unsafe_index_put.default)


def puts_apart_from_their_sources() -> AbstractContextManager[Any]:
    """Inductor does `h.index_add(0, index, h)` in place, and so reads what it has overwritten."""
    ops = WRITTEN_IN_PLACE.current()
    checked = {put: replace(ops[put], extra_check=_reads_elsewhere) for put in _PUTS}
    return WRITTEN_IN_PLACE.replaced_by(ops | checked)


def _reads_elsewhere(node: fx.Node) -> bool:
    target: Any = node.args[0]
    sources: list[fx.Node] = []
    fx.map_arg((node.args[1:], node.kwargs), sources.append)
    return get_node_storage(target) not in map(get_node_storage, sources)
