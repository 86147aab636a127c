"""The tensors that a lazy output is made from, which must not change before it is read."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from contextlib import ExitStack

import torch

from compile_budget.errors import UsageError

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_alive: weakref.WeakSet[Watched] = weakref.WeakSet()


class Watched:
    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = self._original = tensor.detach()
        self._fingerprint = _fingerprint(self.tensor)
        _alive.add(self)

    @property
    def is_intact(self) -> bool:
        """Whether the tensor itself is unchanged, and not only a copy of it."""
        return self._matches(self._original)

    def _matches(self, tensor: torch.Tensor) -> bool:
        now, before = _fingerprint(tensor), self._fingerprint
        return len(now) == len(before) and all(map(torch.equal, now, before))

    def read(self) -> torch.Tensor:
        if not self._matches(self.tensor):
            raise UsageError(
                "This output was left unmade by lazy_outputs, and cannot be made now: the weights "
                "or inputs that it comes from have changed since the forward. Read or clone() it "
                "before they are updated, or set lazy_outputs=False."
            )
        return self.tensor


def _fingerprint(tensor: torch.Tensor) -> list[torch.Tensor]:
    """Version counters miss writes through `.data`, and those of some fused optimizers.

    The sum of a column's bits shows the smallest change. The rows' largest entries show those
    that cancel in that, as flipped signs and swapped rows do. Neither depends on rounding.
    """
    if not tensor.numel() or not tensor.untyped_storage().nbytes():
        return []
    tensor, integer = torch.atleast_2d(tensor), _INTEGERS[tensor.element_size()]
    largest = tensor.view(integer) if tensor.element_size() == 1 else tensor
    return [tensor.view(integer).sum(-2, dtype=integer), largest.amax(-1).view(integer)]


def outlast(weights: Callable[[], Iterable[torch.Tensor]], room: Callable[[], int]) -> ExitStack:
    """These weights are about to change. Until the result is closed, outputs have copies of them.

    A copy is far cheaper than making an output that may never be read.
    """
    copies, made = ExitStack(), dict[object, torch.Tensor]()
    places = {x.data_ptr() for x in weights() if type(x) is torch.nn.Parameter} if _alive else ()
    for watched in [x for x in _alive if x.tensor.data_ptr() in places]:
        tensor = watched.tensor
        key = tensor.data_ptr(), tensor.shape, tensor.stride()
        if key in made or tensor.nbytes <= room():
            copies.callback(_put_back, weakref.ref(watched), tensor)
            watched.tensor = made[key] = made[key] if key in made else tensor.clone()
    return copies


def _put_back(reference: weakref.ref[Watched], tensor: torch.Tensor) -> None:
    if watched := reference():
        watched.tensor = tensor
