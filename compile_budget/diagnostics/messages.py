"""Write the backend's summaries and warnings, many of them from the same rows as the log."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from types import CodeType

from compile_budget.compat.frames import TORCH_MODULE_CAUSE, Skipped
from compile_budget.diagnostics.strategies import loss_chunks
from compile_budget.log import UNNAMED_BYTES, Row
from compile_budget.log.queries import module_label
from compile_budget.units import format_bytes

# A message names this many tensors and sums up the rest, so that it stays readable.
_MAX_NAMED_TENSORS = 5
# An untiled region is mentioned only from this share of the peak on. Tiling a smaller one would
# hardly help.
_MIN_MENTIONED_PEAK_SHARE = 0.1
_SMALLER = "use a smaller batch"
_PLAN_STEP = "compile_budget.plan_step(step, peak_memory=...)"
SEVERAL_WITHOUT_GRADIENTS = (
    "peak_memory is given to each graph alone, but this call without gradients is several graphs "
    "or runs code outside them, so it may exceed the limit. Remove the graph break, or compile "
    "the whole model."
)
NESTED_REGION = (
    "The budget does not reach inside a nested_compile_region: it saves what plain compile "
    "saves, and its temporaries are not counted. Remove the decorator to have it planned."
)
FIRST_STEP = (
    "A graph's first step on a GPU also tunes kernels and allocates the libraries' lasting "
    "workspaces, so the next step decides whether it fits."
)
OWN_CHECKPOINTS = (
    "The checkpoints around the model's blocks are taken over: under device_memory they recompute "
    "only what the limit needs. There is no need to turn them off."
)
SAVED_BY_ANOTHER = (
    "It runs inside an uncompiled checkpoint or under saved-tensor hooks, which decide what is "
    "kept, so device_memory cannot plan it. Remove those (in Hugging Face's trainers, "
    "activation_offloading=False), or call the checkpoint inside the model's forward."
)
NOTHING_COMPILED = (
    "Dynamo compiled no part of this model, so device_memory does not hold for it. Run with "
    "TORCH_LOGS=graph_breaks to see why."
)
RAN_OUT = (
    "A call ran out of memory, as the script held more than in the steps that were measured. It "
    "runs again, and the rest of this step keeps less."
)
STEP_OVER = "The whole step does not fit peak_memory."
BELOW_DECLARED = (
    "plan_step measures the batch that it is given, which is smaller than the maximum declared "
    "with mark_dynamic. Give it the largest batch."
)
GUESSED_SIZE = (
    "A size depends on data and has no upper bound, so peak_memory rests on a guess. "
    "Bound it with torch._check(size <= most)."
)


def _asked(graph: Row) -> str:
    if graph["step_id"] is not None:
        return f"the step's peak_memory {format_bytes(graph['peak_memory'])}"
    if graph["peak_memory"] is not None:
        return f"peak_memory {format_bytes(graph['peak_memory'])}"
    return f"activation_memory_budget {graph['activation_memory_budget']:g}"


def extra_time_share(plan: Row) -> float:
    """Return the extra time in a graph's or a step's row, as a share of plain compile's time."""
    extra = plan["recompute_seconds"]
    return float(extra / ((plan["estimated_seconds"] - extra) or 1))


def _peaks(plan: Row) -> str:
    return (
        f"predicted peak {format_bytes(plan['predicted_peak_bytes'])} "
        f"(unbudgeted {format_bytes(plan['plain_peak_bytes'])})"
    )


def summary(record: Mapping[str, Sequence[Row]]) -> str:
    """Return the line that is logged for a compiled graph with gradients."""
    (graph,) = record["graphs"]
    stages = max((row["stage"] for row in record["hand_overs"] if row["is_planned"]), default=1)
    hosted = sum({row["node"]: row["bytes"] for row in record["transfers"]}.values())
    chunks = _tiles(record) + (f", {format_bytes(hosted)} wait on the host" if hosted else "")
    chunks += f", backward in {stages} stages" if stages > 1 else ""
    return (
        f"{graph['model']}: solver {graph['solver']}, {_asked(graph)}: "
        f"saves {format_bytes(graph['saved_bytes'])}, {_peaks(graph)}, estimated extra time "
        f"{graph['recompute_seconds'] * 1e3:.1f} ms ({extra_time_share(graph):.0%}){chunks}"
    )


def _tiles(record: Mapping[str, Sequence[Row]]) -> str:
    chunks = loss_chunks(record["tiles"])
    others = {row["region"] for row in record["tiles"] if row["tiles"] > 1 and not row["is_loss"]}
    text = f", loss in {chunks} chunks" if chunks > 1 else ""
    return text + (f", {len(others)} region(s) in tiles" if others else "")


def evaluation_summary(record: Mapping[str, Sequence[Row]]) -> str:
    (graph,) = record["evaluations"]
    return f"{graph['model']} without gradients, {_asked(graph)}: {_peaks(graph)}{_tiles(record)}"


def evaluation_miss(record: Mapping[str, Sequence[Row]], returned_bytes: int) -> str:
    """Explain why a graph without gradients misses its limit, and what to change."""
    (graph,) = record["evaluations"]
    lowest = graph["predicted_peak_bytes"]
    return (
        f"{_asked(graph)} cannot be met without gradients. The lowest reachable peak is "
        f"{format_bytes(lowest, round_up=True)} ({lowest} bytes), of which "
        f"{format_bytes(returned_bytes)} is returned. Raise peak_memory to that, or evaluate "
        f"a smaller batch.{left_whole(record['left_whole'], lowest)}"
    )


def left_whole(regions: Sequence[Row], peak: int) -> str:
    """Return a sentence on why the first, largest region is not tiled, or "" if it is small."""
    if not regions or (region := regions[0])["bytes"] < _MIN_MENTIONED_PEAK_SHARE * peak:
        return ""
    is_returned = region["op"] == "output"
    culprit = f" ({region['op']}, {region['source']})" if region["op"] and not is_returned else ""
    return (
        f" {region['region']} in {module_label(region['module'])} "
        f"({format_bytes(region['bytes'])}) cannot be made in tiles, because "
        f"{region['reason']}{culprit}."
    ) + (" If that is seldom read, set lazy_outputs=True." if is_returned else "")


def not_lazy(reason: str) -> str:
    return f"lazy_outputs has no effect on a large output, because {reason}."


def no_link(device: str) -> str:
    return (
        f"host_memory has no effect on {device}. Only a CUDA device's values can wait on the host."
    )


def step_summary(step: Row) -> str:
    return (
        f"{step['model']}: whole step of {step['calls']} call(s) to {step['graphs']} graph(s), "
        f"peak_memory {format_bytes(step['peak_memory'])}: {_peaks(step)}, "
        f"estimated extra time {extra_time_share(step):.0%}"
    )


def step_miss(step: Row, parameters: int, regions: Sequence[Row]) -> str:
    """Explain why a whole step misses its limit. `parameters` is as in `miss`."""
    lowest = step["predicted_peak_bytes"]
    return (
        f"{step['model']}: peak_memory {format_bytes(step['peak_memory'])} cannot be met by the "
        f"whole step. The lowest reachable peak is {format_bytes(lowest, round_up=True)} "
        f"({lowest} bytes). Raise peak_memory to that, or "
        f"{_lesser(step['peak_memory'], parameters, _SMALLER)}.{left_whole(regions, lowest)}"
    )


def step_changed(is_larger: bool, is_tuned: bool) -> str:
    when = "tuned" if is_tuned else "planned"
    again = "Run `compile-budget tune` again." if is_tuned else f"Call {_PLAN_STEP} again."
    change = f"The model's graph has changed since it was {when} (its code, mode or inputs)."
    change = f"This batch is larger than the one that was {when}." if is_larger else change
    return f"{change} It is planned anew, in the first steps. {again}"


def measured_over(peak: int, inside: int | None, limit: int) -> str:
    """Report a measured peak over the limit. `inside` is the part in compiled graphs, if known."""
    text = f"A step was measured at {format_bytes(peak)}, over peak_memory {format_bytes(limit)}"
    if inside is not None:
        outside = peak - inside
        text += (
            f": {format_bytes(inside)} inside compiled graphs and {format_bytes(outside)} outside"
        )
    return f"{text}. Later steps are planned with that in view."


def over_with_gradients(peak: int) -> str:
    return (
        f"With the gradients of earlier micro-batches, this one took {format_bytes(peak)}, which "
        f"is over peak_memory. To count those too, run two micro-batches in {_PLAN_STEP}, or use "
        "device_memory."
    )


def left_uncompiled(frame: Skipped, limit: str = "peak_memory") -> str:
    code = frame.code
    remedy = f"Remove the cause, or call {_PLAN_STEP}, which counts uncompiled code."
    if limit == "device_memory":
        remedy = "Remove the cause, or put the model's layers in a ModuleList."
    if frame.cause == TORCH_MODULE_CAUSE:
        remedy = "Use module = torch.compile(module, ...) in place of module.compile(...)."
    if frame.limit:
        remedy = "Raise that setting, or compile with dynamic=True."
    if frame.guard:
        remedy = f"This keeps changing: {frame.guard}. Make it a tensor."
    return (
        f"Dynamo runs {code.co_name} ({code.co_filename}:{code.co_firstlineno}) uncompiled, so "
        f"{limit} does not hold for it: {frame.cause.rstrip('.')}. {remedy}"
    )


def not_traced(block: str, cause: str, has_patterns: bool) -> str:
    ignored = " The patterns of save and recompute cannot reach inside it." if has_patterns else ""
    return (
        f"{block} runs as it was written, and is checkpointed as far as the limit needs. It is not "
        f"compiled, for this cause: {cause.rstrip('.')}.{ignored}"
    )


def guard_keeps_failing(guard: str) -> str:
    return f"each call needs another trace, as this keeps changing: {guard}"


def compiled_again_and_again(code: CodeType, guard: str) -> str:
    return (
        f"{code.co_name} ({code.co_filename}:{code.co_firstlineno}) is compiled again and again, "
        f"so that the limit holds for it. This keeps changing: {guard}. Make it a tensor."
    )


def no_room_to_read(size: int, free: int, limit: int) -> str:
    return (
        f"device_memory {format_bytes(limit)} cannot be met. The script reads its logits whole, "
        f"which takes {format_bytes(size)}, and {format_bytes(max(free, 0))} are free. Read them "
        "row by row, as argmax(-1), topk and logsumexp(-1) do, or use a smaller batch."
    )


def not_compiled(label: str, cause: str) -> str:
    return (
        f"The compiler failed on this graph of {label}, which runs in eager from now on, and is "
        f"checkpointed as far as the limit needs. The cause: {cause}"
    )


def not_repeatable(block: str) -> str:
    return (
        f"{block} gives other results when it runs again, or overwrites its input, so it is never "
        "recomputed. Let it draw from torch's default generator, and keep no state in its forward."
    )


def pattern_matches_no_block(option: str, pattern: str, example: str) -> str:
    return f"The {option} pattern {pattern!r} matches no part of a block, such as {example}."


def own_chunks(function: str) -> str:
    return (
        f"{function} works in chunks of its own, so it runs uncompiled. Its memory is measured, "
        "and the plans leave room for it."
    )


def region_budget_overridden(budget: float) -> str:
    return f"peak_memory overrides the model's region_activation_memory_budget of {budget}."


def cause_of(error: BaseException) -> str:
    """Return the type and first line of an error, or of the one that Dynamo wrapped in it."""
    cause = getattr(error, "inner_exception", error)
    return f"{type(cause).__name__}: {cause}".splitlines()[0]


def with_its_line(error: BaseException) -> str:
    """Return the cause of a failed trace, with the line at which Dynamo stopped."""
    lines = [f", at {x.filename}:{x.lineno}" for x in getattr(error, "real_stack", None) or ()]
    return cause_of(error).rstrip(".") + "".join(lines[1:][-1:])


def without_shared_kernels(error: BaseException) -> str:
    return (
        f"Sharing code between layers failed on this graph ({cause_of(error)}). It is compiled "
        "whole, which only takes longer."
    )


def fell_back(failure: str) -> str:
    return (
        f"{failure} It saves what plain torch.compile saves: the gradients are right, but the "
        "budget is not applied. Another solver may get round it. Report this with the traceback "
        "that the compile_budget logger shows at level DEBUG."
    )


def unknown_scratch(ops: Sequence[str]) -> str:
    return (
        f"peak_memory may be exceeded by scratch memory used inside {', '.join(ops)}, which cannot "
        "be measured ahead. Check the real peak with `compile-budget check`."
    )


def no_room_to_try(ops: Sequence[str]) -> str:
    return (
        f"Too little memory was free while compiling to measure what {', '.join(ops)} needs, so "
        "the limit may not hold. Free some of the device's memory, and compile again."
    )


def uncounted(cause: str) -> str:
    return (
        f"The compiled code's memory could not be counted ({cause}), so the limit may not hold. "
        "Check the real peak with `compile-budget check`, and report this with the traceback "
        "that the compile_budget logger shows at level DEBUG."
    )


def returns_more_than_a_loss(size: int) -> str:
    return (
        f"Outputs other than the loss take {format_bytes(size)}, and as much again for their "
        "gradients. To spare both, set lazy_outputs=True or compile a function that returns only "
        f"the loss. If your loop drops them before backward, {_PLAN_STEP} sees that and spares one."
    )


def no_room_for_a_loss(needed: int) -> str:
    return (
        f"The loss is computed outside this graph and may take {format_bytes(needed)}, for which "
        f"peak_memory leaves no room. Compile the loss with the model, or call {_PLAN_STEP}."
    )


def miss(record: Mapping[str, Sequence[Row]], parameters: int) -> str:
    """Explain why a graph misses its limit, and what to change.

    `parameters` is the size in bytes of the trained parameters' gradients.
    """
    (graph,) = record["graphs"]
    opening = f"{graph['model']}: {_asked(graph)} cannot be met."
    if graph["peak_memory"] is None:
        kept = [row for row in record["decisions"] if row["decision"] == "saved"]
        return (
            f"{opening} It allows {format_bytes(graph['saved_limit_bytes'])} to be saved, but "
            f"{format_bytes(graph['saved_bytes'])} must be kept: {_largest(kept, 'reason')}. "
            "Raise the budget."
        )
    if graph["step_id"] is not None:
        return (
            f"{opening} This graph needs more than its part of it. Plan the step for a lower limit."
        )
    gradients = sum(row["bytes"] for row in record["peaks"] if row["kind"] == "gradients")
    others = [row for row in record["peaks"] if row["kind"] != "gradients"]
    lowest = graph["predicted_peak_bytes"]
    solver = "" if graph["solver"] == "peak" else ", try solver='peak'"
    batch = "declare a lower maximum" if graph["planned_for"] == "declared maximum" else _SMALLER
    return (
        f"{opening} The lowest reachable peak is {format_bytes(lowest, round_up=True)} "
        f"({lowest} bytes). It is set by {format_bytes(gradients)} of gradients and by: "
        f"{_largest(others, 'kind') or 'nothing else'}. "
        f"Raise peak_memory to that{solver}, or {_lesser(graph['peak_memory'], parameters, batch)}."
        f"{left_whole(record['left_whole'], lowest)}"
    )


def _lesser(limit: int, parameter_gradients: int, batch: str) -> str:
    """Return the advice `batch`, unless the parameters' gradients alone reach the limit."""
    if parameter_gradients < limit:
        return batch
    return (
        f"train fewer parameters: their gradients take {format_bytes(parameter_gradients)} "
        "at any batch size, unless hooks update and free them during the backward"
    )


def _largest(rows: Sequence[Row], detail: str) -> str:
    """List the largest rows by name and size, each with its column `detail`."""
    ranked = sorted((row for row in rows if row["bytes"]), key=lambda row: -row["bytes"])
    named = [
        row["node"]
        + ("" if row["node"] == UNNAMED_BYTES else f" in {module_label(row['module'])}")
        + f" ({format_bytes(row['bytes'])}, {row[detail]})"
        for row in ranked[:_MAX_NAMED_TENSORS]
    ]
    if rest := ranked[_MAX_NAMED_TENSORS:]:
        named.append(f"{len(rest)} more ({format_bytes(sum(row['bytes'] for row in rest))})")
    return "; ".join(named)
