"""The state of torch.distributed that has no public name."""

from __future__ import annotations

from typing import Any

import torch.distributed as dist


def default_store() -> Any:
    """Return the key-value store of the default process group, which must be initialized."""
    return dist.distributed_c10d._get_default_store()


def collectives_so_far() -> int:
    """Return a number that rises whenever this rank communicates with others over gloo or NCCL."""
    if not (dist.is_available() and dist.is_initialized()):
        return 0
    groups: Any = dist.distributed_c10d._world.pg_map
    counted = (
        x
        for x in groups
        if x.size() > 1 and any(y in dist.get_backend(x) for y in ("gloo", "nccl"))
    )
    return sum(group._get_sequence_number_for_group() for group in counted)
