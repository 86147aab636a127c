"""Keep unread lazy outputs right while their weights change, in the cheapest way that fits."""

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
from compile_budget.compat.hooks import told_of_optimizers
from compile_budget.compat.private import tree_leaves
from compile_budget.compat.subclasses import told_of_raw_reads
from compile_budget.device import device_at
from compile_budget.runtime import watched
from compile_budget.runtime.stages import chain_of
from compile_budget.runtime.watched import Watched
from compile_budget.state import state

# Copies on the device may take this share of what is spare. The next step needs the rest.
_SHARE_FOR_COPIES = 1 / 8
_KEY = "lazy outputs"


class Limit(Protocol):
    def spare_bytes(self) -> int:
        """Return what is free while the weights are updated."""

    def room_for(self, size: int) -> AbstractContextManager[None]:
        """Inside, the script comes to hold so many more bytes."""


class Unread(Protocol):
    @property
    def sources(self) -> Collection[Watched]: ...

    @property
    def bytes(self) -> int: ...

    def fill(self) -> None: ...

    def forget_origins(self) -> None: ...


def keeper_of(kind: type[Any]) -> LazyGuard:
    if _KEY not in state.running:
        state.running[_KEY] = LazyGuard(kind)
    return state.running[_KEY]  # type: ignore[return-value]


@contextmanager
def filled_afterwards() -> Iterator[None]:
    """Around the end of our hooks, without which only an ordinary tensor is safe in any hands."""
    families = [*getattr(state.running.get(_KEY), "families", ())]
    yield
    for family in families:
        places = {each.place for each in family.sources}
        if all(2 * family.bytes <= device_at(place).free_bytes() for place in places):
            family.fill()


def kept_bytes(place: torch.device) -> int:
    return sum(each.bytes for each in watched.kept_on(place))


def move_copies_off(place: torch.device, most: float = 0) -> None:
    """Leave at most so many bytes of them on the device."""
    total = kept_bytes(place)
    for each in sorted(watched.kept_on(place), key=lambda each: -each.bytes):
        if total > most:
            total -= each.bytes
            each.move_off_the_device()


class LazyGuard:
    def __init__(self, kind: type[Any]) -> None:
        self.families: weakref.WeakSet[Unread] = weakref.WeakSet()
        self._foreseen: set[int] = set()  # the memory that an optimizer's step has announced
        self._hooks = ExitStack()
        self._hooks.enter_context(told_of_optimizers(self._around_an_optimizer))
        self._hooks.enter_context(told_of_raw_reads(kind))

    def flush(self) -> None:
        pass

    def close(self) -> None:
        self._hooks.close()

    def room_for(self, size: int, place: torch.device) -> AbstractContextManager[None]:
        limit = _limit_on(place)
        return limit.room_for(size) if limit else nullcontext()

    def call(self, function: Callable[..., Any], args: Sequence[Any]) -> Any:
        """Run a compiled call that reads the sources of lazy outputs."""
        self._tidy()
        with watched.unguarded():
            outputs = function(*args)
        if (node := backward_node(tree_leaves(outputs), args)) is not None:
            node.register_prehook(functools.partial(self._boundary, weakref.ref(node)))
        elif trained := [x for x in tree_leaves(outputs) if getattr(x, "grad_fn", None)]:
            trained[0].grad_fn.register_prehook(functools.partial(self._boundary, lambda: None))
        else:
            self.expect_no_backward()
        return outputs

    def expect_no_backward(self) -> None:
        """Nothing will then say when the weights may change."""
        self._outlast(x for x in watched.live() if x.is_trained and not x.is_guarded)

    @torch.compiler.disable
    def _boundary(self, reference: Callable[[], Any], _: Any) -> None:
        if not (sources := watched.live()):
            return
        self._outlast(x for x in sources if x.is_updated_in_hooks and not x.is_guarded)
        if (node := reference()) is not None:
            for each in sources:
                each.unguard()
            if not chain_of(node):  # whose stages go on with the backward after it
                node.register_hook(lambda *_: _guard())
        after_this_backward(self._after_a_backward)

    def _after_a_backward(self) -> None:
        """An update by hand may follow, whose copy must fit."""
        _guard()
        trained = (x for x in watched.live() if x.is_trained)
        self._outlast(
            x
            for x in trained
            if not x.is_guarded or (x.memory not in self._foreseen and x.bytes > _spare(x.place))
        )

    def _around_an_optimizer(self, has_ended: bool, optimizer: Optimizer) -> None:
        if has_ended or not (sources := watched.live()):
            return
        weights = {storage_key(x) for group in optimizer.param_groups for x in group["params"]}
        changing = [x for x in sources if x.memory in weights and x.is_trained]
        self._foreseen = {x.memory for x in changing} or self._foreseen
        for family in self.families:
            if any(source in changing for source in family.sources):
                family.forget_origins()
        self._outlast(changing)
        self._tidy()

    def _outlast(self, changing: Iterable[Watched]) -> None:
        """Keep the outputs' values or these sources, whichever is smaller."""
        sources = weakref.WeakSet(changing)
        if not sources:
            return
        place = next(iter(sources)).place
        families = [x for x in self.families if any(each in sources for each in x.sources)]
        values = sum(family.bytes for family in families)
        if values <= min(sum(x.bytes for x in sources), _spare(place) * _SHARE_FOR_COPIES):
            while families:
                families.pop().fill()
        for each in [*sources]:
            if kept_bytes(each.place) + each.bytes <= _spare(each.place) * _SHARE_FOR_COPIES:
                each.copy()
            else:
                each.move_off_the_device()

    def _tidy(self) -> None:
        for each in watched.live():
            each.adopt_if_abandoned()
        for place in watched.places_with_copies():
            move_copies_off(place, _spare(place) * _SHARE_FOR_COPIES)


def _guard() -> None:
    for each in watched.live():
        each.guard()


def _limit_on(place: torch.device) -> Limit | None:
    return state.running.get(place)  # type: ignore[return-value]


def _spare(place: torch.device) -> float:
    limit = _limit_on(place)
    return max(limit.spare_bytes(), 0) if limit else math.inf
