"""Find a model's head and its loss, wherever the script computes them, and run them as a block.

The output projection returns a lazy tensor, which records the functions that are applied to it.
When one of them reduces the rows, as a loss does, all of them run as one call, which can be tiled.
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
from compile_budget.integrations.detour import with_backward_through_logits
from compile_budget.integrations.head_program import RESHAPES, HeadOp, HeadProgram, HeadResult, pick
from compile_budget.runtime.lazy import HOOKS, Family, LazyOutput, deferring, lazy_alias
from compile_budget.runtime.row_reads import picks_from_each_row

# A projection may be a head if its output is at least this many times as wide as its input. An MLP
# widens by up to about this much and a vocabulary by more, so a lower ratio would take in MLPs.
MIN_HEAD_WIDTH_RATIO = 4
_PROJECTIONS = (functional.linear, torch.matmul, torch.Tensor.matmul, torch.Tensor.__matmul__)
_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
# These functions keep each row's width, so they are recorded and deferred.
_KEEP_WIDTH = frozenset(
    (
        *("float", "double", "half", "bfloat16", "to", "type_as", "contiguous", "detach"),
        *(*RESHAPES, "flatten", "squeeze", "unsqueeze", "transpose", "permute", "__getitem__"),
        *("add", "sub", "mul", "div", "true_divide", "neg", "tanh", "log_softmax", "softmax"),
        *("__add__", "__radd__", "__sub__", "__mul__", "__rmul__", "__truediv__", "__neg__"),
    )
)
# These functions reduce each row, so they run the recorded ops.
_REDUCE_ROWS = frozenset(("cross_entropy", "nll_loss", "gather", "logsumexp", "sum", "mean"))
_RECORDABLE = _KEEP_WIDTH | _REDUCE_ROWS
# After one of these, or a read of `grad_fn`, the script may wait for the logits' gradient.
_OBSERVERS = HOOKS | {"__set__"}
_GET_GRAD_FN = torch.Tensor.grad_fn.__get__  # type: ignore[union-attr]
_TORCH_MODULES = ("torch", "torch.nn.functional", "torch._C._nn", "torch._tensor", None)
_LIBRARY_FOLDERS = tuple(str(Path(x).parent) for x in (torch.__file__, Path(__file__).parent))
# It takes the recorded ops, the script's line and the ops' operands, and returns their result, or
# None if the logits must be computed whole.
RunHead = Callable[[HeadProgram, str, Sequence[Any]], Any]


class _Origin(NamedTuple):
    """The op that produced a lazy tensor, and the tensor's autograd state at that time."""

    step: HeadOp
    # A custom autograd function that returns its input changes `grad_fn`, which no op records.
    node: Any
    requires_grad: bool


def is_a_projection(weight: torch.Tensor) -> bool:
    """Return whether this weight has the shape of an output projection, either way round."""
    return weight.ndim == 2 and max(weight.shape) >= MIN_HEAD_WIDTH_RATIO * min(weight.shape)


class HeadFinder(TorchFunctionMode):
    """A function mode that makes a wide projection return lazy logits.

    `runner_for` gets the projection's weight and the number of logits. It returns the function that
    runs the head, or None to have the logits computed as usual.
    """

    def __init__(self, runner_for: Callable[[torch.Tensor, int], RunHead | None]) -> None:
        super().__init__()
        self._runner_for = runner_for
        self._families: list[Family] = []

    def leave_the_model(self) -> list[Family]:
        """Mark the model's call as over, and return the families that it took no loss from."""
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
                is_wide = (
                    classes >= MIN_HEAD_WIDTH_RATIO * rows.shape[-1] and weight.dtype in _FLOATS
                )
                elements = is_wide and not rows.is_nested and rows.shape[:-1].numel() * classes
                if elements and (run := self._runner_for(source, elements)):
                    self._families.append(family := Family(_LogitsListener(run)))
                    with deferring():
                        result = function(rows, lazy_alias(weight, family), *rest)
                        return _with_origin(result, _record_op(function, args, {}))
        return function(*args, **kwargs or {})


def _record_op(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> HeadOp:
    """Record a call, with the op that produced each lazy argument in that argument's place."""
    device = next(x.device for x in (*args, *kwargs.values()) if isinstance(x, torch.Tensor))
    arguments = tree_map(
        lambda x: x.origin.step if isinstance(x, LazyOutput) else x, (args, kwargs)
    )
    histories = [
        (x, x.requires_grad, x.grad_fn) for x in tree_leaves(arguments) if torch.is_tensor(x)
    ]
    autocast = (*autocast_now(device.type).items(),)
    return HeadOp(function, arguments, autocast, torch.is_grad_enabled(), histories)


def _with_origin(result: Any, op: HeadOp) -> Any:
    """Return `result`, with `op` as its origin if it is lazy and has none yet."""
    if isinstance(result, LazyOutput) and result._pending:
        op = replace(op, result=HeadResult(result.shape, result.dtype, result.device))
        result.origin = result.origin or _Origin(op, result.grad_fn, result.requires_grad)
    return result


class _LogitsListener:
    """The listener for one head's lazy logits, which defers calls until one reduces the rows.

    A function that it does not know, or cannot safely defer, is called as usual.
    """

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
        # A hook waits for the logits' gradient, which a tiled call would not compute.
        if (name in _OBSERVERS or function == _GET_GRAD_FN) and not self._is_fsdp_hook(name, args):
            family.is_observed = True
        is_from_torch = getattr(function, "__module__", None) in _TORCH_MODULES
        given = tree_leaves((args, kwargs)) if is_from_torch and name in _RECORDABLE else ()
        lazy = [x for x in given if isinstance(x, LazyOutput)]
        if (
            not lazy
            or family.is_observed
            or "out" in kwargs
            or not all(map(self._is_recorded, lazy))
        ):
            return function(*args, **kwargs)
        if name in _KEEP_WIDTH:
            if name == "__getitem__" and not _is_a_slice(args[1]):
                return function(*args, **kwargs)
            with deferring():
                return _with_origin(function(*args, **kwargs), _record_op(function, args, kwargs))
        # The call reads the weights as they are now, which after an update are not the forward's.
        is_current = all(
            (self.is_in_the_model and x.is_live) or x.is_intact for x in family.sources
        )
        is_current = (
            is_current and not family.is_spent and all(x.origin.step.is_current for x in lazy)
        )
        if is_in_a_backward() or are_saved_tensors_hooked() or not is_current:
            return function(*args, **kwargs)
        picks = name == "gather" and _is_a_row_gather(*args, **kwargs)
        program = HeadProgram(last := _record_op(pick if picks else function, args, kwargs))
        run = functools.partial(self._run, program, _user_source_line())
        needs_grad = torch.is_grad_enabled() and any(
            getattr(x, "requires_grad", False) for x in given
        )
        if needs_grad and any(x.is_inference() for x in program.operands if torch.is_tensor(x)):
            return function(*args, **kwargs)
        with torch.set_grad_enabled(needs_grad):
            result = family.lazy_guard.call(lambda *operands: run(operands), program.operands)
        if result is None:
            return function(*args, **kwargs)
        self.has_run = True
        return with_backward_through_logits(result, last, lazy)

    def _is_fsdp_hook(self, name: str, args: Sequence[Any]) -> bool:
        """Return whether this call is FSDP's hook, which need not see the logits' gradient.

        FSDP hooks every output to learn when the backward starts, which the loss shows too.
        """
        hook_module = getattr(args[-1], "__module__", None) or ""
        return (
            self.has_run
            and name == "register_hook"
            and hook_module.startswith("torch.distributed.")
        )

    def _is_recorded(self, tensor: LazyOutput) -> bool:
        """Return whether this head's recorded ops still describe the tensor and its history."""
        if not (tensor.origin and tensor._pending and tensor.family.listener is self):
            return False
        return bool(tensor.origin[1:] == (tensor.grad_fn, tensor.requires_grad))


def _is_a_row_gather(input: torch.Tensor, dim: int, index: torch.Tensor, **more: Any) -> bool:
    return not more and picks_from_each_row(input, dim, index)


def _is_a_slice(index: Any) -> bool:
    parts = index if isinstance(index, tuple) else (index,)
    bounds = ((x.start, x.stop, x.step) if isinstance(x, slice) else (x,) for x in parts)
    return all(x is None or x is Ellipsis or type(x) is int for each in bounds for x in each)


def _user_source_line() -> str:
    """Return the innermost stack frame outside torch and this package, as traceback text."""
    stack = traceback.walk_stack(inspect.currentframe())
    frames = (x for x in stack if not x[0].f_code.co_filename.startswith(_LIBRARY_FOLDERS))
    return "".join(traceback.StackSummary.extract(frames, limit=1).format())
