"""Every name of torch that we replace or depend on, and every difference between its versions.

The names are checked on import, so that a missing one gives a clear error.
"""

from __future__ import annotations

import inspect
import pkgutil
from importlib import import_module

from compile_budget.compat.patches import PATCHES, unsupported

# We reach these names through a module or an object, so no import statement checks them.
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
    "torch._functorch.config": ("enable_autograd_cache", "force_non_lazy_backward_lowering"),
    "torch._dynamo.compiled_autograd": ("compiled_autograd_enabled", "in_compiled_autograd_region"),
    "torch._inductor.ir": ("InvokeSubgraph", "MultiOutput"),
    "torch._inductor.lowering": ("fallback_handler", "fallbacks", "lowerings"),
    "torch": (
        "Tensor._backward_hooks",
        "Tensor._base",
        "Tensor._post_accumulate_grad_hooks",
        "Tensor._version",
        "UntypedStorage._cdata",
        "nn.Module._call_impl",
    ),
}
# These attributes exist only on instances, so we look for them in the source of the module that
# sets them. We read some with a default, which would hide a rename.
_ATTRIBUTES = {
    "torch._dynamo.eval_frame": ("_orig_mod",),
    "torch.fx.graph": ("_codegen", "_erased"),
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
    """Raise `UnsupportedTorchError` if the installed torch lacks a name that we need."""
    for each in pkgutil.iter_modules(__path__):
        try:
            import_module(f"{__name__}.{each.name}")
        except (ImportError, AttributeError) as error:
            raise unsupported(f"a private name ({error})") from error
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
