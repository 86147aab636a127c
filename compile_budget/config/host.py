"""Find out how much host memory this process may use, within its cgroup's limits."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

_MEMBERSHIPS, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# By controller, which cgroup v2 leaves unnamed: the files with the limit and the usage, and the
# key in `memory.stat` of the page cache that can be reclaimed.
_CGROUP_FILES = {
    "": ("memory.max", "memory.current", "inactive_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}
# The share of free host memory that "auto" may pin. Pinned memory cannot be swapped out, so more
# would starve data loaders and the saving of checkpoints. Less leaves less room for offloading.
_PINNED_SHARE_OF_FREE = 0.5
# The size is rounded down to this many bits, because free memory varies from run to run and the
# size is part of the compile cache's key. Three bits give up less than a fifth of it.
_SIGNIFICANT_BITS = 3


def free_bytes() -> int:
    """Return the host memory that is available, on the machine and under every cgroup limit."""
    return min([psutil.virtual_memory().available, *(free for _, free in _cgroups())])


def total_bytes() -> int:
    """Return the machine's memory, or the lowest cgroup limit if that is less."""
    return min([psutil.virtual_memory().total, *(most for most, _ in _cgroups())])


def local_ranks() -> int:
    """Return the number of training processes that share this machine."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


@functools.cache
def bytes_to_pin() -> int:
    """Return the bytes that `host_memory="auto"` stands for. The first call fixes the value."""
    size = int(free_bytes() * _PINNED_SHARE_OF_FREE / local_ranks())
    dropped = max(size.bit_length() - _SIGNIFICANT_BITS, 0)
    return size >> dropped << dropped


def _cgroups() -> Iterator[tuple[int, int]]:
    """Yield `(limit, free bytes)` for this process's cgroup and each ancestor that has a limit.

    psutil reports only the whole machine's memory.
    """
    for line in _MEMBERSHIPS.read_text().splitlines() if _MEMBERSHIPS.exists() else ():
        _, controller, path = line.split(":", 2)
        if controller not in _CGROUP_FILES:
            continue
        limit_file, use_file, cache_key = _CGROUP_FILES[controller]
        own = Path(path.lstrip("/"))
        for folder in (_CGROUPS / controller / group for group in (own, *own.parents)):
            limit = folder / limit_file
            if limit.exists() and (text := limit.read_text().strip()) != "max":
                words = (folder / "memory.stat").read_text().split()
                cache = int(words[words.index(cache_key) + 1])
                yield int(text), max(int(text) - int((folder / use_file).read_text()) + cache, 0)
