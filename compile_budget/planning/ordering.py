"""Order a step's ops, before any recomputation, and group those that fuse."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from compile_budget.planning.costs import Rates
from compile_budget.planning.graph import Graph, Kind, Op, Value

_INLINED = (Kind.POINTWISE, Kind.RANDOM)


def arrange(
    ops: Sequence[Op],
    values: Sequence[Value],
    forward: Sequence[int],
    backward: Sequence[int],
    rates: Rates,
) -> Graph:
    """Return the graph of these ops, reordered to hold less memory and split into groups.

    `forward` and `backward` list ops in their traced order. `backward` starts with the op that
    marks the forward/backward boundary, and ends with the one that returns the gradients.
    """
    boundary, *middle, end = backward
    groups = _group(ops, _delay_inlined(ops, values, forward))
    boundary_time = len(groups)
    middle = _hoist_leaves(ops, [boundary, *middle])[1:]
    groups += [(boundary,), *_group(ops, _delay_inlined(ops, values, middle)), (end,)]
    return Graph(tuple(ops), tuple(values), tuple(groups), boundary_time, rates)


def _group(ops: Sequence[Op], order: Sequence[int]) -> list[tuple[int, ...]]:
    groups: list[list[int]] = []
    for index in order:
        if not groups or Kind.KERNEL in (ops[index].kind, ops[groups[-1][0]].kind):
            groups.append([])
        groups[-1].append(index)
    return [tuple(group) for group in groups]


def _delay_inlined(ops: Sequence[Op], values: Sequence[Value], order: Sequence[int]) -> list[int]:
    """Move a pointwise op down to its first reader when that holds no more memory."""
    result: list[int] = []
    waiting: dict[int, int] = {}
    sources: dict[int, set[int]] = {}
    read_here = {value for index in order for value in ops[index].reads}

    def place(index: int) -> None:
        needed, stack = [], [index]
        while stack:
            needed.append(stack.pop())
            stack += [waiting.pop(value) for value in ops[needed[-1]].reads if value in waiting]
        result.extend(sorted(needed))

    for index in order:
        op = ops[index]
        if op.pure and op.kind in _INLINED and len(op.writes) == 1 and op.writes[0] in read_here:
            (written,) = op.writes
            held = set().union(*(sources[v] if v in waiting else {v} for v in op.reads))
            # Allow an eighth more, for small inputs such as row statistics and seeds.
            if sum(values[v].bytes for v in held) <= values[written].bytes * 9 // 8:
                waiting[written], sources[written] = index, held
                continue
        place(index)
    return result


def _hoist_leaves(ops: Sequence[Op], order: Sequence[int]) -> list[int]:
    """Compute each parameter's gradient as soon as it can be.

    That frees the saved activation before the next gradient is allocated, and lets sums over
    a gradient fuse with the loop that computes it.
    """
    producer = {value: index for index in order for value in ops[index].writes}
    parents = {i: {producer[v] for v in ops[i].reads if v in producer} for i in order}
    children: dict[int, list[int]] = defaultdict(list)
    for index in order:
        for parent in parents[index]:
            children[parent].append(index)
    leaves: set[int] = set()
    for index in reversed(order):
        below = children[index]
        if ops[index].pure and parents[index] and len(below) <= 1 and leaves.issuperset(below):
            leaves.add(index)

    result: list[int] = []
    ready_kernels: list[int] = []

    def place(index: int) -> None:
        stack = [index]
        while stack:
            result.append(stack.pop())
            for child in reversed(children[result[-1]]):
                parents[child].remove(result[-1])
                if child in leaves and not parents[child]:
                    (ready_kernels if ops[child].kind is Kind.KERNEL else stack).append(child)

    def place_ready_kernels() -> None:
        while ready_kernels:
            place(ready_kernels.pop(0))

    for index in order:
        if index not in leaves:
            # A kernel placed inside a fusible run would split it, so it waits for the next one.
            # One that adds to a running total cannot wait: all later terms would pile up behind it.
            is_overdue = any(
                kernel < index and any(ops[child].kind is Kind.KERNEL for child in children[kernel])
                for kernel in ready_kernels
            )
            if is_overdue or ops[index].kind is Kind.KERNEL:
                place_ready_kernels()
            place(index)
    place_ready_kernels()
    return result
