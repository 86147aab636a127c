"""Predict an optimizer's memory by letting a copy of it step on meta tensors."""

from __future__ import annotations

import inspect
import logging
import weakref
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from compile_budget.compat.autograd import real_tensors
from compile_budget.compat.private import (
    TorchDispatchMode,
    default_to_fused_or_foreach,
    tree_leaves,
)
from compile_budget.device.protocol import Device

logger = logging.getLogger(__name__)
_LEAST_PAGED_ELEMENTS = 100_000  # bitsandbytes' own threshold: it does not page a smaller state.


class OptimizerMemory(NamedTuple):
    """The bytes that an optimizer's steps allocate: lasting state, and temporaries on top."""

    state: int
    temporaries: int


def local_shard(tensor: torch.Tensor) -> torch.Tensor:
    """Return this rank's shard of a DTensor, or any other tensor as it is."""
    return getattr(tensor, "_local_tensor", tensor)


def trained_by(optimizer: Optimizer, device: Device) -> list[torch.Tensor]:
    """Return the optimizer's parameters that are on this device and need gradients."""
    return _trained_on((x for group in optimizer.param_groups for x in group["params"]), device)


def _trained_on(parameters: Iterable[torch.Tensor], device: Device) -> list[torch.Tensor]:
    return [x for x in parameters if x.requires_grad and local_shard(x).device == device.place]


def optimizer_memory_of(optimizer: Optimizer, device: Device) -> OptimizerMemory | None:
    """Return the optimizer's memory on this device, or None if it cannot be predicted.

    Only torch's and bitsandbytes' optimizers are tried. Any other may do anything in its step.
    """
    kind: Any = type(optimizer)
    if kind.__module__.startswith("bitsandbytes.optim.") and hasattr(optimizer, "name2qmap"):
        return _bitsandbytes_memory(optimizer, device)
    if not kind.__module__.startswith("torch.optim."):
        return None
    groups, is_fused = [], True
    for group in optimizer.param_groups:
        parameters = _trained_on(group["params"], device)
        metas = [
            torch.empty_like(local_shard(x), device="meta").requires_grad_() for x in parameters
        ]
        for meta in metas:
            meta.grad = torch.empty_like(meta)
        foreach = group.get("foreach")
        if foreach is None:
            foreach = default_to_fused_or_foreach(parameters, False)[1]
        numbers = {key: 1e-3 for key, value in group.items() if isinstance(value, torch.Tensor)}
        overrides = {
            "foreach": foreach,
            "fused": None,
            "capturable": False,
            "differentiable": False,
        }
        groups.append(group | numbers | overrides | {"params": metas})
        is_fused &= bool(group.get("fused"))
    try:
        with real_tensors():
            stand_in = kind(groups)
            with _AllocationCounter(device) as counter:
                # The first step allocates the state, and the second runs beside it.
                for _ in range(2):
                    inspect.unwrap(kind.step)(stand_in)  # without the hooks
    except (RuntimeError, TypeError, ValueError) as error:  # It reads values, or needs a closure.
        logger.debug("%s's first step will be measured: %s", kind.__name__, error)
        return None
    return OptimizerMemory(counter.level, 0 if is_fused else counter.peak - counter.level)


def _bitsandbytes_memory(optimizer: Any, device: Device) -> OptimizerMemory:
    """Return the memory of a bitsandbytes optimizer, whose kernels need no temporaries.

    Paged state is not counted, as the driver moves it out to make room.
    """
    copy, total = object.__new__(type(optimizer)), 0
    vars(copy).update(vars(optimizer), is_paged=False, name2qmap=dict(optimizer.name2qmap))
    copy.check_overrides()  # Trainer asks for 32 bits for its embeddings, as its first step finds.
    for place, group in enumerate(optimizer.param_groups):
        for position, parameter in enumerate(group["params"]):
            if not _trained_on([parameter], device):
                continue
            blank, copy.state = (
                torch.empty_like(local_shard(parameter), device="meta"),
                defaultdict(dict),
            )
            with real_tensors():
                copy.init_state(group, blank, place, position)
            is_paged = (
                optimizer.is_paged and not device.is_host and blank.numel() >= _LEAST_PAGED_ELEMENTS
            )
            others = ("qmap", "state") if is_paged else ("qmap",)  # The tables are shared.
            own = (x for name, x in copy.state[blank].items() if not name.startswith(others))
            total += sum(device.rounded(x.nbytes) for x in own if torch.is_tensor(x))
    return OptimizerMemory(total, 0)


class _AllocationCounter(TorchDispatchMode):
    """A dispatch mode that follows the bytes that meta tensors would take on a device."""

    def __init__(self, device: Device) -> None:
        super().__init__()
        self._device, self.level, self.peak = device, 0, 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        given = {id(storage) for storage in _storages((args, kwargs))}
        for storage in (each for each in _storages(result) if id(each) not in given):
            size = self._device.rounded(storage.nbytes())
            self._add(size)
            weakref.finalize(storage, self._add, -size).atexit = False
        return result

    def _add(self, size: int) -> None:
        self.level += size
        self.peak = max(self.peak, self.level)


def _storages(values: Any) -> list[torch.UntypedStorage]:
    tensors = (x for x in tree_leaves(values) if isinstance(x, torch.Tensor) and x.is_meta)
    return [tensor.untyped_storage() for tensor in tensors]
