"""Turn a workload's name on the command line into a model, a batch and a loss."""

from __future__ import annotations

import importlib
import inspect
import sys
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import nn

from compile_budget.capture.frame import is_compiled
from compile_budget.compat.private import tree_leaves, tree_map
from compile_budget.device.meter import gpus
from compile_budget.errors import UsageError
from compile_budget.tools.bench import models

DTYPES = ("float32", "bfloat16", "float16", "float64")
_WORKLOAD_FORMS = (
    f"a built-in ({', '.join(models.BUILTINS)}), hf:<model id or folder>, "
    "file.py:function or module:function"
)


@dataclass(frozen=True)
class Sizing:
    """The sizes, device and dtype that the user asked for. None keeps the workload's own."""

    batch_size: int | None = None
    length: int | None = None
    device: str | None = None
    dtype: str | None = None

    def __post_init__(self) -> None:
        for name, size in (("batch_size", self.batch_size), ("length", self.length)):
            if size is not None and (type(size) is not int or size < 1):
                raise UsageError(f"{name} must be a whole number of at least 1, got {size!r}.")
        if self.dtype is not None and self.dtype not in DTYPES:
            raise UsageError(f"Unknown --dtype {self.dtype!r}. Choose from: {', '.join(DTYPES)}.")
        devices = ["cpu", "cuda", *map(str, gpus())] if gpus() else ["cpu"]
        if self.device is not None and self.device not in devices:
            raise UsageError(
                f"--device {self.device!r} is not available. Choose from: {', '.join(devices)}."
            )


@dataclass(frozen=True)
class Workload:
    """A model with one batch of inputs, a loss function, and optionally an optimizer."""

    name: str
    model: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    loss_fn: Callable[[Any], torch.Tensor]
    optimizer: torch.optim.Optimizer | None = None

    @property
    def tensors(self) -> list[torch.Tensor]:
        """The tensors among the inputs."""
        return [x for x in tree_leaves((self.args, self.kwargs)) if isinstance(x, torch.Tensor)]

    @property
    def device(self) -> torch.device:
        return next(self.model.parameters()).device

    @property
    def shapes(self) -> str:
        return ", ".join("x".join(map(str, tensor.shape)) for tensor in self.tensors)

    def step(self, forward: Callable[..., Any]) -> torch.Tensor:
        """Run one forward and backward through `forward`, and return the loss.

        The output stays alive during the backward, as in most training loops.
        """
        output = forward(*self.args, **self.kwargs)
        loss = self.loss_fn(output)
        loss.backward()
        return loss.detach()

    def clear_gradients(self) -> None:
        for tensor in (*self.model.parameters(), *self.tensors):
            tensor.grad = None


@contextmanager
def restored(tensors: Sequence[torch.Tensor]) -> Iterator[None]:
    """Restore the values of `tensors` on exit, from copies that are kept on the CPU."""
    before = [tensor.detach().to("cpu", copy=True) for tensor in tensors]
    try:
        yield
    finally:
        with torch.no_grad():
            for tensor, original in zip(tensors, before, strict=True):
                tensor.copy_(original)


@contextmanager
def left_as_found(workload: Workload) -> Iterator[None]:
    """Restore the model's buffers and gradients on exit, so that steps inside leave no trace."""
    gradients = [(parameter, parameter.grad) for parameter in workload.model.parameters()]
    try:
        with restored(list(workload.model.buffers())):
            yield
    finally:
        for parameter, gradient in gradients:
            parameter.grad = gradient


class DefaultLoss:
    """A loss function that takes the output's `loss`, or else averages it or its first entry."""

    took_a_mean = False

    def __call__(self, output: Any) -> torch.Tensor:
        loss = getattr(output, "loss", None)
        if loss is not None:
            output = loss
        elif isinstance(output, Mapping) and output:
            output = output.get("loss", next(iter(output.values())))
        elif isinstance(output, (tuple, list)) and output:
            output = output[0]
        if not isinstance(output, torch.Tensor):
            raise UsageError(
                f"Cannot make a loss from a {type(output).__name__}. "
                "Return (model, inputs, loss_fn) from the workload's function."
            )
        self.took_a_mean = output.ndim > 0
        return output.mean() if output.ndim else output


def find(source: Any, sizing: Sizing) -> Callable[[], Workload]:
    """Check `source` now, and return a function that builds the workload when it is needed.

    `source` is a name as on the command line, a workload's function, or what such a function
    returns.
    """
    if isinstance(source, str):
        name, build = source, _builder(source, sizing)
    elif callable(source) and not isinstance(source, nn.Module):
        name = getattr(source, "__name__", "workload")
        build = _bind_sizes(name, source, sizing)
    elif sizing.batch_size or sizing.length:
        raise UsageError(
            "batch_size, length, max_batch and max_length need a function that builds the "
            "workload and takes the size as a keyword. Pass that, not a model and its inputs."
        )
    else:
        is_tuple = isinstance(source, tuple) and source
        name, build = type(source[0]).__name__ if is_tuple else "The workload", lambda: source

    def load() -> Workload:
        torch.manual_seed(0)
        return _assemble(name, build(), sizing)

    return load


def default_sizes(function: Callable[..., Any]) -> dict[str, int]:
    """Return the defaults of the sizes that a workload's own function takes."""
    given = inspect.signature(function).parameters
    sizes = (given[name] for name in ("batch_size", "length") if name in given)
    return {each.name: each.default for each in sizes if type(each.default) is int}


def _builder(spec: str, sizing: Sizing) -> Callable[[], Any]:
    if spec in models.BUILTINS:
        builtin = models.BUILTINS[spec]
        return lambda: builtin.build(
            sizing.batch_size or builtin.batch_size, sizing.length or builtin.length
        )
    if spec.startswith("hf:") and spec != "hf:":
        return lambda: models.pretrained(spec.removeprefix("hf:"), sizing.batch_size, sizing.length)
    return _bind_sizes(spec, function_of(spec), sizing)


def function_of(spec: str) -> Callable[..., Any]:
    """Import and return the function that "file.py:function" or "module:function" names."""
    source, _, name = spec.rpartition(":")
    if not source or not name:
        raise UsageError(f"Unknown workload {spec!r}. Give {_WORKLOAD_FORMS}.")
    function = _namespace(source).get(name)
    if not callable(function):
        raise UsageError(
            f"{source} has no function named {name!r}. Check the name after the colon."
        )
    return function  # type: ignore[no-any-return]


def _bind_sizes(spec: str, function: Callable[..., Any], sizing: Sizing) -> Callable[[], Any]:
    """Check that `function` takes the sizes asked for, and return it with those bound."""
    asked = {"batch_size": sizing.batch_size, "length": sizing.length}
    given = {key: value for key, value in asked.items() if value is not None}
    try:
        inspect.signature(function).bind(**given)
    except TypeError as error:
        raise UsageError(
            f"Cannot call {spec}: {error}. --batch-size, --length and their maxima pass the "
            "keyword arguments batch_size and length; every other parameter needs a default."
        ) from error
    return lambda: function(**given)


def _namespace(source: str) -> dict[str, Any]:
    """Load the user's code so that it imports its neighbours, as it would under `python`."""
    if source.endswith(".py"):
        path = Path(source).resolve()
        if not path.is_file():
            raise UsageError(f"There is no file {source}. Give {_WORKLOAD_FORMS}.")
        sys.path.insert(0, str(path.parent))
        # Dynamo imports a function's module by its name, so that must last and be the file's own.
        name = f"compile_budget_workload_{uuid.uuid4().hex}"
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = str(path)
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
        return vars(module)
    sys.path.insert(0, str(Path.cwd()))
    try:
        return vars(importlib.import_module(source))
    except ModuleNotFoundError as error:
        raise UsageError(f"Cannot import {source}: {error}. Give {_WORKLOAD_FORMS}.") from error


def _assemble(spec: str, parts: Any, sizing: Sizing) -> Workload:
    """Check what a workload's function returned, and move it to the device and dtype asked."""
    given: list[Any] = [*parts] if isinstance(parts, tuple) and len(parts) in (2, 3, 4) else []
    model, inputs, loss_fn, optimizer = given + [None] * (4 - len(given))
    if not (isinstance(model, nn.Module) and isinstance(optimizer, torch.optim.Optimizer | None)):
        raise UsageError(
            f"{spec} must give (model, inputs) or (model, inputs, loss_fn), "
            "where model is a torch.nn.Module. An optimizer may follow loss_fn."
        )
    if any(map(is_compiled, model.modules())):
        raise UsageError(
            f"{spec} gives a model that is already compiled. Give the plain model; "
            "--per-block compiles its blocks one by one."
        )
    loss_fn = DefaultLoss() if loss_fn is None else loss_fn
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise UsageError(f"{spec} has nothing to train. Leave at least one parameter unfrozen.")
    dtype = getattr(torch, sizing.dtype) if sizing.dtype else None

    def move(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        moved = value.detach().to(sizing.device, dtype if value.is_floating_point() else None)
        return moved.requires_grad_(value.requires_grad)

    model.to(device=sizing.device, dtype=dtype)
    if spec.startswith("hf:"):
        model.train()
    if isinstance(inputs, Mapping):
        return Workload(spec, model, (), tree_map(move, dict(inputs)), loss_fn, optimizer)
    args = inputs if isinstance(inputs, (tuple, list)) else (inputs,)
    return Workload(spec, model, tree_map(move, tuple(args)), {}, loss_fn, optimizer)
