"""Add a matmul to a running total in place, which Inductor does not do by itself."""

from __future__ import annotations

from typing import Any

import torch
from torch._inductor import lowering

# Marks an `addmm` that is the only reader of its first argument.
ACCUMULATES_KEY = "compile_budget_accumulates"


def _add_in_place(total: torch.Tensor, left: torch.Tensor, right: torch.Tensor) -> None:
    total.addmm_(left, right)


_library = torch.library.Library("compile_budget", "FRAGMENT")
_library.define("add_product(Tensor total, Tensor left, Tensor right) -> Tensor")
_library.impl("add_product", torch.addmm, "CompositeExplicitAutograd")
_library.define("add_product_(Tensor(a!) total, Tensor left, Tensor right) -> ()")
_library.impl("add_product_", _add_in_place, "CompositeExplicitAutograd")
ADD_PRODUCT = torch.ops.compile_budget.add_product.default
_in_place = lowering.fallback_handler(torch.ops.compile_budget.add_product_.default)


def _lower(total: Any, left: Any, right: Any) -> Any:
    """The graph stays free of mutation until here, after the passes that assume so."""
    total.realize()
    _in_place(total, left, right)
    return total


lowering.lowerings[ADD_PRODUCT] = _lower
