"""The private names of torch that we rest on, checked once so that a gap has a clear error."""

from __future__ import annotations

import pkgutil

import torch

SUPPORTED = "2.11 to 2.14"
_NEEDED = {
    "torch._functorch.partitioners": (
        "MinCutOptions",
        "_extract_fwd_bwd_modules",
        "choose_saved_values_set",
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
        "InputMutationAOTOutput",
        "PlainAOTOutput",
    ),
    "torch._functorch._aot_autograd.autograd_cache": ("autograd_cache_key",),
    "torch._functorch.compile_utils": ("rand_ops",),
    "torch._functorch.config": ("enable_autograd_cache", "force_non_lazy_backward_lowering"),
    "torch._dynamo.backends.common": ("aot_autograd",),
    "torch._dynamo.backends.debugging": ("boxed_nop",),
    "torch._higher_order_ops.triton_kernel_wrap": ("kernel_side_table",),
    "torch._inductor.choices": ("InductorChoices",),
    "torch._inductor.compile_fx": ("compile_fx", "compile_fx_inner"),
    "torch._inductor.custom_graph_pass": ("CustomPartitionerFn",),
    "torch._inductor.fx_passes.pad_mm": ("should_pad",),
    "torch._inductor.lowering": ("fallback_handler", "fallbacks", "lowerings"),
    "torch._inductor.output_code": ("CompiledFxGraph",),
    "torch._inductor.utils": ("clone_preserve_strides", "get_donated_idxs"),
    "torch._inductor.pattern_matcher": ("stable_topological_sort",),
    "torch.autograd": ("_disable_profiler_legacy", "_enable_profiler_legacy"),
}


def require_supported_torch() -> None:
    for module, names in _NEEDED.items():
        for name in names:
            try:
                pkgutil.resolve_name(f"{module}:{name}")
            except (ImportError, AttributeError) as error:
                raise ImportError(
                    f"compile_budget needs {module}.{name}, which torch {torch.__version__} "
                    f"lacks. Install torch {SUPPORTED}."
                ) from error
