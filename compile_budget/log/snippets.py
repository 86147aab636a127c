"""Write a logged setting as Python code to paste. The code runs wherever `model` is defined."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

from compile_budget.config.options import PEAK
from compile_budget.log import NOT_LOGGED, Row
from compile_budget.log.comparisons import Comparison
from compile_budget.log.queries import ceiling, options_of
from compile_budget.log.schema import CHECKPOINT, EAGER, PLAIN
from compile_budget.log.settings import Setting
from compile_budget.units import format_bytes, parse_bytes

_FIND_BLOCKS = """\
# This log does not name the blocks. Check that these are the repeated layers.
lists = (torch.nn.ModuleList, torch.nn.Sequential)
names = next(
    [f"{name}.{key}".lstrip(".") for key, _ in module.named_children()]
    for name, module in model.named_modules()
    if isinstance(module, lists)
)"""
_CHECKPOINT_BLOCKS = """\
for block in map(model.get_submodule, names):
    block.forward = partial(
        checkpoint, block.forward, use_reentrant=False
    )"""
_COMPILE_BLOCKS = """\
for name in names:
    block = model.get_submodule(name)
    block = torch.compile(block{})
    model.set_submodule(name, block)"""
_AFTER_TUNE = """\
# This fits only as tune corrected it. Keep the compile_budget.toml from
#   compile-budget tune WORKLOAD --peak-memory {} --solver {!a}"""
_PLAN_STEP = """\


# Call this once before training, with a function that runs
# forward and backward on the largest batch.
def plan(step):
    return compile_budget.plan_step(step, peak_memory={})"""
_SEVERAL_CALLS = "# The step made {} calls of compiled code. Compile the same parts as it did."


def code_for(setting: Setting, comparison: Comparison) -> str:
    """Return code that compiles `model` as `setting` did, under the conditions of `comparison`.

    If the setting missed its `peak_memory`, the code has the peak that it reached as its limit.
    """
    if setting.solver == EAGER:
        return "# Run the model as it is, without torch.compile."
    imports, lines = ["import torch"], []
    if comparison.per_block or setting.solver == CHECKPOINT:
        lines.append(_block_names_code(setting.blocks))
    elif setting.calls > 1:
        lines.append(_SEVERAL_CALLS.format(setting.calls))
    if setting.declared_shapes:
        lines.append(f"# Keep your mark_dynamic: the plan is for {setting.declared_shapes!a}.")
    arguments = ', backend="aot_eager"' if comparison.compiler == "eager" else ""
    limit = setting.peak_memory and _exact_size(setting.peak_memory)
    if setting.peak_bytes and comparison.is_out_of_reach(setting):
        reached = max(setting.peak_bytes, setting.predicted_peak_bytes or 0)
        limit = ceiling(reached).replace(" ", "")
    if setting.solver == CHECKPOINT:
        imports += [
            "from functools import partial",
            "from torch.utils.checkpoint import checkpoint",
        ]
        lines.append(_CHECKPOINT_BLOCKS)
    elif setting.planned_lower:
        lines.append(_AFTER_TUNE.format(limit, setting.solver))
        arguments = ', backend="budgeted"'
    elif setting.solver != PLAIN:
        budget = {"activation_memory_budget": setting.activation_memory_budget}
        asked = {"solver": setting.solver, **({"peak_memory": limit} if limit else budget)}
        lines.append(_options_code(asked, comparison.compiler, setting.options))
        arguments = ', backend="budgeted", options=options'
    if comparison.per_block:
        lines.append(_COMPILE_BLOCKS.format(arguments))
    else:
        lines.append(f"model = torch.compile(model{arguments})")
    if setting.whole_step and not setting.planned_lower:
        imports.insert(0, "import compile_budget")
        lines.append(_PLAN_STEP.format(_literal(limit)))
    return "\n".join([*imports, "", *lines])


def code_for_a_device(steps: Sequence[Row]) -> str:
    """Return the `enable` call for one run, given its rows of `device_steps`.

    If the run was stopped at its limit, the call has a limit that would be enough.
    """
    step, comment = steps[-1], ""
    asked = {"device_memory": _exact_size(step["device_memory"]), "solver": step["solver"]}
    given = options_of(step) | {"lazy_outputs": bool(step["lazy_outputs"])}
    if step["on_miss"] == "warn":
        given["on_miss"] = "warn"
    elif refused := [x for x in steps if x["fits"] is False and x["peak_bytes"] is None]:
        enough = max(x["enough_bytes"] or x["predicted_peak_bytes"] for x in refused)
        comment = f"# {format_bytes(step['device_memory'])} was too little for this run.\n"
        asked["device_memory"] = ceiling(enough).replace(" ", "")
    options = _options_code(asked, step["compiler"], given)
    return f"import compile_budget\n\n{comment}{options}\ncompile_budget.enable(**options)"


def code_for_a_gpu(solver: str, host_memory: int, limit: int | None) -> str:
    """Return the `enable` call for this limit, or without one for a whole GPU.

    Only the peak solver gets `host_memory`.
    """
    more = f", host_memory={_literal(_exact_size(host_memory))}" if host_memory else ""
    more = more if solver == PEAK else f", solver={_literal(solver)}"
    size = _literal(_exact_size(limit) if limit else "auto")
    return f"import compile_budget\n\ncompile_budget.enable(device_memory={size}{more})"


def _exact_size(size: int) -> str | int:
    """Return `size` as text such as "6GiB" if that is exact, or else as a number of bytes.

    A rounded limit could give another plan than the one that was logged.
    """
    text = format_bytes(size).replace(".00", "").replace(" ", "")
    return text if parse_bytes(text) == size else size


def _literal(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_literal, value))}]"
    return json.dumps(value) if isinstance(value, str) and value.isascii() else ascii(value)


def _options_code(asked: Mapping[str, Any], compiler: str | None, others: Mapping[str, Any]) -> str:
    """Return the code that assigns the `options` dict."""
    options = {**asked, **({"compiler": compiler} if compiler == "eager" else {}), **others}
    if "host_memory" in options:
        options["host_memory"] = _exact_size(options["host_memory"])
    entries = (
        f"    # Add your own object for {_literal(key)}.\n"
        if NOT_LOGGED in repr(value)
        else f"    {_literal(key)}: {_literal(value)},\n"
        for key, value in options.items()
    )
    return f"options = {{\n{''.join(entries)}}}"


def _block_names_code(blocks: Sequence[str]) -> str:
    """Return the code that assigns the blocks' `names`, or finds them if the log has none."""
    if not blocks:
        return _FIND_BLOCKS
    lists = []
    for parent, group in groupby(blocks, lambda name: name.rstrip("0123456789")):
        names = [*group]
        if len(names) > 2 and names == [f"{parent}{index}" for index in range(len(names))]:
            lists.append(f"[{_literal(parent)} + str(i) for i in range({len(names)})]")
        else:
            lists.append(_literal(names))
    return "names = " + "\nnames += ".join(lists)
