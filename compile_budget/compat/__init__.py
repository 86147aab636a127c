"""Every name of torch that we replace or rest on, and every difference between its versions.

The names are checked on import, so that a gap has a clear error.
"""

from __future__ import annotations

import inspect
import pkgutil
from importlib import import_module

from compile_budget.compat.patches import PATCHES, unsupported

_NEEDED = {
    "torch._functorch.partitioners": (
        "MinCutOptions",
        "_extract_fwd_bwd_modules",
        "functionalize_rng_ops",
        "min_cut_rematerialization_partition",
        "raise_getitems",
        "reordering_to_mimic_autograd_engine",
        "solve_min_cut",
        "thread_graphsafe_rng_from_hops",
    ),
    "torch._functorch._activation_checkpointing.knapsack": (
        "dp_knapsack",
        "dp_knapsack_sliding_hirschberg",
        "greedy_knapsack",
        "ilp_knapsack",
    ),
    "torch._functorch._aot_autograd.descriptors": (
        "ForwardTokenAOTOutput",
        "GradAOTOutput",
        "InputMutationAOTOutput",
        "PlainAOTInput",
        "PlainAOTOutput",
    ),
    "torch._functorch.config": ("enable_autograd_cache", "force_non_lazy_backward_lowering"),
    "torch._dynamo.compiled_autograd": ("compiled_autograd_enabled", "in_compiled_autograd_region"),
    "torch._dynamo.eval_frame": ("innermost_backend", "skip_code"),
    "torch._dynamo.types": ("ConvertFrameReturn", "FrameAction", "FrameExecStrategy"),
    "torch._dynamo.backends.common": ("aot_autograd",),
    "torch._dynamo.backends.debugging": ("boxed_nop",),
    "torch._higher_order_ops.triton_kernel_wrap": ("kernel_side_table",),
    "torch._inductor.choices": ("InductorChoices",),
    "torch._inductor.compile_fx": ("compile_fx", "compile_fx_inner", "fake_tensor_prop"),
    "torch._inductor.custom_graph_pass": ("CustomPartitionerFn",),
    "torch._inductor.dependencies": ("MemoryDep",),
    "torch._inductor.fx_passes.post_grad": ("post_grad_passes", "view_to_reshape"),
    "torch._inductor.fx_utils": ("get_node_storage",),
    "torch._inductor.graph": ("GraphLowering",),
    "torch._inductor.ir": ("InvokeSubgraph", "MultiOutput"),
    "torch._inductor.lowering": ("fallback_handler", "fallbacks", "lowerings"),
    "torch._inductor.output_code": ("CompiledFxGraph",),
    "torch._inductor.utils": (
        "align_inputs_from_check_idxs",
        "clone_preserve_strides",
        "convert_shape_to_symint",
        "convert_to_symint",
        "get_donated_idxs",
    ),
    "torch._inductor.pattern_matcher": ("stable_topological_sort",),
    "torch.autograd": ("_disable_profiler_legacy", "_enable_profiler_legacy"),
}
# Attributes of single objects, by the module that sets them. We read some with a default.
_ATTRIBUTES = {
    "torch._dynamo.output_graph": ("_dynamo_source", "compile_subgraph_reason", "tracked_fakes"),
    "torch._dynamo.symbolic_convert": ("current_tx", "f_locals"),
    "torch.fx.experimental.symbolic_shapes": ("constraint_sizes", "frozen", "var_to_sources"),
    "torch._functorch._aot_autograd.runtime_wrappers": (
        "_backward_impl",
        "bw_donated_idxs",
        "compiled_bw",
    ),
}


def require_supported_torch() -> None:
    pairs = [(module, name) for module, names in _NEEDED.items() for name in names]
    for owner, name in (*pairs, *PATCHES):
        try:
            pkgutil.resolve_name(f"{owner}:{name}" if owner in _NEEDED else f"{owner}.{name}")
        except (ImportError, AttributeError) as error:
            raise unsupported(f"{owner}.{name}") from error
    for module, names in _ATTRIBUTES.items():
        source = inspect.getsource(import_module(module))
        if missing := [name for name in names if f".{name}" not in source]:
            raise unsupported(f"{missing[0]} in {module}")


require_supported_torch()
