"""The exceptions that users may see."""


class UsageError(ValueError):
    """Bad input. The message names the cause and the remedy."""


class BudgetError(RuntimeError):
    """The memory limit cannot be met and `on_miss` is "error"."""


class UnsafePartitionError(RuntimeError):
    """A backward would not reproduce its forward, so it is not handed out."""


class SharedKernelError(RuntimeError):
    """A graph with routines did not compile. Its cause says why."""


class UnsupportedTorchError(ImportError):
    """This torch lacks a private name that we rest on, or no longer calls one of our hooks."""
