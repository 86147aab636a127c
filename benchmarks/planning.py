"""Planning time and memory on the built-in Llama, beside PyTorch's partitioner.

    python benchmarks/planning.py [LAYERS ...]

Both get the same joint graph, as Inductor would hand it over, at budget 0.5.
"""

import copy
import statistics
import sys
import time
from typing import Any

import psutil
import torch
from torch._functorch import partitioners
from torch._inductor.compile_fx import compile_fx
from torch._inductor.custom_graph_pass import CustomPartitionerFn

from compile_budget.aot import workspace
from compile_budget.aot.partition import Partitioner
from compile_budget.aot.provenance import ModuleNames
from compile_budget.bench.measure import ResidentMemory
from compile_budget.bench.models import llama
from compile_budget.options import resolve

BUDGET = 0.5
MOST_LAYERS_COMPARED = 32  # Beyond this, one run of ours alone.


class Finished(Exception):
    pass


def ours(joint: Any, inputs: Any, kwargs: Any) -> tuple[float, float]:
    """Seconds for the whole partitioner, and for choosing the plan."""
    workspace._measured.clear()
    partitioner = Partitioner(resolve({"activation_memory_budget": BUDGET}), ModuleNames())
    module, start = copied(joint), time.perf_counter()
    partitioner(module, inputs, **kwargs)
    return time.perf_counter() - start, partitioner.choices[0].plan_seconds


def pytorchs(joint: Any, inputs: Any, kwargs: Any) -> float:
    module, start = copied(joint), time.perf_counter()
    with torch._functorch.config.patch(activation_memory_budget=BUDGET):
        partitioners.min_cut_rematerialization_partition(module, inputs, **kwargs)
    return time.perf_counter() - start


def copied(joint: Any) -> Any:
    return torch.fx.GraphModule(joint, copy.deepcopy(joint.graph))


def spread(samples: list[float]) -> str:
    return f"{statistics.median(samples):.2f} ({min(samples):.2f}-{max(samples):.2f})"


class Timer(CustomPartitionerFn):
    def __init__(self, layers: int) -> None:
        self.layers = layers

    def uuid(self) -> None:
        return None

    def __call__(self, joint: Any, inputs: Any, **kwargs: Any) -> Any:
        start = psutil.Process().memory_info().rss
        with ResidentMemory() as resident:
            first = ours(joint, inputs, kwargs)
        cells = [
            self.layers,
            f"{len(joint.graph.nodes):,}",
            f"{(resident.peak() - start) / 2**20:.0f}",
        ]
        if self.layers > MOST_LAYERS_COMPARED:
            cells += [f"{first[1]:.2f}", f"{first[0]:.2f}", "", "", ""]
        else:
            runs = [
                (*ours(joint, inputs, kwargs), pytorchs(joint, inputs, kwargs)) for _ in range(3)
            ]
            cells += [
                spread([plan for _, plan, _ in runs]),
                spread([whole for whole, _, _ in runs]),
                spread([theirs for _, _, theirs in runs]),
                spread([theirs / plan for _, plan, theirs in runs]),
                spread([theirs / whole for whole, _, theirs in runs]),
            ]
        print("| " + " | ".join(map(str, cells)) + " |", flush=True)
        raise Finished


def main() -> None:
    torch.set_num_threads(1)
    torch._functorch.config.enable_autograd_cache = False
    print(
        "| layers | nodes | our RSS growth, MiB | our planning, s | our whole partitioner, s "
        "| PyTorch's partitioner, s | theirs / planning | theirs / whole |\n" + "| --- " * 8 + "|"
    )
    for layers in map(int, sys.argv[1:] or ("16", "160")):
        model, batch = llama(4, 256, layers)
        settings = {"custom_partitioner_fn": Timer(layers)}
        torch.compiler.reset()
        try:
            torch.compile(
                model, backend=lambda g, x, s=settings: compile_fx(g, x, config_patches=s)
            )(**batch)
        except Exception as error:
            if not isinstance(getattr(error, "inner_exception", None), Finished):
                raise


if __name__ == "__main__":
    main()
