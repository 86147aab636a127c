"""Compile the models of a script that does not, and the evaluations of one that forgets them."""

from __future__ import annotations

import logging
import threading
import types
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn
from torch._dynamo.eval_frame import OptimizedModule, skip_code
from torch.nn.parallel import DataParallel, DistributedDataParallel
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from compile_budget.capture.frame import is_compiled, running_calls
from compile_budget.compat.autograd import is_in_a_backward
from compile_budget.compat.dynamo import left_to_dynamo
from compile_budget.compat.patches import MODULE_CALL
from compile_budget.diagnostics import messages
from compile_budget.diagnostics.reporting import is_news
from compile_budget.runtime.profile import current_profile
from compile_budget.state import state

logger = logging.getLogger(__name__)
_REPEATED_HOOK = "PreTrainedModel.enable_input_require_grads.<locals>.make_inputs_require_grads"
_PLAIN = (torch.Tensor, bool, int, float, str, type(None))


def adopt_models(is_governed: Callable[[nn.Module], bool]) -> None:
    """From now on, each outermost module that trains is compiled with the "inductor" backend."""
    _adoption().is_governed = is_governed


def cover_evaluations() -> None:
    """While a graph compiles. Trainer compiles a wrapper of the model, and evaluates the model."""
    for wrapper in running_calls()[-1:]:
        if isinstance(wrapper, OptimizedModule):
            _adoption().note(wrapper._orig_mod, wrapper.dynamo_ctx)


def _adoption() -> Adoption:
    state.adoption = state.adoption or Adoption()
    return state.adoption


class _Depth(threading.local):
    is_inside = False  # a module's call
    is_routed = False  # and one that we compile


_depth = _Depth()


class Adoption:
    def __init__(self) -> None:
        self.is_governed: Callable[[nn.Module], bool] | None = None
        self._adopted = WeakIdKeyDictionary()  # by model, whether it is
        self._evaluators = WeakIdKeyDictionary()  # by model, what compiles its evaluations
        self._hooks = WeakIdKeyDictionary()  # by model, those of its embeddings
        self._kinds: set[type] = set()  # of the objects that training has been given
        self._compiled: dict[Any, Callable[..., Any]] = {}
        self._patch = ExitStack()
        self._patch.enter_context(MODULE_CALL.replaced_by(_routed_call))

    def close(self) -> None:
        self._patch.close()

    def route(self, module: nn.Module, args: Any, kwargs: Any) -> Callable[..., Any] | None:
        """What is to run in the place of an outermost module's call. It takes the module first."""
        kinds = {type(x) for x in tree_leaves((args, kwargs)) if not isinstance(x, _PLAIN)}
        if not torch.is_grad_enabled():
            # Generation, with its cache and its steps of one token, is no evaluation.
            if kwargs.get("use_cache") or not kinds <= self._kinds or _is_taken(module):
                return None
            self._adopts(module)
            compile_ = self._evaluators.get(module)
            return compile_ and self._compiled_for(module, compile_)
        if isinstance(module, OptimizedModule) or (not _is_taken(module) and self._adopts(module)):
            self._kinds |= kinds
            self._tidy(module)
            return self._compiled_for(module, torch.compile) if self._adopted.get(module) else None
        return None

    def note(self, module: Any, compile_: Any) -> None:
        model = module.module if isinstance(module, DistributedDataParallel) else module
        if not isinstance(model, DataParallel):
            self._evaluators[model] = compile_

    def _adopts(self, module: nn.Module) -> bool:
        if self.is_governed and module not in self._adopted:
            if not any(parameter.requires_grad for parameter in module.parameters()):
                return False
            is_taken = isinstance(module, DataParallel) or any(map(is_compiled, module.modules()))
            self._adopted[module] = not is_taken and self.is_governed(module)
            if self._adopted[module]:
                self.note(module, torch.compile)
        return bool(self._adopted.get(module))

    def _tidy(self, model: Any) -> None:
        """TRL adds the same hook again at each step, and Dynamo would compile again for each."""
        if model not in self._hooks:
            embeddings = (x for x in model.modules() if isinstance(x, nn.Embedding))
            self._hooks[model] = [weakref.ref(x._forward_hooks) for x in embeddings]
        for hooks in filter(None, (reference() for reference in self._hooks[model])):
            names = {key: getattr(hook, "__qualname__", "") for key, hook in hooks.items()}
            for key in [key for key, name in names.items() if name == _REPEATED_HOOK][1:]:
                del hooks[key]

    def _compiled_for(self, module: nn.Module, compile_: Any) -> Callable[..., Any]:
        """Dynamo keeps its code, and what it knows of sizes, by function. So each class has one."""
        key = type(module), compile_
        if key not in self._compiled:
            code = _call.__code__.replace(co_name=f"call_{type(module).__name__}")
            self._compiled[key] = compile_(types.FunctionType(code, globals()))
        return self._compiled[key]


def _call(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return self._call_impl(*args, **kwargs)


def _forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return type(self).forward(self, *args, **kwargs)


def _routed_call(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Dynamo may be at work, and would compile any function of ours that this calls."""
    if torch.compiler.is_compiling() or not (adoption := state.adoption):
        return self._call_impl(*args, **kwargs)
    if torch._C._dynamo.eval_frame.get_eval_frame_callback() is not None:
        home = getattr(getattr(type(self), "forward", None), "__module__", None)  # None if scripted
        is_torchs_own = str(home).startswith("torch.nn.modules.")
        if not (_depth.is_routed and is_torchs_own and self._modules) or "forward" in vars(self):
            return self._call_impl(*args, **kwargs)
        # After a graph break, as at FSDP's hooks, it would not start in such a block.
        vars(self)["forward"] = types.MethodType(_forward, self)
        try:
            return self._call_impl(*args, **kwargs)
        finally:
            del vars(self)["forward"]
    if _depth.is_inside:
        return self._call_impl(*args, **kwargs)
    _depth.is_inside = True
    try:
        if (compiled := adoption.route(self, args, kwargs)) is None:
            return self._call_impl(*args, **kwargs)
        _depth.is_routed = True
        # A script that did not ask to be compiled may add hooks at any time.
        with torch._dynamo.config.patch(skip_nnmodule_hook_guards=False):
            result = compiled(self, *args, **kwargs)
        is_planned = state.governors or state.planned_steps or current_profile()
        if not is_planned and is_news([self], "ungoverned"):
            logger.warning("%s: %s", type(self).__name__, messages.NOTHING_COMPILED)
        return result
    finally:
        _depth.is_inside = _depth.is_routed = False


skip_code(_routed_call.__code__)


def _is_taken(module: nn.Module) -> bool:
    """By a checkpoint, a transform or a tracer, or by the user's word that it is not to compile."""
    # torch keeps Dynamo out of some optimizers' steps, which says nothing of their closures.
    callers = [name for name in left_to_dynamo() if not name.startswith("torch.optim.")]
    is_trained = torch.is_grad_enabled() and not is_in_a_backward() and not is_compiled(module)
    if callers == ["torch.utils.checkpoint"] and is_trained and is_news([torch], "checkpoint"):
        logger.warning("%s: %s", type(module).__name__, messages.SAVED_BY_ANOTHER)
    is_transformed = torch._C._are_functorch_transforms_active() or torch.jit.is_tracing()
    return is_transformed or is_in_a_backward() or bool(callers)
