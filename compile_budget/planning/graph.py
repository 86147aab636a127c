"""Describe a training step as ops that read and write storages.

A *value* is one storage, with all its views. Ops and values are referred to by their index.
Parameters and inputs are not values, because they stay in memory whatever the plan does.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from typing import NamedTuple

from compile_budget.planning.costs import Rates


class Kind(Enum):
    """How Inductor compiles an op, which decides what the op can fuse with."""

    POINTWISE = "pointwise"  # inlined into its readers unless something forces it out
    RANDOM = "random"  # pointwise, but always a loop of its own before fusion
    REDUCTION = "reduction"
    BUFFER = "buffer"  # generated code that always fills a buffer: cat, scatter, scan
    WINDOW = "window"  # pooling, which stores its input too
    KERNEL = "kernel"  # a call that nothing fuses with


class Policy(Enum):
    """What a solver may do with a value: save it, recompute it, or either."""

    FREE = "free"  # the solver decides
    KEEP = "keep"  # computed once and held until its last reader
    INLINE = "inline"  # a constant, recomputed for each reader
    RECOMPUTE = "recompute"  # never saved for backward
    RECOMPUTE_ONCE = "recompute once"  # never saved, and recomputed at most once


@dataclass(frozen=True, slots=True)
class Value:
    """One storage that an op writes."""

    bytes: int
    policy: Policy = Policy.FREE
    slack: int = 0  # extra bytes that the allocator may hand out with it


class Tiling(NamedTuple):
    """One way to run a loop over tiles."""

    tiles: int
    most_rows: int  # the largest number of rows in one tile
    workspace: int
    seconds: float


@dataclass(frozen=True, slots=True)
class Op:
    """One operation, with the values that it reads and writes and what it costs.

    `seconds` leaves out a fused op's memory traffic, which depends on the plan.
    """

    kind: Kind
    reads: tuple[int, ...]
    writes: tuple[int, ...]
    seconds: float = 0.0
    flops: int = 0
    workspace: int = 0  # bytes that a kernel needs only while it runs
    # Bytes of a kernel's inputs that the fused run before it copies into another layout.
    staging: int = 0
    pure: bool = True  # may be moved or repeated
    heavy: bool = False  # the compiler stores its result when it has several readers
    resident_reads: int = 0  # how many parameters and inputs it reads
    aligned: tuple[int, ...] = ()  # values read element for element, in the output's order
    slices: tuple[tuple[int, float], ...] = ()  # values of which only this share is read
    # The ways to run a loop over tiles. `seconds` and `workspace` are those of the first.
    tilings: tuple[Tiling, ...] = ()
    # Up to this many tiles, a loop adds up its matmuls in their own dtype. With more tiles it uses
    # float32, which takes this many extra bytes.
    widening: tuple[int, int] = (0, 0)


class Gradient(NamedTuple):
    """A storage that the backward returns as the gradient of one or more parameters."""

    value: int
    parameters: tuple[int, ...]  # whose gradient it holds, by position among the graph's inputs
    ops: tuple[int, ...]  # the ops that write or read it, or read one of those parameters


# Pairs of a parameter and the temporary bytes needed to hand its gradient over to autograd. These
# gradients take no memory afterwards: they are added to an earlier `.grad` or freed by a hook.
Freed = tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class Graph:
    """The forward and backward of one compiled graph, as the solvers see them.

    `groups` orders the ops as they run without recomputation, and a group's index is a *time*. A
    group is one kernel or a run of ops that fuse. The op at time `boundary` marks the
    forward/backward boundary: it reads the forward's outputs and writes the incoming gradients. The
    last op reads the gradients that the step returns. Ops in no group run when a reader needs them.
    """

    ops: tuple[Op, ...]
    values: tuple[Value, ...]
    groups: tuple[tuple[int, ...], ...]
    boundary: int
    rates: Rates
    reserve: int = 0  # bytes held outside the graph throughout
    returned: tuple[frozenset[int], ...] = ()  # the storages of each tensor that the caller gets
    released: frozenset[int] = frozenset()  # outputs that the caller drops before the backward
    gradients: tuple[Gradient, ...] = ()
    freed: Freed = ()
    hosted: frozenset[int] = frozenset()  # values to offload, which are never recomputed

    def link_seconds(self, value: int) -> float:
        """Return the time to copy the value one way between the device and the host."""
        return self.rates.launch + self.sizes[value] / self.rates.link

    @cached_property
    def leaving(self) -> dict[Gradient, int]:
        """Map each gradient that is `freed` to the temporary bytes that its hand-over needs."""
        scratch = dict(self.freed)
        return {
            gradient: max(scratch[parameter] for parameter in gradient.parameters)
            for gradient in self.gradients
            if scratch.keys() >= set(gradient.parameters)
        }

    @cached_property
    def sizes(self) -> list[int]:
        return [value.bytes for value in self.values]

    @cached_property
    def largest_sizes(self) -> list[int]:
        """Return each value's bytes, including what the allocator may add."""
        return [value.bytes and value.bytes + value.slack for value in self.values]

    @cached_property
    def flops(self) -> int:
        return sum(op.flops for op in self.ops)

    @cached_property
    def policies(self) -> list[Policy]:
        return [value.policy for value in self.values]

    @cached_property
    def droppable(self) -> list[tuple[int, Policy]]:
        """Return the values that may be recomputed, each with its policy."""
        return [pair for pair in enumerate(self.policies) if pair[1] is not Policy.KEEP]

    @cached_property
    def is_kernel(self) -> list[bool]:
        return [op.kind is Kind.KERNEL for op in self.ops]

    @cached_property
    def producers(self) -> list[int]:
        """Return, for each value, the op that writes it."""
        producers = [0] * len(self.values)
        for index, op in enumerate(self.ops):
            for value in op.writes:
                producers[value] = index
        return producers

    @cached_property
    def forward_ops(self) -> list[int]:
        return [op for group in self.groups[: self.boundary] for op in group]

    @cached_property
    def forward_values(self) -> list[int]:
        return [value for op in self.forward_ops for value in self.ops[op].writes]

    @cached_property
    def outputs(self) -> frozenset[int]:
        return frozenset(self.ops[self.groups[self.boundary][0]].reads)

    @cached_property
    def held_outputs(self) -> frozenset[int]:
        """Return the outputs that the caller holds during the backward, as most loops do."""
        return self.outputs - self.released

    @cached_property
    def ranks(self) -> list[int]:
        """Return each op's sort key for recomputation: the forward's order, then the rest."""
        ranks = [len(self.ops) + index for index in range(len(self.ops))]
        for rank, op in enumerate(self.forward_ops):
            ranks[op] = rank
        return ranks

    @cached_property
    def group_inputs(self) -> list[tuple[int, ...]]:
        """Return, for each group, the values that it reads and does not write itself."""
        inputs = []
        for group in self.groups:
            written = {value for op in group for value in self.ops[op].writes}
            read = dict.fromkeys(value for op in group for value in self.ops[op].reads)
            inputs.append(tuple(value for value in read if value not in written))
        return inputs
