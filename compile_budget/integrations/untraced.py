"""Run a block's own `forward` without a trace, in such a way that it can still be recomputed."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import nn

from compile_budget.compat.modules import has_forward_hooks, has_global_hooks
from compile_budget.compat.private import tree_flatten, tree_unflatten
from compile_budget.ir.formulas import Size
from compile_budget.step.eager_row import is_small_buffer
from compile_budget.step.plan_table import PlanTable
from compile_budget.step.recompute import Saved
from compile_budget.step.running import Invocation
from compile_budget.verify.prediction import Work

# Guesses at the peaks of a forward and a backward, as multiples of the saved bytes. They hold until
# the block is measured. Lower ones risk missing the limit, and higher ones needless recomputation.
_FORWARD_PEAK_RATIO, _BACKWARD_PEAK_RATIO = 1.5, 2.0
# A guess at the memory traffic of the forward and backward together, as a multiple of the saved
# bytes. It affects only the estimated time, and so which blocks look cheap to recompute.
_TRAFFIC_PER_SAVED_BYTE = 8


def invocation_of(
    table: PlanTable,
    block: nn.Module,
    forward: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    activation: torch.Tensor | None,
) -> Invocation:
    """Return the `Invocation` by which the controller runs, and may replay, `forward`.

    Its size is that of `activation`, or without one, that of all tensor arguments.
    """
    leaves, structure = tree_flatten((args, kwargs))
    count, modules = len(leaves), [*block.modules()]

    def function(*values: Any) -> Any:
        given, named = tree_unflatten(values[:count], structure)
        return forward(*given, **named)

    tensors = [x for x in leaves if isinstance(x, torch.Tensor) and not x.is_nested]
    elements = sum(x.numel() for x in tensors) if activation is None else activation.numel()
    return Invocation(
        table,
        Size((), max(elements, 1)),
        # The weights are listed as arguments so that a change to one is noticed.
        [*leaves, *block.parameters(), *large_buffers(block)],
        place=None,
        first_run=functools.partial(forward, *args, **kwargs),
        function=function,
        snapshot=functools.partial(_snapshot, modules),
    )


def large_buffers(block: nn.Module) -> list[torch.Tensor]:
    """Return the block's buffers that are too large to be copied for a replay."""
    return [x for x in block.buffers() if not is_small_buffer(x)]


def has_inner_hooks(block: nn.Module) -> bool:
    """Return whether a replay would run hooks: global ones, or those of the block's submodules."""
    inner = (x for x in block.modules() if x is not block)
    return has_global_hooks() or any(map(has_forward_hooks, inner))


def _snapshot(modules: Sequence[nn.Module]) -> Callable[[], AbstractContextManager[None]]:
    """Capture the modules' attributes and buffers, and return a context that reinstates them.

    A replay then starts from the state that the forward found, and its own changes are discarded.
    """
    before = [*map(_copy_attributes, map(vars, modules))]

    @contextmanager
    def as_before() -> Iterator[None]:
        now = [dict(vars(module)) for module in modules]
        _restore(modules, [*map(_copy_attributes, before)])
        try:
            yield
        finally:
            _restore(modules, now)

    return as_before


def _copy_attributes(attributes: dict[str, Any]) -> dict[str, Any]:
    """Return a module's attributes with copies of its containers, generators and small buffers."""
    buffers = {
        name: x.clone() if x is not None and is_small_buffer(x) else x
        for name, x in attributes["_buffers"].items()
    }
    generators = {x: y.clone_state() for x, y in attributes.items() if type(y) is torch.Generator}
    # These include `_parameters`, whose entries `functional_call` swaps during a forward.
    containers = {x: y.copy() for x, y in attributes.items() if type(y) in (dict, list, set)}
    return attributes | containers | generators | {"_buffers": buffers}


def _restore(modules: Sequence[nn.Module], attributes: Sequence[dict[str, Any]]) -> None:
    for module, own in zip(modules, attributes, strict=True):
        vars(module).clear()
        vars(module).update(own)


def guess_its_costs(
    table: PlanTable, size: Size, saved: Saved, block: nn.Module, given: torch.Tensor | None
) -> None:
    """Estimate the time and memory of the table's eager row from its first forward.

    `saved` is what that forward saved, and `given` is its input activation.
    """
    rows = 1
    if given is not None and given.ndim:
        rows = given.numel() // max(given.shape[1 if given.ndim > 3 else -1], 1)
    (runner,), saved_bytes, rates = table.runners, saved.intermediate_bytes, table.device.rates
    weights = [x for x in block.parameters() if x.ndim > 1]
    # bitsandbytes packs two 4-bit weights into each element.
    shapes = (getattr(getattr(x, "quant_state", None), "shape", x.shape) for x in weights)
    forward_flops = 2.0 * rows * sum(shape.numel() for shape in shapes)
    flops = 2 * forward_flops + 2.0 * rows * sum(x.numel() for x in weights if x.requires_grad)
    dtype = next((x.dtype for x in weights if x.dtype.itemsize > 1), torch.bfloat16)
    speedup = table.device.speedup("mm", dtype)
    seconds = rates.kernel_seconds(flops, _TRAFFIC_PER_SAVED_BYTE * saved_bytes, speedup)
    # Without any FLOPs to go by, assume that a backward takes twice as long as its forward.
    forward_share = forward_flops / flops if flops else 1 / 3
    runner.work = Work(size.elements, seconds, seconds * forward_share, flops, 0, forward_flops)
    peaks = (
        int(_FORWARD_PEAK_RATIO * saved_bytes),
        int(_BACKWARD_PEAK_RATIO * saved_bytes) + table.gradient_bytes + 1,
    )
    runner.excess.add(size.elements, (saved_bytes, *peaks), is_provisional=True)
    table.forget()
