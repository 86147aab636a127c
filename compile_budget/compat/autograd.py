"""The autograd function that AOTAutograd makes, and its backward's writes over saved tensors."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch._dispatch.python import no_python_dispatcher
from torch._dynamo import compiled_autograd
from torch._guards import TracingContext
from torch._inductor.utils import align_inputs_from_check_idxs, clone_preserve_strides
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils._python_dispatch import _disable_current_modes

from compile_budget.compat.patches import PROFILER_STARTS, RUN_BACKWARD, unsupported


@contextmanager
def real_tensors() -> Iterator[None]:
    with (
        _disable_current_modes(),
        no_python_dispatcher(),
        torch.no_grad(),
        torch._C._DisableAutocast(),
    ):
        yield


def backward_node(outputs: Sequence[Any], inputs: Sequence[Any]) -> Any:
    """The autograd node of the compiled graph that returned these, or None."""
    # An output that is an input, or a view of one, leads to the node that made that input.
    foreign = _function_nodes(inputs)
    return next((node for node in _function_nodes(outputs) if node not in foreign), None)


def _function_nodes(values: Sequence[Any]) -> list[Any]:
    tensors = (x for x in values if isinstance(x, torch.Tensor))
    nodes = (each.grad_fn for x in tensors for each in (x, x._base) if each is not None)
    return [node for node in nodes if isinstance(node, torch.autograd.function.BackwardCFunction)]


def keep_saved_tensors_intact() -> None:
    """A backward that may overwrite them could not serve `retain_graph=True`."""
    context = TracingContext.try_get()
    if context and context.fw_metadata:
        context.fw_metadata.bw_donated_idxs = []


def after_this_backward(callback: Callable[[], None]) -> None:
    """From inside one. A node's own post-hook would keep its incoming gradients alive."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def is_in_a_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def are_saved_tensors_hooked() -> bool:
    """As they are inside a checkpoint that runs uncompiled."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def retains_the_graph() -> bool:
    return torch._C._autograd._get_current_graph_task_keep_graph()


def will_run(node: Any) -> bool:
    """Whether this backward needs the node, as it may not with `inputs=`."""
    return bool(torch._C._will_engine_execute_node(node))


def is_autograd_compiled() -> bool:
    """It traces the backward's graph, and runs none of our code."""
    module: Any = compiled_autograd
    return bool(module.compiled_autograd_enabled or module.in_compiled_autograd_region)


def with_entry_point(node: Any, remade: Callable[[Any, str], Any]) -> Any:
    """The node's compiled backward, with a function that is made from its own and its source."""
    compiled = inspect.unwrap(node._forward_cls.compiled_bw)
    function = compiled.current_callable
    if not (outer := inspect.getclosurevars(function).nonlocals if function.__closure__ else {}):
        return remade(function, compiled.source_code)
    inner = remade(outer["model"], compiled.source_code)
    return align_inputs_from_check_idxs(
        inner, outer["inputs_to_check"], outer["mutated_input_idxs"]
    )


def wrap_backward(node: Any, wrapper: Callable[[Any, Any, list[Any]], Any]) -> None:
    """For every node of this graph. `wrapper` gets the backward, the node and its inputs."""
    function = node._forward_cls
    function._backward_impl = staticmethod(functools.partial(wrapper, function._backward_impl))


def retainable(compiled: Callable[..., Any], overwritten: Sequence[int]) -> Callable[..., Any]:
    """Let a backward that writes over the inputs at these positions serve `retain_graph=True`.

    Plain compile decides that at the first backward. Ours is compiled before, to be counted.
    """
    is_wrapped = was_called = False

    def on_copies(backward: Any, node: Any, inputs: list[Any]) -> Any:
        nonlocal was_called
        was_called = True
        if retains_the_graph():
            for position in overwritten:
                inputs[position] = clone_preserve_strides(inputs[position])
        return backward(node, inputs)

    @torch.compiler.disable
    def require_the_call(_: Any) -> None:
        if not is_autograd_compiled():
            after_this_backward(check)

    def check() -> None:
        if not was_called:
            raise unsupported("a call of CompiledFunction._backward_impl")

    @functools.wraps(compiled)
    def run(*args: Any) -> Any:
        nonlocal is_wrapped
        outputs = compiled(*args)
        if not was_called and (node := backward_node(outputs, args)) is not None:
            if not is_wrapped:
                wrap_backward(node, on_copies)
                node._forward_cls.metadata.bw_donated_idxs = []
            is_wrapped = True
            node.register_prehook(require_the_call)
        return outputs

    return run


@contextmanager
def told_of(
    backward_ended: Callable[[bool], None], profiler_starts: Callable[[], None]
) -> Iterator[None]:
    """Both are called in the thread concerned. The first is told whether the backward succeeded."""

    def ending(run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            result = run(*args, **kwargs)
        except BaseException:
            backward_ended(False)
            raise
        backward_ended(True)
        return result

    def starting(start: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        profiler_starts()
        return start(*args, **kwargs)

    with ExitStack() as stack:
        for patch in (RUN_BACKWARD, *PROFILER_STARTS):
            stand_in = torch.compiler.disable(ending if patch is RUN_BACKWARD else starting)
            stack.enter_context(patch.replaced_by(functools.partial(stand_in, patch.current())))
        yield


@contextmanager
def told_of_optimizers(step: Callable[[bool, Optimizer], None]) -> Iterator[None]:
    """`step` is called before and after each optimizer's, and told whether that has ended."""
    with (
        register_optimizer_step_pre_hook(torch.compiler.disable(lambda x, *_: step(False, x))),
        register_optimizer_step_post_hook(torch.compiler.disable(lambda x, *_: step(True, x))),
    ):
        yield
