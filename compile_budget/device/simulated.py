"""A GPU that is only imagined. Tensors on the meta device stand for its own."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from compile_budget.device.cuda import CudaFormulas
from compile_budget.device.host import Link

_FLOAT32 = 4


class SimulatedGpu(CudaFormulas):
    """No kernel can be tried on it, so it knows only the scratch memory that has a formula."""

    link = Link()

    @property
    def label(self) -> str:
        return "an imagined GPU"

    def scratch_by_formula(self, op: Any, arguments: Mapping[str, Any]) -> Sequence[int] | None:
        if not op._opname.endswith("attention_backward"):
            return super().scratch_by_formula(op, arguments)
        query, key = arguments["query"], arguments["key"]
        # The query's gradient is summed in float32. Shared heads get one gradient for each use.
        for_shared_heads = [query.bytes * key.shape[2] // query.shape[2]] * 2
        is_shared = key.shape[1] != query.shape[1]
        return [query.elements * _FLOAT32, *(for_shared_heads if is_shared else ())]
