"""Take over the calls of the models that a script trains and does not compile itself."""

from __future__ import annotations

import logging
import os
import threading
import types
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DataParallel, DistributedDataParallel
from torch.utils.weak import WeakIdKeyDictionary

from compile_budget.capture.frame import is_compiled, running_calls
from compile_budget.compat.autograd import is_in_a_backward, is_in_a_checkpoint, is_transformed
from compile_budget.compat.dynamo import UNASKED_SETTINGS, is_dynamo_active, left_to_dynamo
from compile_budget.compat.patches import ADD_PARAMETERS, MODULE_CALL, REENTRANT_CHECKPOINT
from compile_budget.compat.private import (
    OptimizedModule,
    dynamo_config,
    inductor_config,
    skip_code,
    tree_leaves,
)
from compile_budget.config.options import Options
from compile_budget.diagnostics import messages
from compile_budget.diagnostics.reporting import is_news
from compile_budget.integrations import bitsandbytes, transformers
from compile_budget.integrations.blocks import blocks_of
from compile_budget.integrations.model import AdoptedModel, ModelCall, is_frozen
from compile_budget.integrations.unplanned import run_unplanned
from compile_budget.state import state
from compile_budget.step.controller import has_a_controller

logger = logging.getLogger(__name__)
_PLAIN = (torch.Tensor, bool, int, float, str, type(None))
_KEY = "adoption"


def adopt_models(options_for: Callable[[nn.Module], Options | None]) -> None:
    """From now on, take each outermost module that trains and for which this gives options."""
    _adoption().options_for = options_for


def cover_evaluations(options: Options) -> None:
    """While a graph compiles. Trainer compiles a wrapper of the model, and evaluates the model."""
    for wrapper in running_calls()[-1:]:
        if isinstance(wrapper, OptimizedModule):
            _adoption().note(wrapper._orig_mod, options, wrapper.dynamo_ctx)


def has_adopted() -> bool:
    """Return whether a model has run block by block."""
    return _KEY in state.running and _adoption().has_run


def is_unasked() -> bool:
    """Return whether a model is being compiled whole for a script that did not ask for that."""
    return _now.is_unasked


def _adoption() -> Adoption:
    if _KEY not in state.running:
        state.running[_KEY] = Adoption()
    return state.running[_KEY]  # type: ignore[return-value]


class _AdoptionState(threading.local):
    is_inside = False  # a module's call
    call: ModelCall | None = None  # and that of a model with blocks
    is_unasked = False


_now = _AdoptionState()


class Adoption:
    def __init__(self) -> None:
        self.options_for: Callable[[nn.Module], Options | None] | None = None
        self.models = WeakIdKeyDictionary()  # by model, its `AdoptedModel` if it has blocks
        self.held: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self.has_run = False
        self._trains = WeakIdKeyDictionary()  # by model, whether its training is ours to run
        self._compilers = WeakIdKeyDictionary()  # by model, what compiles it whole
        self._embeddings = WeakIdKeyDictionary()
        self._frozen = WeakIdKeyDictionary()  # by model, its options if it is under a limit
        self._home = os.getpid(), threading.get_ident()
        self._kinds: set[type] = set()  # of the objects that training has been given
        self._compiled: dict[Any, Callable[..., Any]] = {}
        self._patches = ExitStack()
        self._patches.enter_context(MODULE_CALL.replaced_by(_routed_call))
        apply = REENTRANT_CHECKPOINT.current()
        self._patches.enter_context(REENTRANT_CHECKPOINT.replaced_by(_unless_of_a_block(apply)))
        self._patches.enter_context(ADD_PARAMETERS.replaced_by(_noting(ADD_PARAMETERS.current())))

    def flush(self) -> None:
        pass

    def close(self) -> None:
        self._patches.close()

    def note(self, module: Any, options: Options, compile_: Any) -> None:
        model = module.module if isinstance(module, DistributedDataParallel) else module
        if not (isinstance(model, DataParallel) or model in self._compilers):
            self._compilers[model] = compile_
            if blocks := blocks_of(model):
                self.models[model] = AdoptedModel(model, blocks, options)

    def run(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        """Run an outermost module's call."""
        kinds = {type(x) for x in tree_leaves((args, kwargs)) if not isinstance(x, _PLAIN)}
        asks_for_a_cache = transformers.asks_for_a_cache(args, kwargs)
        if torch.is_grad_enabled():
            is_ours = not _is_taken(module) and self._adopts(module)
            self._kinds |= kinds if is_ours or isinstance(module, OptimizedModule) else set()
        else:  # Generation, with its cache and its steps of one token, is no evaluation.
            is_ours = not asks_for_a_cache and kinds <= self._kinds and not _is_taken(module)
            is_ours = is_ours and (self._adopts(module) or module in self._compilers)
        if is_ours or isinstance(module, OptimizedModule):
            self._tidy(module)
        if not is_ours:
            return self._beside(module, args, kwargs, may_plan=not asks_for_a_cache)
        adopted = self.models.get(module)
        # The random numbers are then eager's, whichever row a call takes.
        with inductor_config.patch(fallback_random=True):
            if adopted and not (
                asks_for_a_cache or (adopted.needs_its_cache and torch.is_grad_enabled())
            ):
                return self._block_by_block(module, adopted, args, kwargs)
            return self._whole(module, args, kwargs)

    def _beside(self, module: nn.Module, args: Any, kwargs: Any, may_plan: bool) -> Any:
        """Run a model that is frozen or that generates. A data loader's are left alone."""
        is_at_home = self._home == (os.getpid(), threading.get_ident())
        options = self._options_beside(module) if is_at_home else None
        if options is None or _is_taken(module):
            return module._call_impl(*args, **kwargs)
        adopted = self.models.get(module)
        if may_plan and adopted and adopted.is_frozen:
            with inductor_config.patch(fallback_random=True):
                return self._block_by_block(module, adopted, args, kwargs)
        return run_unplanned(module, options, args, kwargs)

    def _options_beside(self, module: nn.Module) -> Options | None:
        if module not in self._frozen:
            has_weights = next(module.parameters(), None) is not None
            is_ours = has_weights and self.options_for and not _is_anothers(module)
            options = self._frozen[module] = self.options_for(module) if is_ours else None  # type: ignore[misc]
            is_new = options and is_frozen(module) and module not in self.models
            if is_new and (blocks := blocks_of(module)):
                bitsandbytes.prepare(module)
                self.models[module] = AdoptedModel(module, blocks, options)  # type: ignore[arg-type]
        return self._frozen[module]  # type: ignore[no-any-return]

    def _block_by_block(
        self, module: nn.Module, adopted: AdoptedModel, args: Any, kwargs: Any
    ) -> Any:
        _now.call = call = ModelCall(module, adopted, self.held)
        try:
            result = call.run(args, kwargs)
        except torch.OutOfMemoryError:
            self.has_run = True  # The limit has had its effect.
            raise
        finally:
            _now.call = None
            self.has_run |= call.blocks_called > 0
        if not call.blocks_called:  # Its blocks have been replaced, or it calls their `forward`.
            blocks = blocks_of(module)
            is_changed = blocks and {*map(id, blocks.values())} != adopted.blocks.keys()
            adopted.idle_calls += 1
            if is_changed:
                self.models[module] = AdoptedModel(module, blocks, adopted.options)
            elif adopted.idle_calls == adopted.calls + 1 > 1:
                del self.models[module]
        adopted.calls += 1
        return result

    def _whole(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        """Dynamo keeps its code, and what it knows of sizes, by function. So each class has one."""
        key = type(module), self._compilers[module]
        if key not in self._compiled:
            code = _call.__code__.replace(co_name=f"call_{type(module).__name__}")
            self._compiled[key] = key[1](types.FunctionType(code, globals()))
        _now.is_unasked = key[1] is torch.compile
        settings = UNASKED_SETTINGS if _now.is_unasked else {"skip_nnmodule_hook_guards": False}
        try:
            with dynamo_config.patch(settings):
                result = self._compiled[key](module, *args, **kwargs)
        finally:
            _now.is_unasked = False
        if not has_a_controller() and is_news([module], "ungoverned"):
            logger.warning("%s: %s", type(module).__name__, messages.NOTHING_COMPILED)
        return result

    def _adopts(self, module: nn.Module) -> bool:
        if self.options_for and module not in self._trains:
            if is_frozen(module):
                return False
            options = None if _is_anothers(module) else self.options_for(module)
            self._trains[module] = options is not None
            if options:
                bitsandbytes.prepare(module)
                self.note(module, options, torch.compile)
        return bool(self._trains.get(module))

    def _tidy(self, model: Any) -> None:
        if model not in self._embeddings:
            found = (x for x in model.modules() if isinstance(x, nn.Embedding))
            self._embeddings[model] = [*map(weakref.ref, found)]
        embeddings = (reference() for reference in self._embeddings[model])
        transformers.drop_repeated_hooks([each for each in embeddings if each is not None])


def _call(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return self._call_impl(*args, **kwargs)


def _routed_call(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Dynamo may be at work, and would compile any function of ours that this calls."""
    if torch.compiler.is_dynamo_compiling() or is_dynamo_active():
        return self._call_impl(*args, **kwargs)
    adoption: Any = state.running.get(_KEY)
    if adoption is None or (_now.is_inside and _now.call is None):
        return self._call_impl(*args, **kwargs)
    if is_in_a_backward():
        if not (is_in_a_checkpoint() and self in adoption.held):
            return self._call_impl(*args, **kwargs)
        # The checkpoint did not see what the block saved, and counts what is saved now.
        with torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda _: None):  # type: ignore[arg-type, return-value]
            return self._call_impl(*args, **kwargs)
    if call := _now.call:
        block = call.adopted.blocks.get(id(self))
        if block is None or block.module() is not self or call.is_in_a_block:
            return call.run_part(self, args, kwargs)
        return call.run_block(self, block, args, kwargs)
    if isinstance(self, DistributedDataParallel):  # What it allocates is no part of a micro-batch.
        return self._call_impl(*args, **kwargs)
    _now.is_inside = True
    try:
        return adoption.run(self, args, kwargs)
    finally:
        _now.is_inside = False


skip_code(_routed_call.__code__)


def _noting(add: Callable[..., None]) -> Callable[..., None]:
    """An optimizer's state is foreseen, so it must be known before its first step."""

    def add_param_group(self: torch.optim.Optimizer, param_group: dict[str, Any]) -> None:
        add(self, param_group)
        state.optimizers.add(self)

    return add_param_group


def _unless_of_a_block(apply: Callable[..., Any]) -> Callable[..., Any]:
    """A reentrant checkpoint turns gradients off, so a block cannot be planned inside one."""

    def checkpoint(function: Any, preserves_random_state: bool, *args: Any) -> Any:
        inner = getattr(function, "func", function)
        cells = (cell.cell_contents for cell in getattr(inner, "__closure__", None) or ())
        named = (inner, getattr(inner, "__self__", None), *cells)
        if (
            (call := _now.call)
            and not call.is_in_a_block
            and any(id(x) in call.adopted.blocks for x in named)
        ):
            return torch.utils.checkpoint.checkpoint(function, *args, use_reentrant=False)
        return apply(function, preserves_random_state, *args)

    return checkpoint


def _is_anothers(model: nn.Module) -> bool:
    return isinstance(model, DataParallel) or any(map(is_compiled, model.modules()))


def _is_taken(module: nn.Module) -> bool:
    """By a checkpoint, a transform or a tracer, or by the user's word that it is not to compile."""
    # torch keeps Dynamo out of some optimizers' steps, which says nothing of their closures.
    callers = [name for name in left_to_dynamo() if not name.startswith("torch.optim.")]
    is_trained = torch.is_grad_enabled() and not is_compiled(module)
    if callers == ["torch.utils.checkpoint"] and is_trained and is_news([torch], "checkpoint"):
        logger.warning("%s: %s", type(module).__name__, messages.SAVED_BY_ANOTHER)
    return is_transformed() or torch.compiler.is_compiling() or bool(callers)
