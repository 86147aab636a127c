"""Intercept the calls of models that a script trains and does not compile itself.

`nn.Module`'s call is patched on the class. A model that is taken over in this way is "adopted": it
runs block by block if it has blocks, and is otherwise compiled whole.
"""

from __future__ import annotations

import logging
import os
import threading
import types
import weakref
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DataParallel, DistributedDataParallel
from torch.utils.weak import WeakIdKeyDictionary

from compile_budget.capture.frame import is_compiled, running_calls
from compile_budget.compat.autograd import is_in_a_backward, is_in_a_checkpoint, is_transformed
from compile_budget.compat.dynamo import (
    IMPLICIT_COMPILE_SETTINGS,
    is_dynamo_active,
    modules_of_dynamo_callers,
)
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
from compile_budget.diagnostics.reporting import is_first_report
from compile_budget.integrations import bitsandbytes, transformers
from compile_budget.integrations.blocks import blocks_of
from compile_budget.integrations.model import AdoptedModel, ModelCall, is_frozen
from compile_budget.integrations.unplanned import run_unplanned
from compile_budget.state import ADOPTION, state
from compile_budget.step.controller import has_a_controller

logger = logging.getLogger(__name__)
# An argument of any other type, which training has not passed, marks a call as generation.
_PLAIN_ARGUMENT_TYPES = (torch.Tensor, bool, int, float, str, type(None))


def adopt_models(options_for: Callable[[nn.Module], Options | None]) -> None:
    """From now on, adopt each outermost module that trains and for which `options_for` has any."""
    _adoption().options_for = options_for


def cover_evaluations(options: Options) -> None:
    """Bring evaluations of the model that is now being compiled under these options too.

    Call it while a graph compiles. Trainer compiles a wrapper of the model, but evaluates the model
    itself.
    """
    for wrapper in running_calls()[-1:]:
        if isinstance(wrapper, OptimizedModule):
            _adoption().note(wrapper._orig_mod, options, wrapper.dynamo_ctx)


def has_adopted() -> bool:
    """Return whether a model has run block by block."""
    return ADOPTION in state.running and _adoption().has_run


def is_implicit_compile() -> bool:
    """Return whether a model is being compiled whole for a script that did not ask for that."""
    return _current.is_implicit_compile


def _adoption() -> Adoption:
    if ADOPTION not in state.running:
        state.running[ADOPTION] = Adoption()
    return state.running[ADOPTION]  # type: ignore[return-value]


class _AdoptionState(threading.local):
    """What this thread is running at the moment."""

    is_inside = False  # whether an outermost module's call is running
    call: ModelCall | None = None  # that call, if the model runs block by block
    is_implicit_compile = False


_current = _AdoptionState()


class Adoption:
    """The patches that intercept module calls, and what is known about each model seen so far."""

    def __init__(self) -> None:
        self.options_for: Callable[[nn.Module], Options | None] | None = None
        self.models = WeakIdKeyDictionary()  # by model, its `AdoptedModel` if it has blocks
        # The blocks whose saved tensors were hidden from a checkpoint in their last forward.
        self.held: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self.has_run = False
        self._trains = WeakIdKeyDictionary()  # by model, whether its training is ours to run
        self._compilers = WeakIdKeyDictionary()  # by model, what compiles it whole
        self._embeddings = WeakIdKeyDictionary()  # by model, weak references to them
        self._unadopted = WeakIdKeyDictionary()  # by model, its options or None
        self._owner_thread = os.getpid(), threading.get_ident()
        self._argument_types: set[type] = set()  # of the objects that training has passed
        self._compiled: dict[Any, Callable[..., Any]] = {}
        self._patches = ExitStack()
        self._patches.enter_context(MODULE_CALL.replaced_by(_routed_call))
        apply = REENTRANT_CHECKPOINT.current()
        self._patches.enter_context(
            REENTRANT_CHECKPOINT.replaced_by(_non_reentrant_for_blocks(apply))
        )
        self._patches.enter_context(
            ADD_PARAMETERS.replaced_by(_registering_optimizers(ADD_PARAMETERS.current()))
        )

    def flush(self) -> None:
        pass

    def close(self) -> None:
        self._patches.close()

    def note(self, module: Any, options: Options, compile_: Any) -> None:
        """Register a model and its blocks. `compile_` is the function that compiles it whole."""
        model = module.module if isinstance(module, DistributedDataParallel) else module
        if not (isinstance(model, DataParallel) or model in self._compilers):
            self._compilers[model] = compile_
            if blocks := blocks_of(model):
                self.models[model] = AdoptedModel(model, blocks, options)

    def run(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        """Run an outermost module's call: block by block, compiled whole, or unplanned."""
        argument_types = {
            type(x) for x in tree_leaves((args, kwargs)) if not isinstance(x, _PLAIN_ARGUMENT_TYPES)
        }
        asks_for_a_cache = transformers.asks_for_a_cache(args, kwargs)
        if torch.is_grad_enabled():
            is_ours = not _is_in_another_transform(module) and self._adopts(module)
            self._argument_types |= (
                argument_types if is_ours or isinstance(module, OptimizedModule) else set()
            )
        else:  # Adopt evaluation, but not generation with its cache and its steps of one token.
            is_ours = (
                not asks_for_a_cache
                and argument_types <= self._argument_types
                and not _is_in_another_transform(module)
            )
            is_ours = is_ours and (self._adopts(module) or module in self._compilers)
        if is_ours or isinstance(module, OptimizedModule):
            self._drop_repeated_hooks(module)
        if not is_ours:
            return self._run_unadopted(module, args, kwargs, may_plan=not asks_for_a_cache)
        adopted = self.models.get(module)
        # Compiled code then draws eager's random numbers, so results do not depend on the plan.
        with inductor_config.patch(fallback_random=True):
            if adopted and not (
                asks_for_a_cache or (adopted.needs_its_cache and torch.is_grad_enabled())
            ):
                return self._run_by_blocks(module, adopted, args, kwargs)
            return self._run_whole(module, args, kwargs)

    def _run_unadopted(self, module: nn.Module, args: Any, kwargs: Any, may_plan: bool) -> Any:
        """Run a model that is not adopted, such as a frozen one or one that generates.

        Calls from another thread or process, such as a data loader's, are left alone.
        """
        is_owner_thread = self._owner_thread == (os.getpid(), threading.get_ident())
        options = self._options_if_unadopted(module) if is_owner_thread else None
        if options is None or _is_in_another_transform(module):
            return module._call_impl(*args, **kwargs)
        adopted = self.models.get(module)
        if may_plan and adopted and adopted.is_frozen:
            with inductor_config.patch(fallback_random=True):
                return self._run_by_blocks(module, adopted, args, kwargs)
        return run_unplanned(module, options, args, kwargs)

    def _options_if_unadopted(self, module: nn.Module) -> Options | None:
        """Return the options that limit a model that is not adopted, or None to leave it alone."""
        if module not in self._unadopted:
            has_weights = next(module.parameters(), None) is not None
            is_ours = has_weights and self.options_for and not _is_managed_elsewhere(module)
            options = self._unadopted[module] = self.options_for(module) if is_ours else None  # type: ignore[misc]
            is_new = options and is_frozen(module) and module not in self.models
            if is_new and (blocks := blocks_of(module)):
                bitsandbytes.prepare(module)
                self.models[module] = AdoptedModel(module, blocks, options)  # type: ignore[arg-type]
        return self._unadopted[module]  # type: ignore[no-any-return]

    def _run_by_blocks(
        self, module: nn.Module, adopted: AdoptedModel, args: Any, kwargs: Any
    ) -> Any:
        _current.call = call = ModelCall(module, adopted, self.held)
        try:
            result = call.run(args, kwargs)
        except torch.OutOfMemoryError:
            self.has_run = True  # The limit has had its effect.
            raise
        finally:
            _current.call = None
            self.has_run |= call.blocks_called > 0
        if not call.blocks_called:  # Its blocks were replaced, or it calls `forward` directly.
            blocks = blocks_of(module)
            is_changed = blocks and {*map(id, blocks.values())} != adopted.blocks.keys()
            adopted.idle_calls += 1
            if is_changed:
                self.models[module] = AdoptedModel(module, blocks, adopted.options)
            elif adopted.idle_calls == adopted.calls + 1 > 1:  # Two calls, and neither ran a block.
                del self.models[module]
        adopted.calls += 1
        return result

    def _run_whole(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        """Compile the whole model and run it.

        Dynamo caches code, and which sizes are dynamic, by function. So each class gets its own.
        """
        key = type(module), self._compilers[module]
        if key not in self._compiled:
            code = _call.__code__.replace(co_name=f"call_{type(module).__name__}")
            self._compiled[key] = key[1](types.FunctionType(code, globals()))
        _current.is_implicit_compile = key[1] is torch.compile
        settings = (
            IMPLICIT_COMPILE_SETTINGS
            if _current.is_implicit_compile
            else {"skip_nnmodule_hook_guards": False}
        )
        try:
            with dynamo_config.patch(settings):
                result = self._compiled[key](module, *args, **kwargs)
        finally:
            _current.is_implicit_compile = False
        if not has_a_controller() and is_first_report([module], "ungoverned"):
            logger.warning("%s: %s", type(module).__name__, messages.NOTHING_COMPILED)
        return result

    def _adopts(self, module: nn.Module) -> bool:
        """Return whether we run this model's training, and register it the first time."""
        if self.options_for and module not in self._trains:
            if is_frozen(module):
                return False
            options = None if _is_managed_elsewhere(module) else self.options_for(module)
            self._trains[module] = options is not None
            if options:
                bitsandbytes.prepare(module)
                self.note(module, options, torch.compile)
        return bool(self._trains.get(module))

    def _drop_repeated_hooks(self, model: Any) -> None:
        if model not in self._embeddings:
            found = (x for x in model.modules() if isinstance(x, nn.Embedding))
            self._embeddings[model] = [*map(weakref.ref, found)]
        embeddings = (reference() for reference in self._embeddings[model])
        transformers.drop_repeated_hooks([each for each in embeddings if each is not None])


def _call(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return self._call_impl(*args, **kwargs)


def _routed_call(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Stand in for every module's call, and route it to a model, a block or the module itself.

    The check for Dynamo comes first, as Dynamo would compile any function of ours that this calls.
    """
    if torch.compiler.is_dynamo_compiling() or is_dynamo_active():
        return self._call_impl(*args, **kwargs)
    adoption: Any = state.running.get(ADOPTION)
    if adoption is None or (_current.is_inside and _current.call is None):
        return self._call_impl(*args, **kwargs)
    if is_in_a_backward():
        if not (is_in_a_checkpoint() and self in adoption.held):
            return self._call_impl(*args, **kwargs)
        # A checkpoint is recomputing a block whose saved tensors it did not see in the forward.
        # It counts them, so hide them again.
        with torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda _: None):  # type: ignore[arg-type, return-value]
            return self._call_impl(*args, **kwargs)
    if call := _current.call:
        block = call.adopted.blocks.get(id(self))
        if block is None or block.module() is not self or call.is_in_a_block:
            return call.run_part(self, args, kwargs)
        return call.run_block(self, block, args, kwargs)
    if isinstance(self, DistributedDataParallel):  # Its buckets are not part of a micro-batch.
        return self._call_impl(*args, **kwargs)
    _current.is_inside = True
    try:
        return adoption.run(self, args, kwargs)
    finally:
        _current.is_inside = False


skip_code(_routed_call.__code__)


def _registering_optimizers(add: Callable[..., None]) -> Callable[..., None]:
    """Wrap `add_param_group` to register each optimizer.

    The size of an optimizer's state is predicted, so it must be known before its first step.
    """

    def add_param_group(self: torch.optim.Optimizer, param_group: dict[str, Any]) -> None:
        add(self, param_group)
        state.optimizers.add(self)

    return add_param_group


def _non_reentrant_for_blocks(apply: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap the reentrant checkpoint so that one around a block becomes non-reentrant.

    A reentrant checkpoint turns gradients off, so a block cannot be planned inside one.
    """

    def checkpoint(function: Any, preserves_random_state: bool, *args: Any) -> Any:
        if (
            (call := _current.call)
            and not call.is_in_a_block
            and any(id(x) in call.adopted.blocks for x in _objects_named_by(function))
        ):
            return torch.utils.checkpoint.checkpoint(
                function, *args, use_reentrant=False, preserve_rng_state=preserves_random_state
            )
        return apply(function, preserves_random_state, *args)

    return checkpoint


def _objects_named_by(function: Any) -> list[Any]:
    """Return the function, the object that it is bound to, and those that it closes over."""
    inner = getattr(function, "func", function)
    found = [inner, getattr(inner, "__self__", None)]
    for cell in getattr(inner, "__closure__", None) or ():
        with suppress(ValueError):  # The cell's variable has not been assigned.
            found.append(cell.cell_contents)
    return found


def _is_managed_elsewhere(model: nn.Module) -> bool:
    """Return whether `DataParallel` runs the model, or the script has compiled any part of it."""
    return isinstance(model, DataParallel) or any(map(is_compiled, model.modules()))


def _is_in_another_transform(module: nn.Module) -> bool:
    """Return whether this call is inside a checkpoint, a transform, a tracer or a Dynamo wrapper.

    The last includes `torch.compiler.disable`, by which the user keeps a model out.
    """
    # torch disables Dynamo in some optimizers' steps, which is not meant for their closures.
    callers = [name for name in modules_of_dynamo_callers() if not name.startswith("torch.optim.")]
    is_trained = torch.is_grad_enabled() and not is_compiled(module)
    if (
        callers == ["torch.utils.checkpoint"]
        and is_trained
        and is_first_report([torch], "checkpoint")
    ):
        logger.warning("%s: %s", type(module).__name__, messages.SAVED_BY_ANOTHER)
    return is_transformed() or torch.compiler.is_compiling() or bool(callers)
