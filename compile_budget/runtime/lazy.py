"""Outputs that are made when they are first read."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.utils._mode_utils import no_dispatch
from torch.utils._pytree import tree_leaves, tree_map_only

from compile_budget.capture.tails import Tail
from compile_budget.compat.dynamo import is_compiling
from compile_budget.errors import UsageError

aten = torch.ops.aten
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def with_lazy_outputs(
    compiled: Callable[..., Any], tails: Mapping[tuple[int, ...], Tail]
) -> Callable[..., Any]:
    @functools.wraps(compiled)
    def run(*args: Any) -> Any:
        outputs = [*compiled(*args)]
        lazy: dict[int, Any] = {}
        for places, tail in reversed([*tails.items()]):
            returned = [outputs.pop() for _ in range(tail.results)][::-1]
            inputs = [*(args[position] for position in tail.arguments), *returned]
            value = _run(tail, inputs) if is_compiling() else _deferred(tail, inputs)
            lazy |= dict.fromkeys(places, value)
        for place in sorted(lazy):
            outputs.insert(place, lazy[place])
        return outputs

    return run


def _run(tail: Tail, inputs: Sequence[Any]) -> Any:
    device = next(x.device for x in inputs if isinstance(x, torch.Tensor))
    with torch.autocast(device.type, enabled=False):
        return tail.module(*inputs)


def _deferred(tail: Tail, inputs: Sequence[Any]) -> Any:
    like = tail.module(*tree_map_only(torch.Tensor, _without_values, inputs))
    with torch.set_grad_enabled(like.requires_grad):
        return _Deferral.apply(tail, like.detach(), *inputs)


def _without_values(tensor: torch.Tensor) -> torch.Tensor:
    like = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
    return like.requires_grad_(tensor.requires_grad)


def _fingerprint(tensor: torch.Tensor) -> list[torch.Tensor]:
    """Version counters miss writes through `.data`, and those of some fused optimizers.

    The sum of a row's bits shows the smallest change. A weighted sum shows those that cancel in
    that, as flipped signs and swapped entries do.
    """
    tensor = torch.atleast_2d(tensor)
    integer = _INTEGERS[tensor.element_size()]
    sums = [tensor.view(integer).sum(-1, dtype=integer)]
    if tensor.is_floating_point():
        weights = torch.arange(tensor.shape[-1], device=tensor.device).cos().to(tensor.dtype)
        with torch.autocast(tensor.device.type, enabled=False):
            sums.append((tensor @ weights).view(integer))
    return sums


class _Recipe:
    def __init__(self, tail: Tail, inputs: Sequence[Any]) -> None:
        self.tail, self._inputs = tail, tree_map_only(torch.Tensor, torch.detach, inputs)
        self._fingerprints = self._fingerprints_now()

    def _fingerprints_now(self) -> list[torch.Tensor]:
        tensors = [x for x in self._inputs if isinstance(x, torch.Tensor)]
        is_freed = any(x.numel() and not x.untyped_storage().nbytes() for x in tensors)
        return [] if is_freed else [part for x in tensors for part in _fingerprint(x)]

    def check(self) -> None:
        now = self._fingerprints_now()
        if not (now and all(map(torch.equal, now, self._fingerprints))):
            raise UsageError(
                "This output was left unmade by lazy_outputs, and cannot be made now: the weights "
                "or inputs that it comes from have changed since the forward. Read or clone() it "
                "before they are updated, or set lazy_outputs=False."
            )

    def __call__(self) -> Any:
        self.check()
        return _run(self.tail, self._inputs)


class _Deferral(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tail: Tail, like: torch.Tensor, *inputs: Any) -> Any:
        ctx.recipe, ctx.inputs = _Recipe(tail, inputs), inputs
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
