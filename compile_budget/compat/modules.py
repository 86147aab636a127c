"""The state of `nn.Module`'s calls and hooks that has no public name."""

from __future__ import annotations

from torch import nn

# A frame that runs this code is the call of the module in its variable `self`.
MODULE_CALL_CODE = nn.Module._wrapped_call_impl.__code__


def has_forward_hooks(module: nn.Module) -> bool:
    """Return whether this module itself has forward hooks or forward pre-hooks."""
    return bool(module._forward_hooks or module._forward_pre_hooks)


def has_global_hooks() -> bool:
    """Return whether forward hooks are registered for all modules."""
    registry = nn.modules.module
    return bool(registry._global_forward_hooks or registry._global_forward_pre_hooks)
