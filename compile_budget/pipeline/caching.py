"""Use AOTAutograd's cache, and store each compile's verdict, log rows and warnings beside it.

These are an entry's notes. A hit skips the partitioner, so the key must hold everything that shapes
a plan or its log, and no entry may be used whose notes are gone.
"""

from __future__ import annotations

import functools
import hashlib
import logging
import pickle
import uuid
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import fx

from compile_budget.compat.patches import CACHE_KEY
from compile_budget.compat.private import (
    aot_config,
    cache_dir,
    dynamo_counters,
    tree_leaves,
    write_atomic,
)
from compile_budget.device import device_at
from compile_budget.device.layout import Layout
from compile_budget.ir.provenance import source_line
from compile_budget.ir.sizes import Layouts
from compile_budget.partition.choice import Request

logger = logging.getLogger(__name__)
Made = TypeVar("Made")


def without_the_cache() -> Any:
    return aot_config.patch(enable_autograd_cache=False)


class CacheEntry:
    """One compile's notes in the cache. Nothing is stored unless AOTAutograd computes a key."""

    def __init__(self, module: fx.GraphModule, request: Request, attempt: int) -> None:
        key = _key_of(module, request)
        self._keys = [f"{attempt} {key} {each}" for each in request.cache_keys or [""]]
        self._serves_many_sizes = bool(request.cache_keys)
        self._path: Path | None = None
        self._token = uuid.uuid4().hex  # ties the code to these notes
        self.notes: Any = None

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Extend AOTAutograd's cache key inside the block, and load `notes` if they are stored."""
        key_of, counts = CACHE_KEY.current(), dynamo_counters["aot_autograd"]
        hits = counts["autograd_cache_hit"]

        def our_key(*args: Any, **kwargs: Any) -> tuple[str, list[str]]:
            key, explanation = key_of(*args, **kwargs)
            if self._path is None:
                names = (hashlib.sha256(f"{key} {x}".encode()).hexdigest() for x in self._keys)
                paths = [Path(cache_dir(), "compile_budget", f"{name}.pickle") for name in names]
                self._path = next(filter(Path.exists, paths), paths[0])
                self._token, self.notes = _read(self._path) or (self._token, None)
            return key + self._token, explanation

        with CACHE_KEY.replaced_by(our_key), warnings.catch_warnings():
            # This warning is for the authors of a quantized tensor. The default hash is sound.
            warnings.filterwarnings("ignore", ".* does not implement _stable_hash_for_caching")
            yield
        if self._path is None and counts["autograd_cache_hit"] > hits:
            raise CACHE_KEY.never_called()

    def keep(self, notes: Any) -> None:
        """Store the notes of a fresh compile, or delete the entry if it has become ambiguous."""
        if self._path and self.notes is not None and self._serves_many_sizes:
            # The token now leads to the code of two plans, and either would get the other's notes.
            self._path.unlink(missing_ok=True)
        elif self._path:
            write_atomic(str(self._path), pickle.dumps((self._token, notes)), make_dirs=True)


def disk_cached(key: str, make: Callable[[], Made]) -> Made:
    """Return the result of `make()`, cached on disk under `key` for later processes."""
    digest = hashlib.sha256(f"{_source_digest()} {torch.__version__} {key}".encode()).hexdigest()
    path = Path(cache_dir(), "compile_budget", f"{digest}.pickle")
    if torch.compiler.config.force_disable_caches:
        return make()
    if (found := _read(path)) is None:
        write_atomic(str(path), pickle.dumps(found := make()), make_dirs=True)
    return found  # type: ignore[no-any-return]


def _read(path: Path) -> Any:
    try:
        return pickle.loads(path.read_bytes()) if path.exists() else None
    except Exception as error:  # Unpickling can raise anything. The file is written anew.
        logger.info("Planning anew, as %s is damaged: %r", path, error)
        return None


def _key_of(module: fx.GraphModule, request: Request) -> str:
    """Return all that affects a plan or its log and is missing from AOTAutograd's own key."""
    names = request.capture.names
    graphs = (part.graph for part in module.modules() if isinstance(part, fx.GraphModule))
    origins = [
        (names.of(node), source_line(node), node.meta.get("custom"))
        for graph in graphs
        for node in graph.nodes
    ]
    examples = Layouts("example_value")
    sizes = [examples[node] for node in module.graph.find_nodes(op="placeholder")]
    leaves = tree_leaves(sizes, is_leaf=lambda leaf: isinstance(leaf, Layout))
    devices = [device_at(x.device) for x in leaves if isinstance(x, Layout)]
    options = replace(request.options, name=None, log_dir=None, on_miss="warn")
    asked: Any = request.quota, [leaf for leaf in leaves if isinstance(leaf, (Layout, int))]
    if request.cache_keys:
        options, asked = replace(options, peak_memory=None), None
    return repr(
        (
            (
                _source_digest(),
                options,
                asked,
                request.is_lowest_memory,
                request.retry,
                request.solvers,
            ),
            (request.capture.parameters, request.capture.hooked, request.why_one_stage),
            (request.capture.ema_parameters, request.capture.leaves),
            (request.is_for_a_table, request.capture.likely_calls, bool(request.size)),
            (origins, names.owners, names.root_path, request.capture.exposed_buffers),
            (request.capture.is_part, request.capture.is_stackable, request.capture.is_block),
            [(x.label, x.kernel_settings(), x.rates) for x in dict.fromkeys(devices)],
        )
    )


@functools.cache
def _source_digest() -> str:
    files = sorted(Path(__file__).parent.parent.rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
