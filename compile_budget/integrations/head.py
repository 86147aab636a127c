"""Make a model's head and its loss one more kind of block, wherever the script computes them.

The projection returns a lazy tensor, which notes the functions that are applied to it. When one
of them makes its rows narrow again, all of them run as one call, which can work in tiles.
"""

from __future__ import annotations

import inspect
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import fx, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

from compile_budget.compat.autograd import are_saved_tensors_hooked, autocast_now, is_in_a_backward
from compile_budget.errors import UsageError
from compile_budget.runtime.lazy import Family, LazyOutput, deferring, lazy_alias

# An MLP is up to about this much wider than its input, and a vocabulary more.
WIDENING = 4
_PROJECTIONS = (functional.linear, torch.matmul, torch.Tensor.matmul, torch.Tensor.__matmul__)
_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_RESHAPES = ("view", "reshape")
# These keep each row as wide as it is.
_WIDE = frozenset(
    (
        *("float", "double", "half", "bfloat16", "to", "type_as", "contiguous", "detach"),
        *(*_RESHAPES, "flatten", "squeeze", "unsqueeze", "transpose", "permute", "__getitem__"),
        *("add", "sub", "mul", "div", "true_divide", "neg", "tanh", "log_softmax", "softmax"),
        *("__add__", "__radd__", "__sub__", "__mul__", "__rmul__", "__truediv__", "__neg__"),
    )
)
_NARROW = frozenset(("cross_entropy", "nll_loss", "gather", "logsumexp", "argmax", "sum", "mean"))
_KNOWN = _WIDE | _NARROW
_HOOKS = frozenset(("register_hook", "retain_grad"))
_OBSERVERS = _HOOKS | {"__set__"}
_TORCHS_OWN = ("torch", "torch.nn.functional", "torch._C._nn", "torch._tensor", None)
_FOLDERS = tuple(str(Path(x).parent) for x in (torch.__file__, Path(__file__).parent))
# It gets the functions as a module, what stands for them, the script's line, and their operands.
RunHead = Callable[[Callable[[], fx.GraphModule], str, str, Sequence[Any]], Any]


@dataclass(frozen=True, eq=False)
class _Step:
    """A function's call, with the steps that made them in the place of lazy tensors."""

    function: Any
    arguments: Any
    autocast: tuple[tuple[str, Any], ...]
    has_gradients: bool


class _Origin(NamedTuple):
    step: _Step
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
                    self._families.append(family := Family(_Listener(run)))
                    with deferring():
                        result = function(rows, lazy_alias(weight, family), *rest)
                        return _noted(result, _step(function, args, {}))
        return function(*args, **kwargs or {})


def _step(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> _Step:
    device = next(x.device for x in (*args, *kwargs.values()) if isinstance(x, torch.Tensor))
    steps = tree_map(lambda x: x.origin.step if isinstance(x, LazyOutput) else x, (args, kwargs))
    return _Step(function, steps, (*autocast_now(device.type).items(),), torch.is_grad_enabled())


def _noted(result: Any, step: _Step) -> Any:
    if isinstance(result, LazyOutput) and result._pending:
        result.origin = result.origin or _Origin(step, result.grad_fn, result.requires_grad)
    return result


class _Listener:
    def __init__(self, run: RunHead) -> None:
        self._run, self._is_observed, self._has_gradients = run, False, False
        self.is_in_the_model, self.has_run = True, False

    def __call__(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        name = getattr(function, "__name__", "")
        # A hook waits for a gradient, which a call in tiles would not make.
        self._is_observed |= name in _OBSERVERS
        if self._has_gradients and name in _HOOKS:
            raise UsageError(
                f"{name} comes too late: the loss has been computed without these logits. Call "
                "it before the loss, as in a forward hook of the head, or set lazy_outputs=False."
            )
        is_torchs = getattr(function, "__module__", None) in _TORCHS_OWN
        given = tree_leaves((args, kwargs)) if is_torchs and name in _KNOWN else ()
        lazy = [x for x in given if isinstance(x, LazyOutput)]
        if not lazy or self._is_observed or "out" in kwargs or not all(map(self._knows, lazy)):
            return function(*args, **kwargs)
        if name in _WIDE:
            if name == "__getitem__" and not _is_a_slice(args[1]):
                return function(*args, **kwargs)
            with deferring():
                return _noted(function(*args, **kwargs), _step(function, args, kwargs))
        # The call reads the weights as they are now, which after an update are not the forward's.
        is_current = self.is_in_the_model or all(x.is_intact for x in lazy[0].family.sources)
        if is_in_a_backward() or are_saved_tensors_hooked() or not is_current:
            return function(*args, **kwargs)
        picks = name == "gather" and _picks_from_each_row(*args, **kwargs)
        program = _Program(_step(_pick if picks else function, args, kwargs))
        result = self._run(program.module, program.key, _line_of_the_script(), program.operands)
        if result is None:
            return function(*args, **kwargs)
        self.has_run, self._has_gradients = True, self._has_gradients or result.requires_grad
        return result

    def _knows(self, tensor: LazyOutput) -> bool:
        if not (tensor.origin and tensor._pending and tensor.family.listener is self):
            return False
        return bool(tensor.origin[1:] == (tensor.grad_fn, tensor.requires_grad))


def _picks_from_each_row(input: torch.Tensor, dim: int, index: torch.Tensor, **more: Any) -> bool:
    return not more and dim in (-1, input.ndim - 1) and index.shape[:-1] == input.shape[:-1]


def _pick(input: torch.Tensor, dim: int, index: torch.Tensor) -> torch.Tensor:
    """An index may have fewer rows. Tiles need a trace that knows it to have as many."""
    return input.gather(dim, index.expand(*input.shape[:-1], -1))


def _is_a_slice(index: Any) -> bool:
    parts = index if isinstance(index, tuple) else (index,)
    bounds = ((x.start, x.stop, x.step) if isinstance(x, slice) else (x,) for x in parts)
    return all(x is None or x is Ellipsis or type(x) is int for each in bounds for x in each)


class _Program:
    """The steps that lead to a result, as a graph whose text is the same for any batch."""

    def __init__(self, last: _Step) -> None:
        self._graph, self._last = fx.Graph(), last
        self._nodes: dict[int, fx.Node] = {}
        self.operands: list[Any] = []
        self._graph.output(self._node_of(last))
        self.key = self._graph.python_code("self").src

    def module(self) -> fx.GraphModule:
        return fx.GraphModule({}, self._graph)

    def _operand(self, value: Any) -> fx.Node:
        first = next((x for x in self._graph.nodes if x.op != "placeholder"), self._graph._root)
        with self._graph.inserting_before(first):
            self.operands.append(value)
            return self._graph.placeholder(f"operand_{len(self.operands)}")

    def _value(self, value: Any) -> Any:
        if isinstance(value, slice):  # A bound that is not next to an end follows the batch.
            start, stop = (
                self._operand(x) if abs(x or 0) > 1 else x for x in (value.start, value.stop)
            )
            return slice(start, stop, value.step)
        if not isinstance(value, (_Step, torch.Tensor)):
            return value
        if id(value) not in self._nodes:
            node = self._node_of(value) if isinstance(value, _Step) else self._operand(value)
            self._nodes[id(value)] = node
        return self._nodes[id(value)]

    def _node_of(self, step: _Step) -> fx.Node:
        args, kwargs = tree_map(self._value, step.arguments)
        name, graph = step.function.__name__, self._graph
        if name in _RESHAPES:
            args = args[0], *_with_free_rows(args[1:])
        is_method = getattr(torch.Tensor, name, None) is step.function
        if is_other := step.autocast != self._last.autocast:
            settings = dict(step.autocast)
            order = ("device_type", "dtype", "enabled")
            entered = graph.call_function(
                torch.amp._enter_autocast, (*map(settings.get, order), False)
            )
        node = (
            graph.call_method(name, args, kwargs)
            if is_method
            else graph.call_function(step.function, args, kwargs)
        )
        if is_other:
            graph.call_function(torch.amp._exit_autocast, (entered,))
        return node if step.has_gradients else graph.call_method("detach", (node,))


def _with_free_rows(given: Sequence[Any]) -> Sequence[Any]:
    """Return the arguments of a view, with -1 for the size that changes from batch to batch."""
    shape = [*(given[0] if len(given) == 1 and isinstance(given[0], Sequence) else given)]
    if len(shape) < 2 or -1 in shape or not all(type(size) is int and size for size in shape):
        return given
    shape[shape.index(max(shape[:-1]))] = -1
    return (tuple(shape),)


def _line_of_the_script() -> str:
    stack = traceback.walk_stack(inspect.currentframe())
    frames = (x for x in stack if not x[0].f_code.co_filename.startswith(_FOLDERS))
    return "".join(traceback.StackSummary.extract(frames, limit=1).format())
