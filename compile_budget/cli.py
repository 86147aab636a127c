"""Define the `compile-budget` command. Heavy imports wait until a subcommand needs them."""

from __future__ import annotations

import contextlib
import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from compile_budget.config.environment import from_environment
from compile_budget.config.options import (
    LIMITS,
    OWN_KNAPSACKS,
    PEAK,
    Options,
    checked,
    number_or_text,
    resolve,
)
from compile_budget.errors import BudgetError, UsageError
from compile_budget.tools.estimate.gpus import GPUS
from compile_budget.tools.estimate.question import (
    DTYPES,
    LARGEST_BATCH,
    LARGEST_RANK,
    LONGEST,
    OPTIMIZERS,
    question_of,
)

# One moderate and one tight budget. Each further one costs up to a compile for every solver.
DEFAULT_BUDGETS = ("0.5", "0.2")
app = typer.Typer(
    help="Find the fastest training step that fits in memory.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

_WORKLOAD_HELP = (
    "llama, gpt2, bert, vit, resnet, t5, unet, hf:<id or folder>, "
    "file.py:function or module:function."
)
_LOG_HELP = "The log's folder. [default: compile_budget_logs]"
Workload = Annotated[str, Argument(metavar="WORKLOAD", help=_WORKLOAD_HELP)]
BatchSize = Annotated[int | None, Option(min=1)]
Length = Annotated[int | None, Option(min=1, help="Tokens per sequence, or an image's side.")]
Device = Annotated[str | None, Option(help="cpu, cuda or cuda:N.")]
Dtype = Annotated[str | None, Option(help="float32, bfloat16, float16 or float64.")]
Compiler = Annotated[
    str | None, Option(help="inductor, or eager for no code generation. [default: inductor]")
]
Rounds = Annotated[int, Option(min=1, help="Timed steps for each set-up.")]
PerBlock = Annotated[bool, Option("--per-block", help="Compile the model's blocks one by one.")]
LogOption = Annotated[Path | None, Option(help=_LOG_HELP)]
LogArgument = Annotated[Path | None, Argument(help=_LOG_HELP)]
Example = Annotated[
    bool,
    Option(
        "--example", help="Open the log of real models in the package, beside LOG_DIR if given."
    ),
]


def _split_on_commas(given: list[str] | None) -> list[str]:
    return [part.strip() for text in given or () for part in text.split(",")]


def _without_none(**flags: Any) -> dict[str, Any]:
    return {name: value for name, value in flags.items() if value is not None}


def _logs_to_read(log_dir: Path | None, example: bool) -> list[Path]:
    """Return the log folders that `report` and `dashboard` open, with the user's own first."""
    from compile_budget.log.folders import EXAMPLE

    if example:
        return [log_dir, EXAMPLE] if log_dir else [EXAMPLE]
    found = log_dir or resolve(from_environment()).log_dir
    if found is None:
        raise UsageError("COMPILE_BUDGET_LOG_DIR is none. Name the log's folder in the command.")
    return [found]


def _setups(
    solvers: list[str], budgets: list[str], peaks: list[str], flags: dict[str, Any]
) -> list[Options]:
    """Return the options of each distinct pair of limit and solver that `compare` measures.

    Flags outrank environment variables, which outrank the defaults.
    """
    variables = from_environment()
    limits: list[dict[str, Any]] = [{LIMITS[0]: number_or_text(text)} for text in budgets]
    limits += [{"peak_memory": text} for text in peaks]
    if not limits and "device_memory" in variables:
        raise UsageError(
            "compare measures forward and backward alone, so COMPILE_BUDGET_DEVICE_MEMORY does not "
            "apply. Give --peak-memory or --budgets."
        )
    limits = limits or [{name: variables[name]} for name in LIMITS if name in variables]
    limits = limits or [{LIMITS[0]: float(text)} for text in DEFAULT_BUDGETS]
    shared = {name: value for name, value in variables.items() if name not in LIMITS} | flags
    setups: list[Options] = []
    for limit in limits:
        for solver in solvers or (
            [shared["solver"]] if "solver" in shared else (PEAK, *OWN_KNAPSACKS)
        ):
            options = resolve(shared | limit | {"solver": solver})
            if options not in setups:
                setups.append(options)
    return setups


@app.command()
def estimate(
    workload: Workload,
    device_memory: Annotated[
        str | None, Option(help="The limit on all that the GPU holds, such as 24GiB.")
    ] = None,
    card: Annotated[
        str | None, Option(help=f"Or a GPU: {', '.join(x.name for x in GPUS)}.")
    ] = None,
    batch_size: Annotated[int | None, Option(min=1, max=LARGEST_BATCH)] = None,
    length: Annotated[
        int | None, Option(min=2, max=LONGEST, help="Tokens per sequence, or an image's side.")
    ] = None,
    dtype: Annotated[str | None, Option(help=f"Of the weights: {', '.join(DTYPES)}.")] = None,
    lora: Annotated[
        int | None,
        Option(min=1, max=LARGEST_RANK, metavar="RANK", help="On the blocks' linear layers."),
    ] = None,
    quantize: Annotated[str | None, Option(help="nf4, for those layers.")] = None,
    optimizer: Annotated[str | None, Option(help=f"{', '.join(OPTIMIZERS)}.")] = None,
    accumulate: Annotated[int, Option(min=1, help="Micro-batches to a step.")] = 1,
    host_memory: Annotated[str | None, Option(help="Pinned memory, such as 64GiB.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
    log_dir: LogOption = None,
) -> None:
    """Say what would fit on a GPU, and how fast. It needs no GPU and no weights."""
    question = question_of(
        workload,
        device_memory,
        card,
        host_memory,
        batch_size,
        length,
        dtype,
        lora,
        quantize,
        optimizer,
        accumulate,
    )
    log_dir = resolve(from_environment() | _without_none(log_dir=log_dir)).log_dir

    from compile_budget.tools.estimate.answer import answer_to
    from compile_budget.tools.estimate.printing import print_answer

    with contextlib.redirect_stdout(sys.stderr):  # A workload's own prints would spoil the JSON.
        answer = answer_to(question, log_dir)
    if as_json:
        print(json.dumps(answer, indent=1))
    else:
        print_answer(answer)


@app.command()
def compare(
    workloads: Annotated[list[str], Argument(metavar="WORKLOAD...", help=_WORKLOAD_HELP)],
    solvers: Annotated[
        list[str] | None,
        Option(
            "--solvers", "--solver", help="Comma-separated. [default: peak and our four knapsacks]"
        ),
    ] = None,
    budgets: Annotated[
        list[str] | None,
        Option(
            "--budgets", "--budget", help="Comma-separated shares from 0 to 1. [default: 0.5,0.2]"
        ),
    ] = None,
    peak_memory: Annotated[
        list[str] | None, Option(help="Comma-separated limits, such as 100MiB,6GB.")
    ] = None,
    batch_size: BatchSize = None,
    length: Length = None,
    device: Device = None,
    dtype: Dtype = None,
    compiler: Compiler = None,
    rounds: Rounds = 11,
    log_dir: LogOption = None,
) -> None:
    """Measure peak memory and step time for solvers by budgets, beside the baselines."""
    flags = _without_none(compiler=compiler, log_dir=log_dir)
    setups = _setups(
        _split_on_commas(solvers), _split_on_commas(budgets), _split_on_commas(peak_memory), flags
    )

    from compile_budget.tools.bench.workloads import Sizing
    from compile_budget.tools.sweep import run_sweep

    sizing = Sizing(batch_size, length, device, dtype)
    if not run_sweep(workloads, sizing, setups, rounds):
        raise typer.Exit(1)


@app.command()
def tune(
    workload: Workload,
    device_memory: Annotated[
        str | None, Option(help="The limit on all that the device holds: auto, 90% or 24GiB.")
    ] = None,
    peak_memory: Annotated[
        str | None, Option(help="Or a limit on forward and backward alone, such as 6GiB.")
    ] = None,
    max_batch: Annotated[
        bool, Option("--max-batch", help="Find the largest batch that fits, and tune for it.")
    ] = False,
    max_length: Annotated[
        bool, Option("--max-length", help="The same for the length, in multiples of 8.")
    ] = False,
    solvers: Annotated[
        list[str] | None, Option("--solvers", "--solver", help="Comma-separated. [default: all]")
    ] = None,
    per_block: PerBlock = False,
    batch_size: BatchSize = None,
    length: Length = None,
    device: Device = None,
    dtype: Dtype = None,
    compiler: Compiler = None,
    rounds: Rounds = 11,
    log_dir: LogOption = None,
) -> None:
    """Find the fastest setting that fits, and write it to compile_budget.toml."""
    from compile_budget import api

    api.tune(
        workload,
        peak_memory,
        max_batch=max_batch,
        max_length=max_length,
        solvers=_split_on_commas(solvers),
        per_block=per_block,
        batch_size=batch_size,
        length=length,
        device=device,
        dtype=dtype,
        rounds=rounds,
        **_without_none(compiler=compiler, log_dir=log_dir, device_memory=device_memory),
    )


@app.command()
def check(
    workload: Workload,
    peak_memory: Annotated[str | None, Option(help="A limit, such as 6GiB.")] = None,
    budget: Annotated[float | None, Option(help="A share from 0 to 1.")] = None,
    solver: str | None = None,
    whole_step: Annotated[
        bool, Option("--whole-step", help="Spread the limit over the step, as plan_step does.")
    ] = False,
    per_block: PerBlock = False,
    stock: Annotated[
        bool, Option("--stock", help="Check PyTorch's own budget in place of this backend.")
    ] = False,
    batch_size: BatchSize = None,
    length: Length = None,
    device: Device = None,
    dtype: Dtype = None,
    compiler: Compiler = None,
    log_dir: LogOption = None,
) -> None:
    """Verify a model's gradients against an unbudgeted run, and its peak against the limit.

    Settings come from these flags, then COMPILE_BUDGET_* variables, then compile_budget.toml.
    """
    given = _without_none(peak_memory=peak_memory, activation_memory_budget=budget, solver=solver)
    given |= _without_none(compiler=compiler, log_dir=log_dir)
    resolve(given)

    from compile_budget.tools import check as checking
    from compile_budget.tools.bench.workloads import Sizing, find

    loaded = find(workload, Sizing(batch_size, length, device, dtype))()
    passed = True
    for finding in checking.check(
        loaded, given, checking.TrainingSetup(per_block, whole_step, stock)
    ):
        print(f"{'ok' if finding.passed else 'FAILED'}: {finding.text}")
        passed &= finding.passed
    raise typer.Exit(0 if passed else 1)


@app.command()
def report(
    log_dir: LogArgument = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
    peak_memory: Annotated[
        str | None, Option(help="Name the fastest setting within this limit.")
    ] = None,
    example: Example = False,
) -> None:
    """Print the dashboard's summary of a log."""
    limit = checked("peak_memory", peak_memory)

    from compile_budget.tools.report import print_report

    first, *others = _logs_to_read(log_dir, example)
    print_report(first, as_json, limit, *others)


@app.command()
def dashboard(
    log_dir: LogArgument = None,
    port: Annotated[int, Option(min=1, max=65535)] = 8501,
    example: Example = False,
) -> None:
    """Serve the dashboard on this machine's loopback address."""
    from compile_budget.tools.serving import serve

    serve(_logs_to_read(log_dir, example), port)


def main() -> None:
    """Run the command line. Exit with status 2 on a `UsageError`, and 1 on a `BudgetError`."""
    try:
        app()
    except (UsageError, BudgetError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UsageError) else 1)
