"""Lazy tensors, which are allocated and computed ("filled") only when they are first read.

Ops are deferred in `__torch_dispatch__`, below autograd, which treats these like any other tensors.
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
from compile_budget.runtime.lazy_guard import lazy_guard_of
from compile_budget.runtime.pending import Pending, is_a_view
from compile_budget.runtime.row_reads import NOT_BY_ROWS, few_rows, read_by_rows
from compile_budget.runtime.watched import Watched, watching

aten = torch.ops.aten
_LEAF_SETTERS = (torch.Tensor.requires_grad_, torch.Tensor.data.__set__)  # type: ignore[attr-defined]
# The overrides of methods that read memory. A script may call them as `torch.Tensor.name(x)` too.
_MEMORY_METHODS: list[Any] = []
# A family is filled after this many reads of a few rows. Each reads all the weights, so a loop over
# tokens is faster with the whole tensor. A lower count would allocate it for a few casual reads.
_MAX_SMALL_READS = 256
_COPYING_METHODS = ("tolist", "__repr__")  # These expose no memory, so a copy will do for them.
HOOKS = frozenset(("register_hook", "retain_grad"))


class LazyListener(Protocol):
    """A handler for the torch functions that are called on a family's tensors."""

    def __call__(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Return the result of a torch function on lazy tensors, computed in any way."""


class Family:
    """The lazy tensors that derive from one deferred computation.

    They are all filled together, since a write to one must not reach those derived from it earlier.
    """

    def __init__(self, listener: LazyListener | None = None) -> None:
        self.listener, self.lazy_guard = listener, lazy_guard_of(LazyOutput)
        self.members: list[weakref.ref[LazyOutput]] = []
        self.sources = weakref.WeakSet[Watched]()
        self.lazy_guard.families.add(self)
        self.is_observed = False  # The script waits for the gradient of one of them.
        self.is_spent = False  # A backward has freed the autograd graph that leads to them.
        self.small_reads = 0

    def watching(self, tensor: torch.Tensor, watched: Watched | None = None) -> Watched:
        """Add the tensor to the family's sources, and return its `Watched`, which may be given."""
        self.sources.add(watched := watched or watching(tensor))
        return watched

    @property
    def bytes(self) -> int:
        """Return what its members would take if they were filled."""
        allocated = (x for x in self.unfilled() if not is_a_view(x._pending.op))
        views = (x for x in self.unfilled() if x._pending.is_made)
        return max(
            [sum(x.nbytes for x in allocated), *(x._like.untyped_storage().nbytes() for x in views)]
        )

    def unfilled(self) -> list[LazyOutput]:
        """Return the members that are still referenced and have no memory yet."""
        return [member for reference in self.members if (member := reference()) is not None]

    def forget_origins(self) -> None:
        """Drop the listener and the ops that it recorded.

        They hold the projection's input where it cannot be offloaded or counted.
        """
        for member in self.unfilled():
            member.origin = None
        self.listener = None

    def fill(self) -> None:
        """Compute every member's value, and give each member its memory."""
        if not (members := self.unfilled()):
            return
        with DisableTorchFunctionSubclass():
            with self.lazy_guard.room_for(self.bytes, members[0].device):
                # Compute every value before assigning any, as computing one may fail.
                values = [member._pending.read() for member in members]
            self.members = []
            for member, value in zip(members, values, strict=True):
                with no_dispatch(), AutoDispatchBelowADInplaceOrView():
                    aten.set_.source_Tensor(member, value)
                member._pending = None


class _Deferring(threading.local):
    """Whether this thread is inside `deferring()`."""

    is_on = False


_deferring = _Deferring()


@contextmanager
def deferring() -> Iterator[None]:
    """Return a context in which an op on a lazy tensor is deferred, and returns a lazy tensor."""
    before, _deferring.is_on = _deferring.is_on, True
    try:
        with DisableTorchFunctionSubclass():
            yield
    finally:
        _deferring.is_on = before


def lazy_alias(tensor: torch.Tensor, family: Family, watched: Watched | None = None) -> Any:
    """Return a lazy member of `family` with this tensor's values, whose gradient flows to it.

    `watched` is the tensor's `Watched`, if the caller has one already.
    """
    return _Alias.apply(tensor, family, family.watching(tensor, watched))


class _Alias(torch.autograd.Function):
    """The identity from an ordinary tensor to a lazy one."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, family: Family, watched: Watched) -> Any:
        ctx.set_materialize_grads(False)
        pending = Pending(aten.detach.default, (watched,), {}, _meta_like(tensor))
        return LazyOutput(pending, tensor.device, family)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        return gradient, None, None


def _meta_like(tensor: torch.Tensor) -> torch.Tensor:
    if isinstance(tensor, LazyOutput) and tensor._pending:
        return tensor._like
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _memory_method(name: str) -> Any:
    """Return an override of a tensor method that reads memory without calling an op."""

    @torch.compiler.disable
    def method(self: LazyOutput, *args: Any, **kwargs: Any) -> Any:
        small = _with_few_rows(self, [self]) if self._pending and name in _COPYING_METHODS else None
        plain = self.plain() if small is None else small.requires_grad_(self.requires_grad)
        result = getattr(plain, name)(*args, **kwargs)
        return self if result is plain else result

    _MEMORY_METHODS.append(method)
    return method


class LazyOutput(torch.Tensor):
    """A tensor that is computed when an op first reads it, and is an ordinary one from then on."""

    _pending: Any = None
    _like: torch.Tensor  # a meta tensor with its layout
    family: Any = None  # None for what is detached from one that has been filled
    origin: Any = None  # the op that produced it, as its family's listener recorded that
    is_bypassed = False  # The loss was computed from its source, so no gradient reaches it.

    @staticmethod
    def __new__(cls, pending: Pending, device: torch.device, family: Family) -> Any:
        like = pending.like
        layout: Any = {"strides": like.stride(), "dtype": like.dtype, "device": device}
        self = make_wrapper_subclass(
            cls, like.shape, storage_offset=like.storage_offset(), **layout
        )
        self._pending, self._like, self.family = pending, like, family
        family.members.append(weakref.ref(self))
        set_throw_on_mutable_data_ptr(self)  # for C++ that takes its memory without an op
        return self

    def plain(self) -> torch.Tensor:
        """Fill the tensor, and return an ordinary one that shares its memory and has no history."""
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
            return _call_function(function, args, kwargs or {})

    @classmethod
    @torch.compiler.disable
    def __torch_dispatch__(cls, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        lazy = [x for x in tree_leaves((args, kwargs)) if isinstance(x, cls) and x._pending]
        if len({x.family for x in lazy}) == 1 and _can_defer(op, lazy[0], kwargs):
            return _defer(op, args, kwargs, lazy[0])
        if lazy and (found := _run_by_rows(op, args, kwargs, lazy)) is not NOT_BY_ROWS:
            return found
        for each in lazy:
            each.family.fill()
        with no_dispatch():
            result = op(*args, **kwargs)
            # `nn.Parameter` insists that `detach` keeps the class.
            return make_subclass(cls, result) if op is aten.detach.default else result

    numpy, tolist = _memory_method("numpy"), _memory_method("tolist")
    data_ptr, untyped_storage = _memory_method("data_ptr"), _memory_method("untyped_storage")
    __repr__, __dlpack__ = _memory_method("__repr__"), _memory_method("__dlpack__")
    __reduce_ex__, __deepcopy__ = _memory_method("__reduce_ex__"), _memory_method("__deepcopy__")
    apply_, map_, map2_ = _memory_method("apply_"), _memory_method("map_"), _memory_method("map2_")
    storage, share_memory_ = _memory_method("storage"), _memory_method("share_memory_")


@torch.compiler.disable
def _call_function(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Handle a torch function on lazy tensors, through their family's listener if it has one."""
    lazy = [x for x in args if isinstance(x, LazyOutput) and x.family]
    if function in _LEAF_SETTERS:
        for each in (x for x in lazy if x._pending):
            each.family.fill()
    if lazy and (own := vars(LazyOutput).get(getattr(function, "__name__", ""))) in _MEMORY_METHODS:
        return own(*args, **kwargs)  # type: ignore[misc]
    if listener := next((x.family.listener for x in lazy if x.family.listener), None):
        return listener(function, args, kwargs)
    return function(*args, **kwargs)


def _run_by_rows(op: Any, args: Any, kwargs: Any, lazy: Sequence[LazyOutput]) -> Any:
    """Return an op's result without filling its lazy inputs, or `NOT_BY_ROWS` if that cannot be."""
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
    """Return `values` with a real copy of each lazy tensor, or None unless all have few rows."""
    if lazy[0].family.small_reads >= _MAX_SMALL_READS:
        return None
    with no_dispatch(), DisableTorchFunctionSubclass():
        copies = {id(x): few_rows(x._pending, x.device) for x in lazy}
    if any(copy is None for copy in copies.values()):
        return None
    lazy[0].family.small_reads += 1
    return tree_map(lambda x: copies.get(id(x), x), values)


@functools.cache
def _is_pure_with_one_output(op: Any) -> bool:
    returns = op._schema.returns
    is_single = len(returns) == 1 and isinstance(returns[0].type, torch.TensorType)
    return (
        is_single and not op._schema.is_mutable and torch.Tag.nondeterministic_seeded not in op.tags
    )


def _can_defer(op: Any, first: LazyOutput, kwargs: Mapping[str, Any]) -> bool:
    is_asked = _deferring.is_on or op.is_view or op is aten._to_copy.default
    return (
        is_asked and _is_pure_with_one_output(op) and kwargs.get("device") in (None, first.device)
    )


def _defer(op: Any, args: Any, kwargs: Any, first: LazyOutput) -> LazyOutput:
    """Return the op's result as a new lazy tensor in the family of `first`."""

    def source(value: Any) -> Any:
        if isinstance(value, LazyOutput) and value._pending:
            return value._pending
        return first.family.watching(value) if isinstance(value, torch.Tensor) else value

    on_meta = kwargs | ({"device": first._like.device} if "device" in kwargs else {})
    meta_args, meta_kwargs = tree_map_only(torch.Tensor, _meta_like, (args, on_meta))
    is_inference = first.is_inference() if op.is_view else torch.is_inference_mode_enabled()
    with torch.inference_mode(is_inference):
        pending = Pending(
            op, tree_map(source, args), tree_map(source, kwargs), op(*meta_args, **meta_kwargs)
        )
        return LazyOutput(pending, first.device, first.family)
