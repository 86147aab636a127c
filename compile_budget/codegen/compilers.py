"""Run AOTAutograd with our partitioner, under Inductor or with no code generation."""

from __future__ import annotations

import copy
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import fx

from compile_budget.capture.joint import Modules
from compile_budget.capture.signature import symbols_in
from compile_budget.codegen.convolutions import layout_settings
from compile_budget.codegen.lowerings import BARRIER_SETTINGS, choices_with_barriers
from compile_budget.codegen.padding import limit_padding_benchmarks
from compile_budget.codegen.shared_calls import may_share_kernels
from compile_budget.codegen.shared_kernels import SHARED_KERNEL, with_shared_kernels
from compile_budget.compat.autograd import keep_saved_tensors_intact
from compile_budget.compat.inductor import without_known_faults
from compile_budget.compat.patches import unsupported
from compile_budget.compat.private import (
    CompiledFxGraph,
    CustomPartitionerFn,
    InductorWrapper,
    InvalidCxxCompiler,
    V,
    aot_autograd,
    aot_config,
    aot_eager,
    boxed_nop,
    compile_fx,
    compile_fx_inner,
    dynamo_config,
    get_cpp_compiler,
    get_donated_idxs,
    inductor_config,
    invoke_subgraph,
    select_decomp_table,
)
from compile_budget.config.options import LARGEST_LIMIT, Options
from compile_budget.emit.writer import Partition
from compile_budget.errors import UsageError
from compile_budget.ir import quantized
from compile_budget.ir.ops import BARRIER
from compile_budget.ir.sizes import device_of
from compile_budget.partition.choice import Request, Retry
from compile_budget.partition.evaluation import Evaluation
from compile_budget.scratch.workspace import MAX_PLANNING_TRIAL_BYTES

Compiled = Callable[..., Any]
Evaluator = Callable[[fx.GraphModule], Evaluation | None]
# This is part of Inductor's cache key. Raise it whenever fusion barriers are lowered differently.
_BARRIERS_VERSION = "compile_budget barriers 10"
_NO_REUSE_SETTINGS = BARRIER_SETTINGS | {"inplace_buffers": False}
# These are for code that must serve all sizes. This fusion's guards split the sizes into three
# ranges, and each range would need its own compiles.
_DYNAMIC_SHAPE_SETTINGS = {"triton.mix_order_reduction": False}


def inductor_option_names() -> frozenset[str]:
    return frozenset(inductor_config._config)


def torch_budget() -> float:
    """Return PyTorch's own global `activation_memory_budget`."""
    return float(aot_config.activation_memory_budget)


class CompiledHalf(NamedTuple):
    """A compiled forward or backward."""

    graph: fx.Graph
    compiled: Any
    is_replayed: bool = False  # whether it is replayed as a CUDA graph
    # The positions of the saved tensors that it overwrites, or None if none were donated to it.
    overwritten: Sequence[int] | None = None

    @property
    def has_shared_kernels(self) -> bool:
        return bool(self.graph.find_nodes(op="call_function", target=SHARED_KERNEL))


class Code(NamedTuple):
    """The result of one compile: the function to call, and the parts that `verify` inspects."""

    compiled: Compiled
    # `partitions` and `halves` are empty if the code came from AOTAutograd's cache.
    partitions: Sequence[Partition]  # one for the graph, and one for each nested compile region
    halves: Sequence[CompiledHalf]
    evaluation: Evaluation | None  # if the graph has no gradients


def compile_graph(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    request: Request,
    partitioner: Callable[..., Partition],
    evaluator: Evaluator,
) -> Code:
    """Compile a Dynamo graph once, with the compiler that the request's options name.

    `partitioner` splits the joint graph into a forward and a backward. A graph without gradients
    has no joint graph, and is planned by `evaluator` instead.
    """
    # A retry is there to lower memory, and shared kernels may hold more than code compiled whole.
    run = _CompileResults(partitioner, evaluator, wants_shared_kernels=request.retry == Retry())
    compile_with = run.inductor if request.options.compiler == "inductor" else run.eager
    # The backward is compiled now and not on first use, so that its memory can be counted.
    with aot_config.patch(force_non_lazy_backward_lowering=True):
        compiled = compile_with(module, inputs, request)
    code = Code(compiled, run.partitions, run.halves, run.evaluation)
    # The compiled function refers to `run`, which must not keep the whole trace alive.
    vars(run).clear()
    if len(code.halves) > 1 and not code.partitions:
        raise unsupported("a call of the partitioner that it is given")
    return code


def interpreted(module: fx.GraphModule, inputs: Any) -> Any:
    """Return a boxed function that runs `module` op by op.

    Like Inductor's compiled graphs, it has the attributes `source_code` and `current_callable`.
    """
    compiled: Any = boxed_nop(module, inputs)
    compiled.source_code, compiled.current_callable = module.code, module.forward
    return compiled


def stock_backend(budget: float, compiler: str) -> Callable[..., Compiled]:
    """Return a backend that is unmodified PyTorch with this `activation_memory_budget`."""

    def backend(module: fx.GraphModule, inputs: Sequence[Any]) -> Any:
        with aot_config.patch(activation_memory_budget=budget):
            return (compile_fx if compiler == "inductor" else aot_eager)(module, inputs)

    return backend


def inductor_settings(options: Options) -> dict[str, Any]:
    """Return the Inductor config that the user's mode and options stand for.

    Raise `UsageError` if `torch.compile` would refuse them, or if they conflict with a plan.
    """
    try:
        settings = InductorWrapper(options.mode, dict(options.inductor), None).config
    except RuntimeError as error:
        raise UsageError(f"Inductor refuses these options: {error}") from error
    if settings.get("custom_partitioner_fn") or inductor_config.custom_partitioner_fn:
        raise UsageError("This backend is itself a partitioner. Unset custom_partitioner_fn.")
    for key, value in BARRIER_SETTINGS.items():
        if settings.get(key, value) != value and not options.is_unbudgeted:
            raise UsageError(f"{key}={settings[key]} would undo the memory plan. Remove it.")
    if options.host_memory and settings.get("triton.cudagraphs", inductor_config.triton.cudagraphs):
        raise UsageError(
            "A CUDA graph cannot replay host_memory's copies. Remove host_memory, or use a mode "
            "without CUDA graphs, such as 'default' or 'max-autotune-no-cudagraphs'."
        )
    return dict(settings)


def replays(options: Options) -> bool:
    """Return whether the options make Inductor use CUDA graphs."""
    settings = inductor_settings(options)
    is_asked = settings.get("triton.cudagraphs", inductor_config.triton.cudagraphs)
    return options.compiler == "inductor" and bool(is_asked)


def why_one_stage(options: Options) -> str | None:
    """Return why these settings keep a backward from running in stages, or None if they do not."""
    if dynamo_config.compiled_autograd:
        return "compiled autograd runs the backward"
    if options.compiler == "eager":
        return None
    if replays(options):
        return "a CUDA graph cannot pause"
    with inductor_config.patch(inductor_settings(options)):
        if inductor_config.cpp_wrapper or inductor_config.fx_wrapper:
            return "Inductor's wrapper is not in Python"
    return None


def require_cpp_compiler() -> None:
    try:
        get_cpp_compiler()
    except InvalidCxxCompiler as error:
        raise UsageError(
            "Inductor needs a C++ compiler on a CPU and found none. Install g++ or set CXX, "
            'or skip code generation with the option compiler="eager" (--compiler eager).'
        ) from error


class _PartitionerHook(CustomPartitionerFn):
    """The adapter through which Inductor's `custom_partitioner_fn` calls our partitioner."""

    def __init__(self, run: _CompileResults | None = None) -> None:
        self._run = run

    def __call__(self, gm: fx.GraphModule, joint_inputs: Any, **kwargs: Any) -> Modules:
        assert self._run is not None
        return self._run.partition(gm, joint_inputs, **kwargs)

    def uuid(self) -> str:
        return _BARRIERS_VERSION

    def __reduce__(self) -> tuple[Any, ...]:
        """Drop the compile's state when Inductor copies or pickles its settings.

        The cache key loses nothing by that, because the graphs in it already reflect the plan.
        """
        return _PartitionerHook, ()


class _CompileResults:
    """The callbacks that AOTAutograd calls during one compile, and the results that they record."""

    def __init__(
        self,
        partitioner: Callable[..., Partition],
        evaluator: Evaluator,
        wants_shared_kernels: bool,
    ) -> None:
        self._partitioner, self._evaluator = partitioner, evaluator
        self._wants_shared_kernels = wants_shared_kernels
        self.evaluation: Evaluation | None = None
        self.partitions: list[Partition] = []
        self.halves: list[CompiledHalf] = []

    def partition(self, *args: Any, **kwargs: Any) -> Modules:
        self.partitions.append(self._partitioner(*args, **kwargs))
        return self.partitions[-1].modules

    def _plan_if_inference(self, module: fx.GraphModule) -> fx.GraphModule:
        """Plan `module` here if it has no gradients, because no partitioner is called for it."""
        if not self.partitions:
            self.evaluation = self._evaluator(module)
        return self.evaluation.module if self.evaluation else module

    def eager(self, module: fx.GraphModule, inputs: Sequence[Any], request: Request) -> Compiled:
        backend = aot_autograd(
            fw_compiler=self._interpreted,
            partition_fn=self.partition,
            decompositions=_decompositions(module, request) or None,
            keep_inference_input_mutations=True,
        )
        with aot_config.patch(enable_autograd_cache=False):
            return backend(module, inputs)

    def _interpreted(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Any:
        keep_saved_tensors_intact()
        module = self._plan_if_inference(module)
        # Some kernels give other strides than they were traced with, and a view would then fail.
        for view in (torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default):
            for node in module.graph.find_nodes(op="call_function", target=view):
                node.target = torch.ops.aten.reshape.default
        self.halves.append(CompiledHalf(module.graph, interpreted(module, inputs)))
        return self.halves[-1].compiled

    def inductor(self, module: fx.GraphModule, inputs: Sequence[Any], request: Request) -> Any:
        options = request.options
        settings = inductor_settings(options) | {"custom_partitioner_fn": _PartitionerHook(self)}
        if request.is_for_a_table and symbols_in(request.capture.sizes.values()):
            settings = _DYNAMIC_SHAPE_SETTINGS | settings
        if device_of(inputs).is_host:
            with inductor_config.patch(settings):
                require_cpp_compiler()
        allowance = LARGEST_LIMIT if options.is_unbudgeted else MAX_PLANNING_TRIAL_BYTES
        if options.peak_memory and not (request.quota or request.is_lowest_memory):
            allowance = options.peak_memory
        with inductor_config.patch(settings):
            table = (ours := _decompositions(module, request)) and select_decomp_table() | ours
        with limit_padding_benchmarks(allowance), without_known_faults():
            return compile_fx(module, inputs, self._compile_and_record, settings, table or None)

    def _compile_and_record(
        self, module: fx.GraphModule, inputs: Sequence[Any], **kwargs: Any
    ) -> Any:
        module, python_version = self._plan_if_inference(module), None
        if inductor_config.cpp_wrapper or inductor_config.fx_wrapper:
            # Only a Python wrapper's memory can be counted, so compile one too. It allocates the
            # same buffers as the other wrappers.
            in_python = {"cpp_wrapper": False, "fx_wrapper": False}
            with inductor_config.patch(in_python):
                copied = fx.GraphModule(module, copy.deepcopy(module.graph))
                python_version = self._compile_half(copied, inputs, **kwargs | in_python)
        compiled = self._compile_half(module, inputs, **kwargs)
        self.halves.append(_half_of(module.graph, python_version or compiled, kwargs))
        return compiled

    def _compile_half(self, module: fx.GraphModule, inputs: Sequence[Any], **kwargs: Any) -> Any:
        # Around a nested region, Inductor's buffer reuse gives wrong gradients, even unbudgeted.
        nested = module.graph.find_nodes(op="call_function", target=invoke_subgraph)
        if nested:
            keep_saved_tensors_intact()
        with inductor_config.patch(_NO_REUSE_SETTINGS if nested else {}):
            return self._lower(module, inputs, **kwargs)

    def _lower(self, module: fx.GraphModule, inputs: Sequence[Any], **kwargs: Any) -> Any:
        has_barriers = bool(module.graph.find_nodes(op="call_function", target=BARRIER))
        if has_barriers or not any(
            each.choice and each.choice.is_plain for each in self.partitions
        ):
            keep_saved_tensors_intact()
        if not has_barriers:
            with _keyed_by_donations() if kwargs.get("is_backward") else nullcontext():
                return compile_fx_inner(module, inputs, **kwargs)

        if not kwargs.get("is_backward"):
            _keep_saved_input_strides(module.graph)
        settings = layout_settings(module.graph)
        has_shared_kernels = (
            self._wants_shared_kernels and not settings and may_share_kernels(module)
        )
        with (
            with_shared_kernels(module) if has_shared_kernels else nullcontext(),
            inductor_config.patch(BARRIER_SETTINGS | settings),
            V.set_choices_handler(choices_with_barriers()),
        ):
            return compile_fx_inner(module, inputs, **kwargs)


def _decompositions(module: fx.GraphModule, request: Request) -> dict[Any, Any]:
    """Return our decompositions for the quantized ops that `module` calls."""
    graphs = (part.graph for part in module.modules() if isinstance(part, fx.GraphModule))
    called = {node.target for graph in graphs for node in graph.nodes}
    known = {} if request.options.is_unbudgeted else quantized.decompositions()
    return {op: function for op, function in known.items() if {op, op.overloadpacket} & called}


def _keyed_by_donations() -> Any:
    """Return a context that adds the donated inputs to Inductor's cache key.

    Inductor's own key omits them, so its cache could return code that overwrites other inputs.
    """
    config: Any = torch.compiler.config
    return config.patch(cache_key_tag=f"{config.cache_key_tag} donates {get_donated_idxs() or []}")


def _half_of(graph: fx.Graph, compiled: Any, arguments: Mapping[str, Any]) -> CompiledHalf:
    overwritten = None
    is_generated = isinstance(compiled, CompiledFxGraph)  # It is not if the graph has no ops.
    if is_generated and arguments.get("is_backward") and (donated := get_donated_idxs()):
        names = [node.name for node in graph.nodes if node.op == "placeholder"]
        # Generated code reuses an input's memory by assigning it to a second name.
        reused = set(re.findall(r"= (?:reinterpret_tensor\()?(\w+)", compiled.source_code))
        overwritten = [position for position in donated if names[position] in reused]
    return CompiledHalf(
        graph, compiled, is_generated and bool(arguments.get("cudagraphs")), overwritten
    )


def _keep_saved_input_strides(graph: fx.Graph) -> None:
    """Mark the saved inputs as user-visible outputs, so that they keep their strides.

    Otherwise Inductor saves a channels-last copy of every convolution's weight.
    """
    output = graph.output_node()
    results: Any = output.args[0]
    inputs = [i for i, node in enumerate(results) if getattr(node, "op", None) == "placeholder"]
    visible = output.meta.get("user_visible_output_idxs", [])
    output.meta["user_visible_output_idxs"] = sorted({*visible, *inputs})
