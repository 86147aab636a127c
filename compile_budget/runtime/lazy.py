"""Tensors that get their memory when they are first read.

Autograd treats them like any others, as it is the ops below it that are put off.
"""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

import torch

from compile_budget.compat.private import (
    AutoDispatchBelowADInplaceOrView,
    DisableTorchFunctionSubclass,
    no_dispatch,
    set_throw_on_mutable_data_ptr,
    tree_leaves,
    tree_map,
    tree_map_only,
)
from compile_budget.compat.subclasses import make_subclass, make_wrapper_subclass
from compile_budget.runtime.lazy_guard import keeper_of
from compile_budget.runtime.pending import Pending, is_a_view
from compile_budget.runtime.row_reads import NOT_BY_ROWS, few_rows, read_by_rows
from compile_budget.runtime.watched import Watched, watching

aten = torch.ops.aten
_MAKE_A_LEAF = (torch.Tensor.requires_grad_, torch.Tensor.data.__set__)  # type: ignore[attr-defined]
_ON_ITS_VALUE: list[Any] = []  # A script may call them as `torch.Tensor.name(output)` too.
_MOST_SMALL_READS = 256  # Each reads all the weights, so a loop over tokens gets the whole.
_ONLY_READ = ("tolist", "__repr__")
HOOKS = frozenset(("register_hook", "retain_grad"))


class LazyListener(Protocol):
    def __call__(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Run a function of torch that is given one of the lazy tensors, in any way."""


class Family:
    """The lazy tensors that come from one source.

    They are all filled together, since a write to one must not reach those made from it earlier.
    """

    def __init__(self, listener: LazyListener | None = None) -> None:
        self.listener, self.lazy_guard = listener, keeper_of(LazyOutput)
        self.members: list[weakref.ref[LazyOutput]] = []
        self.sources = weakref.WeakSet[Watched]()
        self.lazy_guard.families.add(self)
        self.is_observed = False  # The script waits for the gradient of one of them.
        self.is_spent = False  # A backward has freed what leads to them.
        self.small_reads = 0

    def watching(self, tensor: torch.Tensor, watched: Watched | None = None) -> Watched:
        self.sources.add(watched := watched or watching(tensor))
        return watched

    @property
    def bytes(self) -> int:
        """Return what its members would take if they were filled."""
        made = (x for x in self.unfilled() if not is_a_view(x._pending.op))
        views = (x for x in self.unfilled() if x._pending.is_made)
        return max(
            [sum(x.nbytes for x in made), *(x._like.untyped_storage().nbytes() for x in views)]
        )

    def unfilled(self) -> list[LazyOutput]:
        return [member for reference in self.members if (member := reference()) is not None]

    def forget_origins(self) -> None:
        """They hold the projection's input where it cannot be moved or counted."""
        for member in self.unfilled():
            member.origin = None
        self.listener = None

    def fill(self) -> None:
        if not (members := self.unfilled()):
            return
        with DisableTorchFunctionSubclass():
            with self.lazy_guard.room_for(self.bytes, members[0].device):
                # Every value is made before any is given out, as making one may fail.
                values = [member._pending.read() for member in members]
            self.members = []
            for member, value in zip(members, values, strict=True):
                with no_dispatch(), AutoDispatchBelowADInplaceOrView():
                    aten.set_.source_Tensor(member, value)
                member._pending = None


class _Deferring(threading.local):
    is_on = False


_deferring = _Deferring()


@contextmanager
def deferring() -> Iterator[None]:
    """Inside, an op that is given a lazy tensor returns one."""
    before, _deferring.is_on = _deferring.is_on, True
    try:
        with DisableTorchFunctionSubclass():
            yield
    finally:
        _deferring.is_on = before


def lazy_alias(tensor: torch.Tensor, family: Family, watched: Watched | None = None) -> Any:
    """Return a lazy tensor with this one's values, through which gradients flow to it."""
    return _Alias.apply(tensor, family, family.watching(tensor, watched))


class _Alias(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, family: Family, watched: Watched) -> Any:
        ctx.set_materialize_grads(False)
        pending = Pending(aten.detach.default, (watched,), {}, _without_values(tensor))
        return LazyOutput(pending, tensor.device, family)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        return gradient, None, None


def _without_values(tensor: torch.Tensor) -> torch.Tensor:
    if isinstance(tensor, LazyOutput) and tensor._pending:
        return tensor._like
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _on_its_value(name: str) -> Any:
    """For a method that reads memory without calling an op."""

    @torch.compiler.disable
    def method(self: LazyOutput, *args: Any, **kwargs: Any) -> Any:
        small = _with_few_rows(self, [self]) if self._pending and name in _ONLY_READ else None
        plain = self.plain() if small is None else small.requires_grad_(self.requires_grad)
        result = getattr(plain, name)(*args, **kwargs)
        return self if result is plain else result

    _ON_ITS_VALUE.append(method)
    return method


class LazyOutput(torch.Tensor):
    """It gets its memory when an op first reads it, and is an ordinary tensor from then on."""

    _pending: Any = None
    _like: torch.Tensor  # without values
    family: Any = None  # None for what is detached from one that has been filled
    origin: Any = None  # for its family's listener
    is_bypassed = False  # A loss was computed from its source, so that gradient passes it by.

    @staticmethod
    def __new__(cls, pending: Pending, device: torch.device, family: Family) -> Any:
        like = pending.like
        layout: Any = {"strides": like.stride(), "dtype": like.dtype, "device": device}
        self = make_wrapper_subclass(
            cls, like.shape, storage_offset=like.storage_offset(), **layout
        )
        self._pending, self._like, self.family = pending, like, family
        family.members.append(weakref.ref(self))
        set_throw_on_mutable_data_ptr(self)  # for C++ that takes it without an op
        return self

    def plain(self) -> torch.Tensor:
        """Return an ordinary tensor that shares its memory, and has no history."""
        if self._pending:
            self.family.fill()
        with no_dispatch(), DisableTorchFunctionSubclass():
            return make_subclass(torch.Tensor, self, self.requires_grad)

    # With these, Dynamo takes it for an ordinary tensor, and its guards fill it.
    def __tensor_flatten__(self) -> tuple[list[str], None]:
        self.plain()
        return ["_value"], None

    def _is_view(self) -> bool:
        return False

    @property
    def _value(self) -> torch.Tensor:
        return self.plain()

    @staticmethod
    def __tensor_unflatten__(inner: Mapping[str, torch.Tensor], *_: Any) -> torch.Tensor:
        return inner["_value"]

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        with DisableTorchFunctionSubclass():
            if torch.compiler.is_dynamo_compiling():
                return function(*args, **kwargs or {})
            return _called(function, args, kwargs or {})

    @classmethod
    @torch.compiler.disable
    def __torch_dispatch__(cls, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        lazy = [x for x in tree_leaves((args, kwargs)) if isinstance(x, cls) and x._pending]
        if len({x.family for x in lazy}) == 1 and _can_wait(op, lazy[0], kwargs):
            return _deferred(op, args, kwargs, lazy[0])
        if lazy and (found := _by_rows(op, args, kwargs, lazy)) is not NOT_BY_ROWS:
            return found
        for each in lazy:
            each.family.fill()
        with no_dispatch():
            result = op(*args, **kwargs)
            # `nn.Parameter` insists that `detach` keeps the class.
            return make_subclass(cls, result) if op is aten.detach.default else result

    numpy, tolist = _on_its_value("numpy"), _on_its_value("tolist")
    data_ptr, untyped_storage = _on_its_value("data_ptr"), _on_its_value("untyped_storage")
    __repr__, __dlpack__ = _on_its_value("__repr__"), _on_its_value("__dlpack__")
    __reduce_ex__, __deepcopy__ = _on_its_value("__reduce_ex__"), _on_its_value("__deepcopy__")
    apply_, map_, map2_ = _on_its_value("apply_"), _on_its_value("map_"), _on_its_value("map2_")
    storage, share_memory_ = _on_its_value("storage"), _on_its_value("share_memory_")


@torch.compiler.disable
def _called(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    lazy = [x for x in args if isinstance(x, LazyOutput) and x.family]
    if function in _MAKE_A_LEAF:
        for each in (x for x in lazy if x._pending):
            each.family.fill()
    if lazy and (own := vars(LazyOutput).get(getattr(function, "__name__", ""))) in _ON_ITS_VALUE:
        return own(*args, **kwargs)  # type: ignore[misc]
    if listener := next((x.family.listener for x in lazy if x.family.listener), None):
        return listener(function, args, kwargs)
    return function(*args, **kwargs)


def _by_rows(op: Any, args: Any, kwargs: Any, lazy: Sequence[LazyOutput]) -> Any:
    if op._schema.is_mutable or any(x.alias_info for x in op._schema.returns):
        return NOT_BY_ROWS
    with no_dispatch():
        if len(lazy) == 1 and lazy[0] is args[0]:
            found = read_by_rows(op, lazy[0]._pending, lazy[0].device, args[1:], kwargs)
            if found is not NOT_BY_ROWS:
                return found
        small = _with_few_rows((args, kwargs), lazy)
        return NOT_BY_ROWS if small is None else op(*small[0], **small[1])


def _with_few_rows(values: Any, lazy: Sequence[LazyOutput]) -> Any:
    """Return them with a copy in the place of each lazy tensor, or None unless all are small."""
    if lazy[0].family.small_reads >= _MOST_SMALL_READS:
        return None
    with no_dispatch(), DisableTorchFunctionSubclass():
        copies = {id(x): few_rows(x._pending, x.device) for x in lazy}
    if any(copy is None for copy in copies.values()):
        return None
    lazy[0].family.small_reads += 1
    return tree_map(lambda x: copies.get(id(x), x), values)


@functools.cache
def _makes_one_tensor(op: Any) -> bool:
    returns = op._schema.returns
    is_single = len(returns) == 1 and isinstance(returns[0].type, torch.TensorType)
    return (
        is_single and not op._schema.is_mutable and torch.Tag.nondeterministic_seeded not in op.tags
    )


def _can_wait(op: Any, first: LazyOutput, kwargs: Mapping[str, Any]) -> bool:
    is_asked = _deferring.is_on or op.is_view or op is aten._to_copy.default
    return is_asked and _makes_one_tensor(op) and kwargs.get("device") in (None, first.device)


def _deferred(op: Any, args: Any, kwargs: Any, first: LazyOutput) -> LazyOutput:
    def source(value: Any) -> Any:
        if isinstance(value, LazyOutput) and value._pending:
            return value._pending
        return first.family.watching(value) if isinstance(value, torch.Tensor) else value

    on_meta = kwargs | ({"device": first._like.device} if "device" in kwargs else {})
    blanks, named = tree_map_only(torch.Tensor, _without_values, (args, on_meta))
    is_inference = first.is_inference() if op.is_view else torch.is_inference_mode_enabled()
    with torch.inference_mode(is_inference):
        pending = Pending(
            op, tree_map(source, args), tree_map(source, kwargs), op(*blanks, **named)
        )
        return LazyOutput(pending, first.device, first.family)
