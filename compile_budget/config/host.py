"""How much memory the host has for this process."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

_MEMBERSHIPS, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# By controller, which version 2 leaves unnamed: the limit, the use, and the cache that can go.
_CGROUP_FIGURES = {
    "": ("memory.max", "memory.current", "inactive_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}
# Pinned memory cannot be swapped out, and data loaders and checkpoints need the rest.
_SHARE_TO_PIN = 0.5
# What is free varies from run to run, and the figure is part of the compile cache's key.
_SIGNIFICANT_BITS = 3


def free_bytes() -> int:
    return min([psutil.virtual_memory().available, *(free for _, free in _cgroups())])


def total_bytes() -> int:
    return min([psutil.virtual_memory().total, *(most for most, _ in _cgroups())])


def local_ranks() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


@functools.cache
def bytes_to_pin() -> int:
    """Return what `host_memory="auto"` stands for. It is fixed when it is first asked for."""
    size = int(free_bytes() * _SHARE_TO_PIN / local_ranks())
    dropped = max(size.bit_length() - _SIGNIFICANT_BITS, 0)
    return size >> dropped << dropped


def _cgroups() -> Iterator[tuple[int, int]]:
    """Each limit from this process's own group up, and what is free under it.

    psutil sees only the machine's.
    """
    for line in _MEMBERSHIPS.read_text().splitlines() if _MEMBERSHIPS.exists() else ():
        _, controller, path = line.split(":", 2)
        if controller not in _CGROUP_FIGURES:
            continue
        limit_file, use_file, cache_key = _CGROUP_FIGURES[controller]
        own = Path(path.lstrip("/"))
        for folder in (_CGROUPS / controller / group for group in (own, *own.parents)):
            limit = folder / limit_file
            if limit.exists() and (most := limit.read_text().strip()) != "max":
                words = (folder / "memory.stat").read_text().split()
                cache = int(words[words.index(cache_key) + 1])
                yield int(most), max(int(most) - int((folder / use_file).read_text()) + cache, 0)
