"""What an optimizer will allocate, found by letting a twin of it step on tensors without values."""

from __future__ import annotations

import inspect
import logging
import weakref
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import _default_to_fused_or_foreach

from compile_budget.compat.autograd import real_tensors
from compile_budget.compat.private import TorchDispatchMode, tree_leaves
from compile_budget.device.protocol import Device

logger = logging.getLogger(__name__)
_LEAST_PAGED = 100_000  # elements. bitsandbytes allocates a smaller state as any other tensor.


class OptimizerMemory(NamedTuple):
    state: int  # that its steps make
    temporaries: int


def local(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's part."""
    return getattr(tensor, "_local_tensor", tensor)


def trained_by(optimizer: Optimizer, device: Device) -> list[torch.Tensor]:
    return _here((x for group in optimizer.param_groups for x in group["params"]), device)


def _here(parameters: Iterable[torch.Tensor], device: Device) -> list[torch.Tensor]:
    return [x for x in parameters if x.requires_grad and local(x).device == device.place]


def optimizer_memory_of(optimizer: Optimizer, device: Device) -> OptimizerMemory | None:
    """None if it cannot be tried. One that is not torch's own may do anything in its step."""
    kind: Any = type(optimizer)
    if kind.__module__.startswith("bitsandbytes.optim.") and hasattr(optimizer, "name2qmap"):
        return _bitsandbytes_memory(optimizer, device)
    if not kind.__module__.startswith("torch.optim."):
        return None
    groups, is_fused = [], True
    for group in optimizer.param_groups:
        parameters = _here(group["params"], device)
        twins = [torch.empty_like(local(x), device="meta").requires_grad_() for x in parameters]
        for twin in twins:
            twin.grad = torch.empty_like(twin)
        foreach = group.get("foreach")
        if foreach is None:
            foreach = _default_to_fused_or_foreach(parameters, False)[1]
        numbers = {key: 1e-3 for key, value in group.items() if isinstance(value, torch.Tensor)}
        training_setup = {
            "foreach": foreach,
            "fused": None,
            "capturable": False,
            "differentiable": False,
        }
        groups.append(group | numbers | training_setup | {"params": twins})
        is_fused &= bool(group.get("fused"))
    try:
        with real_tensors():
            stand_in = kind(groups)
            with _AllocationCounter(device) as tally:
                for _ in range(2):
                    inspect.unwrap(kind.step)(stand_in)  # without the hooks
    except (RuntimeError, TypeError, ValueError) as error:  # It reads values, or needs a closure.
        logger.debug("%s's first step will be measured: %s", kind.__name__, error)
        return None
    return OptimizerMemory(tally.level, 0 if is_fused else tally.peak - tally.level)


def _bitsandbytes_memory(optimizer: Any, device: Device) -> OptimizerMemory:
    """Its kernels work in place. Paged state is the driver's, which moves it out to make room."""
    twin, total = object.__new__(type(optimizer)), 0
    vars(twin).update(vars(optimizer), is_paged=False, name2qmap=dict(optimizer.name2qmap))
    twin.check_overrides()  # Trainer asks for 32 bits for its embeddings, as its first step finds.
    for place, group in enumerate(optimizer.param_groups):
        for position, parameter in enumerate(group["params"]):
            if not _here([parameter], device):
                continue
            blank, twin.state = torch.empty_like(local(parameter), device="meta"), defaultdict(dict)
            with real_tensors():
                twin.init_state(group, blank, place, position)
            is_paged = optimizer.is_paged and not device.is_host and blank.numel() >= _LEAST_PAGED
            others = ("qmap", "state") if is_paged else ("qmap",)  # The tables are shared.
            own = (x for name, x in twin.state[blank].items() if not name.startswith(others))
            total += sum(device.rounded(x.nbytes) for x in own if torch.is_tensor(x))
    return OptimizerMemory(total, 0)


class _AllocationCounter(TorchDispatchMode):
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
