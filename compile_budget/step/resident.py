"""Count the memory that stays on a device whatever the plans are, such as weights and state."""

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
from compile_budget.step.optimizers import (
    OptimizerMemory,
    local_shard,
    optimizer_memory_of,
    trained_by,
)

# A routine census waits this many times as long as the last one took, so that they cost at most
# 0.5% of the time.
_CENSUS_INTERVAL_RATIO = 200
# On a CPU, a batch this many times larger than any counted one gets a new census, as it may bring
# larger inputs. Nearer to 1, slowly growing lengths would each pay for a census.
_RECOUNT_SIZE_RATIO = 1.1


class Resident:
    """The bytes of parameters, optimizer state and other lasting tensors on one device.

    A GPU's allocator knows its total. On a CPU, only a census of the live tensors gives it.
    """

    def __init__(self, device: Device) -> None:
        self._device = device
        self.parameters = self.state = 0  # Buffers count as neither.
        self.coming_state = 0  # of optimizers that have not stepped
        self.updating = 0  # bytes of the gradients that wait for an optimizer's step
        self.temporaries = 0  # of the optimizer that has the most
        self.remedy: str | None = None  # an optimizer argument that avoids those temporaries
        self.is_state_known = True  # whether `coming_state` is all that is to come
        # By optimizer: the ids of what it trained at its last step, even without a gradient; and
        # its memory, with the number of parameters that this was found for.
        self._stepped: MutableMapping[Optimizer, set[int]] = weakref.WeakKeyDictionary()
        self._optimizer_memories: MutableMapping[Optimizer, tuple[int, OptimizerMemory | None]]
        self._optimizer_memories = weakref.WeakKeyDictionary()
        self._trained: list[weakref.ref[torch.Tensor]] = []
        self._known, self._has_searched = WeakIdKeyDictionary(), False
        self.is_fresh = False  # Nothing has run since the last census.
        self._level, self._resident, self._elements, self._due = 0, 0, 0, 0.0

    def expire(self) -> None:
        """Make the next call of `resident` take a new census."""
        self._due = 0.0

    def has_stepped(self, optimizer: Optimizer) -> None:
        """Note an optimizer's step, and expire the census if it may have allocated new state."""
        state.optimizers.add(optimizer)
        if self.coming_state or not self.is_state_known or optimizer not in self._stepped:
            ids = {*map(id, trained_by(optimizer, self._device))}
            if ids != self._stepped.get(optimizer):
                self._stepped[optimizer] = ids
                self.expire()

    @property
    def trained(self) -> list[torch.Tensor]:
        return [x for reference in self._trained if (x := reference()) is not None]

    def gradients(self) -> int:
        """Return the bytes of the parameters' gradients that exist now."""
        gradients = (local_shard(x.grad) for x in self.trained if x.grad is not None)
        return sum(x.nbytes for x in gradients if x.layout is torch.strided)

    def level(self) -> int:
        """Return all bytes that are allocated now."""
        found = self._device.statistics()
        if not (found or self.is_fresh):
            self.count(may_fall=False)
        return found.level if found else self._level

    def resident(self, elements: int = 0) -> int:
        """Return the allocated bytes without gradients, before a batch of this many elements.

        A census is taken if one is due, or on a CPU if the batch is larger than before.
        """
        is_larger = self._device.is_host and elements > _RECOUNT_SIZE_RATIO * self._elements
        if (is_larger and not self.is_fresh) or time.monotonic() >= self._due:
            self.count(may_fall=False)
        self._elements = max(self._elements, elements * self.is_fresh)
        return self.last_known()

    def last_known(self) -> int:
        """Return the allocated bytes without gradients, and take no new census."""
        found = self._device.statistics()
        return found.level - self.gradients() if found else self._resident

    def recounted(self) -> int:
        """Take a census and return `resident()`, which may only fall, as once garbage is freed."""
        before = self._resident
        self.count(may_fall=True)
        self._resident, self.is_fresh = min(self._resident, before), False
        return self.resident()

    def count(self, may_fall: bool) -> None:
        """Take a census, and update all figures.

        What one micro-batch leaves to the next varies, so a CPU's figure is the highest so far
        unless it `may_fall`.
        """
        start = time.monotonic()
        found = self._live_objects()
        parameters = [
            x for x in parameters_among(found) if any(map(self._is_here, inner_tensors(x)))
        ]
        self._trained = [weakref.ref(x) for x in parameters if x.requires_grad and x.is_leaf]
        self.parameters = self._bytes_of(y for x in parameters for y in inner_tensors(x))
        self._count_optimizers(among(found, Optimizer))
        gradients = [local_shard(x.grad) for x in self.trained if x.grad is not None]
        wrappers = among(found, DistributedDataParallel)
        read = [x.plain() for x in among(found, LazyOutput) if not x._pending]
        level = self._bytes_of([*found, *gradients, *read]) + sum(map(_bytes_of_buckets, wrappers))
        self._resident = max(level - self.gradients(), 0 if may_fall else self._resident)
        self._due = start + _CENSUS_INTERVAL_RATIO * (time.monotonic() - start)
        self._elements *= not may_fall
        self._level, self.is_fresh = level, True

    def note(self, values: Iterable[Any]) -> None:
        """Remember the modules and parameters among these values.

        A GPU's allocator knows its total, so there only these are counted, and no search is run.
        """
        for value in values:
            if isinstance(value, (nn.Module, nn.Parameter)) and value not in self._known:
                self._known[value] = None
                self.expire()

    def _live_objects(self) -> list[Any]:
        if self._device.is_host:
            return census([*self._known, *state.optimizers])
        # An optimizer may be older than the limit.
        if not (state.optimizers or self._has_searched):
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
        self.is_state_known = True
        for optimizer in ours:
            trained = trained_by(optimizer, self._device)
            if self._optimizer_memories.get(optimizer, (0,))[0] != len(trained):
                self._optimizer_memories[optimizer] = (
                    len(trained),
                    optimizer_memory_of(optimizer, self._device),
                )
            _, optimizer_memory = self._optimizer_memories[optimizer]
            seen = self._stepped.get(optimizer, ())
            new = [x for x in trained if id(x) not in seen]
            self.is_state_known &= optimizer_memory is not None or not new
            state_bytes, temporaries = optimizer_memory or (0, 0)
            coming = sum(local_shard(x).numel() for x in new if x not in optimizer.state)
            self.coming_state += (
                state_bytes * coming // (sum(local_shard(x).numel() for x in trained) or 1)
            )
            waiting = [x for x in trained if not x._post_accumulate_grad_hooks]
            gradients = sum(local_shard(x).nbytes for x in waiting)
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
    """Return the bytes of DDP's buckets, which a census sees only if gradients are their views."""
    trained = [x for x in wrapper.parameters() if x.requires_grad]
    are_seen = wrapper.gradient_as_bucket_view and any(x.grad is not None for x in trained)
    return 0 if are_seen else sum(local_shard(x).nbytes for x in trained)
