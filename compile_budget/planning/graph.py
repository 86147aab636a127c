"""A training step as ops that read and write storages.

Views are folded into the storage they look at. Parameters and inputs are no values: they
are resident whatever the plan does.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from typing import NamedTuple

from compile_budget.planning.costs import Rates


class Kind(Enum):
    POINTWISE = "pointwise"  # inlined into its readers unless something forces it out
    RANDOM = "random"  # pointwise, but always a loop of its own before fusion
    REDUCTION = "reduction"
    BUFFER = "buffer"  # generated code that always fills a buffer: cat, scatter, scan
    WINDOW = "window"  # pooling, which stores its input too
    KERNEL = "kernel"  # a call that nothing fuses with


class Policy(Enum):
    FREE = "free"
    KEEP = "keep"  # computed once and held until its last reader
    INLINE = "inline"  # a constant, made anew for each reader
    RECOMPUTE = "recompute"  # never saved for backward
    RECOMPUTE_ONCE = "recompute once"  # never saved, and made again at most one time


@dataclass(frozen=True, slots=True)
class Value:
    bytes: int
    policy: Policy = Policy.FREE
    slack: int = 0  # what the allocator may add


class Tiling(NamedTuple):
    """One way to run a loop over tiles."""

    tiles: int
    most_rows: int  # in each
    workspace: int
    seconds: float


@dataclass(frozen=True, slots=True)
class Op:
    """`seconds` leaves out a fused op's memory traffic, which depends on the plan."""

    kind: Kind
    reads: tuple[int, ...]
    writes: tuple[int, ...]
    seconds: float = 0.0
    flops: int = 0
    workspace: int = 0
    staging: int = 0  # copies of a kernel's inputs in another layout, made by the run before it
    pure: bool = True  # may be moved or repeated
    heavy: bool = False  # the compiler stores its result when it has several readers
    resident_reads: int = 0  # how many parameters and inputs it reads
    aligned: tuple[int, ...] = ()  # values read element for element, in the output's order
    slices: tuple[tuple[int, float], ...] = ()  # values of which only this share is read
    tilings: tuple[Tiling, ...] = ()  # The op's own figures are those of the first.
    # The most tiles whose totals stay narrow, and the bytes that the totals of more take.
    widening: tuple[int, int] = (0, 0)


class Gradient(NamedTuple):
    """A storage that the step returns."""

    value: int
    parameters: tuple[int, ...]  # whose gradient it holds, by position among the graph's inputs
    ops: tuple[int, ...]  # that make or read it, or read one of those parameters


# Parameters whose gradients take no memory once they are handed over, because they are added to
# earlier ones or freed by a hook. Each comes with the bytes that its hand-over takes meanwhile.
Freed = tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class Graph:
    """`groups` is the step without recomputation, and a group's index is a *time*.

    A group is one kernel or a run of ops that fuse. The op at time `boundary` reads the
    forward's outputs and writes the incoming gradients. The last op reads the gradients
    that the step returns. Ops in no group run when a reader needs them.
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
    hosted: frozenset[int] = frozenset()  # values that wait on the host, and are never remade

    def link_seconds(self, value: int) -> float:
        return self.rates.launch + self.sizes[value] / self.rates.link

    @cached_property
    def leaving(self) -> dict[Gradient, int]:
        """The gradients that are `freed`, with the bytes that the hand-over takes."""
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
        return [value.bytes and value.bytes + value.slack for value in self.values]

    @cached_property
    def flops(self) -> int:
        return sum(op.flops for op in self.ops)

    @cached_property
    def policies(self) -> list[Policy]:
        return [value.policy for value in self.values]

    @cached_property
    def droppable(self) -> list[tuple[int, Policy]]:
        return [pair for pair in enumerate(self.policies) if pair[1] is not Policy.KEEP]

    @cached_property
    def is_kernel(self) -> list[bool]:
        return [op.kind is Kind.KERNEL for op in self.ops]

    @cached_property
    def producers(self) -> list[int]:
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
        """Most loops keep the model's output in a variable while backward runs."""
        return self.outputs - self.released

    @cached_property
    def ranks(self) -> list[int]:
        """The order in which recomputed ops run: the forward's own, then the rest."""
        ranks = [len(self.ops) + index for index in range(len(self.ops))]
        for rank, op in enumerate(self.forward_ops):
            ranks[op] = rank
        return ranks

    @cached_property
    def group_inputs(self) -> list[tuple[int, ...]]:
        inputs = []
        for group in self.groups:
            written = {value for op in group for value in self.ops[op].writes}
            read = dict.fromkeys(value for op in group for value in self.ops[op].reads)
            inputs.append(tuple(value for value in read if value not in written))
        return inputs
