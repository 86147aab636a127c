"""What the process holds on a device, whatever the plans are."""

from __future__ import annotations

import time
import weakref
from collections.abc import Iterable, MutableMapping
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from compile_budget.compat.private import has_storage, is_functional_tensor, tree_leaves
from compile_budget.compat.subclasses import inner_tensors
from compile_budget.device.census import among, census, parameters_among
from compile_budget.device.protocol import Device
from compile_budget.runtime.lazy import LazyOutput
from compile_budget.state import state
from compile_budget.step.optimizers import OptimizerMemory, local, optimizer_memory_of, trained_by

# A census is taken unasked only once this many times its own length has passed.
_PATIENCE = 200
_LARGER = 1.1


class Resident:
    """On a CPU, a census of live tensors is the only way to the allocator's total."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self.parameters = self.state = 0  # Buffers count as neither.
        self.coming_state = 0  # of optimizers that have not stepped
        self.updating = 0  # the gradients that wait for an optimizer
        self.temporaries = 0  # of the optimizer that has the most
        self.remedy: str | None = None  # for those
        self.is_foreseen = True  # whether `coming_state` is all that is to come
        # By optimizer: the ids of what it trained at its last step, even without a gradient; and
        # its appetite, with the number of parameters that this was found for.
        self._stepped: MutableMapping[Optimizer, set[int]] = weakref.WeakKeyDictionary()
        self._appetites: MutableMapping[Optimizer, tuple[int, OptimizerMemory | None]]
        self._appetites = weakref.WeakKeyDictionary()
        self._trained: list[weakref.ref[torch.Tensor]] = []
        self._known, self._has_searched = WeakIdKeyDictionary(), False
        self.is_fresh = False  # Nothing has run since the last census.
        self._level, self._resident, self._elements, self._due = 0, 0, 0, 0.0

    def expire(self) -> None:
        self._due = 0.0

    def has_stepped(self, optimizer: Optimizer) -> None:
        state.optimizers.add(optimizer)
        if self.coming_state or not self.is_foreseen or optimizer not in self._stepped:
            ids = {*map(id, trained_by(optimizer, self._device))}
            if ids != self._stepped.get(optimizer):
                self._stepped[optimizer] = ids
                self.expire()

    @property
    def trained(self) -> list[torch.Tensor]:
        return [x for reference in self._trained if (x := reference()) is not None]

    def gradients(self) -> int:
        gradients = (local(x.grad) for x in self.trained if x.grad is not None)
        return sum(x.nbytes for x in gradients if x.layout is torch.strided)

    def level(self) -> int:
        """All that is allocated now."""
        found = self._device.statistics()
        if not (found or self.is_fresh):
            self.count(may_fall=False)
        return found.level if found else self._level

    def resident(self, elements: int = 0) -> int:
        """All but the gradients, before a batch of this size. A larger one may bring more."""
        is_larger = self._device.is_host and elements > _LARGER * self._elements
        if (is_larger and not self.is_fresh) or time.monotonic() >= self._due:
            self.count(may_fall=False)
        self._elements = max(self._elements, elements * self.is_fresh)
        return self.last_known()

    def last_known(self) -> int:
        """Return all but the gradients, without a new census."""
        found = self._device.statistics()
        return found.level - self.gradients() if found else self._resident

    def recounted(self) -> int:
        """Return the figure of a new census if that is lower, as it is once garbage has gone."""
        before = self._resident
        self.count(may_fall=True)
        self._resident, self.is_fresh = min(self._resident, before), False
        return self.resident()

    def count(self, may_fall: bool) -> None:
        """What one micro-batch leaves to the next varies, so a CPU's figure is the highest yet."""
        start = time.monotonic()
        found = self._found()
        parameters = [
            x for x in parameters_among(found) if any(map(self._is_here, inner_tensors(x)))
        ]
        self._trained = [weakref.ref(x) for x in parameters if x.requires_grad and x.is_leaf]
        self.parameters = self._bytes_of(y for x in parameters for y in inner_tensors(x))
        self._count_optimizers(among(found, Optimizer))
        gradients = [local(x.grad) for x in self.trained if x.grad is not None]
        wrappers = among(found, DistributedDataParallel)
        read = [x.plain() for x in among(found, LazyOutput) if not x._pending]
        level = self._bytes_of([*found, *gradients, *read]) + sum(map(_bytes_of_buckets, wrappers))
        self._resident = max(level - self.gradients(), 0 if may_fall else self._resident)
        self._due = start + _PATIENCE * (time.monotonic() - start)
        self._elements *= not may_fall
        self._level, self.is_fresh = level, True

    def note(self, values: Iterable[Any]) -> None:
        """A GPU's allocator knows its total, so only these models and weights are told apart."""
        for value in values:
            if isinstance(value, (nn.Module, nn.Parameter)) and value not in self._known:
                self._known[value] = None
                self.expire()

    def _found(self) -> list[Any]:
        if self._device.is_host:
            return census([*self._known, *state.optimizers])
        if not (state.optimizers or self._has_searched):  # It was made before the limit was set.
            state.optimizers.update(among(census(), Optimizer))
        self._has_searched, known = True, [*self._known]
        parameters = [x for model in among(known, nn.Module) for x in model.parameters()]
        groups = (x for each in state.optimizers for x in vars(each).get("param_groups", ()))
        found = (
            *known,
            *parameters,
            *state.optimizers,
            *(x for each in groups for x in each["params"]),
        )
        return [*{id(each): each for each in found}.values()]

    def _count_optimizers(self, found: Iterable[Optimizer]) -> None:
        # A framework's wrapper has no groups of its own.
        ours = [x for x in found if "param_groups" in vars(x) and trained_by(x, self._device)]
        self.state = self._bytes_of(
            y
            for each in ours
            for x in tree_leaves([*each.state.values()])
            for y in inner_tensors(x)
        )
        self.coming_state = self.temporaries = self.updating = 0
        self.is_foreseen = True
        for optimizer in ours:
            trained = trained_by(optimizer, self._device)
            if self._appetites.get(optimizer, (0,))[0] != len(trained):
                self._appetites[optimizer] = (
                    len(trained),
                    optimizer_memory_of(optimizer, self._device),
                )
            _, optimizer_memory = self._appetites[optimizer]
            seen = self._stepped.get(optimizer, ())
            new = [x for x in trained if id(x) not in seen]
            self.is_foreseen &= optimizer_memory is not None or not new
            made, temporaries = optimizer_memory or (0, 0)
            coming = sum(local(x).numel() for x in new if x not in optimizer.state)
            self.coming_state += made * coming // (sum(local(x).numel() for x in trained) or 1)
            waiting = [x for x in trained if not x._post_accumulate_grad_hooks]
            gradients = sum(local(x).nbytes for x in waiting)
            if waiting and gradients + temporaries > self.updating + self.temporaries:
                self.updating, self.temporaries = gradients, temporaries
                self.remedy = "fused=True" if "fused" in optimizer.defaults else None

    def _is_here(self, value: Any) -> bool:
        kind = type(value)
        return (
            issubclass(kind, torch.Tensor)
            and kind.__torch_dispatch__ is torch.Tensor.__torch_dispatch__
            and not issubclass(kind, (nn.UninitializedParameter, nn.UninitializedBuffer))
            and value.layout is torch.strided
            and value.device == self._device.place
            and has_storage(value)
            and not is_functional_tensor(value)
        )

    def _bytes_of(self, values: Iterable[Any]) -> int:
        storages = (x.untyped_storage() for x in values if self._is_here(x))
        return sum({x._cdata: self._device.rounded(x.nbytes()) for x in storages}.values())


def _bytes_of_buckets(wrapper: DistributedDataParallel) -> int:
    """Python sees them only if the gradients are their views."""
    trained = [x for x in wrapper.parameters() if x.requires_grad]
    are_seen = wrapper.gradient_as_bucket_view and any(x.grad is not None for x in trained)
    return 0 if are_seen else sum(local(x).nbytes for x in trained)
