"""Note what ops on tensors without values allocate and free, and which kernels they call."""

from __future__ import annotations

import itertools
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from compile_budget.compat.private import OpOverload, TorchDispatchMode, tree_leaves
from compile_budget.device import device_at
from compile_budget.device.layout import Layout
from compile_budget.device.protocol import Change
from compile_budget.ir.sizes import Layouts, described, layout_of
from compile_budget.ir.tiles import TILES, Body, Function, bodies, run_tiles
from compile_budget.ir.transfers import ARRIVED
from compile_budget.scratch.calls import KernelCall, call_of, with_operands

_ITEM = torch.ops.aten._local_scalar_dense.default


class Allocation:
    """Hangs on a storage, and so ends with the last tensor that looks at it."""

    def __init__(self, ledger: Ledger, size: int) -> None:
        self.number, self.bytes, self._events = next(ledger.numbers), size, ledger.events
        self._events.append(Change(self.number, size))

    def __del__(self) -> None:
        self._events.append(Change(self.number, -self.bytes))


def block_of(tensor: Any) -> Allocation | None:
    """None for what was there before the step."""
    return getattr(tensor.untyped_storage(), "block", None) if _is_strided(tensor) else None


class Ledger(TorchDispatchMode):
    """To be entered inside a fake mode."""

    supports_higher_order_operators = True

    def __init__(self, place: torch.device, dry: Callable[[Body], Function]) -> None:
        """`dry` gives what runs in the place of a loop's body."""
        super().__init__()
        self._dry = dry
        self.events: list[Change | KernelCall] = []
        self.numbers = itertools.count()
        self._place, self._is_paused = place, False
        self._planned: dict[Any, deque[Any]] = {}

    def expect(self, graph: fx.Graph) -> None:
        """Results that depend on data are given the sizes that were planned for."""
        layouts, self._planned = Layouts(), defaultdict(deque)
        for node in graph.nodes:
            if node.meta.get("unbacked_bindings") and not getattr(node.target, "is_view", False):
                self._planned[node.target].append(layouts[node])

    def resident(self, layout: Layout) -> torch.Tensor:
        self._is_paused = True
        try:
            return layout.blank()
        finally:
            self._is_paused = False

    def reinterpreted(self, tensor: Any, shape: Any, strides: Any, _: int = 0) -> torch.Tensor:
        """Not a true view: sizes that depend on data are all at their bounds, and may overrun."""
        view = self.resident(Layout(tuple(shape), tuple(strides), tensor.dtype, tensor.device))
        view.untyped_storage().block = block_of(tensor)  # type: ignore[attr-defined]
        return view

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_op = isinstance(op, OpOverload)
        if self._is_paused or (is_op and (op.is_view or op.namespace == "prim")):
            return op(*args, **kwargs)
        if op is TILES:
            with self:  # Later tiles are no larger than the first, and do what the second does.
                digest, most_rows, operands, scalars = args
                body = bodies[digest]
                return run_tiles(body, self._dry(body), most_rows, operands, scalars, stop_after=2)
        result = self._result(op, args, kwargs)
        given = {id(x.untyped_storage()) for x in tree_leaves((args, kwargs)) if _is_strided(x)}
        made, aside = [], None
        for tensor in filter(_is_strided, tree_leaves(result)):
            storage = tensor.untyped_storage()
            if id(storage) not in given and tensor.device == self._place and not block_of(tensor):
                storage.block = Allocation(self, storage.nbytes())
                made.append(layout_of(tensor))
        if not is_op:  # The wrappers that replay random numbers are handed the kernel.
            inner = next((i for i, arg in enumerate(args) if isinstance(arg, OpOverload)), None)
            if inner is None:
                return result
            if op.name() == "run_with_rng_state":  # It sets the current state aside.
                aside = Allocation(self, 2 * device_at(self._place).rng_state_bytes)
            op, args = args[inner], args[inner + 1 :]
        if op is not torch.ops.aten._unsafe_view.default and op.namespace != "compile_budget":
            named = {name: described(value) for name, value in kwargs.items()}
            self.events.append(call_of(op, described(args), named, made))
        del aside
        return result

    def _result(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if self._planned.get(op):
            return with_operands(self._planned[op].popleft(), Layout.blank)
        if op is _ITEM:
            return 0
        if isinstance(op, OpOverload):
            if not op._schema.returns:
                return None
            if op._opname == "wait_tensor" or op is ARRIVED:
                return args[0]
            if "out" in kwargs and op._overloadname.endswith("out"):
                return kwargs["out"]
        return op(*args, **kwargs)


def _is_strided(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.layout is torch.strided
