"""Count the FLOPs of the library kernels that a compiled step really calls."""

from itertools import dropwhile
from typing import Any

import torch
from torch._ops import HigherOrderOperator, OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

from compile_budget.ir.kinds import flop_formula
from compile_budget.ir.tiles import TILES, bodies, functions, run_tiles


class FlopCounter(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.flops = 0

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Otherwise Dynamo would run the model uncompiled."""
        return True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented  # The subclass says which ops really run.
        if op is TILES:
            digest, *operands = args
            with self:
                return run_tiles(bodies[digest], functions.get(digest, bodies[digest]), *operands)
        result = op(*args, **(kwargs or {}))
        if isinstance(op, HigherOrderOperator):  # A checkpoint wraps random ops to replay them.
            op, *args = [*dropwhile(lambda arg: not isinstance(arg, OpOverload), args)] or [op]
        is_real = not any(getattr(x, "is_meta", False) for x in args)
        if is_real and (formula := flop_formula(op)):
            self.flops += int(formula(*args, **(kwargs or {}), out_val=result))
        self.note(op, args, kwargs or {}, result)
        return result

    def note(self, op: Any, args: Any, kwargs: Any, result: Any) -> None:
        """For a subclass that counts more."""
