"""Count a step's FLOPs, kernels and bytes, which are the same on the null driver as on a GPU."""

import math
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch.utils._pytree import tree_leaves
from triton.runtime.jit import JITFunction

from benchmarks.flops import FlopCounter

_WITHOUT_A_KERNEL = ("empty", "new_empty", "_unsafe_view", "set_", "record_stream", "resize_")
# These read no more of their first operand than they return.
_GATHERS = ("embedding", "index_select", "gather", "index")


class Counts(NamedTuple):
    flops: int
    bytes: int  # of each kernel's operands and results
    kernels: int  # A library's op counts as one.


class _Counter(FlopCounter):
    bytes = kernels = 0

    def note(self, op: Any, args: Any, kwargs: Any, result: Any) -> None:
        name = getattr(op, "_opname", "")
        if (
            getattr(op, "namespace", "") != "aten"
            or op.is_view
            or name.startswith(_WITHOUT_A_KERNEL)
        ):
            return
        results = [x for x in tree_leaves(result) if isinstance(x, torch.Tensor)]
        given = (*results, *args[1:]) if name in _GATHERS else args
        if results:
            self.launched((given, [y for x, y in kwargs.items() if x != "out"], results))

    def launched(self, operands: Iterable[Any]) -> None:
        tensors = [x for x in tree_leaves(operands) if isinstance(x, torch.Tensor) and x.is_cuda]
        self.kernels += bool(tensors)
        for x in tensors:
            sizes = (size for size, step in zip(x.shape, x.stride(), strict=True) if step)
            self.bytes += math.prod(sizes) * x.element_size()


def counts_of(step: Callable[[], object]) -> Counts:
    counter = _Counter()

    def counted(run: Callable[..., Any]) -> Callable[..., Any]:
        def launch(self: Any, *args: Any, **kwargs: Any) -> Any:
            counter.launched((args, kwargs))
            return run(self, *args, **kwargs)

        return launch

    with ExitStack() as stack:
        for owner in (CachingAutotuner, JITFunction):  # Inductor's kernels, and Liger's
            stack.enter_context(mock.patch.object(owner, "run", counted(owner.run)))
        with counter:
            step()
    return Counts(counter.flops, counter.bytes, counter.kernels)
