"""Preserve the values of unread lazy outputs when their weights change.

The lazy guard fills the outputs, copies the weights or offloads them, whichever is the cheapest
that fits.
"""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, Protocol

import torch
from torch.optim import Optimizer

from compile_budget.compat.autograd import after_this_backward, backward_node, storage_key
from compile_budget.compat.hooks import on_optimizer_step
from compile_budget.compat.private import tree_leaves
from compile_budget.compat.subclasses import filling_before_raw_reads
from compile_budget.device import device_at
from compile_budget.runtime import watched
from compile_budget.runtime.stages import chain_of
from compile_budget.runtime.watched import Watched
from compile_budget.state import state

# Copies on the device may take this share of the spare memory, as the next step needs the rest.
# With a smaller share, more of them would have to be offloaded.
_MAX_COPY_SHARE = 1 / 8
_KEY = "lazy outputs"


class Limit(Protocol):
    """The part of a device's memory limit that the lazy guard uses."""

    def spare_bytes(self) -> int:
        """Return the bytes that are free while the weights are updated."""

    def room_for(self, size: int) -> AbstractContextManager[None]:
        """Return a context in which the script comes to hold `size` more bytes."""


class UnreadOutputs(Protocol):
    """The part of `lazy.Family` that the lazy guard uses."""

    @property
    def sources(self) -> Collection[Watched]: ...

    @property
    def bytes(self) -> int: ...

    def fill(self) -> None: ...

    def forget_origins(self) -> None: ...


def lazy_guard_of(kind: type[Any]) -> LazyGuard:
    """Return the process's lazy guard, created on first use. `kind` is the lazy tensor class."""
    if _KEY not in state.running:
        state.running[_KEY] = LazyGuard(kind)
    return state.running[_KEY]  # type: ignore[return-value]


@contextmanager
def filled_afterwards() -> Iterator[None]:
    """Wrap the removal of our hooks, and then fill the unread lazy outputs that fit.

    Without the hooks, only an ordinary tensor is safe to pass to arbitrary code.
    """
    families = [*getattr(state.running.get(_KEY), "families", ())]
    yield
    for family in families:
        places = {each.place for each in family.sources}
        # Fill it only if as much memory again stays free.
        if all(2 * family.bytes <= device_at(place).free_bytes() for place in places):
            family.fill()


def kept_bytes(place: torch.device) -> int:
    """Return the bytes on this device that are held only as sources of lazy outputs."""
    return sum(each.bytes for each in watched.kept_on(place))


def move_copies_off(place: torch.device, most: float = 0) -> None:
    """Offload copies of sources, the largest first, until at most `most` bytes stay on `place`."""
    total = kept_bytes(place)
    for each in sorted(watched.kept_on(place), key=lambda each: -each.bytes):
        if total > most:
            total -= each.bytes
            each.move_off_the_device()


class LazyGuard:
    """The hooks that preserve lazy outputs around compiled calls, backwards and optimizer steps."""

    def __init__(self, kind: type[Any]) -> None:
        self.families: weakref.WeakSet[UnreadOutputs] = weakref.WeakSet()
        self._optimized: set[int] = set()  # storage keys of the sources that an optimizer updates
        self._hooks = ExitStack()
        self._hooks.enter_context(on_optimizer_step(self._around_an_optimizer))
        self._hooks.enter_context(filling_before_raw_reads(kind))

    def flush(self) -> None:
        pass

    def close(self) -> None:
        self._hooks.close()

    def room_for(self, size: int, place: torch.device) -> AbstractContextManager[None]:
        """Return a context for allocating `size` bytes under the device's limit, if it has one."""
        limit = _limit_on(place)
        return limit.room_for(size) if limit else nullcontext()

    def call(self, function: Callable[..., Any], args: Sequence[Any]) -> Any:
        """Return `function(*args)`, for compiled code that reads the sources of lazy outputs.

        Their copy-on-write clones are lifted during its forward and its backward.
        """
        self._trim_copies()
        with watched.unguarded():
            outputs = function(*args)
        if (node := backward_node(tree_leaves(outputs), args)) is not None:
            node.register_prehook(functools.partial(self._before_a_backward, weakref.ref(node)))
        elif trained := [x for x in tree_leaves(outputs) if getattr(x, "grad_fn", None)]:
            trained[0].grad_fn.register_prehook(
                functools.partial(self._before_a_backward, lambda: None)
            )
        else:
            self.expect_no_backward()
        return outputs

    def expect_no_backward(self) -> None:
        """Preserve unguarded trained sources now, as no backward will signal their update."""
        self._preserve(x for x in watched.live() if x.is_trained and not x.is_guarded)

    @torch.compiler.disable
    def _before_a_backward(self, reference: Callable[[], Any], _: Any) -> None:
        """Preserve the sources that hooks may update, and unguard the rest for compiled code."""
        if not (sources := watched.live()):
            return
        self._preserve(x for x in sources if x.is_updated_in_hooks and not x.is_guarded)
        if (node := reference()) is not None:
            for each in sources:
                each.unguard()
            if not chain_of(node):  # With stages, the backward goes on after this node.
                node.register_hook(lambda *_: _guard_all())
        after_this_backward(self._after_a_backward)

    def _after_a_backward(self) -> None:
        """Guard the sources again, and prepare for an update of the weights without an optimizer.

        Such a write triggers a copy, so a source whose copy would not fit is preserved now.
        """
        _guard_all()
        trained = (x for x in watched.live() if x.is_trained)
        self._preserve(
            x
            for x in trained
            if not x.is_guarded
            or (x.memory not in self._optimized and x.bytes > _spare_bytes(x.place))
        )

    def _around_an_optimizer(self, has_ended: bool, optimizer: Optimizer) -> None:
        if has_ended or not (sources := watched.live()):
            return
        weights = {storage_key(x) for group in optimizer.param_groups for x in group["params"]}
        changing = [x for x in sources if x.memory in weights and x.is_trained]
        self._optimized = {x.memory for x in changing} or self._optimized
        for family in self.families:
            if any(source in changing for source in family.sources):
                family.forget_origins()
        self._preserve(changing)
        self._trim_copies()

    def _preserve(self, changing: Iterable[Watched]) -> None:
        """Keep the outputs' values or these sources, whichever is smaller, before they change."""
        sources = weakref.WeakSet(changing)
        if not sources:
            return
        place = next(iter(sources)).place
        families = [x for x in self.families if any(each in sources for each in x.sources)]
        values = sum(family.bytes for family in families)
        if values <= min(sum(x.bytes for x in sources), _spare_bytes(place) * _MAX_COPY_SHARE):
            while families:
                families.pop().fill()
        for each in [*sources]:
            if kept_bytes(each.place) + each.bytes <= _spare_bytes(each.place) * _MAX_COPY_SHARE:
                each.copy()
            else:
                each.move_off_the_device()

    def _trim_copies(self) -> None:
        """Take over sources that the script has dropped, and offload copies beyond their share."""
        for each in watched.live():
            each.adopt_if_abandoned()
        for place in watched.places_with_copies():
            move_copies_off(place, _spare_bytes(place) * _MAX_COPY_SHARE)


def _guard_all() -> None:
    for each in watched.live():
        each.guard()


def _limit_on(place: torch.device) -> Limit | None:
    return state.running.get(place)  # type: ignore[return-value]


def _spare_bytes(place: torch.device) -> float:
    limit = _limit_on(place)
    return max(limit.spare_bytes(), 0) if limit else math.inf
