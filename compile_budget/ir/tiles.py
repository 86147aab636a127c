"""Define the `tiles` op, a loop that runs a body of ops on one range of rows after another.

A graph names the body by its digest, so it is described and compiled once, however many layers and
tiles use it.
"""

from __future__ import annotations

import hashlib
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import fx

from compile_budget.compat.private import tree_map_only
from compile_budget.device.layout import Layout

# Each addition rounds a 16-bit total. Up to this many tiles stay within twice one matmul's error.
MAX_TILES_SUMMED_IN_16_BITS = 8
# Tiles of a multiple of this many rows start at addresses that suit vector loads.
_ROW_ALIGNMENT = 16
# The smallest tile size. `bounds_of` may take a row from a tile, and a tile of one row would need
# code of its own. A larger minimum would raise the lowest peak that tiles can reach.
FEWEST_ROWS = 4
# On a CPU, a 16-bit part is added to a float32 total in this many chunks. More chunks take more
# calls, and fewer take a larger float32 temporary.
CPU_ACCUMULATION_CHUNKS = 16
Function = Callable[[list[Any]], Sequence[torch.Tensor]]  # takes what `Body.__call__` takes


@dataclass(frozen=True)
class Ref:
    """A reference to a value inside a `Body`.

    The index counts through the tile's row count, the body's scalars, its operands and its steps.
    """

    index: int


class BodyOp(NamedTuple):
    """One op of a `Body`: its name under `torch.ops`, and arguments that may hold `Ref`s."""

    op: str
    args: Any
    kwargs: Any


class Operand(NamedTuple):
    """A tensor that a loop reads. It is either split by rows or shared by all tiles."""

    layout: Layout  # of one row, or of the whole if all rows share it
    has_rows: bool

    def blank(self, rows: Any) -> torch.Tensor:
        """Allocate an uninitialized operand, with `rows` rows unless it is shared."""
        shape, _, dtype, device = self.layout
        if not self.has_rows:
            return self.layout.blank()
        return torch.empty((rows, *shape), dtype=dtype, device=device)


class Joining(Enum):
    """The way in which the tiles' parts are combined into a result."""

    ROWS = auto()  # a concatenation
    SUM = auto()
    PRODUCT = auto()  # a sum of matmuls, where each tile gives the two factors


class BodyResult(NamedTuple):
    """One result of a loop, and the values of the body from which it is put together."""

    joining: Joining
    layout: Layout  # of one row, or of the total
    parts: tuple[Ref, ...]

    def blank(self, rows: Any) -> torch.Tensor:
        """Allocate an uninitialized tensor for the result of a loop over this many rows."""
        return Operand(self.layout, self.joining is Joining.ROWS).blank(rows)

    def adds_up_in(self, tiles: int) -> torch.dtype:
        """Return the dtype in which the result is accumulated over this many tiles."""
        dtype = self.layout.dtype
        is_widened = self.joining is Joining.SUM or tiles > MAX_TILES_SUMMED_IN_16_BITS
        is_total = self.joining is not Joining.ROWS and dtype.is_floating_point
        return torch.promote_types(dtype, torch.float32) if is_total and is_widened else dtype


@dataclass(frozen=True)
class Body:
    """The ops that a loop runs for each tile, in a form that can be hashed and pickled."""

    scalars: int  # how many integers it takes besides the tile's row count
    operands: tuple[Operand, ...]
    steps: tuple[BodyOp, ...]
    results: tuple[BodyResult, ...]
    settings: str  # the compiler's settings, on which the compiled code depends

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(repr(self).encode()).hexdigest()[:24]

    def rows_in(self, operands: Sequence[Any]) -> Any:
        """Return the number of rows over which a loop with these operands runs."""
        pairs = zip(operands, self.operands, strict=True)
        return next(x.shape[0] for x, operand in pairs if operand.has_rows)

    def __call__(self, values: list[Any]) -> list[torch.Tensor]:
        """Take the tile's row count, the scalars and the operands. Return all results' parts."""
        return self.module(*values)

    @cached_property
    def module(self) -> fx.GraphModule:
        graph = fx.Graph()
        inputs = range(1 + self.scalars + len(self.operands))
        nodes = [graph.placeholder(f"input_{index}") for index in inputs]
        for name, *arguments in self.steps:
            op = operator.getitem if name == "getitem" else operator.attrgetter(name)(torch.ops)
            args, kwargs = tree_map_only(Ref, lambda ref: nodes[ref.index], arguments)
            nodes.append(graph.call_function(op, args, kwargs))
        graph.output([nodes[ref.index] for result in self.results for ref in result.parts])
        return fx.GraphModule({}, graph)

    def __reduce__(self) -> tuple[Any, ...]:
        return Body, (self.scalars, self.operands, self.steps, self.results, self.settings)


# Both are keyed by digest. Compiled code may be called at any time, so nothing is removed.
bodies: dict[str, Body] = {}
functions: dict[str, Function] = {}  # what runs in a body's place, once it is compiled


def most_rows_for(rows: int, tiles: int) -> int:
    """Return the tile size that splits `rows` into at most this many tiles."""
    most = -(-rows // tiles)
    # Small tiles are not aligned, as rounding up could add a quarter or more to their memory.
    return max(
        -(-most // _ROW_ALIGNMENT) * _ROW_ALIGNMENT if most > 4 * _ROW_ALIGNMENT else most,
        FEWEST_ROWS,
    )


def bounds_of(rows: int, most_rows: int) -> list[tuple[int, int]]:
    """Return the start and stop of each tile, none of which has more than `most_rows` rows.

    A smaller batch takes fewer tiles and never larger ones. The first tile is the largest.
    """
    size = min(most_rows_for(rows, max(-(-rows // most_rows), 1)), most_rows)
    starts = [*range(0, rows, size)] or [0]
    if len(starts) > 1 and starts[-1] == rows - 1:
        starts[-1] -= 1  # A single row would need code of its own.
    return [*pairwise([*starts, rows])]


def run_tiles(
    body: Body,
    function: Function,
    most_rows: int,
    operands: Sequence[torch.Tensor],
    scalars: Sequence[int],
    stop_after: int | None = None,
) -> list[torch.Tensor]:
    """Run `function`, which implements `body`, on each tile, and return the combined results.

    `stop_after` runs only that many tiles, which is enough to count the loop's memory.
    """
    rows = body.rows_in(operands)
    bounds = bounds_of(rows, most_rows)
    results = [result.blank(rows) for result in body.results]
    totals = [
        whole
        if (dtype := result.adds_up_in(len(bounds))) == whole.dtype
        else _empty_like(whole, dtype)
        for result, whole in zip(body.results, results, strict=True)
    ]
    for start, stop in bounds[:stop_after]:
        pairs = zip(operands, body.operands, strict=True)
        tiles = (x[start:stop] if operand.has_rows else x for x, operand in pairs)
        parts = iter(function([stop - start, *scalars, *tiles]))
        for result, whole, total in zip(body.results, results, totals, strict=True):
            _join(result.joining, [next(parts) for _ in result.parts], whole, total, start)
        del parts  # Free them before the next tile is computed.
    for whole, total in zip(results, totals, strict=True):
        if total is not whole:
            whole.copy_(total)
    return results


def _empty_like(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=dtype, device=tensor.device)


def _join(joining: Joining, parts: Any, whole: Any, total: Any, start: int) -> None:
    if joining is Joining.ROWS:
        whole[start : start + len(parts[0])].copy_(parts[0])
    elif joining is Joining.SUM:
        (total.add_ if start else total.copy_)(parts[0])
    elif total is whole and start:
        torch.addmm(total, *parts, out=total)
    else:
        torch.mm(*parts, out=whole)
        if total is not whole:
            _add_by_blocks(total, whole, is_first=not start)


def _add_by_blocks(total: torch.Tensor, part: torch.Tensor, is_first: bool) -> None:
    """Add `part` to `total`, in chunks on a CPU, which would else convert all of `part` at once."""
    blocks = CPU_ACCUMULATION_CHUNKS if total.is_cpu else 1
    for target, source in zip(total.chunk(blocks), part.chunk(blocks), strict=True):
        if is_first:
            target.copy_(source)
        else:
            target.add_(source.to(target.dtype) if total.is_cpu else source)


def _tiles(digest: str, most_rows: int, operands: Any, scalars: Any) -> list[torch.Tensor]:
    body = bodies[digest]
    return run_tiles(body, functions.get(digest, body), most_rows, operands, scalars)


def _fake_tiles(digest: str, _: int, operands: Any, scalars: Any) -> list[torch.Tensor]:
    return [result.blank(bodies[digest].rows_in(operands)) for result in bodies[digest].results]


_library = torch.library.Library("compile_budget", "FRAGMENT")
_library.define("tiles(str body, int most_rows, Tensor[] operands, SymInt[] scalars) -> Tensor[]")
_library.impl("tiles", _tiles, "CompositeExplicitAutograd")
torch.library.register_fake("compile_budget::tiles", _fake_tiles, lib=_library)
TILES = torch.ops.compile_budget.tiles.default


def loops_in(graphs: Iterable[fx.Graph]) -> list[fx.Node]:
    """Return the `tiles` nodes of these graphs."""
    return [x for graph in graphs for x in graph.find_nodes(op="call_function", target=TILES)]
