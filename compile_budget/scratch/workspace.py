"""Find how much scratch memory a call of a library kernel takes.

That depends on the library, the machine and the shapes. Where the device has no formula, the call
is run in a trial: at its own size if that takes no more than is allowed, and otherwise at two
smaller sizes.
"""

from __future__ import annotations

import logging
from enum import Enum, auto
from functools import partial
from itertools import dropwhile, islice
from typing import Any, NamedTuple

import torch

from compile_budget.compat.autograd import real_tensors
from compile_budget.device.layout import Layout
from compile_budget.device.protocol import Scratch
from compile_budget.ir import quantized
from compile_budget.ir.kinds import flop_formula, is_memory_bound
from compile_budget.scratch.calls import KernelCall, with_operands
from compile_budget.scratch.shrinking import ever_smaller
from compile_budget.state import state

logger = logging.getLogger(__name__)
# The most bytes that a trial may take while planning. Until there is a plan, the step may never
# hold a larger call's tensors, so trying it could set the peak. A lower cap would leave more calls
# to be extrapolated.
MAX_PLANNING_TRIAL_BYTES = 64 << 20
# Trials may take this much under any limit, so that a tiny limit does not rule them all out.
LEAST_ALLOWANCE = 2 << 20
# A call is first tried at a smaller size unless this multiple of its tensors' bytes is free. That
# leaves room for scratch of twice their size. A lower factor risks exceeding the allowance, and a
# higher one costs more trials.
_ROOM_FACTOR = 3
_OPS_WITHOUT_SCRATCH = ("copy_", "zero_", "fill_", "set_", "resize_storage_bytes_", "record_stream")
# Like matmuls and memory-bound ops, these accept zeros, and their scratch does not depend on the
# values.
_SAFE_ON_ZEROS = (
    *("embedding_dense", "_loss", "binary_cross_entropy", "sort", "topk", "_fft", "index"),
    *("scatter", "bernoulli", "histc"),
)
# Only another kernel or real data can fill these arguments. Dummy values may crash the process.
_OPAQUE_ARGUMENTS = ("reserve", "workspace", "lengths", "cum_seq", "cu_seq", "philox", "rng_state")
_DENSE_ATTENTION = "_scaled_dot_product"
# This maps the names of attention's forward results to those of its backward's arguments.
_BACKWARD_NAMES = {"log_sumexp": "logsumexp", "rng_state": "philox_seed", "unused": "philox_offset"}
# A grouped matmul's kernels need each group to start at an aligned offset.
_GROUP_ALIGNMENT = 16


class Basis(Enum):
    """How a call's scratch memory is known."""

    EXACT = auto()  # from a formula, or from a trial at its own size
    SCALED = auto()  # extrapolated from smaller calls
    NO_ROOM = auto()  # the device has less free than a trial needs
    UNKNOWN = auto()


class Workspace(NamedTuple):
    """The memory that a call takes beyond its operands and results, and how that is known."""

    basis: Basis
    scratch: Scratch = Scratch(0, 0)


def workspace_of(call: KernelCall, allowance: int) -> Workspace:
    """Return the scratch memory of `call`, taking at most `allowance` bytes to measure it."""
    is_builtin = call.op.namespace in ("aten", "prims", "inductor")
    reads = len(call.operands) > ("out" in call.written)
    is_idle = not (reads and (call.result_bytes or call.written))
    if is_builtin and (is_idle or call.name in _OPS_WITHOUT_SCRATCH):
        return Workspace(Basis.EXACT)
    if (blocks := quantized.scratch_of(call.op, call.arguments)) is None:
        blocks = call.device.scratch_by_formula(call.op, call.arguments)
    if blocks is not None:
        return Workspace(Basis.EXACT, Scratch(sum(blocks), len(blocks)))
    if not can_be_tried(call):
        return Workspace(Basis.UNKNOWN)
    if known := state.scratch.get(_key(call)):
        return Workspace(Basis.EXACT, known)
    try:
        return _by_trial(call, max(allowance, LEAST_ALLOWANCE))
    except (torch.OutOfMemoryError, MemoryError):
        return Workspace(Basis.NO_ROOM)
    except (RuntimeError, IndexError, ValueError) as error:
        logger.info("Cannot measure the scratch memory of %s: %s", call.op, error)
        return Workspace(Basis.UNKNOWN)


def _by_trial(call: KernelCall, allowance: int) -> Workspace:
    free = min(allowance, call.device.free_bytes())
    estimate = None
    if _ROOM_FACTOR * trial_bytes(call) > free:
        try:
            estimate = _extrapolated(call, free)
        except (RuntimeError, IndexError, ValueError) as error:  # Its own size may still work.
            logger.debug("%s refuses a smaller size: %s", call.op, error)
    needed = trial_bytes(call) + (estimate.bytes if estimate else 0)
    if needed <= free:
        return Workspace(Basis.EXACT, _measure(call))
    if needed <= allowance:
        return Workspace(Basis.NO_ROOM, estimate or Scratch(0, 0))
    return Workspace(Basis.SCALED, estimate) if estimate else Workspace(Basis.UNKNOWN)


def _extrapolated(call: KernelCall, free: int) -> Scratch | None:
    """Extrapolate linearly from the two largest shrunk calls that fit. Return None if none does."""
    fitting = dropwhile(lambda each: _ROOM_FACTOR * trial_bytes(each) > free, ever_smaller(call))
    points = [(_work_bytes(each), _measure(each)) for each in islice(fitting, 2)]
    if not points:
        return None
    (high, most), (low, least) = points[0], points[-1]
    slope = (most.bytes - least.bytes) / (high - low) if high > low else most.bytes / high
    slope = min(max(slope, 0), most.bytes / high)
    return Scratch(most.bytes + round(slope * (_work_bytes(call) - high)), most.blocks)


def _work_bytes(call: KernelCall) -> int:
    """Return the size in bytes with which a call's scratch is taken to grow.

    That is its results, or its first operand if larger, as a reduction's results are too small to
    show its work. A matmul goes by its results alone.
    """
    first = call.operands[0].touched_bytes
    return max(call.result_bytes, 0 if "mm" in call.name else first, 1)


def _measure(call: KernelCall) -> Scratch:
    key = _key(call)
    if key not in state.scratch:
        state.scratch[key] = tried(call)
    return state.scratch[key]


def _key(call: KernelCall) -> str:
    return f"{call.op} {call.arguments} {call.device.kernel_settings()}"


def can_be_tried(call: KernelCall) -> bool:
    """Return whether `call` can safely be run on dummy inputs to measure it."""
    op, name = call.op, call.name
    if op.namespace not in ("aten", "prims") or not call.device.is_measured:
        return False
    if torch.Tag.dynamic_output_shape in op.tags and name != "index":
        return False
    is_opaque = any(word in each for each in call.arguments for word in _OPAQUE_ARGUMENTS)
    if is_opaque and not name.startswith(_DENSE_ATTENTION):
        return False
    return bool(flop_formula(op)) or is_memory_bound(op) or any(w in name for w in _SAFE_ON_ZEROS)


def trial_bytes(call: KernelCall) -> int:
    """Return the bytes that a trial takes besides scratch. Read-only operands share one block."""
    own = sum(x.bytes for name in call.arguments for x in _own_operands(call, name))
    shared = 0 if call.device.has_free_zeros else max(x.bytes for x in call.operands)
    return own + shared + call.result_bytes


def tried(call: KernelCall) -> Scratch:
    """Run `call` on dummy inputs, and return the scratch memory that the allocator reports.

    It is never timed.
    """
    device = call.device
    with real_tensors(), device.forked_random_state():
        zeros = device.zeros(max(layout.bytes for layout in call.operands))
        arguments = {
            name: with_operands(value, partial(_dummy_tensor, call, name, zeros))
            for name, value in call.arguments.items()
        }
        if "philox_seed" in arguments:
            arguments |= _from_the_forward(call, arguments)
        taken = device.bytes_allocated_by(partial(call.op, **arguments))
    results = sum(layout.device == device.place and layout.bytes > 0 for layout in call.results)
    return Scratch(max(taken.bytes - call.result_bytes, 0), max(taken.blocks - results, 0))


def _own_operands(call: KernelCall, name: str) -> list[Layout]:
    """Return the operands in argument `name` that cannot share the read-only block of zeros."""
    found: list[Layout] = []
    with_operands(call.arguments[name], found.append)
    return [layout for layout in found if name in call.written or _may_divide(call, layout)]


def _may_divide(call: KernelCall, layout: Layout) -> bool:
    """Return whether an operand may be an integer divisor, and so must hold ones and not zeros.

    Only pointwise ops divide by an integer tensor. Others may index with it, which zeros suit.
    """
    return torch.Tag.pointwise in call.op.tags and not layout.dtype.is_floating_point


def _dummy_tensor(call: KernelCall, name: str, zeros: torch.Tensor, layout: Layout) -> torch.Tensor:
    shape, strides, dtype, place = layout
    if name == "offs":
        return _group_ends(call, layout)
    if place == zeros.device and layout not in _own_operands(call, name):
        return zeros[: layout.bytes].view(dtype).as_strided(shape, strides)
    fill = int(_may_divide(call, layout))
    flat = torch.full([layout.bytes // dtype.itemsize], fill, dtype=dtype, device=place)
    return flat.as_strided(shape, strides)


def _group_ends(call: KernelCall, layout: Layout) -> torch.Tensor:
    """Return offsets that split a grouped matmul's ragged dimension into roughly equal groups."""
    left, right = (operand.shape for operand in call.operands[:2])
    total = right[-1] if len(left) == 3 else left[0] if len(right) == 3 else left[1]
    groups, step = layout.elements, _GROUP_ALIGNMENT
    ends = [total * group // groups // step * step for group in range(1, groups)]
    return torch.tensor([*ends, total], dtype=layout.dtype, device=layout.device)


def _from_the_forward(call: KernelCall, arguments: dict[str, Any]) -> dict[str, Any]:
    """Run an attention's forward, and return the results that its backward `call` takes.

    Tracing puts the seed and offset on the GPU, although the kernel may read them on the host.
    """
    forward = getattr(torch.ops.aten, call.name.removesuffix("_backward")).default
    offered = arguments | {"compute_log_sumexp": True}
    names = [declared.name for declared in forward._schema.arguments]
    results = forward(**{name: offered[name] for name in names if name in offered})
    returned = (_BACKWARD_NAMES.get(each.name, each.name) for each in forward._schema.returns)
    return {name: x for name, x in zip(returned, results, strict=True) if name in arguments}
