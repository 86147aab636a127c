"""Run AOTAutograd with our partitioner, under Inductor or with no code generation."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.backends.debugging import aot_eager, boxed_nop
from torch._functorch import config as aot_config
from torch._guards import TracingContext
from torch._higher_order_ops.invoke_subgraph import invoke_subgraph
from torch._inductor import config as inductor_config
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch._inductor.cpp_builder import get_cpp_compiler
from torch._inductor.custom_graph_pass import CustomPartitionerFn
from torch._inductor.exc import InvalidCxxCompiler
from torch._inductor.output_code import CompiledFxGraph
from torch._inductor.utils import get_donated_idxs
from torch._inductor.virtualized import V

from compile_budget.aot.drystep import Half
from compile_budget.aot.fences import FENCE, FENCED_SETTINGS, fenced_choices
from compile_budget.aot.generated import without_kernels, written_over
from compile_budget.aot.joint import Modules
from compile_budget.aot.padding import timed_within
from compile_budget.aot.partition import Partitioner
from compile_budget.aot.workspace import MOST_FOR_TRIALS
from compile_budget.device import main_device
from compile_budget.errors import UsageError
from compile_budget.options import LARGEST_LIMIT, Options

Compiled = Callable[..., Any]
# Part of Inductor's cache key. Raise it whenever fences come to mean something else.
_FENCES_VERSION = "compile_budget fences 4"
_WITHOUT_REUSE = FENCED_SETTINGS | {"inplace_buffers": False}


def inductor_option_names() -> frozenset[str]:
    return frozenset(inductor_config._config)


def torch_budget() -> float:
    return float(aot_config.activation_memory_budget)


def compile_graph(
    module: fx.GraphModule, inputs: Sequence[Any], partitioner: Partitioner
) -> Compiled:
    run = _InductorRun if partitioner.options.compiler == "inductor" else _EagerRun
    halves: list[Half] = []
    # The backward is compiled now and not on first use, so that its memory can be counted.
    with aot_config.patch(force_non_lazy_backward_lowering=True):
        compiled = run(partitioner, halves).compile(module, inputs)
    if partitioner.choices and not partitioner.goal.is_lean:
        partitioner.choices[-1].count_code(halves)
    halves.clear()
    return compiled


class _EagerRun:
    def __init__(self, partitioner: Partitioner, halves: list[Half]) -> None:
        self._partitioner, self._halves = partitioner, halves

    def compile(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Compiled:
        backend = aot_autograd(
            fw_compiler=self._compile_half,
            partition_fn=self._partitioner,
            keep_inference_input_mutations=True,
        )
        with aot_config.patch(enable_autograd_cache=False):
            return backend(module, inputs)

    def _compile_half(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Any:
        _keep_saved_tensors_intact()
        # Some kernels give other strides than they were traced with, and a view would then fail.
        for view in (torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default):
            for node in module.graph.find_nodes(op="call_function", target=view):
                node.target = torch.ops.aten.reshape.default
        compiled = boxed_nop(module, inputs)
        self._halves.append(Half(module.graph, lambda _: compiled))
        return compiled


def _keep_saved_tensors_intact() -> None:
    """A backward that may overwrite them could not serve `retain_graph=True`."""
    context = TracingContext.try_get()
    if context and context.fw_metadata:
        context.fw_metadata.bw_donated_idxs = []


def stock_backend(budget: float, compiler: str) -> Callable[..., Compiled]:
    """Unmodified PyTorch under its own `activation_memory_budget`."""

    def backend(module: fx.GraphModule, inputs: Sequence[Any]) -> Any:
        with aot_config.patch(activation_memory_budget=budget):
            return (compile_fx if compiler == "inductor" else aot_eager)(module, inputs)

    return backend


def _settings(options: Options) -> dict[str, Any]:
    """The user's Inductor options, checked the way plain `torch.compile` checks them."""
    try:
        settings = torch._TorchCompileInductorWrapper(
            options.mode, dict(options.inductor), None
        ).config
    except RuntimeError as error:
        raise UsageError(f"Inductor refuses these options: {error}") from error
    if settings.get("custom_partitioner_fn") or inductor_config.custom_partitioner_fn:
        raise UsageError("This backend is itself a partitioner. Unset custom_partitioner_fn.")
    for key, value in FENCED_SETTINGS.items():
        if settings.get(key, value) != value and options.activation_memory_budget != 1:
            raise UsageError(f"{key}={settings[key]} would undo the memory plan. Remove it.")
    return dict(settings)


def require_cpp_compiler() -> None:
    try:
        get_cpp_compiler()
    except InvalidCxxCompiler as error:
        raise UsageError(
            "Inductor needs a C++ compiler on a CPU and found none. Install g++ or set CXX, "
            'or skip code generation with the option compiler="eager" (--compiler eager).'
        ) from error


class _Hook(CustomPartitionerFn):
    def __init__(self, partitioner: Partitioner | None = None) -> None:
        self._partitioner = partitioner

    def __call__(self, gm: fx.GraphModule, joint_inputs: Any, **kwargs: Any) -> Modules:
        assert self._partitioner is not None
        return self._partitioner(gm, joint_inputs, **kwargs)

    def uuid(self) -> str:
        return _FENCES_VERSION

    def __reduce__(self) -> tuple[Any, ...]:
        """Inductor copies and pickles its settings. The graphs it keys on hold the whole plan."""
        return _Hook, ()


class _InductorRun:
    def __init__(self, partitioner: Partitioner, halves: list[Half]) -> None:
        self._partitioner, self._halves = partitioner, halves

    def compile(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Compiled:
        hook = _Hook(self._partitioner)
        settings = _settings(self._partitioner.options) | {"custom_partitioner_fn": hook}
        if main_device(x.device for x in inputs if isinstance(x, torch.Tensor)).is_host:
            with inductor_config.patch(settings):
                require_cpp_compiler()
        options, goal = self._partitioner.options, self._partitioner.goal
        allowance = LARGEST_LIMIT if options.activation_memory_budget == 1 else MOST_FOR_TRIALS
        if options.peak_memory and not (goal.part or goal.is_lean):
            allowance = options.peak_memory
        with timed_within(allowance):
            compiled: Any = compile_fx(module, inputs, self._compile_and_note, settings)
        # The compiled function holds on to these, and must not keep the whole trace alive.
        hook._partitioner = None
        del self._partitioner
        return compiled

    def _compile_and_note(
        self, module: fx.GraphModule, inputs: Sequence[Any], **kwargs: Any
    ) -> Any:
        twin = None
        if inductor_config.cpp_wrapper or inductor_config.fx_wrapper:
            # Only a Python wrapper can be counted. It allocates what the others do.
            in_python = {"cpp_wrapper": False, "fx_wrapper": False}
            with inductor_config.patch(in_python):
                copied = fx.GraphModule(module, copy.deepcopy(module.graph))
                twin = self._compile_half(copied, inputs, **kwargs | in_python)
        compiled = self._compile_half(module, inputs, **kwargs)
        self._halves.append(_half_of(module.graph, twin or compiled, kwargs))
        return compiled

    def _compile_half(self, module: fx.GraphModule, inputs: Sequence[Any], **kwargs: Any) -> Any:
        # Around a nested region, Inductor's reuse of memory gives wrong gradients, budget or not.
        nested = module.graph.find_nodes(op="call_function", target=invoke_subgraph)
        if nested:
            _keep_saved_tensors_intact()
        with inductor_config.patch(_WITHOUT_REUSE if nested else {}):
            return self._lower(module, inputs, **kwargs)

    def _lower(self, module: fx.GraphModule, inputs: Sequence[Any], **kwargs: Any) -> Any:
        is_fenced = bool(module.graph.find_nodes(op="call_function", target=FENCE))
        if is_fenced or not any(choice.is_plain for choice in self._partitioner.choices):
            _keep_saved_tensors_intact()
        if not is_fenced:
            with _keyed_by_donations() if kwargs.get("is_backward") else nullcontext():
                return compile_fx_inner(module, inputs, **kwargs)

        if not kwargs.get("is_backward"):
            _save_inputs_as_they_are(module.graph)
        with inductor_config.patch(FENCED_SETTINGS), V.set_choices_handler(fenced_choices()):
            return compile_fx_inner(module, inputs, **kwargs)


def _keyed_by_donations() -> Any:
    """Inductor's own key leaves them out, so its cache may give code that writes over others."""
    config: Any = torch.compiler.config
    return config.patch(cache_key_tag=f"{config.cache_key_tag} donates {get_donated_idxs() or []}")


def _half_of(graph: fx.Graph, compiled: Any, arguments: Mapping[str, Any]) -> Half:
    if not isinstance(compiled, CompiledFxGraph):  # The graph has no ops to generate code for.
        return Half(graph, lambda _: compiled)
    source, overwritten = compiled.source_code, None
    if arguments.get("is_backward") and (donated := get_donated_idxs()):
        names = [node.name for node in graph.nodes if node.op == "placeholder"]
        reused = written_over(source, names)
        overwritten = [position for position in donated if names[position] in reused]
    constants = {
        **(compiled.constants or {}),
        **compiled.torchbind_constants,
        **getattr(compiled, "opaque_value_type_classes", {}),
    }
    dry = partial(without_kernels, source, constants)
    return Half(graph, dry, bool(arguments.get("cudagraphs")), overwritten)


def _save_inputs_as_they_are(graph: fx.Graph) -> None:
    """Otherwise Inductor saves a channels-last copy of every convolution's weight."""
    output = graph.output_node()
    results: Any = output.args[0]
    inputs = [i for i, node in enumerate(results) if getattr(node, "op", None) == "placeholder"]
    visible = output.meta.get("user_visible_output_idxs", [])
    output.meta["user_visible_output_idxs"] = sorted({*visible, *inputs})
