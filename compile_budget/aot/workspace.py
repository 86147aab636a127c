"""The scratch memory of library kernels, which no graph shows.

It depends on the library, the machine and the shapes. Where the device has no formula, the call
is tried: at its own size if that takes no more than is allowed, and otherwise at two smaller ones.
"""

from __future__ import annotations

import logging
from enum import Enum, auto
from itertools import dropwhile, islice
from typing import NamedTuple

import torch

from compile_budget.aot.calls import Call
from compile_budget.aot.shrinking import ever_smaller
from compile_budget.aot.trials import can_be_tried, trial_bytes, tried
from compile_budget.device.protocol import Scratch

logger = logging.getLogger(__name__)
# Until there is a plan, nothing says that the step will ever hold a larger call's tensors.
MOST_FOR_TRIALS = 64 << 20
# Under any limit, trials may take this much.
LEAST_ALLOWANCE = 2 << 20
# Before anything is known of a call, its scratch is taken for twice its tensors.
_MARGIN = 3
_WITHOUT_SCRATCH = ("copy_", "zero_", "fill_", "set_", "resize_storage_bytes_", "record_stream")
_measured: dict[str, Scratch] = {}


class Basis(Enum):
    EXACT = auto()
    SCALED = auto()  # from smaller calls
    NO_ROOM = auto()  # the device has less free than a trial needs
    UNKNOWN = auto()


class Workspace(NamedTuple):
    """Above a call's operands and results."""

    basis: Basis
    scratch: Scratch = Scratch(0, 0)


def workspace_of(call: Call, allowance: int) -> Workspace:
    """`allowance` is the most memory that finding it out may take."""
    is_builtin = call.op.namespace in ("aten", "prims", "inductor")
    reads = len(call.operands) > ("out" in call.written)
    is_idle = not (reads and (call.result_bytes or call.written))
    if is_builtin and (is_idle or call.name in _WITHOUT_SCRATCH):
        return Workspace(Basis.EXACT)
    if (blocks := call.device.scratch_by_formula(call.op, call.arguments)) is not None:
        return Workspace(Basis.EXACT, Scratch(sum(blocks), len(blocks)))
    if not can_be_tried(call):
        return Workspace(Basis.UNKNOWN)
    if known := _measured.get(_key(call)):
        return Workspace(Basis.EXACT, known)
    try:
        return _by_trial(call, max(allowance, LEAST_ALLOWANCE))
    except (torch.OutOfMemoryError, MemoryError):
        return Workspace(Basis.NO_ROOM)
    except (RuntimeError, IndexError, ValueError) as error:
        logger.info("Cannot measure the scratch memory of %s: %s", call.op, error)
        return Workspace(Basis.UNKNOWN)


def _by_trial(call: Call, allowance: int) -> Workspace:
    room = min(allowance, call.device.free_bytes())
    estimate = None
    if _MARGIN * trial_bytes(call) > room:
        try:
            estimate = _scaled(call, room)
        except (RuntimeError, IndexError, ValueError) as error:  # It may yet take its own size.
            logger.debug("%s refuses a smaller size: %s", call.op, error)
    needed = trial_bytes(call) + (estimate.bytes if estimate else 0)
    if needed <= room:
        return Workspace(Basis.EXACT, _measure(call))
    if needed <= allowance:
        return Workspace(Basis.NO_ROOM, estimate or Scratch(0, 0))
    return Workspace(Basis.SCALED, estimate) if estimate else Workspace(Basis.UNKNOWN)


def _scaled(call: Call, room: int) -> Scratch | None:
    """On the line through the two largest calls that fit. Scratch grows as the results do."""
    fitting = dropwhile(lambda each: _MARGIN * trial_bytes(each) > room, ever_smaller(call))
    points = [(_extent(each), _measure(each)) for each in islice(fitting, 2)]
    if not points:
        return None
    (high, most), (low, least) = points[0], points[-1]
    slope = (most.bytes - least.bytes) / (high - low) if high > low else most.bytes / high
    slope = min(max(slope, 0), most.bytes / high)
    return Scratch(most.bytes + round(slope * (_extent(call) - high)), most.blocks)


def _extent(call: Call) -> int:
    """A reduction's results are too small to say how much work it does."""
    first = call.operands[0].touched_bytes
    return max(call.result_bytes, 0 if "mm" in call.name else first, 1)


def _measure(call: Call) -> Scratch:
    key = _key(call)
    if key not in _measured:
        _measured[key] = tried(call)
    return _measured[key]


def _key(call: Call) -> str:
    return f"{call.op} {call.arguments} {call.device.kernel_settings()}"
