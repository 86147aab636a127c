"""The frontier as one picture."""

import math
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.frontier_tables import is_wrong
from benchmarks.setups import (
    CHECKPOINT,
    EAGER_CHECKPOINT,
    PLAIN,
    Model,
    Setup,
    in_order,
    is_timed,
    ours,
    pytorchs,
    quartiles,
)

COLUMNS = 5
STYLES = {
    "compile_budget": {"color": "#0f6cb0", "marker": "o"},
    "checkpointed, compiled": {"color": "#1a8a55", "marker": "s", "linestyle": ""},
    "checkpointed, eager": {"color": "#7a4fb5", "marker": "D", "linestyle": ""},
    "PyTorch's budget": {"color": "#d97a00", "marker": "^", "linestyle": ""},
    "PyTorch's budget, wrong gradients": {"color": "#c4283c", "marker": "x", "linestyle": ""},
}


def _series(model: Model) -> list[list[Setup]]:
    theirs = pytorchs(model).values()
    return [
        sorted(ours(model).values(), key=lambda setup: setup["peak"]),
        [model[CHECKPOINT]],
        [model[EAGER_CHECKPOINT]],
        [setup for setup in theirs if not is_wrong(setup)],
        [setup for setup in theirs if is_wrong(setup)],
    ]


def draw(stored: dict[str, Model], path: Path) -> None:
    models = {name: model for name, model in in_order(stored).items() if is_timed(model)}
    rows = math.ceil(len(models) / COLUMNS)
    figure = Figure((11, 0.9 + 2 * rows), layout="constrained")
    panels = figure.subplots(rows, COLUMNS, sharex=True, sharey=True, squeeze=False).flatten()
    for panel, (name, model) in zip(panels, models.items(), strict=False):
        panel.set_title(name, fontsize=10, parse_math=False)
        panel.axhline(1, color="#bbb", linewidth=0.8)
        panel.spines[["top", "right"]].set_visible(False)
        for (label, style), setups in zip(STYLES.items(), _series(model), strict=True):
            peaks = [setup["peak"] / model[PLAIN]["peak"] for setup in setups]
            times = [quartiles(setup, model[PLAIN]) for setup in setups]
            panel.plot(
                peaks, [median for _, median, _ in times], label=label, markersize=5, **style
            )
            for peak, (low, _, high) in zip(peaks, times, strict=True):
                panel.vlines(peak, low, high, color=style["color"], alpha=0.4)
    panels[0].set_xlim(left=0)
    for panel in panels[max(0, len(models) - COLUMNS) : len(models)]:
        panel.tick_params(labelbottom=True)
    for panel in panels[len(models) :]:
        panel.remove()
    legend = panels[0].get_legend_handles_labels()
    figure.legend(*legend, loc="outside upper center", ncols=len(STYLES), frameon=False)
    figure.supxlabel("peak memory / plain torch.compile's", fontsize=10)
    figure.supylabel("step time / plain torch.compile's", fontsize=10)
    figure.savefig(path, dpi=130)
