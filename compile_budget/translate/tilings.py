"""Estimate the memory and time of a loop over tiles, for each number of tiles worth offering."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.fx.experimental.proxy_tensor import make_fx

from compile_budget.compat.autograd import real_tensors
from compile_budget.compat.private import FakeTensorMode, tracing
from compile_budget.device.protocol import Device
from compile_budget.ir.sizes import Layouts
from compile_budget.ir.tiles import (
    CPU_ACCUMULATION_CHUNKS,
    MAX_TILES_SUMMED_IN_16_BITS,
    Body,
    Joining,
    bodies,
    bounds_of,
    most_rows_for,
)
from compile_budget.passes.tiling.loops import LOOP_KEY
from compile_budget.planning.graph import Tiling
from compile_budget.planning.simulator import Plan

# Each count halves a tile's memory, so a few choices cover a wide range.
_TILE_COUNTS = (1, 2, 4, 8, 16, 32, 64)
# Each tile reads the weights again, so tiles much smaller than the weights cost time and free
# little. Past this many tiles, none is made smaller than this share of the weights.
_MANY_TILES, _LEAST_TILE_SHARE_OF_WEIGHTS = 16, 1 / 4
# The assumed overhead of calling a tile's body from Python, which favours fewer tiles.
_PYTHON_SECONDS_PER_TILE = 1e-4
# Plans a graph without gradients, given how many of its last outputs take no memory.
Planning = Callable[[fx.GraphModule, int], Plan]


class _SampleTile(NamedTuple):
    """The cost of one simulated tile, from which tiles of other sizes are scaled."""

    rows: int
    bytes: int
    seconds: float
    flops: int


class LoopCosts:
    """An estimator of what loops over tiles cost. It plans one tile with `planning`."""

    def __init__(self, layouts: Layouts, device: Device, planning: Planning) -> None:
        self._layouts, self._device, self._planning = layouts, device, planning
        self._of = functools.cache(self._costs)

    def of(self, node: fx.Node) -> tuple[tuple[Tiling, ...], int]:
        """Return the ways to tile the loop at `node`, lowest-memory first, and the loop's FLOPs."""
        digest, _, operands, scalars = fx.map_arg(node.args, self._layouts.__getitem__)  # type: ignore[misc]
        rows = bodies[str(digest)].rows_in(operands)  # type: ignore[arg-type]
        return self._of(digest, rows, tuple(scalars), node.meta[LOOP_KEY].widening)  # type: ignore[arg-type]

    def widening_of(self, node: fx.Node) -> tuple[int, int]:
        """Return the loop's `Op.widening`: when its totals need float32, and what that takes."""
        body, most = bodies[str(node.args[0])], MAX_TILES_SUMMED_IN_16_BITS
        return most, self._widened_bytes(body, most + 1) - self._widened_bytes(body, most)

    def _costs(
        self, digest: str, rows: int, scalars: Sequence[int], widening: float
    ) -> tuple[tuple[Tiling, ...], int]:
        body, rates = bodies[digest], self._device.rates
        # Little is gained once a tile holds no more than the input or output of its region.
        counts = [count for count in _TILE_COUNTS if count < 2 * max(widening, 2)]
        tile = self._sample_tile(body, most_rows_for(rows, min(counts[-1], _MANY_TILES)), scalars)
        shared = sum(x.layout.touched_bytes for x in body.operands if not x.has_rows)
        totals = sum(x.layout.bytes for x in body.results if x.joining is not Joining.ROWS)
        row_bytes = sum(x.layout.bytes for x in body.results if x.joining is Joining.ROWS)
        per_tile = min((shared + totals) / rates.bytes, tile.seconds)
        work = (tile.seconds - per_tile) * rows / tile.rows + 2 * rows * row_bytes / rates.bytes
        per_tile += totals / rates.bytes + _PYTHON_SECONDS_PER_TILE
        tilings = {}
        for count in counts:
            bounds = bounds_of(rows, most := most_rows_for(rows, count))
            size, widened = (
                tile.bytes * bounds[0][1] // tile.rows,
                self._widened_bytes(body, len(bounds)),
            )
            if count > _MANY_TILES and size < _LEAST_TILE_SHARE_OF_WEIGHTS * shared:
                break
            seconds = work + len(bounds) * (per_tile + 3 * widened / rates.bytes)
            seconds += len(bounds) * rates.allocation_seconds(size // 2) * 2
            tilings[len(bounds)] = Tiling(len(bounds), most, size + widened, seconds)
        ordered = sorted(tilings.values(), key=lambda tiling: (tiling.workspace, tiling.seconds))
        return tuple(ordered), tile.flops * rows // tile.rows

    def _widened_bytes(self, body: Body, tiles: int) -> int:
        """Return the bytes of the totals that are added up in a wider dtype than their own."""
        sizes = [
            result.layout.elements * dtype.itemsize
            for result in body.results
            if (dtype := result.adds_up_in(tiles)) != result.layout.dtype
        ]
        is_converted = self._device.is_host and tiles > MAX_TILES_SUMMED_IN_16_BITS
        converted = max(sizes, default=0) // CPU_ACCUMULATION_CHUNKS * is_converted
        return sum(self._device.rounded(x) + self._device.slack(x) for x in sizes) + converted

    def _sample_tile(self, body: Body, rows: int, scalars: Sequence[int]) -> _SampleTile:
        products = [result for result in body.results if result.joining is Joining.PRODUCT]

        def run(*operands: Any) -> list[torch.Tensor]:
            parts = body([rows, *scalars, *operands])
            refs = [ref for result in body.results for ref in result.parts]
            part_of = dict(zip(refs, parts, strict=True))
            return [*parts, *(torch.mm(*(part_of[ref] for ref in x.parts)) for x in products)]

        with real_tensors(), tracing(None), FakeTensorMode():
            module = make_fx(run)(*(operand.blank(rows) for operand in body.operands))
        plan = self._planning(module, len(products))
        return _SampleTile(rows, plan.peak, plan.seconds, plan.graph.flops)
