"""Make a model's head and its loss one more kind of block, wherever the script computes them.

The projection returns a lazy tensor, which notes the functions that are applied to it. When one
of them makes its rows narrow again, all of them run as one call, which can work in tiles.
"""

from __future__ import annotations

import functools
import inspect
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from compile_budget.compat.autograd import are_saved_tensors_hooked, autocast_now, is_in_a_backward
from compile_budget.compat.private import tree_leaves, tree_map
from compile_budget.integrations.detour import with_a_detour
from compile_budget.integrations.head_program import RESHAPES, HeadOp, HeadProgram, HeadResult, pick
from compile_budget.runtime.lazy import HOOKS, Family, LazyOutput, deferring, lazy_alias
from compile_budget.runtime.row_reads import picks_from_each_row

# An MLP is up to about this much wider than its input, and a vocabulary more.
WIDENING = 4
_PROJECTIONS = (functional.linear, torch.matmul, torch.Tensor.matmul, torch.Tensor.__matmul__)
_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
# These keep each row as wide as it is.
_WIDE = frozenset(
    (
        *("float", "double", "half", "bfloat16", "to", "type_as", "contiguous", "detach"),
        *(*RESHAPES, "flatten", "squeeze", "unsqueeze", "transpose", "permute", "__getitem__"),
        *("add", "sub", "mul", "div", "true_divide", "neg", "tanh", "log_softmax", "softmax"),
        *("__add__", "__radd__", "__sub__", "__mul__", "__rmul__", "__truediv__", "__neg__"),
    )
)
_NARROW = frozenset(("cross_entropy", "nll_loss", "gather", "logsumexp", "sum", "mean"))
_KNOWN = _WIDE | _NARROW
_OBSERVERS = HOOKS | {"__set__"}
_GET_NODE = torch.Tensor.grad_fn.__get__  # type: ignore[union-attr]
_TORCHS_OWN = ("torch", "torch.nn.functional", "torch._C._nn", "torch._tensor", None)
_FOLDERS = tuple(str(Path(x).parent) for x in (torch.__file__, Path(__file__).parent))
# It gets the functions, the script's line, and their operands.
RunHead = Callable[[HeadProgram, str, Sequence[Any]], Any]


class _Origin(NamedTuple):
    step: HeadOp
    # An autograd function that returns its input gives it another history, which no step shows.
    node: Any
    requires_grad: bool


def is_a_projection(weight: torch.Tensor) -> bool:
    return weight.ndim == 2 and max(weight.shape) >= WIDENING * min(weight.shape)


class HeadFinder(TorchFunctionMode):
    """`runner_for` gets a projection's weight and the elements of its result, and may decline."""

    def __init__(self, runner_for: Callable[[torch.Tensor, int], RunHead | None]) -> None:
        super().__init__()
        self._runner_for = runner_for
        self._families: list[Family] = []

    def leave_the_model(self) -> list[Family]:
        """Return the lazy tensors from which the model has computed no loss."""
        listeners: list[Any] = [family.listener for family in self._families]
        for listener in listeners:
            listener.is_in_the_model = False
        if self._families and not torch.is_grad_enabled():
            self._families[0].lazy_guard.expect_no_backward()
        return [x for x, y in zip(self._families, listeners, strict=True) if not y.has_run]

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not torch.compiler.is_compiling() and function in _PROJECTIONS and not kwargs:
            rows, weight, *rest = args
            is_plain = all(type(x) in (torch.Tensor, nn.Parameter, type(None)) for x in args)
            source = weight if not is_plain or weight._base is None else weight._base
            if is_plain and isinstance(source, nn.Parameter) and weight.ndim == 2 <= rows.ndim:
                classes = weight.shape[function is not functional.linear]
                is_wide = classes >= WIDENING * rows.shape[-1] and weight.dtype in _FLOATS
                elements = is_wide and not rows.is_nested and rows.shape[:-1].numel() * classes
                if elements and (run := self._runner_for(source, elements)):
                    self._families.append(family := Family(_LogitsListener(run)))
                    with deferring():
                        result = function(rows, lazy_alias(weight, family), *rest)
                        return _noted(result, _step(function, args, {}))
        return function(*args, **kwargs or {})


def _step(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> HeadOp:
    device = next(x.device for x in (*args, *kwargs.values()) if isinstance(x, torch.Tensor))
    steps = tree_map(lambda x: x.origin.step if isinstance(x, LazyOutput) else x, (args, kwargs))
    histories = [(x, x.requires_grad, x.grad_fn) for x in tree_leaves(steps) if torch.is_tensor(x)]
    autocast = (*autocast_now(device.type).items(),)
    return HeadOp(function, steps, autocast, torch.is_grad_enabled(), histories)


def _noted(result: Any, step: HeadOp) -> Any:
    if isinstance(result, LazyOutput) and result._pending:
        step = replace(step, result=HeadResult(result.shape, result.dtype, result.device))
        result.origin = result.origin or _Origin(step, result.grad_fn, result.requires_grad)
    return result


class _LogitsListener:
    def __init__(self, run: RunHead) -> None:
        self._run = run
        self.is_in_the_model, self.has_run = True, False

    def __call__(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        name = getattr(function, "__name__", "")
        family = next(
            x.family
            for x in args
            if isinstance(x, LazyOutput) and x.family and x.family.listener is self
        )
        # A hook waits for a gradient, which a call in tiles would not make.
        if (name in _OBSERVERS or function == _GET_NODE) and not self._is_fsdps(name, args):
            family.is_observed = True
        is_torchs = getattr(function, "__module__", None) in _TORCHS_OWN
        given = tree_leaves((args, kwargs)) if is_torchs and name in _KNOWN else ()
        lazy = [x for x in given if isinstance(x, LazyOutput)]
        if not lazy or family.is_observed or "out" in kwargs or not all(map(self._knows, lazy)):
            return function(*args, **kwargs)
        if name in _WIDE:
            if name == "__getitem__" and not _is_a_slice(args[1]):
                return function(*args, **kwargs)
            with deferring():
                return _noted(function(*args, **kwargs), _step(function, args, kwargs))
        # The call reads the weights as they are now, which after an update are not the forward's.
        is_current = all(
            (self.is_in_the_model and x.is_live) or x.is_intact for x in family.sources
        )
        is_current = (
            is_current and not family.is_spent and all(x.origin.step.is_current for x in lazy)
        )
        if is_in_a_backward() or are_saved_tensors_hooked() or not is_current:
            return function(*args, **kwargs)
        picks = name == "gather" and _is_a_pick(*args, **kwargs)
        program = HeadProgram(last := _step(pick if picks else function, args, kwargs))
        run = functools.partial(self._run, program, _line_of_the_script())
        learns = torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in given)
        if learns and any(x.is_inference() for x in program.operands if torch.is_tensor(x)):
            return function(*args, **kwargs)
        with torch.set_grad_enabled(learns):
            result = family.lazy_guard.call(lambda *operands: run(operands), program.operands)
        if result is None:
            return function(*args, **kwargs)
        self.has_run = True
        return with_a_detour(result, last, lazy)

    def _is_fsdps(self, name: str, args: Sequence[Any]) -> bool:
        """It hooks every output to learn when the backward starts, which the loss shows too."""
        home = getattr(args[-1], "__module__", None) or ""
        return self.has_run and name == "register_hook" and home.startswith("torch.distributed.")

    def _knows(self, tensor: LazyOutput) -> bool:
        if not (tensor.origin and tensor._pending and tensor.family.listener is self):
            return False
        return bool(tensor.origin[1:] == (tensor.grad_fn, tensor.requires_grad))


def _is_a_pick(input: torch.Tensor, dim: int, index: torch.Tensor, **more: Any) -> bool:
    return not more and picks_from_each_row(input, dim, index)


def _is_a_slice(index: Any) -> bool:
    parts = index if isinstance(index, tuple) else (index,)
    bounds = ((x.start, x.stop, x.step) if isinstance(x, slice) else (x,) for x in parts)
    return all(x is None or x is Ellipsis or type(x) is int for each in bounds for x in each)


def _line_of_the_script() -> str:
    stack = traceback.walk_stack(inspect.currentframe())
    frames = (x for x in stack if not x[0].f_code.co_filename.startswith(_FOLDERS))
    return "".join(traceback.StackSummary.extract(frames, limit=1).format())
