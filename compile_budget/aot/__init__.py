"""Everything that touches AOTAutograd, Inductor or another private part of torch."""

from compile_budget.aot.requirements import require_supported_torch

require_supported_torch()
