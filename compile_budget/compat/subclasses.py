"""Find the memory of tensor subclasses, and notice where torch takes it without telling them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from compile_budget.compat.patches import TO_DLPACK

# `tensor.data = other` calls this op first, and nothing else that `other` could see. We replace its
# kernel to fill a lazy tensor before its memory is taken. A `__torch_function__` call for the
# assigned value would retire this replacement.
# No upstream issue is known.
_BEFORE_SETTING_DATA = torch.ops.aten._has_compatible_shallow_copy_type.default
make_subclass = torch.Tensor._make_subclass
make_wrapper_subclass = torch.Tensor._make_wrapper_subclass


def inner_tensors(value: Any) -> list[Any]:
    """Return the tensors inside a wrapper subclass, such as a sharded or quantized tensor.

    Any other value is returned as a list of itself.
    """
    if not is_traceable_wrapper_subclass(value):
        return [value]
    return [
        x for name in value.__tensor_flatten__()[0] for x in inner_tensors(getattr(value, name))
    ]


@contextmanager
def filling_before_raw_reads(kind: type[Any]) -> Iterator[None]:
    """Call `plain()` on a tensor of the subclass `kind` before torch takes its memory directly.

    This covers `to_dlpack` and assignment to `.data`, inside this context.
    """

    def plain(tensor: Any) -> Any:
        return tensor.plain() if isinstance(tensor, kind) else tensor

    def are_compatible(*tensors: torch.Tensor) -> Any:
        return _BEFORE_SETTING_DATA.decompose(*map(plain, tensors))

    def exported(export: Callable[..., Any], tensor: Any, *args: Any, **kwargs: Any) -> Any:
        return export(plain(tensor), *args, **kwargs)

    with ExitStack() as stack:
        library = stack.enter_context(torch.library._scoped_library("aten", "IMPL"))
        library.impl(_BEFORE_SETTING_DATA, are_compatible, "PythonTLSSnapshot")
        for patch in TO_DLPACK:
            stack.enter_context(patch.replaced_by(functools.partial(exported, patch.current())))
        yield
