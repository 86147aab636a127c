"""What Inductor's generated code allocates, read from its scheduler.

The simulator models Inductor. This is the check on that model: no peak is reported, and no
plan is said to fit, until the code that will run has been counted.
"""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate, groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch._inductor import ir
from torch._inductor.codecache import write_atomic
from torch._inductor.runtime.runtime_utils import cache_dir
from torch._inductor.virtualized import V

from compile_budget.aot.fences import Fences
from compile_budget.aot.sizes import allocated_bytes, concrete
from compile_budget.aot.translate import Translation
from compile_budget.device.layout import Layout
from compile_budget.planning.simulator import Bytes, Plan, held_bytes

_CONVOLUTIONS = (torch.ops.aten.convolution.default, torch.ops.aten.convolution_backward.default)


class Phase(NamedTuple):
    """One library call or one stretch of generated kernels, and Inductor's buffers then."""

    slot: int
    is_library_call: bool
    bytes: int
    inputs: Sequence[str] = ()  # of the graph, which it is the last to read
    operand_strides: Sequence[Sequence[int]] = ()  # of a convolution, as Inductor passes them


def phases_of(fences: Fences, key: str) -> list[Phase] | None:
    """A cached graph is not lowered again, so its phases are stored beside Inductor's cache."""
    path = Path(cache_dir(), "compile_budget", f"{key}.json")
    if fences.graph is not None:
        with V.set_graph_handler(fences.graph):
            phases = _read_phases(fences)
        write_atomic(str(path), json.dumps(phases), make_dirs=True)
        return phases
    return [Phase(*row) for row in json.loads(path.read_text())] if path.exists() else None


def _read_phases(fences: Fences) -> list[Phase]:
    graph, scheduler = fences.graph, fences.graph.scheduler

    def owner(name: str) -> str:
        while name in scheduler.name_to_buf:
            buffer = scheduler.name_to_buf[name]
            shared = [*buffer.get_mutations(), *buffer.get_aliases()]
            if name in graph.wrapper_code.reuses:
                shared = [graph.wrapper_code.reuses[name]]
            if not shared:
                break
            name = shared[0]
        return name

    # On a CPU, neighbouring generated kernels are one call, which frees nothing until it ends.
    runs = groupby(scheduler.nodes, lambda node: fences.slot_of(node) if node.is_extern() else None)
    starts: list[tuple[int, bool]] = []
    strides: list[list[list[int]]] = []
    used_in: dict[str, list[int]] = defaultdict(list)
    for phase, (library_slot, run) in enumerate(runs):
        nodes = list(run)
        # A kernel's result may be restrided in its own slot, but that runs with the next one.
        slots = [fences.slot_of(node) for node in nodes]
        later = [slot for slot in slots if not starts or slot > starts[-1][0]]
        starts.append((min(later or slots), library_slot is not None))
        strides.append(_convolution_strides(nodes))
        for node in nodes:
            for name in (*node.used_buffer_names(), *node.get_buffer_names()):
                if name not in graph.removed_buffers:
                    used_in[owner(name)].append(phase)
    starts.append((fences.slots[-1] + 1, False))
    for name in graph.get_output_names():
        used_in[owner(name)].append(len(starts) - 1)

    change = [0] * (len(starts) + 1)
    inputs: list[list[str]] = [[] for _ in starts]
    for name, phases in used_in.items():
        if name in graph.graph_inputs:
            inputs[max(phases)].append(name)
        elif name in scheduler.name_to_buf:
            size = _size(scheduler.name_to_buf[name].node)
            change[min(phases)] += size
            change[max(phases) + 1] -= size
    rows = zip(starts, accumulate(change), inputs, [*strides, []], strict=False)
    return [Phase(*start, size, names, given) for start, size, names, given in rows]


def _convolution_strides(nodes: list[Any]) -> list[list[int]]:
    for node in nodes:
        if getattr(node.node, "op_overload", None) in _CONVOLUTIONS:
            return [list(map(_number, operand.get_stride())) for operand in node.node.inputs]
    return []


def _number(expression: Any) -> int:
    if getattr(expression, "free_symbols", None):
        expression = V.graph.sizevars.shape_env.create_symintnode(expression, hint=None)
    return concrete(expression)


def _size(buffer: Any) -> int:
    if not isinstance(buffer.get_output_spec(), ir.Layout):
        return 0
    elements = _number(V.graph.get_allocation_storage_size(buffer))
    device: torch.device = buffer.get_device()
    return allocated_bytes(Layout((elements,), (1,), buffer.get_dtype(), device))


def compiled_memory(
    translation: Translation, plan: Plan, forward: list[Phase], backward: list[Phase]
) -> Bytes:
    """Per slot: Inductor's buffers, plus what it was handed, plus the kernels' scratch."""
    graph, schedule, turn = plan.graph, plan.schedule, plan.turn_slot
    born = np.array(schedule.born_slot, int)
    handed = held_bytes(graph, schedule, born <= turn)
    overstaying = [0] * len(forward) + _overstaying(translation, plan, backward).tolist()
    # Inductor may pad what it saves.
    padding = max(forward[-1].bytes - int(held_bytes(graph, schedule, born < turn)[turn]), 0)
    memory = np.zeros_like(plan.memory)
    memory[turn] = handed[turn] + padding
    for phase, still_held in zip((*forward, *backward), overstaying, strict=True):
        slot, is_library_call, size, _, strides = phase
        index = schedule.steps[schedule.slot_first_step[slot]]
        if is_library_call or slot == len(memory) - 1:
            node, describer = translation.op_nodes[index], translation.describer
            size += graph.ops[index].workspace - describer.counted_by_inductor.get(node, 0)
            if node and strides:
                size += describer.unforeseen_scratch(node, strides)
        if slot > turn:
            size += handed[slot] + still_held + padding
        memory[slot] = max(memory[slot], size)
    return memory + graph.reserve


def _overstaying(translation: Translation, plan: Plan, backward: list[Phase]) -> Bytes:
    """Per phase, the saved values that the code reads later than the plan does."""
    schedule, slots = plan.schedule, np.array([phase.slot for phase in backward])
    extra = np.zeros(len(backward), np.int64)
    ends = {name: end for end, phase in enumerate(backward, 1) for name in phase.inputs}
    for copy in range(schedule.slot_first_copy[plan.turn_slot + 1]):
        value, planned = schedule.copy_value[copy], schedule.last_slot[copy]
        if planned > plan.turn_slot:
            end = ends.get(translation.value_nodes[value].name, 0)
            extra[:end] += plan.graph.sizes[value] * (slots[:end] > planned)
    return extra
