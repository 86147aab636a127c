"""Collect what Dynamo knows about a graph but does not pass to a backend."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx, nn

from compile_budget.capture.signature import (
    batch_inputs,
    batch_sizes,
    is_state,
    signature_of,
    source_of,
)
from compile_budget.compat.dynamo import current_compile_call, frames
from compile_budget.compat.modules import MODULE_CALL_CODE
from compile_budget.compat.private import OptimizedModule, dynamo_tls
from compile_budget.ir.provenance import ModuleNames, dotted
from compile_budget.ir.sizes import concrete, gradient_bytes, sizes_of
from compile_budget.planning.graph import Freed
from compile_budget.planning.quotas import Signature

# A gradient hook is assumed to run an optimizer. Unless it is fused, Adam allocates this many
# temporaries of the gradient's size to update one weight.
_HOOK_TEMPORARIES_PER_GRADIENT = 2


@dataclass(frozen=True)
class Capture:
    """The facts about one Dynamo graph, and the model around it, that later stages need.

    Inputs are identified by their positions among the graph's placeholders.
    """

    name: str
    step_name: str  # the name of the outermost model
    blocks: list[str]  # the modules of that model that are compiled one by one
    names: ModuleNames
    modules: list[str] | None  # every module of the model, if there is a model
    # The inputs that are buffers, if more of the forward runs after this graph and may update them.
    exposed_buffers: Sequence[int]
    buffers: Sequence[int]  # all the inputs that are buffers
    signature: Signature
    owners: Sequence[object]  # what outlives a recompile: the running models, outermost first
    is_part: bool  # Other code of the same step holds activations too.
    starts_late: bool  # Such code may have run before this graph.
    is_stackable: bool  # An output has an input's shape, so this may be one of many calls.
    is_block: bool  # It is one of many, so its own peak matters less than what it saves.
    # How many calls of this graph, and of graphs like it, wait for their backward together.
    likely_calls: int
    parameters: Mapping[int, str]  # the names of the trained parameters, by position
    parameter_bytes: int  # the size of their gradients
    dtype: str | None  # the dtype of the first trained parameter
    hooked: Freed  # the parameters with a post-accumulate-grad hook
    # If there are such hooks, the frozen parameters that may be an EMA of the trained ones.
    ema_parameters: Sequence[int]
    leaves: Sequence[int]  # the inputs whose `.grad` may alias the gradient that we return
    batch: Sequence[torch.Tensor]  # the traced inputs that are not parameters or buffers
    sizes: Mapping[int, Sequence[Any]]  # the batch's shapes as traced, by position
    declared_sizes: Sequence[tuple[torch.SymInt, int]]  # from mark_dynamic(max=...)
    lazy: int | str  # how many outputs are computed only when they are read, or why none is

    def by_position(self, ranked: Freed) -> Freed:
        """Convert indices among the trained parameters to positions among the graph's inputs."""
        positions = dict(enumerate(self.parameters))
        return tuple((positions[rank], size) for rank, size in ranked if rank in positions)

    def by_rank(self, freed: Freed) -> Freed:
        """Convert positions among the graph's inputs to indices among the trained parameters."""
        ranks = {position: rank for rank, position in enumerate(self.parameters)}
        return tuple((ranks[position], size) for position, size in freed)

    @property
    def shapes(self) -> str:
        """The batch's shapes as text for the log, such as "8x512, 8"."""
        return ", ".join("x".join(str(concrete(size)) for size in sizes_of(x)) for x in self.batch)


def running_calls() -> list[nn.Module]:
    """Return the modules whose call is on the Python stack, innermost first."""
    code = MODULE_CALL_CODE
    return [frame.f_locals["self"] for frame in frames() if frame.f_code is code]


def is_compiled(module: nn.Module) -> bool:
    """Return whether the module came from `torch.compile`, or had its `compile` method called."""
    return isinstance(module, OptimizedModule) or bool(vars(module).get("_compiled_call_impl"))


def _unwrapped(module: nn.Module) -> nn.Module:
    return module._orig_mod if isinstance(module, OptimizedModule) else module


def _traced_module() -> nn.Module | None:
    variables = getattr(getattr(dynamo_tls, "current_tx", None), "f_locals", {})
    # Dynamo's wrapper for torch.nn's own modules calls them `fn`, and a decorator gets `args`.
    positional = variables.get("args")
    first = positional[0] if isinstance(positional, tuple) and positional else None
    candidates = (variables.get("self"), variables.get("fn"), first)
    return next((value for value in candidates if isinstance(value, nn.Module)), None)


def running_models() -> list[nn.Module]:
    """Return the modules being called or traced, outermost first and without compile wrappers."""
    models = (*map(_unwrapped, reversed(running_calls())), _traced_module())
    return list({id(model): model for model in models if model is not None}.values())


def models_in_graph() -> list[nn.Module]:
    """Return the running models, then others that the traced code reached, as from a lambda."""
    tracer = getattr(dynamo_tls, "current_tx", None)
    seen = tracer.output.side_effects.keepalive if tracer else ()
    running = running_models()
    models = [*running, *(_unwrapped(x) for x in seen if issubclass(type(x), nn.Module))]
    inner = {id(child) for model in models for child in model.children()}
    roots = (model for model in models if id(model) not in inner)
    return list({id(model): model for model in (*running, *roots)}.values())


def capture_of(
    module: fx.GraphModule, inputs: Sequence[Any], lazy: int | str, model: nn.Module | None = None
) -> Capture:
    """Describe the graph that Dynamo has passed to the backend with these example inputs.

    Module paths are relative to `model`, which defaults to the module that was compiled. `lazy` is
    stored as `Capture.lazy`.
    """
    tracer, traced = getattr(dynamo_tls, "current_tx", None), _traced_module()
    if model is None:
        model = next(map(_unwrapped, filter(is_compiled, running_calls())), traced)
    modules = {} if model is None else dict(model.named_modules())
    by_id = {str(id(child)): path for path, child in modules.items()}
    owner_by_id = {
        id(tensor): path
        for path, child in reversed(modules.items())
        for tensor in (*child.parameters(recurse=False), *child.buffers(recurse=False))
    }
    sources = list(map(source_of, module.graph.find_nodes(op="placeholder")))
    owners = [
        owner_by_id.get(id(value), dotted(source).rpartition(".")[0] if is_state(source) else "")
        for value, source in zip(inputs, sources, strict=False)
    ]
    ends_in_break = getattr(getattr(module, "compile_subgraph_reason", None), "graph_break", False)
    buffers = [index for index, source in enumerate(sources) if "._buffers[" in source]
    models = running_models()
    has_history = any(isinstance(x, torch.Tensor) and x.grad_fn is not None for x in inputs)
    is_inside = model is not None and _trainable_count(models[0]) > _trainable_count(model)
    is_part = ends_in_break or has_history or is_inside
    # A submodule with at most half of the trained parameters is taken to be one of several.
    is_small = (
        model is not None
        and _trainable_count(models[0]) >= 2 * _trainable_count(model)
        and is_inside
    )
    is_stackable = _is_stackable(module)
    trained = {
        i: x for i, x in enumerate(inputs) if isinstance(x, nn.Parameter) and x.requires_grad
    }
    named = {} if model is None else {id(x): name for name, x in model.named_parameters()}
    hooked = {position: x for position, x in trained.items() if x._post_accumulate_grad_hooks}
    shapes = {x.shape for x in hooked.values()}
    tensors = {position: x for position, x in enumerate(inputs) if isinstance(x, torch.Tensor)}
    frozen = (i for i, x in tensors.items() if isinstance(x, nn.Parameter) and i not in trained)
    graph_parameters = sum(isinstance(x, nn.Parameter) for x in inputs)
    model_parameters = len([*models[0].parameters()]) if models else 0
    return Capture(
        name=_display_name(model, tracer),
        step_name=_display_name(models[0] if models else None, tracer),
        blocks=_compiled_blocks(models),
        names=ModuleNames(by_id, by_id.get(str(id(traced)), ""), owners),
        modules=None if model is None else list(modules),
        exposed_buffers=buffers if ends_in_break or traced is not model else [],
        buffers=buffers,
        signature=signature_of(module, owners),
        owners=[owner for owner in (*models, current_compile_call()) if owner is not None],
        is_part=is_part,
        starts_late=has_history or is_inside,
        is_stackable=is_stackable,
        is_block=is_small or (is_part and is_stackable),
        likely_calls=max(
            round(model_parameters / (graph_parameters or model_parameters or 1)), 1 + is_stackable
        ),
        parameters={i: named.get(id(x)) or dotted(sources[i]) for i, x in trained.items()},
        parameter_bytes=gradient_bytes(inputs),
        dtype=next((str(x.dtype).removeprefix("torch.") for x in trained.values()), None),
        hooked=tuple(
            (i, _HOOK_TEMPORARIES_PER_GRADIENT * gradient_bytes([x])) for i, x in hooked.items()
        ),
        ema_parameters=[position for position in frozen if inputs[position].shape in shapes],
        leaves=[position for position, x in tensors.items() if x.is_leaf and x.requires_grad],
        batch=[*batch_inputs(module).values()],
        sizes=batch_sizes(module),
        declared_sizes=list(_declared_sizes(tracer)),
        lazy=lazy,
    )


def _compiled_blocks(models: Sequence[nn.Module]) -> list[str]:
    children = models[0].named_modules(remove_duplicate=False) if models else ()
    return [path for path, child in children if path and is_compiled(child)]


def _is_stackable(module: fx.GraphModule) -> bool:
    """Return whether an output has the shape of a batch input, where both require a gradient."""

    def shapes(values: Iterable[Any]) -> set[str]:
        tensors = (x for x in values if isinstance(x, torch.Tensor) and x.requires_grad)
        return {str(sizes_of(x)) for x in tensors}  # Comparing text adds no guard.

    outputs = (
        node.meta.get("example_value") for node in module.graph.output_node().all_input_nodes
    )
    return bool(shapes(batch_inputs(module).values()) & shapes(outputs))


def _display_name(model: nn.Module | None, tracer: Any) -> str:
    if isinstance(model, nn.parallel.DistributedDataParallel):
        model = _unwrapped(model.module)
    if model is not None:
        return type(model).__name__
    return tracer.f_code.co_name if tracer else "graph"


def _trainable_count(model: nn.Module) -> int:
    return sum(parameter.requires_grad for parameter in model.parameters())


def _declared_sizes(tracer: Any) -> Iterator[tuple[torch.SymInt, int]]:
    """Yield each dynamic size that the user gave a maximum, with that maximum.

    A symbol's own range will not do, because guards narrow it too, to sizes that no batch has.
    """
    for tracked in tracer.output.tracked_fakes if tracer else ():
        for dimension, rule in enumerate(getattr(tracked.symbolic_context, "constraint_sizes", ())):
            size, bounds = tracked.fake.shape[dimension], getattr(rule, "vr", None)
            if isinstance(size, torch.SymInt) and bounds is not None and bounds.upper.is_Integer:
                yield size, int(bounds.upper)
