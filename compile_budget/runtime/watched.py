"""The tensors that a lazy output is made from, which keep their values until it is read.

A copy-on-write clone costs nothing until the original is written, by any means. It is the writer
that then gets new memory, so writes that can be foreseen get a copy of ours beforehand.
"""

from __future__ import annotations

import tempfile
import weakref
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from compile_budget.compat.autograd import address_of, copy_on_write, is_only_holder, storage_key
from compile_budget.errors import UsageError

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_live: weakref.WeakSet[Watched] = weakref.WeakSet()
_kept: weakref.WeakSet[Watched] = weakref.WeakSet()  # with a copy on the device


def watching(tensor: torch.Tensor) -> Watched:
    """Return what holds its present value. Outputs from unchanged weights share that."""
    key = _key_of(tensor)
    return next((x for x in live() if x.is_guarded and x.key == key), None) or Watched(tensor)


def _key_of(tensor: torch.Tensor) -> Hashable:
    memory = storage_key(tensor) or id(tensor)
    return memory, tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def live() -> list[Watched]:
    """Return those whose value is still in the script's own tensor."""
    return [each for each in [*_live] if each.is_live]


def kept_on(place: torch.device) -> list[Watched]:
    return [each for each in _kept if each.place == place]


def places_with_copies() -> set[torch.device]:
    return {each.place for each in _kept}


@contextmanager
def unguarded() -> Iterator[None]:
    """Generated code asks for a writable pointer even to what it only reads."""
    sources = live()
    for each in sources:
        each.unguard()
    try:
        yield
    finally:
        for each in sources:
            each.guard()


class Watched:
    def __init__(self, tensor: torch.Tensor) -> None:
        self.place, self.bytes, self.key = tensor.device, tensor.nbytes, _key_of(tensor)
        self._original = weakref.ref(tensor if tensor._base is None else tensor._base)
        self._fingerprint, self.memory = Fingerprint(tensor), storage_key(tensor)
        self._value: Any = tensor.detach()  # a tensor, or how to fetch it
        self._clone: torch.Tensor | None = None
        _live.add(self)
        self.guard()

    @property
    def is_guarded(self) -> bool:
        return self._clone is not None

    @property
    def is_trained(self) -> bool:
        original = self._original()
        return isinstance(original, torch.nn.Parameter) and original.requires_grad

    @property
    def is_updated_in_hooks(self) -> bool:
        return bool(getattr(self._original(), "_post_accumulate_grad_hooks", None))

    @property
    def is_live(self) -> bool:
        self._notice_a_write()
        return self in _live

    def _notice_a_write(self) -> None:
        if self._clone is not None and address_of(self._clone) != address_of(self._value):
            self._keep(self._clone)

    @property
    def is_intact(self) -> bool:
        """Whether the script's tensor still has this value."""
        original = self._original()
        if original is not None and storage_key(original) != self.memory:
            return False
        if self.is_live:
            return self._fingerprint.matches(self._value)
        is_comparable = original is not None and _key_of(original) == self.key
        return is_comparable and self._fingerprint.matches(original)  # type: ignore[arg-type]

    def guard(self) -> None:
        if self in _live and self._clone is None:
            self._clone = copy_on_write(self._value)

    def unguard(self) -> None:
        if self.is_live and not self.is_updated_in_hooks:
            self._clone = None

    def adopt_if_abandoned(self) -> None:
        """Memory that the script has let go of needs no guard, and now counts as ours."""
        if self.is_live and is_only_holder(self._value.untyped_storage(), but_for=1):
            self._keep(self._value)

    def copy(self) -> None:
        self._keep(self._value.clone())

    def _keep(self, value: torch.Tensor) -> None:
        self._value, self._clone = value, None
        _live.discard(self)
        _kept.add(self)

    def move_off_the_device(self) -> None:
        """To the host, or from there to a file that has no name and goes with it."""
        value, place = self._value, self.place
        self._keep(value)
        _kept.discard(self)
        if place.type != "cpu":
            away = value.cpu()
            self._value = lambda: away.to(place)
            return
        with tempfile.TemporaryFile() as file:
            mapped = np.memmap(file, np.uint8, "w+", shape=max(value.nbytes, 1))
        dtype, shape = value.dtype, value.shape
        self._value = lambda: torch.from_numpy(mapped)[: self.bytes].view(dtype).view(shape)
        with torch.inference_mode(False):
            self._value().copy_(value)

    def read(self) -> torch.Tensor:
        self._notice_a_write()
        value: torch.Tensor = self._value() if callable(self._value) else self._value
        if not self._fingerprint.matches(value):
            raise UsageError(
                "This output was left unmade by lazy_outputs, and cannot be made now: its weights "
                "have changed behind torch's back, as through a mapped file, NumPy or a CUDA "
                "graph. Read or clone() it before that, or set lazy_outputs=False."
            )
        return value


class Fingerprint:
    """Version counters miss writes through `.data`, and those of some fused optimizers."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._parts = _parts_of(tensor.detach())

    def matches(self, tensor: torch.Tensor) -> bool:
        now = _parts_of(tensor.detach())
        differences = ((x != y).any() for x, y in zip(now, self._parts, strict=True))
        return len(now) == len(self._parts) and not any(differences)


def _parts_of(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The sum of a column's bits shows the smallest change.

    The rows' largest entries show those that cancel in that, as flipped signs and swapped rows do.
    Neither depends on rounding.
    """
    if not tensor.numel() or not tensor.untyped_storage().nbytes():
        return []
    tensor, integer = torch.atleast_2d(tensor), _INTEGERS[tensor.element_size()]
    largest = tensor.view(integer) if tensor.element_size() == 1 else tensor
    return [tensor.view(integer).sum(-2, dtype=integer), largest.amax(-1).view(integer)]
