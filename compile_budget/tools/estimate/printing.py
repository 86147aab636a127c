"""Print an estimate as text for the terminal."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from rich import box
from rich.table import Table

from compile_budget.tools.estimate.answer import KEYS
from compile_budget.tools.terminal import console
from compile_budget.units import GIB, format_bytes

Answer = Mapping[str, Any]
_PART_LABELS = {
    "weights": "weights",
    "optimizer": "optimizer state",
    "gradients": "gradients",
    "activations": "saved activations",
    "temporaries": "temporaries",
    "other": "buffers and workspaces",
}


def print_answer(answer: Answer) -> None:
    """Print the dict from `answer_to` as tables, with a column for each set-up."""
    out, setups = console(), [answer["setups"][key] for key in KEYS.values()]

    def table(heading: str, rows: Mapping[str, Callable[[Any], str]]) -> None:
        shown = Table(heading, box=box.SIMPLE_HEAD, pad_edge=False)
        for setup in KEYS:
            shown.add_column(setup, justify="right")
        for name, cell in rows.items():
            shown.add_row(name, *map(cell, setups))
        out.print(shown)

    out.out(_introduction(answer))
    table(
        "GiB at the peak" + (f" of {_size(answer)}" if _size(answer) else ""),
        {name: _memory_cell(part) for part, name in _PART_LABELS.items()}
        | {"all": lambda x: f"{x['peak_bytes'] / GIB:.2f}"}
        | {"fits, with the allocator's gaps": lambda x: "yes" if x["fits"] else "no"},
    )
    largest = {}
    if answer["max_length"] is not None:
        what = "longest sequence" if answer["is_text"] else "largest length"
        largest[f"{what}, in a batch of {answer['batch_size'] or 'its own size'}"] = _maximum_cell(
            "length"
        )
    if answer["max_batch_size"] is not None:
        largest[f"largest batch, at a length of {answer['length'] or 'its own'}"] = _maximum_cell(
            "batch_size"
        )
    if largest:
        table("what fits", largest)
    lengths = [each["length"] for each in setups[0]["lengths"]]
    if lengths or answer["fits"]:
        speeds = {f"length {x:,}": _speed_cell(index) for index, x in enumerate(lengths)}
        unit = "tokens" if answer["is_text"] else "samples"
        table(f"recomputed, estimated {unit}/s", speeds or {"as it is": _speed_cell(None)})
    out.out(_conclusion(answer))


def _size(answer: Answer) -> str:
    return " x ".join(f"{answer[x]:,}" for x in ("batch_size", "length") if answer[x])


def _memory_cell(part: str) -> Callable[[Any], str]:
    return lambda setup: f"{setup['memory'][part] / GIB:.2f}"


def _maximum_cell(what: str) -> Callable[[Any], str]:
    return lambda setup: f"{setup[f'max_{what}']:,}" if setup[f"max_{what}"] else "none"


def _speed_cell(index: int | None) -> Callable[[Any], str]:
    """Return a formatter for the speed at a set-up's `index`th length, or for None its own."""

    def cell(setup: Any) -> str:
        figures = setup if index is None else setup["lengths"][index]
        speed = next(y for x, y in figures.items() if x.endswith("_per_second"))
        if not figures["fits"]:
            return "does not fit"
        return f"{figures['recomputed_share']:.0%}, {float(f'{speed:.2g}'):,.0f}"

    return cell


def _count(number: int) -> str:
    # From 999.5 million, three digits would round to 1e+03 million.
    return f"{number / 1e9:.3g} billion" if number >= 999.5e6 else f"{number / 1e6:.3g} million"


def _introduction(answer: Answer) -> str:
    facts = [
        f"{_count(answer['parameters'])} parameters in {answer['dtype']}",
        answer["quantize"] and f"with the blocks' linear layers in {answer['quantize']}",
        f"{_count(answer['trained_parameters'])} of them trained by {answer['optimizer']}",
        answer["accumulate"] > 1 and f"{answer['accumulate']} micro-batches to a step",
    ]
    host = f" and {format_bytes(answer['host_memory'])} on the host" * bool(answer["host_memory"])
    return (
        f"{answer['workload']}: {', '.join(filter(None, facts))}.\n"
        f"The limit is {format_bytes(answer['device_memory'])}{host}. Nothing here is measured. "
        f"Speeds are estimates from the published rates of one {answer['card']}."
    )


def _conclusion(answer: Answer) -> str:
    lines, context = [], answer["context_length"]
    if context and (answer["max_length"] or 0) > context:
        lines.append(f"The model was published for at most {context:,} tokens.")
    if not answer["fits"]:
        lines.append("Nothing fits." if answer["max_length"] == 0 else "This batch does not fit.")
        if remedies := answer["remedies"]:
            lines += ["Any of these would be enough:", *(f"    {each}" for each in remedies)]
        else:
            lines.append(
                "Neither 4-bit weights, LoRA, another optimizer nor the host would be enough. "
                "Take a smaller batch, a shorter length or a larger GPU."
            )
    when = "Add" if answer["fits"] else "Once it fits, add"
    paste = [
        f"{when} this to your script:",
        "",
        "    import compile_budget",
        f"    {answer['line']}",
    ]
    return "\n".join([*lines, *paste])
