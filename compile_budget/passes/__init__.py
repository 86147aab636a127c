"""Stage 2: edit the joint graph. `rules` always apply, and rewrites may. Next is `translate`."""

from __future__ import annotations

from torch import fx

from compile_budget.passes.interface import Context, Declined, Needs, Phase, Rewrite
from compile_budget.passes.lookups import sum_looked_up_rows
from compile_budget.passes.masks import is_on_a_cpu, mark_masks, replay_dropout_from_masks
from compile_budget.passes.scatters import scatter_into_sums
from compile_budget.passes.tiling.rewrite import (
    finish_a_tied_head_last,
    tile_every_region,
    tile_the_losses,
)

LOSS_IN_CHUNKS, REGIONS_IN_TILES = "loss in chunks", "regions in tiles"
_NEEDS_INDUCTOR: Needs = {"it needs compiler='inductor'": lambda _, context: context.fuses}
_NEEDS_A_CPU: Needs = {"only a CPU is slow at booleans": lambda graph, _: is_on_a_cpu(graph)}
REWRITES = (
    Rewrite("dropout from its mask", Phase.TRACED, replay_dropout_from_masks, {}),
    Rewrite("embedding by rows", Phase.TRACED, sum_looked_up_rows, _NEEDS_INDUCTOR),
    Rewrite("scatter into a sum", Phase.TRACED, scatter_into_sums, {}),
    Rewrite(LOSS_IN_CHUNKS, Phase.VARIANT, tile_the_losses, {}),
    Rewrite(REGIONS_IN_TILES, Phase.VARIANT, tile_every_region, {}),
    Rewrite("tied head last", Phase.VARIANT, finish_a_tied_head_last, {}),
    Rewrite("masks as bytes", Phase.PREPARED, mark_masks, {**_NEEDS_INDUCTOR, **_NEEDS_A_CPU}),
)
# By a rewrite's name: in how many places it applied, or why it declined.
Notes = dict[str, int | str]


def rewritten(phase: Phase, graph: fx.Graph, context: Context) -> tuple[fx.Graph, Notes]:
    """Apply this phase's rewrites in order. Return the graph, and a note on each for the log."""
    notes: Notes = {}
    for name, _, apply, needs in (each for each in REWRITES if each.phase is phase):
        try:
            if unmet := [reason for reason, holds in needs.items() if not holds(graph, context)]:
                raise Declined(unmet[0])
            graph, notes[name] = apply(graph, context)
        except Declined as reason:
            notes[name] = str(reason)
    return graph, notes
