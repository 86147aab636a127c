"""Keep the values of the tensors that a lazy output is computed from, until it is read.

Each is guarded by a copy-on-write clone, which costs nothing until the original is written, by any
means. It is the writer that then gets new memory, so we copy the tensor ourselves before a write
that can be foreseen.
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

_INTEGER_OF_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_live: weakref.WeakSet[Watched] = weakref.WeakSet()
_kept: weakref.WeakSet[Watched] = weakref.WeakSet()  # with a copy on the device


def watching(tensor: torch.Tensor) -> Watched:
    """Return a `Watched` with the tensor's present value. Unchanged weights share one."""
    key = _key_of(tensor)
    return next((x for x in live() if x.is_guarded and x.key == key), None) or Watched(tensor)


def _key_of(tensor: torch.Tensor) -> Hashable:
    memory = storage_key(tensor) or id(tensor)
    return memory, tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def live() -> list[Watched]:
    """Return the sources whose value is still in the script's own tensor."""
    return [each for each in [*_live] if each.is_live]


def kept_on(place: torch.device) -> list[Watched]:
    """Return the sources on this device whose value is in memory that only we hold."""
    return [each for each in _kept if each.place == place]


def places_with_copies() -> set[torch.device]:
    """Return the devices on which we hold a copy of a source."""
    return {each.place for each in _kept}


@contextmanager
def unguarded() -> Iterator[None]:
    """Drop the copy-on-write clones temporarily, while generated code runs.

    That code asks for a writable pointer even to what it only reads, which would trigger the copy.
    """
    sources = live()
    for each in sources:
        each.unguard()
    try:
        yield
    finally:
        for each in sources:
            each.guard()


class Watched:
    """A source of a lazy output: the value that a tensor had when the output was created.

    The value is at first in the script's own tensor ("live"). Later it may be in a copy on the
    device ("kept"), on the host, or in a file.
    """

    def __init__(self, tensor: torch.Tensor) -> None:
        self.place, self.bytes, self.key = tensor.device, tensor.nbytes, _key_of(tensor)
        self._original = weakref.ref(tensor if tensor._base is None else tensor._base)
        self._fingerprint, self.memory = Checksum(tensor), storage_key(tensor)
        self._value: Any = tensor.detach()  # a tensor, or a function that fetches it
        self._clone: torch.Tensor | None = None
        _live.add(self)
        self.guard()

    @property
    def is_guarded(self) -> bool:
        """Return whether a copy-on-write clone protects the value."""
        return self._clone is not None

    @property
    def is_trained(self) -> bool:
        """Return whether the tensor is, or is a view of, a parameter that requires a gradient."""
        original = self._original()
        return isinstance(original, torch.nn.Parameter) and original.requires_grad

    @property
    def is_updated_in_hooks(self) -> bool:
        """Return whether the tensor has gradient hooks that may update it during a backward."""
        return bool(getattr(self._original(), "_post_accumulate_grad_hooks", None))

    @property
    def is_live(self) -> bool:
        """Return whether the value is still in the script's own memory."""
        self._notice_a_write()
        return self in _live

    def _notice_a_write(self) -> None:
        if self._clone is not None and address_of(self._clone) != address_of(self._value):
            self._keep(self._clone)

    @property
    def is_intact(self) -> bool:
        """Return whether the script's tensor still has this value, by comparing checksums."""
        original = self._original()
        if original is not None and storage_key(original) != self.memory:
            return False
        if self.is_live:
            return self._fingerprint.matches(self._value)
        is_comparable = original is not None and _key_of(original) == self.key
        return is_comparable and self._fingerprint.matches(original)  # type: ignore[arg-type]

    def guard(self) -> None:
        """Protect a live value with a copy-on-write clone."""
        if self in _live and self._clone is None:
            self._clone = copy_on_write(self._value)

    def unguard(self) -> None:
        """Drop the copy-on-write clone, unless a hook may update the tensor."""
        if self.is_live and not self.is_updated_in_hooks:
            self._clone = None

    def adopt_if_abandoned(self) -> None:
        """Count the memory as ours if the script has let go of it. It then needs no guard."""
        if self.is_live and is_only_holder(self._value.untyped_storage(), but_for=1):
            self._keep(self._value)

    def copy(self) -> None:
        """Copy the value on its device, so that the script may overwrite the original."""
        self._keep(self._value.clone())

    def _keep(self, value: torch.Tensor) -> None:
        self._value, self._clone = value, None
        _live.discard(self)
        _kept.add(self)

    def move_off_the_device(self) -> None:
        """Offload the value to the host, or from a CPU to an unnamed file that is freed with it."""
        value, place = self._value, self.place
        self._keep(value)
        _kept.discard(self)
        if place.type != "cpu":
            on_host = value.cpu()
            self._value = lambda: on_host.to(place)
            return
        with tempfile.TemporaryFile() as file:
            mapped = np.memmap(file, np.uint8, "w+", shape=max(value.nbytes, 1))
        dtype, shape = value.dtype, value.shape
        self._value = lambda: torch.from_numpy(mapped)[: self.bytes].view(dtype).view(shape)
        with torch.inference_mode(False):
            self._value().copy_(value)

    def read(self) -> torch.Tensor:
        """Return the value on its device. Raise `UsageError` if an unseen write has changed it."""
        self._notice_a_write()
        value: torch.Tensor = self._value() if callable(self._value) else self._value
        if not self._fingerprint.matches(value):
            raise UsageError(
                "This output was deferred by lazy_outputs, and cannot be computed now: its weights "
                "have changed behind torch's back, as through a mapped file, NumPy or a CUDA "
                "graph. Read or clone() it before that, or set lazy_outputs=False."
            )
        return value


class Checksum:
    """A checksum that shows whether a tensor's values have changed.

    Version counters miss writes through `.data`, and those of some fused optimizers.
    """

    def __init__(self, tensor: torch.Tensor) -> None:
        self._checksums = _checksums_of(tensor.detach())

    def matches(self, tensor: torch.Tensor) -> bool:
        """Return whether this tensor has the same checksum."""
        now = _checksums_of(tensor.detach())
        differences = ((x != y).any() for x, y in zip(now, self._checksums, strict=True))
        return len(now) == len(self._checksums) and not any(differences)


def _checksums_of(tensor: torch.Tensor) -> list[torch.Tensor]:
    """Return each column's sum of bit patterns, and each row's largest entry.

    The sums show the smallest change. The largest entries show changes that cancel in the sums, as
    flipped signs and swapped rows do. Neither depends on rounding.
    """
    if tensor.layout is not torch.strided or not (
        tensor.numel() and tensor.untyped_storage().size()
    ):
        return []
    if tensor.is_complex():
        return [*_checksums_of(tensor.real), *_checksums_of(tensor.imag.resolve_neg())]
    tensor, integer = torch.atleast_2d(tensor), _INTEGER_OF_SIZE[tensor.element_size()]
    # Torch has no maximum for float8 or for the wider unsigned integers.
    largest = tensor if tensor.is_floating_point() and tensor.itemsize > 1 else tensor.view(integer)
    return [tensor.view(integer).sum(-2, dtype=integer), largest.amax(-1).view(integer)]
