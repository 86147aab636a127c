"""Kernels from outside PyTorch's own set that are known to depend on their arguments alone."""

from __future__ import annotations

from collections.abc import Iterator
from types import ModuleType
from typing import Any

from torch import fx
from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table

# Where these have a dropout, it must be 0 too.
PURE_OPS = (
    "flash_attn::_flash_attn_forward",
    "flash_attn::_flash_attn_varlen_forward",
    "flash_attn_3::_flash_attn_forward",
    "torch_attn::_varlen_attn",
)
TRITON_KERNEL = "triton_kernel_wrapper_functional"
# With these a kernel's result may vary between runs, or it may write where tracing cannot see.
_IMPURE_WORDS = (
    *("atomic_", "inline_asm", "extern_", "device_print", "pointer_type", "pi32_t"),
    *("globaltimer", "smid", "volatile"),
)


def is_pure_triton(node: fx.Node) -> bool:
    sources = triton_sources(node)
    return bool(sources) and not any(word in text for text in sources for word in _IMPURE_WORDS)


def triton_sources(node: fx.Node) -> list[str]:
    """Of the kernel and of the user's functions that it calls or is given."""
    arguments: Any = node.kwargs
    constants = kernel_side_table.get_constant_args(arguments["constant_args_idx"])
    given = [kernel_side_table.get_kernel(arguments["kernel_idx"]), *constants.values()]
    kernels = [kernel for kernel in map(_without_autotuner, given) if hasattr(kernel, "src")]
    for kernel in kernels:
        kernels += [helper for helper in _helpers(kernel) if helper not in kernels]
    return [kernel.src for kernel in kernels]


def _without_autotuner(kernel: Any) -> Any:
    while hasattr(kernel, "fn") and not hasattr(kernel, "src"):
        kernel = kernel.fn
    return kernel


def _helpers(kernel: Any) -> Iterator[Any]:
    """The user's other Triton functions that it names, directly or through a module."""
    function = kernel.fn
    names = function.__code__.co_names
    found = [function.__globals__[name] for name in names if name in function.__globals__]
    found += [cell.cell_contents for cell in function.__closure__ or ()]
    for value in found:
        if isinstance(value, ModuleType):
            members = (vars(value)[name] for name in names if name in vars(value))
            is_users = not value.__name__.startswith("triton")
            found += [
                member
                for member in members
                if is_users and not any(member is each for each in found)
            ]
        elif hasattr(value, "src") and not value.fn.__module__.startswith("triton"):
            yield value
