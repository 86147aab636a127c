"""A setting as code to paste."""

from __future__ import annotations

import json

from compile_budget.log.schema import CHECKPOINT, EAGER, PLAIN
from compile_budget.log.settings import Setting
from compile_budget.units import format_bytes, parse_bytes

_CHECKPOINT_BLOCKS = """\
from functools import partial
from torch.utils.checkpoint import checkpoint

for block in blocks:  # the model's repeated layers
    block.forward = partial(
        checkpoint, block.forward, use_reentrant=False
    )
"""
_AFTER_TUNE = """\
# This fits only as tune corrected it. Keep the compile_budget.toml from
#   compile-budget tune WORKLOAD {flags}
model = torch.compile(model, backend="budgeted")"""


def _exact_size(size: int) -> str | int:
    """A rounded limit could give another plan than the one that was logged."""
    text = format_bytes(size).replace(".00", "").replace(" ", "")
    return text if parse_bytes(text) == size else size


def code_for(setting: Setting, compiler: str | None, per_block: bool | None = None) -> str:
    each = "# Compile each block this way, not the whole model.\n" if per_block else ""
    return each + _code(setting, compiler)


def _code(setting: Setting, compiler: str | None) -> str:
    plain = 'model, backend="aot_eager"' if compiler == "eager" else "model"
    baselines = {
        EAGER: "# Run the model as it is, without torch.compile.",
        PLAIN: f"model = torch.compile({plain})",
        CHECKPOINT: f"{_CHECKPOINT_BLOCKS}model = torch.compile({plain})",
    }
    if setting.solver in baselines:
        return baselines[setting.solver]
    if setting.planned_lower and setting.peak_memory is not None:
        flags = f"--peak-memory {_exact_size(setting.peak_memory)} --solver {setting.solver!a}"
        return _AFTER_TUNE.format(flags=flags)

    options: dict[str, object] = {"solver": setting.solver}
    if setting.peak_memory is None:
        options["activation_memory_budget"] = setting.activation_memory_budget
    elif not setting.whole_step:
        options["peak_memory"] = _exact_size(setting.peak_memory)
    if compiler == "eager":
        options["compiler"] = compiler
    entries = "".join(f'    "{key}": {json.dumps(value)},\n' for key, value in options.items())
    lines = [
        f"options = {{\n{entries}}}",
        'model = torch.compile(\n    model, backend="budgeted", options=options\n)',
    ]
    if setting.whole_step and setting.peak_memory is not None:
        limit = json.dumps(_exact_size(setting.peak_memory))
        lines = [
            "import compile_budget\n",
            *lines,
            "# step() runs forward and backward.",
            f"compile_budget.plan_step(step, peak_memory={limit})",
        ]
    return "\n".join(lines)
