"""The state in which Dynamo calls a backend, which a later compile of the same graph needs."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch._dynamo.source import ConstantSource
from torch._guards import CompileContext, TracingContext, compile_context, tracing
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv


@dataclass(frozen=True)
class Tracing:
    """The fake mode, inputs and compile id of a graph, kept to compile it again without Dynamo."""

    mode: Any  # This is the `FakeTensorMode`.
    inputs: Sequence[Any]  # The tensors among them are fake.
    compile_id: Any

    @classmethod
    def now(cls, inputs: Sequence[Any]) -> Tracing:
        """Return the present state. Call it inside a backend, with the inputs that it was given."""
        context = TracingContext.get()
        mode: Any = context.fake_mode

        def without_values(value: Any) -> Any:
            if not isinstance(value, torch.Tensor) or torch._subclasses.fake_tensor.is_fake(value):
                return value
            sizes = context.tensor_to_context.get(value)
            source = getattr(sizes, "tensor_source", None)
            return mode.from_tensor(value, symbolic_context=sizes, source=source)

        return cls(mode, [*map(without_values, inputs)], CompileContext.current_compile_id())

    def guards(self) -> list[Any]:
        """Return the SymPy expressions of all shape guards so far, oldest first."""
        return [guard.expr for guard in self.mode.shape_env.guards]

    @contextmanager
    def resumed(self) -> Iterator[None]:
        """Enter the trace's contexts again, unless a compile is already in progress.

        Dynamo freezes the `ShapeEnv` when it has made its guards. We unfreeze it, or new guards
        would be lost.
        """
        if TracingContext.try_get():
            yield
            return
        self.mode.shape_env.frozen = False
        with tracing(TracingContext(self.mode)), compile_context(CompileContext(self.compile_id)):
            yield

    def at(
        self,
        numbers: dict[str, int],
        evaluated: Callable[[Sequence[Any], dict[str, Any]], Sequence[Any]],
    ) -> Tracing:
        """Return the same inputs in a new `ShapeEnv`, as if they had been traced at other sizes.

        `numbers` gives each symbol's new hint by name, and the new symbols keep those names.
        `evaluated` takes a list of sizes and the new symbols by name, and rewrites the sizes.
        """
        shapes, old = ShapeEnv(), self.mode.shape_env
        mode, symbols = FakeTensorMode(shape_env=shapes), {}
        for symbol, sources in old.var_to_sources.items():
            if (number := numbers.get(symbol.name)) is not None:
                source = sources[0] if sources else ConstantSource(symbol.name)
                new = shapes.create_symbol(number, source, DimDynamic.DYNAMIC)
                symbols[symbol.name] = shapes.create_symintnode(new, hint=number, source=source)

        def rebuilt(value: Any) -> Any:
            if isinstance(value, torch.SymInt):
                return evaluated([value], symbols)[0]
            if not isinstance(value, torch.Tensor):
                return value
            if not value._has_symbolic_sizes_strides:
                return mode.from_tensor(value, static_shapes=True)
            layout = (evaluated(each, symbols) for each in (value.shape, value.stride()))
            with mode:
                new = torch.empty_strided(*layout, dtype=value.dtype, device=value.device)
            return new.requires_grad_(value.requires_grad)

        return Tracing(mode, [*map(rebuilt, self.inputs)], self.compile_id)
