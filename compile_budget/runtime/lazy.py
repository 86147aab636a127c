"""Outputs that are made when they are first read."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch.utils._mode_utils import no_dispatch
from torch.utils._pytree import tree_leaves, tree_map_only

from compile_budget.capture.tails import Tail
from compile_budget.compat.dynamo import is_compiling
from compile_budget.errors import UsageError

aten = torch.ops.aten
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_alive: weakref.WeakSet[_Watched] = weakref.WeakSet()  # what outputs that are held come from


def outlast(weights: Callable[[], Iterable[torch.Tensor]], room: Callable[[], int]) -> ExitStack:
    """These weights are about to change. Until the result is closed, outputs have copies of them.

    A copy is far cheaper than making an output that may never be read.
    """
    copies = ExitStack()
    places = {x.data_ptr() for x in weights() if type(x) is torch.nn.Parameter} if _alive else ()
    for watched in [*_alive]:
        is_changing = [type(x) is torch.Tensor and x.data_ptr() in places for x in watched.values]
        pairs = [*zip(watched.values, is_changing, strict=True)]
        if any(is_changing) and sum(x.nbytes for x, changes in pairs if changes) <= room():
            copies.callback(_put_back, weakref.ref(watched), watched.values)
            watched.values = [x.clone() if changes else x for x, changes in pairs]
    return copies


def _put_back(reference: weakref.ref[_Watched], values: Sequence[Any]) -> None:
    if watched := reference():
        watched.values = values


def with_lazy_outputs(
    compiled: Callable[..., Any], tails: Mapping[tuple[int, ...], Tail]
) -> Callable[..., Any]:
    @functools.wraps(compiled)
    def run(*args: Any) -> Any:
        given = {places: [args[x] for x in tail.arguments] for places, tail in tails.items()}
        # Before the call, in which a custom op could change them unseen.
        watched = {places: _Watched(inputs) for places, inputs in given.items()}
        _alive.update(watched.values())
        outputs = [*compiled(*args)]
        lazy: dict[int, Any] = {}
        for places, tail in reversed([*tails.items()]):
            returned = [outputs.pop() for _ in range(tail.results)][::-1]
            recipe = _Recipe(tail, (watched[places], _Watched(returned)))
            inputs = [*given[places], *returned]
            value = _run(tail, inputs) if is_compiling() else _deferred(recipe, inputs)
            lazy |= dict.fromkeys(places, value)
        for place in sorted(lazy):
            outputs.insert(place, lazy[place])
        return outputs

    return run


def _run(tail: Tail, inputs: Sequence[Any]) -> Any:
    device = next(x.device for x in inputs if isinstance(x, torch.Tensor))
    with torch.autocast(device.type, enabled=False):
        return tail.module(*inputs)


def _deferred(recipe: _Recipe, inputs: Sequence[Any]) -> Any:
    like = recipe.tail.module(*tree_map_only(torch.Tensor, _without_values, inputs))
    with torch.set_grad_enabled(like.requires_grad):
        return _Deferral.apply(recipe, like.detach(), *inputs)


def _without_values(tensor: torch.Tensor) -> torch.Tensor:
    like = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
    return like.requires_grad_(tensor.requires_grad)


def _fingerprint(tensor: torch.Tensor) -> list[torch.Tensor]:
    """Version counters miss writes through `.data`, and those of some fused optimizers.

    The sum of a column's bits shows the smallest change. The rows' largest entries show those
    that cancel in that, as flipped signs and swapped rows do. Neither depends on rounding.
    """
    if not tensor.numel() or not tensor.untyped_storage().nbytes():
        return []
    tensor, integer = torch.atleast_2d(tensor), _INTEGERS[tensor.element_size()]
    return [tensor.view(integer).sum(-2, dtype=integer), tensor.amax(-1).view(integer)]


class _Watched:
    def __init__(self, values: Sequence[Any]) -> None:
        self.values = tree_map_only(torch.Tensor, torch.detach, values)
        self._fingerprints = self._fingerprints_now()

    def _fingerprints_now(self) -> list[torch.Tensor]:
        tensors = (x for x in self.values if isinstance(x, torch.Tensor))
        return [part for tensor in tensors for part in _fingerprint(tensor)]

    @property
    def is_unchanged(self) -> bool:
        now, before = self._fingerprints_now(), self._fingerprints
        return len(now) == len(before) and all(map(torch.equal, now, before))


class _Recipe(NamedTuple):
    tail: Tail
    inputs: Sequence[_Watched]

    def check(self) -> None:
        if not all(each.is_unchanged for each in self.inputs):
            raise UsageError(
                "This output was left unmade by lazy_outputs, and cannot be made now: the weights "
                "or inputs that it comes from have changed since the forward. Read or clone() it "
                "before they are updated, or set lazy_outputs=False."
            )

    def __call__(self) -> Any:
        self.check()
        return _run(self.tail, [value for each in self.inputs for value in each.values])


class _Deferral(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, recipe: _Recipe, like: torch.Tensor, *inputs: Any) -> Any:
        ctx.recipe, ctx.inputs = recipe, inputs
        device = next(x.device for x in inputs if isinstance(x, torch.Tensor))
        return LazyOutput(_Pending(ctx.recipe), like, device)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        ctx.recipe.check()
        needs = ctx.needs_input_grad[2:]
        inputs = [
            x.detach().requires_grad_() if need else x
            for x, need in zip(ctx.inputs, needs, strict=True)
        ]
        with torch.enable_grad():
            output = _run(ctx.recipe.tail, inputs)
        wanted = [x for x, need in zip(inputs, needs, strict=True) if need]
        found = iter(torch.autograd.grad(output, wanted, gradient, allow_unused=True))
        return None, None, *(next(found) if need else None for need in needs)


class _Pending:
    """Shared by the tensors that would share their memory."""

    def __init__(self, make: Callable[[], torch.Tensor]) -> None:
        self.make: Any = make
        self.value: torch.Tensor | None = None

    def read(self) -> torch.Tensor:
        if self.value is None:
            with torch.no_grad():
                self.value, self.make = self.make(), None
        return self.value


def _on_its_value(name: str) -> Any:
    """For a method that reads memory without calling an op."""

    @torch.compiler.disable
    def method(self: LazyOutput, *args: Any, **kwargs: Any) -> Any:
        self._fill()
        with no_dispatch():
            plain = torch.Tensor._make_subclass(torch.Tensor, self, self.requires_grad)
        return getattr(plain, name)(*args, **kwargs)

    return method


class LazyOutput(torch.Tensor):
    """It gets its memory when an op first reads it, and is an ordinary tensor from then on."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    _pending: _Pending | None
    _like: torch.Tensor  # without values

    @staticmethod
    def __new__(cls, pending: _Pending, like: torch.Tensor, device: torch.device) -> Any:
        layout: Any = {"strides": like.stride(), "dtype": like.dtype, "device": device}
        self = torch.Tensor._make_wrapper_subclass(cls, like.shape, **layout)
        self._pending, self._like = pending, like
        torch._C._set_throw_on_mutable_data_ptr(self)  # for C++ that takes it without an op
        return self

    def _fill(self) -> None:
        if self._pending is not None:
            value = self._pending.read()
            with no_dispatch(), torch._C._AutoDispatchBelowADInplaceOrView():
                aten.set_.source_Tensor(self, value)
            self._pending = None

    @classmethod
    @torch.compiler.disable
    def __torch_dispatch__(cls, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, first = kwargs or {}, args[0] if args else None
        if isinstance(first, cls) and (pending := first._pending) and (make := pending.make):
            if op is aten.detach.default:
                with torch.inference_mode(first.is_inference()):
                    return cls(pending, first._like, first.device)
            if op is aten._to_copy.default and kwargs.get("device") in (None, first.device):
                like = op(first._like, **kwargs | {"device": first._like.device})
                return cls(_Pending(lambda: op(make(), **kwargs)), like, first.device)
        for each in tree_leaves((args, kwargs)):
            if isinstance(each, cls):
                each._fill()
        with no_dispatch():
            return op(*args, **kwargs)

    numpy, tolist = _on_its_value("numpy"), _on_its_value("tolist")
    data_ptr, untyped_storage = _on_its_value("data_ptr"), _on_its_value("untyped_storage")
    __repr__, __dlpack__ = _on_its_value("__repr__"), _on_its_value("__dlpack__")
    __reduce_ex__, __deepcopy__ = _on_its_value("__reduce_ex__"), _on_its_value("__deepcopy__")
