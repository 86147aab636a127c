"""The `compile-budget` command. Heavy imports wait until a subcommand needs them."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from compile_budget.errors import UsageError
from compile_budget.options import DEFAULT_LOG_DIR, Options, resolve
from compile_budget.solvers import OWN_KNAPSACKS, PEAK

DEFAULT_BUDGETS = ("0.5", "0.2")
app = typer.Typer(
    help="Find the fastest training step that fits in memory.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _split(given: list[str] | None) -> list[str]:
    return [part.strip() for text in given or () for part in text.split(",")]


def _number(text: str) -> float | str:
    try:
        return float(text)
    except ValueError:
        return text  # The option's own check names what is valid.


def _setups(
    solvers: list[str], budgets: list[str], peaks: list[str], shared: dict[str, Any]
) -> list[Options]:
    shares = budgets or ([] if peaks else DEFAULT_BUDGETS)
    limits: list[dict[str, Any]] = [{"activation_memory_budget": _number(text)} for text in shares]
    limits += [{"peak_memory": text} for text in peaks]
    setups: list[Options] = []
    for limit in limits:
        for solver in solvers or (PEAK, *OWN_KNAPSACKS):
            options = resolve(shared | limit | {"solver": solver})
            if options not in setups:
                setups.append(options)
    return setups


@app.command()
def compare(
    workloads: Annotated[
        list[str],
        Argument(
            metavar="WORKLOAD...",
            help="llama, gpt2, bert, vit, resnet, t5, unet, hf:<id or folder>, "
            "file.py:function or module:function.",
        ),
    ],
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
    batch_size: Annotated[int | None, Option(min=1)] = None,
    length: Annotated[
        int | None, Option(min=1, help="Tokens per sequence, or an image's side in pixels.")
    ] = None,
    device: Annotated[str | None, Option(help="cpu, cuda or cuda:N.")] = None,
    dtype: Annotated[str | None, Option(help="float32, bfloat16, float16 or float64.")] = None,
    compiler: Annotated[
        str, Option(help="inductor, or eager for no code generation.")
    ] = "inductor",
    rounds: Annotated[int, Option(min=1, help="Timed steps for each set-up.")] = 11,
    log_dir: Annotated[Path, Option(help="Where results are written.")] = Path(DEFAULT_LOG_DIR),
) -> None:
    """Measure peak memory and step time for solvers by budgets, beside the baselines."""
    shared = {"compiler": compiler, "log_dir": log_dir}
    setups = _setups(_split(solvers), _split(budgets), _split(peak_memory), shared)

    from compile_budget.bench.sweep import run_sweep
    from compile_budget.bench.workloads import Sizing

    sizing = Sizing(batch_size, length, device, dtype)
    if not run_sweep(workloads, sizing, setups, rounds):
        raise typer.Exit(1)


@app.command()
def dashboard(
    log_dir: Annotated[Path, Argument(help="The log's folder.")] = Path(DEFAULT_LOG_DIR),
    port: Annotated[int, Option(min=1, max=65535)] = 8501,
) -> None:
    """Serve the dashboard on this machine's loopback address."""
    from compile_budget.serving import serve

    serve(log_dir, port)


def main() -> None:
    try:
        app()
    except UsageError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
