"""Model what a run of fused ops allocates and costs under Inductor.

Fusion barriers fix what enters and leaves the run. Inside it Inductor still stores some results
between loops and writes others over their inputs, and this module follows those rules.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from compile_budget.planning.graph import Graph, Kind, Op

# Inductor stores a result that has several readers and reads more buffers than this.
_MOST_READS_WHEN_SHARED = 4
# These store their result, and their readers start a new loop.
_LOOP_ENDING_KINDS = (Kind.REDUCTION, Kind.BUFFER, Kind.WINDOW)


class FusedCost(NamedTuple):
    """The time of a fused run, and the memory that it needs besides its inputs and outputs."""

    extra_bytes: int  # temporaries, less the outputs written in place
    seconds: float


@dataclass
class _Expression:
    """An op together with the pointwise ops that are inlined into it."""

    buffers: dict[int, bool]  # what it reads, and whether element for element
    level: int  # how many reductions must finish first
    heavy: bool
    resident_reads: int
    ancestors: set[int] = field(default_factory=set)  # the run's stored values that it depends on


def fused_cost(
    graph: Graph, run: Sequence[int], outputs: Sequence[int], overwritable: Sequence[int]
) -> FusedCost:
    """Return the cost of running the ops in `run` fused.

    `outputs` are the values that are read after the run. `overwritable` are the inputs whose memory
    it may reuse.
    """
    sizes = graph.sizes
    loops = _loops([graph.ops[index] for index in run], set(outputs))
    readers: dict[int, list[tuple[Op, _Expression]]] = defaultdict(list)
    for op, expression in loops:
        for value in expression.buffers:
            readers[value].append((op, expression))

    free = set(overwritable)
    in_memory = set(readers) - {value for op, _ in loops for value in op.writes}
    extra = moved = 0
    allocating = 0.0
    for op, expression in loops:
        for value in op.writes:
            if value not in outputs:
                if _stays_in_registers(op, value, readers[value]):
                    continue
                extra += graph.largest_sizes[value]
                free.add(value)
            in_memory.add(value)
            moved += sizes[value]
            for source, aligned in expression.buffers.items():
                is_last_reader = all(
                    other is op or not expression.ancestors.isdisjoint(other.writes)
                    for other, _ in readers[source]
                )
                if aligned and is_last_reader and source in free and sizes[source] == sizes[value]:
                    free.remove(source)
                    extra -= graph.largest_sizes[value]
                    break
            else:
                allocating += graph.rates.allocation_seconds(sizes[value])

    shares = {value: share for index in run for value, share in graph.ops[index].slices}
    traffic = moved + sum(sizes[v] * shares.get(v, 1.0) for v in sorted(in_memory) if readers[v])
    compute = allocating + sum(graph.ops[index].seconds for index in run)
    return FusedCost(extra, graph.rates.launch + compute + traffic / graph.rates.bytes)


def _loops(ops: Sequence[Op], outputs: set[int]) -> list[tuple[Op, _Expression]]:
    """Return the ops that become loops, each with all the pointwise work inlined into it."""
    uses = Counter(value for op in ops for value in op.reads)
    gathered = {value for op in ops if op.kind is Kind.WINDOW for value in op.reads}
    inlined: dict[int, _Expression] = {}
    stored: dict[int, _Expression] = {}
    levels: dict[int, int] = {}
    loops = []
    for op in ops:
        expression = _Expression({}, 0, op.heavy, op.resident_reads)
        for value in op.reads:
            expression.level = max(expression.level, levels.get(value, 0))
            inner = inlined.get(value) or _Expression({value: True}, 0, False, 0)
            expression.heavy |= inner.heavy
            expression.resident_reads = max(
                expression.resident_reads, op.resident_reads + inner.resident_reads
            )
            for buffer, aligned in inner.buffers.items():
                aligned = aligned and value in op.aligned
                expression.buffers[buffer] = aligned and expression.buffers.get(buffer, True)
        for buffer in expression.buffers.keys() & stored.keys():
            expression.ancestors |= {buffer, *stored[buffer].ancestors}
        reads = len(expression.buffers) + expression.resident_reads
        worth_storing = expression.heavy or reads > _MOST_READS_WHEN_SHARED
        is_loop = (
            op.kind is not Kind.POINTWISE
            or not op.writes
            or not gathered.isdisjoint(op.writes)
            or any(v in outputs or (worth_storing and uses[v] > 1) for v in op.writes)
        )
        if is_loop:
            loops.append((op, expression))
        for value in op.writes:
            levels[value] = expression.level + (op.kind in _LOOP_ENDING_KINDS)
            (stored if is_loop else inlined)[value] = expression
    return loops


def _stays_in_registers(op: Op, value: int, readers: Sequence[tuple[Op, _Expression]]) -> bool:
    """Return whether all the readers fuse with the value's own loop, so that it needs no buffer."""
    levels = {expression.level for _, expression in readers}
    if op.kind in _LOOP_ENDING_KINDS or len(levels) > 1:
        return False
    if op.kind is Kind.RANDOM and any(levels):
        return False
    if any(reader.kind is Kind.WINDOW for reader, _ in readers):
        return False
    return sum(not expression.buffers[value] for _, expression in readers) <= 1
