"""Run a kernel once on made-up inputs and watch the allocator. Times are never read."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from compile_budget.aot.calls import Call, with_operands
from compile_budget.aot.flops import flop_formula
from compile_budget.aot.modes import real_tensors
from compile_budget.aot.opcosts import is_memory_bound
from compile_budget.device.layout import Layout
from compile_budget.device.protocol import Scratch

# Zeros are valid inputs for these too, and their scratch does not depend on the values.
_ALSO_SAFE = (
    *("embedding_dense", "_loss", "binary_cross_entropy", "sort", "topk", "_fft", "index"),
    *("scatter", "bernoulli", "histc"),
)
# Only another kernel or the data can fill such an argument. A made-up one may crash the process.
_OPAQUE_ARGUMENTS = ("reserve", "workspace", "lengths", "cum_seq", "cu_seq", "philox", "rng_state")
_DENSE_ATTENTION = "_scaled_dot_product"
# What an attention's forward calls the results that its backward is given.
_HANDED_ON = {"log_sumexp": "logsumexp", "rng_state": "philox_seed", "unused": "philox_offset"}
_GROUP_ALIGNMENT = 16


def can_be_tried(call: Call) -> bool:
    op, name = call.op, call.name
    if op.namespace not in ("aten", "prims") or not call.device.is_measured:
        return False
    if torch.Tag.dynamic_output_shape in op.tags and name != "index":
        return False
    is_opaque = any(word in each for each in call.arguments for word in _OPAQUE_ARGUMENTS)
    if is_opaque and not name.startswith(_DENSE_ATTENTION):
        return False
    return bool(flop_formula(op)) or is_memory_bound(op) or any(w in name for w in _ALSO_SAFE)


def trial_bytes(call: Call) -> int:
    """What a trial takes besides the scratch. Operands that are only read share one block."""
    own = sum(x.bytes for name in call.arguments for x in _own_operands(call, name))
    shared = 0 if call.device.has_free_zeros else max(x.bytes for x in call.operands)
    return own + shared + call.result_bytes


def tried(call: Call) -> Scratch:
    device = call.device
    with real_tensors(), device.forked_random_state():
        zeros = device.zeros(max(layout.bytes for layout in call.operands))
        arguments = {
            name: with_operands(value, partial(_made_up, call, name, zeros))
            for name, value in call.arguments.items()
        }
        if "philox_seed" in arguments:
            arguments |= _from_the_forward(call, arguments)
        taken = device.taken_by(partial(call.op, **arguments))
    results = sum(layout.device == device.place and layout.bytes > 0 for layout in call.results)
    return Scratch(max(taken.bytes - call.result_bytes, 0), max(taken.blocks - results, 0))


def _own_operands(call: Call, name: str) -> list[Layout]:
    found: list[Layout] = []
    with_operands(call.arguments[name], found.append)
    return [layout for layout in found if name in call.written or _may_divide(call, layout)]


def _may_divide(call: Call, layout: Layout) -> bool:
    """Pointwise ops may divide by an integer. All others may index with one."""
    return torch.Tag.pointwise in call.op.tags and not layout.dtype.is_floating_point


def _made_up(call: Call, name: str, zeros: torch.Tensor, layout: Layout) -> torch.Tensor:
    shape, strides, dtype, place = layout
    if name == "offs":
        return _group_ends(call, layout)
    if place == zeros.device and layout not in _own_operands(call, name):
        return zeros[: layout.bytes].view(dtype).as_strided(shape, strides)
    fill = int(_may_divide(call, layout))
    flat = torch.full([layout.bytes // dtype.itemsize], fill, dtype=dtype, device=place)
    return flat.as_strided(shape, strides)


def _group_ends(call: Call, layout: Layout) -> torch.Tensor:
    """Groups of about one size, along the dimension that a grouped matmul splits."""
    left, right = (operand.shape for operand in call.operands[:2])
    total = right[-1] if len(left) == 3 else left[0] if len(right) == 3 else left[1]
    groups, step = layout.elements, _GROUP_ALIGNMENT
    ends = [total * group // groups // step * step for group in range(1, groups)]
    return torch.tensor([*ends, total], dtype=layout.dtype, device=layout.device)


def _from_the_forward(call: Call, arguments: dict[str, Any]) -> dict[str, Any]:
    """Tracing puts the seed and offset on the card, though the kernel may read them on the host."""
    forward = getattr(torch.ops.aten, call.name.removesuffix("_backward")).default
    offered = arguments | {"compute_log_sumexp": True}
    names = [declared.name for declared in forward._schema.arguments]
    results = forward(**{name: offered[name] for name in names if name in offered})
    returned = (_HANDED_ON.get(each.name, each.name) for each in forward._schema.returns)
    return {name: x for name, x in zip(returned, results, strict=True) if name in arguments}
