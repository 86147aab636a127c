"""Estimate a traced graph's memory and time in eager, by running it once on fake tensors."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import fx

from compile_budget.capture.trace import Trace
from compile_budget.compat.autograd import autocast_now, real_tensors
from compile_budget.compat.private import (
    DisableAutocast,
    FakeTensor,
    OpOverload,
    TorchDispatchMode,
    enable_python_dispatcher,
    tree_leaves,
    tree_map_only,
)
from compile_budget.device import device_at
from compile_budget.device.protocol import Device
from compile_budget.ir.formulas import Formulas, Size, expression_of, formulas_of
from compile_budget.ir.hazards import Hazard, hazard_of, is_view
from compile_budget.ir.sizes import Layouts, described, tensors_in
from compile_budget.pipeline.caching import disk_cached
from compile_budget.planning.footprint import Footprint
from compile_budget.scratch.calls import call_of
from compile_budget.scratch.workspace import workspace_of
from compile_budget.translate.opcosts import cost_of
from compile_budget.verify.prediction import Caller, Work

# A rough overhead of Python and the dispatcher. It makes compiled code win where the two would tie,
# and is too small to matter for large kernels.
_DISPATCH_SECONDS_PER_OP = 5e-6


@dataclass(frozen=True, eq=False)
class EagerEstimate:
    """The memory and work of a graph in eager, for a call of any size.

    In `kept`, `forward` and `backward`, each row is one moment, and each column counts the live
    tensors of one of the `sizes`.
    """

    sizes: Formulas
    is_fixed: np.ndarray  # by size: whether it stays the same when the batch is scaled up
    kept: np.ndarray
    forward: np.ndarray
    backward: np.ndarray
    work: Work
    hazards: frozenset[Hazard]
    changing: Sequence[int]  # the positions of the inputs that the graph overwrites
    place: torch.device

    def footprint(self, size: Size, caller: Caller, is_replanned: bool = False) -> Footprint:
        device, scales = device_at(self.place), np.where(self.is_fixed, 1, size.scale).tolist()
        sizes = [int(x * scale) for x, scale in zip(self.sizes(size.values), scales, strict=True)]
        most = np.array([x and device.rounded(x) + device.slack(x) for x in sizes])
        parts = (self.kept, self.forward, self.backward, self.backward)
        return Footprint(*(int((part @ most).max(initial=0)) for part in parts))


def eager_estimate(trace: Trace, device: Device, allowance: int) -> EagerEstimate:
    """Return the trace's estimate, from the cache if it is there.

    A trial run that finds a kernel's scratch memory may take `allowance` bytes.
    """
    code = [part.code for part in trace.module.modules() if isinstance(part, fx.GraphModule)]
    inputs = [
        (x.shape, x.stride(), x.dtype, x.device, x.requires_grad, type(x))
        if isinstance(x, torch.Tensor)
        else x
        for x in trace.inputs
    ]
    cuda: Any = torch.backends.cuda
    attention = cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.cudnn_sdp_enabled()
    modes = torch.is_grad_enabled(), autocast_now(device.place.type), attention
    key = repr((code, inputs, modes, device.label, device.kernel_settings(), device.rates))
    with trace.resumed(trace.size_of(trace.inputs)):
        return disk_cached(key, lambda: _estimate(trace, device, allowance))


def _estimate(trace: Trace, device: Device, allowance: int) -> EagerEstimate:
    inputs, recorder = [*trace.inputs], _EagerRecorder(device)
    mode: Any = next(x.fake_mode for x in inputs if isinstance(x, FakeTensor))
    last_saved = 0

    def pack(tensor: torch.Tensor) -> torch.Tensor:
        nonlocal last_saved
        last_saved = len(recorder.ops)
        return tensor.detach()

    with (
        mode,
        mode.shape_env.suppress_guards(),
        enable_python_dispatcher(),
        torch.autocast(**autocast_now(device.place.type, cache_enabled=False)),
    ):
        versions = [getattr(x, "_version", None) for x in inputs]
        differentiable = [x for x in inputs if isinstance(x, torch.Tensor) and x.requires_grad]
        with recorder, torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            outputs = [
                x for x in tree_leaves(trace.in_eager(*inputs)) if isinstance(x, torch.Tensor)
            ]
        boundary, forward_ops = len(recorder.moments), len(recorder.ops)
        returned = {x.untyped_storage()._cdata for x in outputs}
        kept = [column for key, column in recorder.live.items() if key not in returned]
        changing = [i for i, x in enumerate(inputs) if getattr(x, "_version", None) != versions[i]]
        edges = [torch.autograd.graph.get_gradient_edge(x) for x in outputs if x.grad_fn]
        incoming = [torch.empty_like(x) for x in outputs if x.grad_fn]
        del outputs
        if edges and differentiable:
            with (
                recorder,
                DisableAutocast(),
                torch.autograd.set_multithreading_enabled(False),
            ):
                torch.autograd.grad(edges, differentiable, incoming, allow_unused=True)
    with real_tensors():
        costs = [recorder.cost_of(*each, allowance) for each in recorder.ops]
    seconds, flops = ([each[part] for each in costs] for part in (0, 1))
    elements, replayed = trace.size_of(trace.inputs).elements, min(last_saved, forward_ops)
    weights = {expression_of(x.nbytes) for x in inputs if isinstance(x, torch.nn.Parameter)}
    return EagerEstimate(
        sizes=formulas_of(recorder.columns),
        is_fixed=np.array([size in weights for size in recorder.columns], bool),
        kept=recorder.counts([kept]),
        forward=recorder.counts(recorder.moments[:boundary]),
        backward=recorder.counts(recorder.moments[boundary:]),
        work=Work(
            elements,
            sum(seconds),
            sum(seconds[:replayed]),
            sum(flops),
            0,
            sum(flops[:replayed]),
            sum(
                x
                for x, (node, *_) in zip(flops, recorder.ops, strict=True)
                if "attention" in str(node.target)
            ),
            recorder.dtype_of(recorder.ops[flops.index(max(flops))][0]) if any(flops) else None,
        ),
        hazards=frozenset(filter(None, (_hazard_of(node) for node, *_ in recorder.ops))),
        changing=changing,
        place=device.place,
    )


def _hazard_of(node: Any) -> Hazard | None:
    """Return the op's hazard. A custom op that writes in place may do more, so it is opaque."""
    hazard = hazard_of(node)
    return Hazard.OPAQUE if hazard is Hazard.EFFECT and node.target.namespace != "aten" else hazard


class _EagerRecorder(TorchDispatchMode):
    """A dispatch mode that records each op as an FX node, with the storages alive after it."""

    supports_higher_order_operators = True

    def __init__(self, device: Device) -> None:
        super().__init__()
        self._device, self._graph, self._layouts = device, fx.Graph(), Layouts()
        self.columns: dict[Any, int] = {}  # by a size's expression
        self.live: dict[int, int] = {}  # each storage's column
        self.moments: list[list[int]] = []
        self.ops: list[tuple[fx.Node, list[int], Any]] = []  # node, moment, elements of its result

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        results = [x for x in tree_leaves(result) if isinstance(x, torch.Tensor)]
        if not (results and isinstance(op, OpOverload)):
            return result
        given = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        known = {x.untyped_storage()._cdata for x in given}
        for storage in (x.untyped_storage() for x in results if x.device == self._device.place):
            if storage._cdata not in known and storage._cdata not in self.live:
                self.live[storage._cdata] = self._column(expression_of(storage.nbytes()))
                weakref.finalize(storage, self.live.pop, storage._cdata).atexit = False
        arguments = tree_map_only(
            (torch.Tensor, torch.SymInt), self._node_for, (args, kwargs or {})
        )
        node = self._graph.call_function(op, *arguments)
        self._layouts[node] = described(result)
        if not is_view(node):
            self.moments.append([*self.live.values()])
            self.ops.append((node, self.moments[-1], results[0].numel()))
        return result

    def dtype_of(self, node: fx.Node) -> torch.dtype:
        return tensors_in(self._layouts[node])[0].dtype

    def _node_for(self, value: Any) -> fx.Node:
        node = self._graph.placeholder("operand")
        self._layouts[node] = described(value)
        return node

    def _column(self, size: Any) -> int:
        return self.columns.setdefault(size, len(self.columns))

    def cost_of(
        self, node: fx.Node, moment: list[int], elements: Any, allowance: int
    ) -> tuple[float, int]:
        """Return an op's seconds and FLOPs, and add its scratch memory to its moment.

        The scratch memory is taken to grow in proportion to the `elements` of the result.
        """
        args, kwargs = fx.map_arg((node.args, node.kwargs), self._layouts.__getitem__)
        call = call_of(node.target, args, kwargs, self._layouts[node])  # type: ignore[arg-type]
        if scratch := workspace_of(call, allowance).scratch.bytes:
            size = expression_of(elements) * scratch / max(described(elements), 1)
            moment.append(self._column(size.evalf()))
        cost = cost_of(node, self._layouts, self._device, fuses=False)
        return cost.seconds + _DISPATCH_SECONDS_PER_OP, cost.flops

    def counts(self, moments: Sequence[Sequence[int]]) -> np.ndarray:
        """Return a matrix of the live tensors of each size, with a row for each distinct moment."""
        rows = [np.bincount(np.array(each, int), minlength=len(self.columns)) for each in moments]
        return np.unique(np.array(rows, int).reshape(len(rows), len(self.columns)), axis=0)
