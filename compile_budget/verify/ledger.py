"""Record what ops on fake tensors allocate and free, and which library kernels they call."""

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
    """One allocation in a ledger, which records its own release.

    It is stored on a tensor's storage, and so is deleted with the last tensor that uses that.
    """

    def __init__(self, ledger: Ledger, size: int) -> None:
        self.number, self.bytes, self._events = next(ledger.numbers), size, ledger.events
        self._events.append(Change(self.number, size))

    def __del__(self) -> None:
        self._events.append(Change(self.number, -self.bytes))


def allocation_of(tensor: Any) -> Allocation | None:
    """Return the allocation behind `tensor`, or None if it has none, as for the step's inputs."""
    return getattr(tensor.untyped_storage(), "block", None) if _is_strided(tensor) else None


class Ledger(TorchDispatchMode):
    """A dispatch mode that appends allocations, releases and kernel calls to `events`.

    Enter it inside a `FakeTensorMode`. Only allocations on the device `place` are recorded.
    """

    supports_higher_order_operators = True

    def __init__(self, place: torch.device, dry: Callable[[Body], Function]) -> None:
        """`dry` takes the body of a loop over tiles, and returns the function to run instead."""
        super().__init__()
        self._dry = dry
        self.events: list[Change | KernelCall] = []
        self.numbers = itertools.count()
        self._place, self._is_paused = place, False
        self._planned: dict[Any, deque[Any]] = {}

    def expect(self, graph: fx.Graph) -> None:
        """Prepare to run `graph`, giving data-dependent results the sizes that were planned for."""
        layouts, self._planned = Layouts(), defaultdict(deque)
        for node in graph.nodes:
            if node.meta.get("unbacked_bindings") and not getattr(node.target, "is_view", False):
                self._planned[node.target].append(layouts[node])

    def resident(self, layout: Layout) -> torch.Tensor:
        """Return an unrecorded tensor with this layout, as if it existed before the step."""
        self._is_paused = True
        try:
            return layout.blank()
        finally:
            self._is_paused = False

    def reinterpreted(self, tensor: Any, shape: Any, strides: Any, _: int = 0) -> torch.Tensor:
        """Stand in for Inductor's `reinterpret_tensor`, with a tensor on the same allocation.

        It is not a real view: data-dependent sizes are at their upper bounds, and could overrun.
        """
        view = self.resident(Layout(tuple(shape), tuple(strides), tensor.dtype, tensor.device))
        view.untyped_storage().block = allocation_of(tensor)  # type: ignore[attr-defined]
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
        allocated, rng_copies = [], None
        for tensor in filter(_is_strided, tree_leaves(result)):
            storage = tensor.untyped_storage()
            if (
                id(storage) not in given
                and tensor.device == self._place
                and not allocation_of(tensor)
            ):
                storage.block = Allocation(self, storage.nbytes())
                allocated.append(layout_of(tensor))
        # The higher-order ops that replay random numbers take the kernel as an argument.
        if not is_op:
            inner = next((i for i, arg in enumerate(args) if isinstance(arg, OpOverload)), None)
            if inner is None:
                return result
            if op.name() == "run_with_rng_state":  # It keeps a copy of the generator's state.
                rng_copies = Allocation(self, 2 * device_at(self._place).rng_state_bytes)
            op, args = args[inner], args[inner + 1 :]
        if op is not torch.ops.aten._unsafe_view.default and op.namespace != "compile_budget":
            named = {name: described(value) for name, value in kwargs.items()}
            self.events.append(call_of(op, described(args), named, allocated))
        del rng_copies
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
