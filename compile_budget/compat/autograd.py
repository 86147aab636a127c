"""Access to autograd's private state, and to the autograd function that AOTAutograd makes."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch._dispatch.python import no_python_dispatcher
from torch._dynamo import compiled_autograd
from torch._guards import TracingContext
from torch._inductor.utils import align_inputs_from_check_idxs, clone_preserve_strides
from torch.nn.parameter import is_lazy
from torch.utils._python_dispatch import _disable_current_modes

from compile_budget.compat.patches import unsupported

# A subclass that inherits this method does not intercept ops, so its storage is its real memory.
_NO_DISPATCH = torch.Tensor.__torch_dispatch__


@contextmanager
def real_tensors() -> Iterator[None]:
    """Run ops on real tensors, even during a compile.

    Dispatch modes such as fake mode, the Python dispatcher, gradients and autocast are all off.
    """
    with (
        _disable_current_modes(),
        no_python_dispatcher(),
        torch.no_grad(),
        torch._C._DisableAutocast(),
    ):
        yield


def backward_node(outputs: Sequence[Any], inputs: Sequence[Any]) -> Any:
    """Return the autograd node of the compiled call with these outputs and inputs, or None."""
    # An output that is an input, or a view of one, leads to the node that made that input.
    foreign = _function_nodes(inputs)
    return next((node for node in _function_nodes(outputs) if node not in foreign), None)


def _function_nodes(values: Sequence[Any]) -> list[Any]:
    """Return the custom autograd functions' nodes that made these tensors or their bases."""
    tensors = (x for x in values if isinstance(x, torch.Tensor))
    nodes = (each.grad_fn for x in tensors for each in (x, x._base) if each is not None)
    return [node for node in nodes if isinstance(node, torch.autograd.function.BackwardCFunction)]


class GradientLink(torch.autograd.Function):
    """An autograd function that passes its gradient through, and returns a placeholder.

    The placeholder has the input's shape, but only one element of memory, which is uninitialized.
    """

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        strides = [0] * tensor.ndim
        return torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=tensor.device)

    @staticmethod
    def backward(_: Any, gradient: torch.Tensor) -> torch.Tensor:
        return gradient


def gradient_link_to(tensor: torch.Tensor) -> torch.Tensor:
    """Return a placeholder whose gradient flows to `tensor`, and that does not hold its memory."""
    return GradientLink.apply(tensor)  # type: ignore[no-any-return]


def keep_saved_tensors_intact() -> None:
    """Stop the backward that is being compiled from overwriting saved tensors (donated buffers).

    A backward that may overwrite them could not serve `retain_graph=True`.
    """
    context = TracingContext.try_get()
    if context and context.fw_metadata:
        context.fw_metadata.bw_donated_idxs = []


def after_this_backward(callback: Callable[[], None]) -> None:
    """Call `callback` when the running backward ends. Call this only from inside a backward.

    A node's own post-hook would keep its incoming gradients alive.
    """
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def is_in_a_backward() -> bool:
    return backward_number() != -1


def backward_number() -> int:
    """Return the id of the backward that is running in this thread, or -1 if there is none."""
    return torch._C._current_graph_task_id()


def are_saved_tensors_hooked() -> bool:
    """Return whether saved-tensor hooks are active, as in a checkpoint that runs uncompiled."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def is_in_a_checkpoint() -> bool:
    """Return whether the innermost saved-tensor hooks are those of `torch.utils.checkpoint`.

    They are during both its forward and its recomputation.
    """
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks is not None and getattr(hooks[0], "__module__", None) == "torch.utils.checkpoint"


def without_function_mode(mode: Any) -> AbstractContextManager[Any]:
    """Return a context manager that turns off this torch function mode.

    It does nothing if `mode` is None, or if another mode has been entered since.
    """
    is_on_top = mode is not None and torch.overrides._get_current_function_mode() is mode
    return torch.overrides._pop_mode_temporarily() if is_on_top else nullcontext()


def storage_key(value: Any) -> int:
    """Return a number that tensors share if they share memory.

    It is 0 for anything but a strided plain tensor or an initialized parameter without its own
    `__torch_dispatch__`.
    """
    kind = type(value)
    is_a_weight = issubclass(kind, torch.nn.Parameter) and not is_lazy(value)
    is_plain = kind is torch.Tensor or (is_a_weight and kind.__torch_dispatch__ is _NO_DISPATCH)
    return value.untyped_storage()._cdata if is_plain and value.layout is torch.strided else 0


def is_transformed() -> bool:
    """Return whether the running code is under `torch.func`, `torch.jit.trace` or forward AD."""
    is_in_forward_ad = torch.autograd.forward_ad._current_level >= 0
    return torch._C._are_functorch_transforms_active() or torch.jit.is_tracing() or is_in_forward_ad


def storage_from(weak_reference: Any) -> Any:
    """Return the storage behind a `StorageWeakRef`, or None if it has been freed."""
    return torch.UntypedStorage._new_with_weak_ptr(weak_reference.cdata)


def version_counter_of(tensor: torch.Tensor) -> torch.Tensor:
    """Return a tensor that shares this one's version counter without holding its memory."""
    counter = tensor.detach()
    if tensor.layout is torch.strided:
        counter.data = counter.new_empty(0)
    return counter


def is_batched(gradient: torch.Tensor) -> bool:
    """Return whether the tensor is a vmapped batch of gradients, as under `is_grads_batched`."""
    functorch = torch._C._functorch
    return functorch.is_batchedtensor(gradient) or functorch.is_legacy_batchedtensor(gradient)


def is_only_holder(storage: torch.UntypedStorage, but_for: int = 0) -> bool:
    """Return whether exactly `but_for` tensors still use the storage, by default none."""
    return torch._C._storage_Use_Count(storage._cdata) == 1 + but_for


def copy_on_write(tensor: torch.Tensor) -> torch.Tensor | None:
    """Return a clone that shares the tensor's memory until either is written, or None.

    There is no such clone of memory that another library or process owns, of a tensor that is under
    half of its buffer, or of one without a `storage_key`.
    """
    if not storage_key(tensor):
        return None
    storage = tensor.untyped_storage()
    is_anothers = not storage.resizable() or (tensor.is_cpu and storage.is_shared())
    return None if is_anothers or storage.nbytes() > 2 * tensor.nbytes else tensor._lazy_clone()


def address_of(tensor: torch.Tensor) -> int:
    """Return the address of the data. Unlike `data_ptr`, this does not trigger a copy-on-write."""
    return torch._C._data_address(tensor)  # type: ignore[attr-defined, no-any-return]


def autocast_now(device_type: str, **changes: Any) -> dict[str, Any]:
    """Return the arguments with which `torch.autocast` restores the current mode, plus `changes`.

    A device type without autocast gets the CPU's state.
    """
    device_type = device_type if torch.amp.is_autocast_available(device_type) else "cpu"
    dtype, enabled = torch.get_autocast_dtype(device_type), torch.is_autocast_enabled(device_type)
    return {"device_type": device_type, "dtype": dtype, "enabled": enabled} | changes


def next_node_number() -> int:
    """Return the sequence number that the next autograd node of this thread will get.

    Autograd runs the nodes of one thread in the reverse order of these numbers.
    """
    return torch.autograd._get_sequence_nr()


def nodes_since(number: int, nodes: Iterable[Any]) -> list[Any]:
    """Return the distinct `nodes` that were made since `next_node_number` returned `number`.

    A leaf's node has the highest number of all, and is left out.
    """
    last = next_node_number()
    return [x for x in dict.fromkeys(nodes) if x and number <= x._sequence_nr() < last]


def last_to_run(number: int, nodes: Sequence[Any]) -> Any:
    """Return the last to run of `nodes` and the nodes made since `number` that they lead to."""
    found = dict.fromkeys(nodes)
    queue = [*found]
    for node in queue:
        fresh = [
            x for x in nodes_since(number, (x for x, _ in node.next_functions)) if x not in found
        ]
        found |= dict.fromkeys(fresh)
        queue += fresh
    return min(found, key=lambda node: node._sequence_nr())


def retains_the_graph() -> bool:
    """Return whether the running backward keeps its graph, as with `retain_graph=True`."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def will_run(node: Any) -> bool:
    """Return whether the running backward executes the node. With `inputs=`, it may not."""
    return bool(torch._C._will_engine_execute_node(node))


def is_autograd_compiled() -> bool:
    """Return whether compiled autograd is on. It traces the backward, and runs none of our code."""
    module: Any = compiled_autograd
    return bool(module.compiled_autograd_enabled or module.in_compiled_autograd_region)


def with_entry_point(node: Any, rebuilt: Callable[[Any, str], Any]) -> Any:
    """Return a version of the node's compiled backward, with Inductor's entry point replaced.

    `rebuilt` takes the generated function and its module's source, and returns the replacement.
    Inductor's alignment of the inputs is kept around it.
    """
    compiled = inspect.unwrap(node._forward_cls.compiled_bw)
    function = compiled.current_callable
    if not (outer := inspect.getclosurevars(function).nonlocals if function.__closure__ else {}):
        return rebuilt(function, compiled.source_code)
    inner = rebuilt(outer["model"], compiled.source_code)
    return align_inputs_from_check_idxs(
        inner, outer["inputs_to_check"], outer["mutated_input_idxs"]
    )


def wrap_backward(node: Any, wrapper: Callable[[Any, Any, list[Any]], Any]) -> None:
    """Wrap the backward of every node of the compiled graph that `node` belongs to.

    `wrapper` is called with the wrapped backward, the running node and the list of its inputs.
    """
    function = node._forward_cls
    function._backward_impl = staticmethod(functools.partial(wrapper, function._backward_impl))


def is_wrapped_by(node: Any, wrapper: Callable[..., Any]) -> bool:
    """Return whether `wrapper` is the outermost one that `wrap_backward` has put on the node."""
    return getattr(node._forward_cls._backward_impl, "func", None) is wrapper


def retainable(compiled: Callable[..., Any], overwritten: Sequence[int]) -> Callable[..., Any]:
    """Return `compiled`, wrapped so that its backward can serve `retain_graph=True`.

    The backward then gets copies of the inputs that it overwrites, at the positions `overwritten`.
    Plain compile decides whether to overwrite at the first backward. Ours is compiled earlier, so
    that its memory can be counted.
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
