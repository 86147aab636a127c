"""Planning time and memory on the built-in Llama, beside PyTorch's partitioner.

Both get the same joint graph, as Inductor would hand it over, at budget 0.5.
"""

import argparse
import copy
import functools
import time
from typing import Any

import numpy as np
import psutil
import torch
from torch._functorch import partitioners
from torch._inductor.compile_fx import compile_fx
from torch._inductor.custom_graph_pass import CustomPartitionerFn

from benchmarks import results
from compile_budget.capture.frame import capture_of
from compile_budget.config.options import resolve
from compile_budget.ir.nodes import module_of
from compile_budget.partition.choice import Request
from compile_budget.pipeline.partitioner import partition
from compile_budget.pipeline.plain import choose
from compile_budget.state import state
from compile_budget.tools.bench.measure import RssSampler
from compile_budget.tools.bench.models import llama

BUDGET = 0.5
LAYERS = (4, 16, 48, 160)
MOST_LAYERS_COMPARED = 16  # Beyond this, one run of ours alone.


class Finished(Exception):
    pass


def ours(joint: Any, inputs: Any, kwargs: Any) -> tuple[float, float]:
    """Seconds for the whole partitioner, and for choosing the plan."""
    state.scratch.clear()
    capture = capture_of(torch.fx.symbolic_trace(torch.nn.Identity()), [], 0)
    request = Request(resolve({"activation_memory_budget": BUDGET}), capture)
    module, start = copied(joint), time.perf_counter()
    choice = partition(request, choose, module, inputs, **kwargs).choice
    return time.perf_counter() - start, choice.plan_seconds


def pytorchs(joint: Any, inputs: Any, kwargs: Any) -> float:
    module, start = copied(joint), time.perf_counter()
    with torch._functorch.config.patch(activation_memory_budget=BUDGET):
        partitioners.min_cut_rematerialization_partition(module, inputs, **kwargs)
    return time.perf_counter() - start


def copied(joint: Any) -> Any:
    return module_of(copy.deepcopy(joint.graph), joint)


class Timer(CustomPartitionerFn):
    def __init__(self, layers: int) -> None:
        self.layers, self.row = layers, {}

    def __deepcopy__(self, _: Any) -> "Timer":
        return self

    def uuid(self) -> None:
        return None

    def __call__(self, joint: Any, inputs: Any, **kwargs: Any) -> Any:
        start = psutil.Process().memory_info().rss
        with RssSampler() as resident:
            first = ours(joint, inputs, kwargs)
        runs, theirs = [first], None
        if self.layers <= MOST_LAYERS_COMPARED:
            pairs = [(ours(joint, inputs, kwargs), pytorchs(joint, inputs, kwargs)) for _ in "123"]
            runs, theirs = zip(*pairs, strict=True)
        whole, planning = np.transpose(runs)
        self.row = {
            "layers": self.layers,
            "nodes": f"{len(joint.graph.nodes):,}",
            "our RSS growth, MiB": f"{(resident.peak() - start) / 2**20:.0f}",
            "our planning, s": f"{np.median(planning):.2f}",
            "our whole partitioner, s": f"{np.median(whole):.2f}",
            "PyTorch's partitioner, s": f"{np.median(theirs):.2f}" if theirs else "",
            "theirs / planning": results.with_range(theirs / planning) if theirs else "",
            "theirs / whole": results.with_range(theirs / whole) if theirs else "",
        }
        raise Finished


def row(layers: int) -> dict[str, Any]:
    (model, batch), timer = llama(4, 256, layers), Timer(layers)
    backend = functools.partial(compile_fx, config_patches={"custom_partitioner_fn": timer})
    torch.compiler.reset()
    try:
        torch.compile(model, backend=backend)(**batch)
    except Exception as error:
        if not isinstance(getattr(error, "inner_exception", None), Finished):
            raise
    return timer.row


def measure(_: argparse.Namespace) -> None:
    torch.set_num_threads(1)
    torch._functorch.config.enable_autograd_cache = False
    results.store("tables", "planning", [row(layers) for layers in LAYERS])
