"""Run each knapsack solver in a child process, where its RAM shows and it can be stopped."""

from __future__ import annotations

import multiprocessing
import resource
import sys
import time
from collections.abc import Generator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing import forkserver
from multiprocessing.connection import Connection, wait

import psutil

from compile_budget.config.options import OWN_KNAPSACKS
from compile_budget.errors import UsageError
from compile_budget.units import MIB, format_bytes

# Four solvers run at once, perhaps beside a training run that needs the machine's memory.
MOST_RAM = 512 * MIB
# A solver can pass its limits unseen for this long. Polling more often would take CPU from it.
_POLL_SECONDS = 0.02
_MAXRSS_UNIT = 1 if sys.platform == "darwin" else 1024  # macOS counts bytes, and Linux KiB.
_CONTEXT = multiprocessing.get_context("forkserver")


@dataclass(frozen=True)
class LoggedKnapsack:
    """A knapsack problem from the log. Weights and capacity are bytes, and values are seconds."""

    weights: Sequence[int]
    values: Sequence[float]
    capacity: int


@dataclass(frozen=True)
class Answer:
    """One solver's result and what it took, or else the `problem` that kept it from one."""

    solver: str
    value: float | None = None
    weight: int | None = None
    items: int | None = None
    seconds: float | None = None
    ram_bytes: int | None = None
    approximate: bool = False
    problem: str = ""


def start_server() -> None:
    """Start the process that solvers are forked from. It loads SciPy, so they start at once."""
    _CONTEXT.set_forkserver_preload([__name__, "compile_budget.knapsack"])
    forkserver.ensure_running()


def _highest_rss() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * _MAXRSS_UNIT


def _solve_and_send(solver: str, instance: LoggedKnapsack, pipe: Connection) -> None:
    from compile_budget.knapsack import solve  # The server itself never needs SciPy.

    solve([6, 5, 5], [7, 5, 5], 10, solver)  # Paging in the solver's code is not its RAM.
    rss, start = _highest_rss(), time.process_time()
    try:
        solution = solve(instance.weights, instance.values, instance.capacity, solver)
    except UsageError as error:
        pipe.send(Answer(solver, problem=str(error)))
        return
    seconds, ram = time.process_time() - start, _highest_rss() - rss
    value = sum(instance.values[index] for index in solution.chosen)
    weight = sum(instance.weights[index] for index in solution.chosen)
    count = len(solution.chosen)
    pipe.send(Answer(solver, value, weight, count, seconds, ram, solution.approximate))


class _Child:
    """A process that runs one solver, and the pipe on which it answers."""

    def __init__(self, solver: str, instance: LoggedKnapsack) -> None:
        self.solver = solver
        self.pipe, sender = _CONTEXT.Pipe(duplex=False)
        arguments = (solver, instance, sender)
        self.process = _CONTEXT.Process(target=_solve_and_send, args=arguments, daemon=True)
        self.process.start()
        sender.close()

    def answer(self, most_seconds: float, most_ram: int) -> Answer | None:
        """Return the answer, one that names the limit it passed, or None while it is at work."""
        if self.pipe.poll():
            try:
                return self.pipe.recv()
            except EOFError:
                self.process.join()
                problem = f"Its process ended with status {self.process.exitcode}."
                return Answer(self.solver, problem=problem)
        with suppress(psutil.NoSuchProcess):  # It has just ended, and the next poll says how.
            process = psutil.Process(self.process.pid)
            # This is CPU time, so that a busy machine counts against no solver.
            if sum(process.cpu_times()[:2]) >= most_seconds:
                return Answer(self.solver, problem=f"Stopped after {most_seconds:g} s.")
            if process.memory_info().rss > most_ram:
                return Answer(self.solver, problem=f"Stopped at {format_bytes(most_ram)} of RAM.")
        return None

    def stop(self) -> None:
        self.process.kill()
        self.process.join()
        self.pipe.close()


def solve_with_each(
    instance: LoggedKnapsack, most_seconds: float, most_ram: int = MOST_RAM
) -> Generator[list[Answer], None, None]:
    """Run all our knapsack solvers at once, and yield the answers so far many times a second.

    Each is stopped after `most_seconds` of CPU time or at `most_ram` bytes. Closing the generator
    stops them all.
    """
    running: list[_Child] = []
    answers: list[Answer] = []
    try:
        running.extend(_Child(solver, instance) for solver in OWN_KNAPSACKS)
        while running:
            wait([child.pipe for child in running], _POLL_SECONDS)
            for child in list(running):
                if answer := child.answer(most_seconds, most_ram):
                    answers = [*answers, answer]
                    running.remove(child)
                    child.stop()
            yield answers
    finally:
        for child in running:
            child.stop()
