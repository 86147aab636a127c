"""The scratch memory of library kernels, which no graph shows.

It depends on the library, the machine and the shapes, so each distinct call is run once on
made-up inputs and watched. Only sizes are read from that run, never times.
"""

from __future__ import annotations

import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import psutil
import torch
from torch import fx
from torch._ops import OpOverload

from compile_budget.aot.hazards import Hazard, hazard_of
from compile_budget.aot.modes import real_tensors
from compile_budget.aot.opcosts import has_flop_formula, is_memory_bound, op_name
from compile_budget.aot.sizes import Layouts, allocated_bytes, tensors_in
from compile_budget.device import device_at
from compile_budget.device.layout import Layout

logger = logging.getLogger(__name__)
_MOST_TRIAL_BYTES = psutil.virtual_memory().total // 3
_measured: dict[str, int | None] = {}
# Zeros are valid inputs for these too, and their scratch does not depend on the values.
_ALSO_SAFE = (
    "embedding_dense",
    "_loss",
    "binary_cross_entropy",
    "sort",
    "topk",
    "_fft",
    "index",
    "rnn",
)


def channels_last(layout: Layout) -> Layout:
    if len(layout.shape) != 4:
        return layout
    strides = torch._prims_common.make_channels_last_strides_for(layout.shape)
    return layout._replace(strides=tuple(strides))


def workspace_of(node: fx.Node, layouts: Layouts, convs_are_channels_last: bool) -> int | None:
    """Bytes above the op's inputs and outputs, or None if it cannot be tried."""
    outputs = tensors_in(layouts[node])
    if not outputs or not node.all_input_nodes or op_name(node) == "copy_":
        return 0
    if not _is_safe_to_try(node, layouts):
        return None
    inputs = tensors_in([layouts[source] for source in node.all_input_nodes])
    # A declared maximum size can be more than the machine has.
    if sum(x.bytes for x in (*inputs, *outputs) if x.device.type == "cpu") > _MOST_TRIAL_BYTES:
        return None
    to_channels_last = convs_are_channels_last and "convolution" in op_name(node)

    def describe(source: fx.Node) -> Any:
        described = layouts[source]
        is_converted = to_channels_last and isinstance(described, Layout)
        return _Tensor(channels_last(described) if is_converted else described)

    args, kwargs = fx.map_arg((node.args, node.kwargs), describe)
    key = f"{node.target} {args} {kwargs} {torch.get_num_threads()}"
    if key not in _measured:
        try:
            _measured[key] = _measure(node.target, args, kwargs, outputs)
        except (RuntimeError, IndexError, ValueError) as error:
            _measured[key] = None
            logger.info("Cannot measure the scratch memory of %s: %s", node.target, error)
    return _measured[key]


class _Tensor:
    """Keeps `map_aggregate` from looking inside a layout, which is a tuple."""

    def __init__(self, described: Any) -> None:
        self.described = described

    def __repr__(self) -> str:
        return repr(self.described)


def _is_safe_to_try(node: fx.Node, layouts: Layouts) -> bool:
    if not isinstance(node.target, OpOverload) or node.target.namespace != "aten":
        return False
    if hazard_of(node) not in (None, Hazard.RANDOM):
        return False
    if any(layout.device.type not in ("cpu", "cuda") for layout in tensors_in(layouts[node])):
        return False
    name = op_name(node)
    return has_flop_formula(node) or is_memory_bound(node) or any(w in name for w in _ALSO_SAFE)


def _measure(target: Any, args: Any, kwargs: Any, outputs: list[Layout]) -> int:
    device = outputs[0].device
    # Pointwise ops may divide by an integer; all others may index with one.
    fill = int(torch.Tag.pointwise in target.tags)

    def made_up(arg: Any) -> Any:
        described = arg.described if isinstance(arg, _Tensor) else arg
        if not isinstance(described, Layout):
            return described
        shape, strides, dtype, on = described
        flat = torch.full([described.bytes // dtype.itemsize], fill, dtype=dtype, device=on)
        return flat.as_strided(shape, strides)

    def trial() -> int:
        with real_tensors(), torch.random.fork_rng([device] if device.type == "cuda" else []):
            real_args, real_kwargs = fx.node.map_aggregate((args, kwargs), made_up)
            call = partial(target, *real_args, **real_kwargs)
            used = (
                _cuda_bytes(call, device)
                if device.type == "cuda"
                else device_at(device).peak_bytes(call)
            )
            return max(used - sum(map(allocated_bytes, outputs)), 0)

    if device.type == "cuda":
        return trial()
    # A thread of its own keeps the trial clear of any profiler that the user has running.
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(trial).result()


def _cuda_bytes(call: Callable[[], object], device: torch.device) -> int:
    """All that a call requests. Unlike its peak, this needs no reset of the user's statistics."""
    call()  # The first call also pays for autotuning and for cuBLAS's lasting workspace.
    before = torch.cuda.memory_stats(device)["requested_bytes.all.allocated"]
    call()
    return int(torch.cuda.memory_stats(device)["requested_bytes.all.allocated"] - before)
