"""Tensors that get their memory when they are first read.

Autograd treats them like any others, as it is the ops below it that are put off.
"""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

import torch
from torch.utils._mode_utils import no_dispatch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from compile_budget.capture.tails import Tail
from compile_budget.compat.dynamo import is_compiling
from compile_budget.runtime.watched import Watched

aten = torch.ops.aten
_NEVER_READ = (aten.detach.default, aten.alias.default)


class Listener(Protocol):
    def __call__(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Run a function of torch that is given one of the lazy tensors, in any way."""


class Family:
    """The lazy tensors that come from one source.

    They are all filled together, since a write to one must not reach those made from it earlier.
    """

    def __init__(self, listener: Listener | None = None) -> None:
        self.listener = listener
        self.members: list[weakref.ref[LazyOutput]] = []
        self.sources = weakref.WeakSet[Watched]()

    def watching(self, tensor: torch.Tensor) -> Watched:
        self.sources.add(watched := Watched(tensor))
        return watched

    def fill(self) -> None:
        members = [member for reference in self.members if (member := reference()) is not None]
        # Every value is made before any is given out, as making one may fail.
        values = [member._pending.read() for member in members]
        self.members = []
        for member, value in zip(members, values, strict=True):
            with no_dispatch(), torch._C._AutoDispatchBelowADInplaceOrView():
                aten.set_.source_Tensor(member, value)
            member._pending = None


class _Pending:
    """An op that has yet to run."""

    def __init__(self, op: Any, arguments: Any) -> None:
        self._op, self._arguments, self._value = op, arguments, None

    def read(self) -> Any:
        if self._value is None:
            args, kwargs = tree_map_only((_Pending, Watched), _read, self._arguments)
            with torch.no_grad(), torch._C._DisableAutocast():
                self._value, self._arguments = self._op(*args, **kwargs), None
        return self._value


def _read(source: _Pending | Watched) -> Any:
    return source.read()


class _Deferring(threading.local):
    is_on = False


_deferring = _Deferring()


@contextmanager
def deferring() -> Iterator[None]:
    """Inside, an op that is given a lazy tensor returns one."""
    before, _deferring.is_on = _deferring.is_on, True
    try:
        with torch._C.DisableTorchFunctionSubclass():
            yield
    finally:
        _deferring.is_on = before


def lazy_alias(tensor: torch.Tensor, family: Family, watched: Watched | None = None) -> Any:
    """Return a lazy tensor with this one's values, through which gradients flow to it."""
    return _Alias.apply(tensor, family, watched or family.watching(tensor))


class _Alias(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, family: Family, watched: Watched) -> Any:
        pending = _Pending(torch.detach, ((watched,), {}))
        return LazyOutput(pending, _without_values(tensor), tensor.device, family)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        return gradient, None, None


def _without_values(tensor: torch.Tensor) -> torch.Tensor:
    if isinstance(tensor, LazyOutput) and tensor._pending:
        return tensor._like
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def with_lazy_outputs(
    compiled: Callable[..., Any], tails: Mapping[tuple[int, ...], Tail]
) -> Callable[..., Any]:
    def run(*args: Any) -> Any:
        given = {places: [args[x] for x in tail.arguments] for places, tail in tails.items()}
        # Before the call, in which a custom op could change them unseen.
        watched = {x: [*map(_watched, inputs)] for x, inputs in given.items()}
        outputs = [*compiled(*args)]
        lazy: dict[int, Any] = {}
        for places, tail in reversed([*tails.items()]):
            returned = [outputs.pop() for _ in range(tail.results)][::-1]
            family, inputs = Family(), [*given[places], *returned]
            pairs = zip(inputs, [*watched[places], *map(_watched, returned)], strict=True)
            inputs = [lazy_alias(x, family, each) if each else x for x, each in pairs]
            with deferring(), torch._C._DisableAutocast():
                lazy |= dict.fromkeys(places, tail.module.forward(*inputs))
        for place in sorted(lazy):
            outputs.insert(place, lazy[place])
        return outputs

    return run


def _watched(value: Any) -> Watched | None:
    return Watched(value) if isinstance(value, torch.Tensor) and not is_compiling() else None


def _on_its_value(name: str) -> Any:
    """For a method that reads memory without calling an op."""

    @torch.compiler.disable
    def method(self: LazyOutput, *args: Any, **kwargs: Any) -> Any:
        self.family.fill()
        with no_dispatch():
            plain = torch.Tensor._make_subclass(torch.Tensor, self, self.requires_grad)
        return getattr(plain, name)(*args, **kwargs)

    return method


class LazyOutput(torch.Tensor):
    """It gets its memory when an op first reads it, and is an ordinary tensor from then on."""

    _pending: Any
    _like: torch.Tensor  # without values
    family: Family
    origin: Any = None  # for its family's listener

    @staticmethod
    def __new__(
        cls, pending: _Pending, like: torch.Tensor, device: torch.device, family: Family
    ) -> Any:
        layout: Any = {"strides": like.stride(), "dtype": like.dtype, "device": device}
        self = torch.Tensor._make_wrapper_subclass(
            cls, like.shape, storage_offset=like.storage_offset(), **layout
        )
        self._pending, self._like, self.family = pending, like, family
        family.members.append(weakref.ref(self))
        torch._C._set_throw_on_mutable_data_ptr(self)  # for C++ that takes it without an op
        return self

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        lazy = (x for x in args if isinstance(x, cls) and x._pending and x.family.listener)
        with torch._C.DisableTorchFunctionSubclass():
            if (first := next(lazy, None)) is None:
                return function(*args, **kwargs or {})
            return first.family.listener(function, args, kwargs or {})  # type: ignore[misc]

    @classmethod
    @torch.compiler.disable
    def __torch_dispatch__(cls, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        lazy = [x for x in tree_leaves((args, kwargs)) if isinstance(x, cls) and x._pending]
        if len({x.family for x in lazy}) == 1 and _can_wait(op, lazy[0], kwargs):
            return _deferred(op, args, kwargs, lazy[0])
        for each in lazy:
            each.family.fill()
        with no_dispatch():
            return op(*args, **kwargs)

    numpy, tolist = _on_its_value("numpy"), _on_its_value("tolist")
    data_ptr, untyped_storage = _on_its_value("data_ptr"), _on_its_value("untyped_storage")
    __repr__, __dlpack__ = _on_its_value("__repr__"), _on_its_value("__dlpack__")
    __reduce_ex__, __deepcopy__ = _on_its_value("__reduce_ex__"), _on_its_value("__deepcopy__")


@functools.cache
def _makes_one_tensor(op: Any) -> bool:
    returns = op._schema.returns
    is_single = len(returns) == 1 and isinstance(returns[0].type, torch._C.TensorType)
    return (
        is_single and not op._schema.is_mutable and torch.Tag.nondeterministic_seeded not in op.tags
    )


def _can_wait(op: Any, first: LazyOutput, kwargs: Mapping[str, Any]) -> bool:
    is_asked = _deferring.is_on or op in _NEVER_READ or op is aten._to_copy.default
    return is_asked and _makes_one_tensor(op) and kwargs.get("device") in (None, first.device)


def _deferred(op: Any, args: Any, kwargs: Any, first: LazyOutput) -> LazyOutput:
    def source(value: Any) -> Any:
        if isinstance(value, LazyOutput) and value._pending:
            return value._pending
        return first.family.watching(value) if isinstance(value, torch.Tensor) else value

    on_meta = kwargs | ({"device": first._like.device} if "device" in kwargs else {})
    blanks, named = tree_map_only(torch.Tensor, _without_values, (args, on_meta))
    pending = _Pending(op, tree_map(source, (args, kwargs)))
    is_inference = first.is_inference() if op.is_view else torch.is_inference_mode_enabled()
    with torch.inference_mode(is_inference):
        return LazyOutput(pending, op(*blanks, **named), first.device, first.family)
