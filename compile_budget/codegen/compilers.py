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
from compile_budget.codegen.padding import timed_within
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
from compile_budget.scratch.workspace import MOST_FOR_TRIALS

Compiled = Callable[..., Any]
Evaluator = Callable[[fx.GraphModule], Evaluation | None]
# Part of Inductor's cache key. Raise it whenever fences come to mean something else.
_BARRIERS_VERSION = "compile_budget barriers 10"
_WITHOUT_REUSE = BARRIER_SETTINGS | {"inplace_buffers": False}
# This fusion's guards cut the sizes into three ranges, and each would need compiles of its own.
_FOR_ALL_SIZES = {"triton.mix_order_reduction": False}


def inductor_option_names() -> frozenset[str]:
    return frozenset(inductor_config._config)


def torch_budget() -> float:
    return float(aot_config.activation_memory_budget)


class CompiledHalf(NamedTuple):
    """A compiled forward or backward."""

    graph: fx.Graph
    compiled: Any
    is_replayed: bool = False  # as a CUDA graph
    # If it may write over saved tensors, the positions of those that it does.
    overwritten: Sequence[int] | None = None

    @property
    def has_shared_kernels(self) -> bool:
        return bool(self.graph.find_nodes(op="call_function", target=SHARED_KERNEL))


class Code(NamedTuple):
    compiled: Compiled
    # Both are empty if the code came from AOTAutograd's cache.
    partitions: Sequence[Partition]  # one more for each nested region
    halves: Sequence[CompiledHalf]
    evaluation: Evaluation | None  # if the graph has no gradients


def compile_graph(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    request: Request,
    partitioner: Callable[..., Partition],
    evaluator: Evaluator,
) -> Code:
    # A second compile is for the sake of memory, in which routines may differ from whole code.
    run = _CompileResults(partitioner, evaluator, wants_shared_kernels=request.retry == Retry())
    compile_with = run.inductor if request.options.compiler == "inductor" else run.eager
    # The backward is compiled now and not on first use, so that its memory can be counted.
    with aot_config.patch(force_non_lazy_backward_lowering=True):
        compiled = compile_with(module, inputs, request)
    code = Code(compiled, run.partitions, run.halves, run.evaluation)
    # The compiled function holds on to the run, and must not keep the whole trace alive.
    vars(run).clear()
    if len(code.halves) > 1 and not code.partitions:
        raise unsupported("a call of the partitioner that it is given")
    return code


def interpreted(module: fx.GraphModule, inputs: Any) -> Any:
    """It shows its source and its entry point under the names that Inductor's code does."""
    compiled: Any = boxed_nop(module, inputs)
    compiled.source_code, compiled.current_callable = module.code, module.forward
    return compiled


def stock_backend(budget: float, compiler: str) -> Callable[..., Compiled]:
    """Unmodified PyTorch under its own `activation_memory_budget`."""

    def backend(module: fx.GraphModule, inputs: Sequence[Any]) -> Any:
        with aot_config.patch(activation_memory_budget=budget):
            return (compile_fx if compiler == "inductor" else aot_eager)(module, inputs)

    return backend


def inductor_settings(options: Options) -> dict[str, Any]:
    """The user's Inductor options, checked the way plain `torch.compile` checks them."""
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
    """Whether it asks for CUDA graphs."""
    settings = inductor_settings(options)
    is_asked = settings.get("triton.cudagraphs", inductor_config.triton.cudagraphs)
    return options.compiler == "inductor" and bool(is_asked)


def why_one_stage(options: Options) -> str | None:
    """What in the settings keeps a backward from pausing."""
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


class _Hook(CustomPartitionerFn):
    def __init__(self, run: _CompileResults | None = None) -> None:
        self._run = run

    def __call__(self, gm: fx.GraphModule, joint_inputs: Any, **kwargs: Any) -> Modules:
        assert self._run is not None
        return self._run.partition(gm, joint_inputs, **kwargs)

    def uuid(self) -> str:
        return _BARRIERS_VERSION

    def __reduce__(self) -> tuple[Any, ...]:
        """Inductor copies and pickles its settings. The graphs it keys on hold the whole plan."""
        return _Hook, ()


class _CompileResults:
    """Collects what AOTAutograd's callbacks make."""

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

    def _planned(self, module: fx.GraphModule) -> fx.GraphModule:
        """No partitioner is called for a graph without gradients."""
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
        module = self._planned(module)
        # Some kernels give other strides than they were traced with, and a view would then fail.
        for view in (torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default):
            for node in module.graph.find_nodes(op="call_function", target=view):
                node.target = torch.ops.aten.reshape.default
        self.halves.append(CompiledHalf(module.graph, interpreted(module, inputs)))
        return self.halves[-1].compiled

    def inductor(self, module: fx.GraphModule, inputs: Sequence[Any], request: Request) -> Any:
        options = request.options
        settings = inductor_settings(options) | {"custom_partitioner_fn": _Hook(self)}
        if request.is_for_a_table and symbols_in(request.capture.sizes.values()):
            settings = _FOR_ALL_SIZES | settings
        if device_of(inputs).is_host:
            with inductor_config.patch(settings):
                require_cpp_compiler()
        allowance = LARGEST_LIMIT if options.is_unbudgeted else MOST_FOR_TRIALS
        if options.peak_memory and not (request.quota or request.is_lowest_memory):
            allowance = options.peak_memory
        with inductor_config.patch(settings):
            table = (ours := _decompositions(module, request)) and select_decomp_table() | ours
        with timed_within(allowance), without_known_faults():
            return compile_fx(module, inputs, self._compile_and_note, settings, table or None)

    def _compile_and_note(
        self, module: fx.GraphModule, inputs: Sequence[Any], **kwargs: Any
    ) -> Any:
        module, twin = self._planned(module), None
        if inductor_config.cpp_wrapper or inductor_config.fx_wrapper:
            # Only a Python wrapper can be counted. It allocates what the others do.
            in_python = {"cpp_wrapper": False, "fx_wrapper": False}
            with inductor_config.patch(in_python):
                copied = fx.GraphModule(module, copy.deepcopy(module.graph))
                twin = self._compile_half(copied, inputs, **kwargs | in_python)
        compiled = self._compile_half(module, inputs, **kwargs)
        self.halves.append(_half_of(module.graph, twin or compiled, kwargs))
        return compiled

    def _compile_half(self, module: fx.GraphModule, inputs: Sequence[Any], **kwargs: Any) -> Any:
        # Around a nested region, Inductor's reuse of memory gives wrong gradients, budget or not.
        nested = module.graph.find_nodes(op="call_function", target=invoke_subgraph)
        if nested:
            keep_saved_tensors_intact()
        with inductor_config.patch(_WITHOUT_REUSE if nested else {}):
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
            _save_inputs_as_they_are(module.graph)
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
    graphs = (part.graph for part in module.modules() if isinstance(part, fx.GraphModule))
    called = {node.target for graph in graphs for node in graph.nodes}
    known = {} if request.options.is_unbudgeted else quantized.decompositions()
    return {op: function for op, function in known.items() if {op, op.overloadpacket} & called}


def _keyed_by_donations() -> Any:
    """Inductor's own key leaves them out, so its cache may give code that writes over others."""
    config: Any = torch.compiler.config
    return config.patch(cache_key_tag=f"{config.cache_key_tag} donates {get_donated_idxs() or []}")


def _half_of(graph: fx.Graph, compiled: Any, arguments: Mapping[str, Any]) -> CompiledHalf:
    overwritten = None
    is_generated = isinstance(compiled, CompiledFxGraph)  # Not if the graph has no ops.
    if is_generated and arguments.get("is_backward") and (donated := get_donated_idxs()):
        names = [node.name for node in graph.nodes if node.op == "placeholder"]
        # The code gives an input a second name to reuse its memory.
        reused = set(re.findall(r"= (?:reinterpret_tensor\()?(\w+)", compiled.source_code))
        overwritten = [position for position in donated if names[position] in reused]
    return CompiledHalf(
        graph, compiled, is_generated and bool(arguments.get("cudagraphs")), overwritten
    )


def _save_inputs_as_they_are(graph: fx.Graph) -> None:
    """Otherwise Inductor saves a channels-last copy of every convolution's weight."""
    output = graph.output_node()
    results: Any = output.args[0]
    inputs = [i for i, node in enumerate(results) if getattr(node, "op", None) == "placeholder"]
    visible = output.meta.get("user_visible_output_idxs", [])
    output.meta["user_visible_output_idxs"] = sorted({*visible, *inputs})
