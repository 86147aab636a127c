"""The exceptions that users may see."""


class UsageError(ValueError):
    """The user's input is invalid. The message names the cause and the remedy."""


class BudgetError(RuntimeError):
    """The memory limit cannot be met and `on_miss` is "error"."""


class UnsafePartitionError(RuntimeError):
    """A partition was refused because its backward would not reproduce its forward."""


class SharedKernelError(RuntimeError):
    """A graph with shared kernels failed to compile. `__cause__` holds the original error."""


class UnsupportedTorchError(ImportError):
    """This torch lacks a private name that we depend on, or no longer calls one of our hooks."""
