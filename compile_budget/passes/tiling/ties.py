"""Find the comparisons that rely on a wide tensor being recomputed to the last bit.

The gradient of `amax` goes where a row equals its maximum. A matmul rounds differently in tiles of
another size, so a maximum from another loop may equal no entry at all.
"""

from __future__ import annotations

from torch import fx

from compile_budget.ir.nodes import op_name
from compile_budget.passes.interface import Declined
from compile_budget.passes.tiling.regions import Region

_COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge", "sign", "sgn", "heaviside"}
# Their results equal one of their operand's entries only by chance.
_MIXING = {"mm", "addmm", "bmm", "baddbmm", "convolution", "sum", "mean", "var", "var_mean"}


def compared_statistics(region: Region, is_partly_whole: bool) -> set[fx.Node]:
    """Return the statistics that each loop must recompute from its own tiles, and not read.

    Raise `Declined` if one cannot be, because it is outside the region or part of that stays whole.
    """
    found: set[fx.Node] = set()
    readers = {reader for node in region.wide for reader in node.users}
    for comparison in sorted(x for x in readers if op_name(x) in _COMPARISONS):
        sources = _unmixed_sources(comparison)
        picked = {x for x in sources - region.wide if not region.wide.isdisjoint(x.all_input_nodes)}
        following = set(picked)
        for node in sorted(sources):
            following.update([node] if not following.isdisjoint(node.all_input_nodes) else [])
        if picked and (is_partly_whole or not region.rows.keys() >= following):
            raise Declined(f"{comparison.name} compares it with what {min(picked).name} picked")
        found |= following - region.wide
    return found


def _unmixed_sources(comparison: fx.Node) -> set[fx.Node]:
    sources, stack = set(), [comparison]
    while stack:
        for source in stack.pop().all_input_nodes:
            if source not in sources and op_name(source) not in _MIXING:
                sources.add(source)
                stack.append(source)
    return sources
