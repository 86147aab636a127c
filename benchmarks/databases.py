"""PyTorch's own operator and module cases, through the backend on the null driver.

Each case has a process to itself, so that a crash is a result.
"""

import argparse
import faulthandler
import gc
import json
import os
import signal
import sys
import tempfile
import traceback
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from benchmarks import results
from compile_budget.device import device_at

SAMPLES, SECONDS = 3, 180  # of each case
Samples = list[tuple[Callable[..., Any], Any, Any]]
TRAINS, FAILS_ANYWAY, FAILS = "trains", "fails under plain compile too", "fails only with us"
NO_GRAPH = "has no graph with a backward"


def spread(samples: Sequence[Any]) -> Sequence[Any]:
    return samples[:: -max(len(samples) // SAMPLES, 1)][:SAMPLES]


def operator_samples(info: Any) -> Samples:
    dtype = torch.float32 if info.supports_dtype(torch.float32, "cuda") else torch.bfloat16
    samples = spread([*info.sample_inputs("cuda", dtype, requires_grad=True)])
    return [(info.op, (x.input, *x.args), x.kwargs) for x in samples]


def module_samples(info: Any) -> Samples:
    given = {"device": "cuda", "dtype": torch.float32, "requires_grad": True, "training": True}
    samples = []
    for x in spread([x for x in info.module_inputs_func(info, **given) if x.forward_input]):
        module = info.module_cls(*x.constructor_input.args, **x.constructor_input.kwargs)
        samples.append((module.cuda(), x.forward_input.args, x.forward_input.kwargs))
    return samples


def cases() -> Iterator[tuple[str, str, Callable[[], Samples]]]:
    from torch.testing._internal import common_methods_invocations as operators
    from torch.testing._internal.common_modules import module_db

    # Seeding would break the graph at each random op.
    operators.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)
    for info in operators.op_db:
        if info.supports_autograd:
            yield "operators", info.full_name, partial(operator_samples, info)
    for info in module_db:
        yield "modules", info.name, partial(module_samples, info)


def is_trained(value: Any) -> bool:
    return torch.is_tensor(value) and value.requires_grad and value.layout is torch.strided


def train(samples: Samples, **arguments: Any) -> int:
    def loss() -> Any:
        total = torch.zeros((), device="cuda")
        for function, args, kwargs in samples:
            # With an op before and after it, there is something to save or recompute.
            args = tree_map_only(is_trained, lambda x: x * 2, args)
            for result in filter(is_trained, tree_leaves(function(*args, **kwargs))):
                total = total + result.abs().sum().to("cuda")
        return total

    def step() -> None:
        if (total := forward()).requires_grad:
            total.backward()

    dynamo = torch._dynamo.config
    dynamo.allow_rnn = dynamo.capture_dynamic_output_shape_ops = True
    dynamo.capture_scalar_outputs = True
    forward = torch.compile(loss, **arguments)
    step()
    return device_at(torch.device("cuda", 0)).peak_bytes(step)


def ours(build: Callable[[], Samples], folder: str) -> dict[str, Any]:
    options = {"activation_memory_budget": 0, "log_dir": folder}
    peak = train(build(), backend="budgeted", options=options)
    if not Path(folder, "graphs").exists():
        return {"result": NO_GRAPH}
    graphs = pd.read_parquet(Path(folder, "graphs"))
    is_planned = graphs["plan_hash"].notna().all() and graphs["checked_against_code"].all()
    predicted = graphs["predicted_peak_bytes"].tolist()
    return {"result": TRAINS, "planned": bool(is_planned), "peak": peak, "predicted": predicted}


def plain(build: Callable[[], Samples], _: str) -> dict[str, Any]:
    return {"peak": train(build())}


def in_a_process(work: Callable[[str], dict[str, Any]]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        answer, output = Path(folder, "answer"), Path(folder, "output")
        if (child := os.fork()) == 0:
            try:
                os.dup2(os.open(output, os.O_WRONLY | os.O_CREAT), sys.stderr.fileno())
                faulthandler.enable()
                signal.alarm(SECONDS)
                answer.write_text(json.dumps(work(folder)))
            except BaseException:
                traceback.print_exc(-6)
            finally:
                os._exit(0)
        _, status = os.waitpid(child, 0)
        found = json.loads(answer.read_text()) if answer.exists() else {"failed": status}
        return found | {"output": output.read_text(errors="replace")[-3000:]}


def run(case: tuple[str, str, Callable[[], Samples]]) -> tuple[str, str, bool]:
    database, name, build = case
    found = in_a_process(partial(ours, build))
    if "failed" in found:
        # The status tells an exception from a signal.
        fails_anyway = in_a_process(partial(plain, build)).get("failed") == found["failed"]
        found["result"] = FAILS_ANYWAY if fails_anyway else FAILS
    print(json.dumps({"case": name} | found), flush=True)
    return database, found["result"], found.get("planned", True)


def measure(arguments: argparse.Namespace) -> None:
    if "NULL_CUDA" not in os.environ:
        sys.exit("The databases fork after CUDA has started, which only the null driver allows.")
    torch.cuda._is_in_bad_fork = lambda: False
    chosen = [case for case in cases() if case[1] in (arguments.models or [case[1]])]
    # Every case inherits what a first compile loads. A backward's threads would forbid the fork.
    options = {"log_dir": None}
    warm_up = torch.compile(lambda x: (x @ x).sin().sum(), backend="budgeted", options=options)
    with torch.compiler.config.patch(force_disable_caches=True):
        warm_up(torch.ones(8, 8, device="cuda"))
    gc.freeze()
    with ThreadPoolExecutor(arguments.jobs) as pool:
        found = [*pool.map(run, chosen)]
    rows = []
    for database in ("operators", "modules"):
        counts = Counter(result for name, result, _ in found if name == database)
        unplanned = sum(name == database and not planned for name, _, planned in found)
        rows.append(
            {"cases": f"{counts.total()} {database}"}
            | {result: counts[result] for result in (TRAINS, NO_GRAPH, FAILS_ANYWAY, FAILS)}
            | {"trains, but unplanned or uncounted": unplanned}
        )
    if not arguments.models:
        results.store("tables", "databases", rows, "cuda")
