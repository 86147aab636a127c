"""Simulate a GPU for estimates, with tensors on the meta device in place of its own."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from compile_budget.device.cuda import CudaFormulas
from compile_budget.device.host import Link

_FLOAT32_BYTES = 4


class SimulatedGpu(CudaFormulas):
    """A GPU that runs no kernels, and so knows only the scratch memory that has a formula."""

    link = Link()

    @property
    def label(self) -> str:
        return "a simulated GPU"

    def scratch_by_formula(self, op: Any, arguments: Mapping[str, Any]) -> Sequence[int] | None:
        if not op._opname.endswith("attention_backward"):
            return super().scratch_by_formula(op, arguments)
        query, key = arguments["query"], arguments["key"]
        # The query's gradient is summed in float32. Shared heads get one gradient for each use.
        for_shared_heads = [query.bytes * key.shape[2] // query.shape[2]] * 2
        is_shared = key.shape[1] != query.shape[1]
        return [query.elements * _FLOAT32_BYTES, *(for_shared_heads if is_shared else ())]
