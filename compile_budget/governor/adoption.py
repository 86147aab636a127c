"""Compile the models of a script that does not, and the evaluations of one that forgets them."""

from __future__ import annotations

import threading
import types
from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import nn
from torch._dynamo.eval_frame import OptimizedModule, skip_code
from torch.nn.parallel import DataParallel, DistributedDataParallel
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from compile_budget.capture.frame import is_compiled
from compile_budget.compat.autograd import is_in_a_backward
from compile_budget.compat.dynamo import is_left_to_dynamo
from compile_budget.compat.patches import MODULE_CALL
from compile_budget.state import state

_PLAIN = (torch.Tensor, bool, int, float, str, type(None))


def adopt_models(is_governed: Callable[[nn.Module], bool]) -> None:
    """From now on, each outermost module that trains is compiled with the "inductor" backend."""
    _adoption().is_governed = is_governed


def cover_evaluations(owners: Sequence[object]) -> None:
    """Trainer compiles a wrapper of the model, and evaluates the model itself."""
    for owner in (each for each in owners[:1] if isinstance(each, nn.Module)):
        _adoption().planned[owner] = True


def _adoption() -> Adoption:
    state.adoption = state.adoption or Adoption()
    return state.adoption


class _Trained(NamedTuple):
    compiled: Callable[..., Any]  # It takes the model first, and does not hold it.
    arguments: Hashable


class _Depth(threading.local):
    is_inside = False  # a module's call


_depth = _Depth()


class Adoption:
    def __init__(self) -> None:
        self.is_governed: Callable[[nn.Module], bool] | None = None
        self.planned = WeakIdKeyDictionary()  # the models with a graph under `device_memory`
        self._trained = WeakIdKeyDictionary()
        self._adopted = WeakIdKeyDictionary()  # by model, whether it is
        self._compiled: dict[Any, Callable[..., Any]] = {}
        self._patch = ExitStack()
        self._patch.enter_context(MODULE_CALL.replaced_by(_routed_call))

    def close(self) -> None:
        self._patch.close()

    def route(self, module: nn.Module, args: Any, kwargs: Any) -> Callable[..., Any] | None:
        """What is to run in the place of an outermost module's call."""
        if not torch.is_grad_enabled():
            trained = self._trained.get(module)
            # Generation, with its cache and its steps of one token, is no evaluation.
            is_alike = trained and trained.arguments == _arguments(args, kwargs)
            return trained.compiled if is_alike and not _is_taken() else None
        if isinstance(module, OptimizedModule):
            return None
        if self.is_governed is None or self._adopted.get(module) is False or _is_taken():
            return None
        if module not in self._adopted:
            if not any(parameter.requires_grad for parameter in module.parameters()):
                return None
            is_free = not (
                isinstance(module, DataParallel) or any(map(is_compiled, module.modules()))
            )
            self._adopted[module] = is_free and self.is_governed(module)
        if not self._adopted[module]:
            return None
        self.note(module, torch.compile, args, kwargs)
        return self._compiled_for(module, torch.compile)

    def note(self, module: Any, compile_: Any, args: Any, kwargs: Any) -> None:
        model = module.module if isinstance(module, DistributedDataParallel) else module
        if not isinstance(model, DataParallel):
            compiled = self._compiled_for(model, compile_)
            self._trained[model] = _Trained(compiled, _arguments(args, kwargs))

    def _compiled_for(self, module: nn.Module, compile_: Any) -> Callable[..., Any]:
        """Dynamo keeps its code, and what it knows of sizes, by function. So each class has one."""
        key = type(module), compile_
        if key not in self._compiled:
            code = _call.__code__.replace(co_name=f"call_{type(module).__name__}")
            self._compiled[key] = compile_(types.FunctionType(code, globals()))
        return self._compiled[key]


def _call(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return self._call_impl(*args, **kwargs)


def _routed_call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling() or _depth.is_inside or not (adoption := state.adoption):
        return self._call_impl(*args, **kwargs)
    if torch._C._dynamo.eval_frame.get_eval_frame_callback() is not None:
        return self._call_impl(*args, **kwargs)
    _depth.is_inside = True
    try:
        if compiled := adoption.route(self, args, kwargs):
            return compiled(self, *args, **kwargs)
        return self._call_impl(*args, **kwargs)
    finally:
        _depth.is_inside = False
        is_wrapper = isinstance(self, OptimizedModule) and torch.is_grad_enabled()
        if is_wrapper and self._orig_mod in adoption.planned:
            adoption.note(self._orig_mod, self.dynamo_ctx, args, kwargs)


skip_code(_routed_call.__code__)


def _is_taken() -> bool:
    """By a checkpoint, a transform or a tracer, or by the user's word that it is not to compile."""
    is_transformed = torch._C._are_functorch_transforms_active() or torch.jit.is_tracing()
    return is_transformed or is_in_a_backward() or is_left_to_dynamo()


def _arguments(args: Any, kwargs: Any) -> Hashable:
    names = (name for name, x in kwargs.items() if isinstance(x, torch.Tensor) and x.ndim)
    others = (type(x) for x in tree_leaves((args, kwargs)) if not isinstance(x, _PLAIN))
    return len(args), frozenset(names), frozenset(others)
