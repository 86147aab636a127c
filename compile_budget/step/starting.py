"""Begin a micro-batch: find its history, its gradients so far, and its room."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from compile_budget.config.options import LARGEST_LIMIT, Options
from compile_budget.device.calibration import calibrate
from compile_budget.device.protocol import Device
from compile_budget.step.limits import limit_of
from compile_budget.step.micro_batch import GraphCall, History, MicroBatch, Room
from compile_budget.step.optimizers import local_shard


class Start(NamedTuple):
    """The model, options and inputs with which a micro-batch begins."""

    owner: object  # the model, or else what stands for the `torch.compile` call
    key: Hashable  # which of the owner's kinds of micro-batch it is
    name: str
    options: Options
    step_id: str | None
    inputs: Sequence[Any]
    trains: bool


def new_batch(
    start: Start, histories: dict[Hashable, History], earlier: Sequence[GraphCall], device: Device
) -> MicroBatch:
    """Return a new micro-batch with its room set, and calibrate the device if that is due.

    `histories` are those of the start's owner. `earlier` calls may still await their backward.
    """
    options, owner = start.options, start.owner
    key = start.key, start.step_id or (options.peak_memory, options.device_memory, options.name)
    history = histories.get(key) or histories.setdefault(key, History())
    if not history.count or history.was_just_measured:
        history.note_parameters(owner.parameters() if isinstance(owner, nn.Module) else ())
        history.note_parameters(start.inputs)
        if options.device_memory:
            limit_of(device).resident.note([owner, *start.inputs])
    tensors = (x for x in start.inputs if isinstance(x, torch.Tensor))
    given = [x for x in tensors if not isinstance(x, nn.Parameter)]
    trained = [x for x in history.trained if x.requires_grad]
    batch = MicroBatch(
        start.name,
        options,
        start.step_id,
        history,
        shapes=tuple(tuple(x.shape) for x in given if not x.is_nested),
        main_shape=_main_shape([x for x in given if not x.is_nested]),
        elements=max(sum(x.numel() for x in given), 1),
        has_a_length=any(x.ndim == 2 + x.is_floating_point() for x in given if not x.is_nested),
        trains=start.trains,
        earlier=[call for call in earlier if call.is_waiting],
        gradients=sum(x.nbytes for x in history.gradients() if x.layout is torch.strided),
        missing_gradients=sum(local_shard(x).nbytes for x in trained if x.grad is None),
        has_hooks=any(x._post_accumulate_grad_hooks for x in trained),
    )
    _find_room(batch, device)
    calibrate(device, batch.room.usable if batch.has_a_limit else LARGEST_LIMIT)
    return batch


def _main_shape(tensors: Sequence[torch.Tensor]) -> tuple[int, ...]:
    """Return the batch's shape as a user would name it, and so without a feature dimension."""
    shapes = (
        x.shape[:-1] if x.is_floating_point() and x.ndim in (2, 3) else x.shape for x in tensors
    )
    return max((tuple(x) for x in shapes), key=len, default=())


def adopt_limit(batch: MicroBatch, call: GraphCall) -> None:
    """Give a micro-batch that began without a limit that of this call's graph, if it has one."""
    options, step = call.table.options, call.table.step
    if not batch.has_a_limit and (options.peak_memory or options.device_memory):
        batch.options, batch.step_id = options, step.step_id if step else None
        batch.follows_its_fixed_plans = not batch.calls
        _find_room(batch, call.table.device)


def _find_room(batch: MicroBatch, device: Device) -> None:
    if batch.options.device_memory:
        limit_of(device).find_room(batch)
    else:
        room = (batch.options.peak_memory or 0) - batch.gradients * batch.counts_gradients
        batch.room = Room(room, room)
