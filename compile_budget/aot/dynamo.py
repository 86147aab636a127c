"""What Dynamo knows about a compile but does not pass to a backend."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from types import CodeType
from typing import Any

import torch
from torch import fx, nn
from torch._dynamo.eval_frame import OptimizedModule
from torch._dynamo.symbolic_convert import tls

from compile_budget.aot.provenance import ModuleNames, dotted
from compile_budget.errors import UsageError
from compile_budget.options import Options

Resolver = Callable[[Mapping[str, Any]], Options]


@dataclass(frozen=True)
class Subject:
    """What is being compiled."""

    name: str
    names: ModuleNames
    modules: list[str] | None  # every module of the model, if there is a model
    # The inputs that are buffers, if more of the forward runs after this graph and may update them.
    exposed_buffers: Sequence[int]


def _callers(code: CodeType) -> Iterator[Any]:
    """The `self` of each running call of a method, innermost first."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code is code:
            yield frame.f_locals["self"]
        frame = frame.f_back


def _compiled_model() -> nn.Module | None:
    for module in _callers(nn.Module._wrapped_call_impl.__code__):
        if isinstance(module, OptimizedModule):
            return module._orig_mod
        if module._compiled_call_impl is not None:
            return module
    return None


def subject_of(module: fx.GraphModule, inputs: Sequence[Any]) -> Subject:
    tracer = getattr(tls, "current_tx", None)
    variables = tracer.f_locals if tracer else {}
    # Dynamo's wrapper for torch.nn's own modules calls them `fn`, and a decorator gets `args`.
    positional = variables.get("args")
    first = positional[0] if isinstance(positional, tuple) and positional else None
    candidates = (variables.get("self"), variables.get("fn"), first)
    traced = next((value for value in candidates if isinstance(value, nn.Module)), None)
    model = _compiled_model()
    model = traced if model is None else model
    modules = {} if model is None else dict(model.named_modules())
    by_id = {str(id(child)): path for path, child in modules.items()}
    owner_by_id = {
        id(tensor): path
        for path, child in reversed(modules.items())
        for tensor in (*child.parameters(recurse=False), *child.buffers(recurse=False))
    }
    placeholders = module.graph.find_nodes(op="placeholder")
    sources = [getattr(getattr(node, "_dynamo_source", None), "name", "") for node in placeholders]
    owners = [
        owner_by_id.get(id(value), _owner_in(source))
        for value, source in zip(inputs, sources, strict=False)
    ]
    names = ModuleNames(by_id, by_id.get(str(id(traced)), ""), owners)

    ends_in_break = getattr(getattr(module, "compile_subgraph_reason", None), "graph_break", False)
    exposed = [
        index
        for index, source in enumerate(sources if ends_in_break or traced is not model else ())
        if "._buffers[" in source
    ]
    if model is not None:
        return Subject(type(model).__name__, names, list(modules), exposed)
    return Subject(tracer.f_code.co_name if tracer else "graph", names, None, exposed)


def _owner_in(source: str) -> str:
    is_state = "._parameters[" in source or "._buffers[" in source
    return dotted(source).rpartition(".")[0] if is_state else ""


class _Settled(dict[str, Any]):
    """A compile's keyword arguments, compared by the options that they stood for."""

    def __init__(self, arguments: Mapping[str, Any], resolve: Resolver) -> None:
        super().__init__(arguments)
        self.resolve, self.options = resolve, resolve(arguments)

    def __eq__(self, other: Any) -> bool:
        if isinstance(other, _Settled):
            return self.options == other.options
        try:
            return self.options == self.resolve(other)
        except UsageError:
            return False  # Dynamo then calls the backend, which reports it.


def settled_options(arguments: Mapping[str, Any], resolve: Resolver) -> Options:
    """Fix a compiled model's options when it first compiles.

    Dynamo reuses code when two `torch.compile` calls have equal arguments. A dict that was
    edited in between, or a changed global budget, would then be ignored without a word.
    """
    wrapper = next(_callers(torch._TorchCompileWrapper.__call__.__code__), None)
    if wrapper is None or dict(wrapper.kwargs) != arguments:
        return resolve(arguments)
    if not isinstance(wrapper.kwargs, _Settled):
        wrapper.kwargs = _Settled(arguments, resolve)
    return wrapper.kwargs.options


@contextmanager
def many_variants() -> Iterator[None]:
    """Let a sweep compile one model many ways. By default the ninth runs uncompiled."""
    torch._dynamo.reset()
    with torch._dynamo.config.patch(
        recompile_limit=4096,
        accumulated_recompile_limit=4096,
        fail_on_recompile_limit_hit=True,
        suppress_errors=False,
        # Otherwise bookkeeping in a block's forward breaks the checkpointed baseline's graph.
        skip_fwd_side_effects_in_bwd_under_checkpoint=True,
    ):
        yield
