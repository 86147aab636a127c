"""Compile the body of a loop over tiles, once for any number of rows."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import fx
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from compile_budget.compat.autograd import real_tensors
from compile_budget.compat.inductor import without_known_faults
from compile_budget.compat.private import (
    ConstantSource,
    FakeTensorMode,
    TracingContext,
    V,
    compile_fx_inner,
    enable_python_dispatcher,
    inductor_config,
    select_decomp_table,
    tracing,
)
from compile_budget.ir.sizes import concrete
from compile_budget.ir.tiles import Body, Operand, bodies, bounds_of, functions, loops_in

# A CUDA graph captures the graph around the loop, not the body. Only a Python wrapper's memory can
# be counted.
_SETTINGS: dict[str, Any] = {"cpp_wrapper": False, "fx_wrapper": False, "triton.cudagraphs": False}
# A reused buffer would stay allocated between its two uses.
_SETTINGS |= {"allow_buffer_reuse": False}
# At its default threshold, Inductor splits a loss's gradient because it has many reads, and then
# cannot write it over the logits. This one is high enough to keep it in one kernel.
_SETTINGS |= {"realize_acc_reads_threshold": 32}
Numbers = tuple[int, ...]  # a tile's row count, followed by the body's scalar arguments


class BodyUse(NamedTuple):
    """A loop body, with one set of sizes that it is called with.

    It is cached beside the generated code, which refers to the body only by its digest.
    """

    body: Body
    numbers: Numbers


def uses_in(graphs: Sequence[fx.Graph]) -> list[BodyUse]:
    """Return the distinct bodies and tile sizes of the loops in `graphs`, largest tile first."""
    uses = []
    for loop in loops_in(graphs):
        args: Any = fx.map_arg(loop.args, lambda node: node.meta["val"])
        body = bodies[args[0]]
        for start, stop in bounds_of(concrete(body.rows_in(args[2])), args[1]):
            uses.append(BodyUse(body, (stop - start, *map(concrete, args[3]))))
    distinct = {(use.body.digest, use.numbers): use for use in uses}
    return sorted(distinct.values(), key=lambda use: use.numbers, reverse=True)


def prepare(uses: Sequence[BodyUse], settings: Mapping[str, Any] | None) -> None:
    """Register the bodies, and compile each for its sizes with these Inductor `settings`.

    If `settings` is None, nothing is compiled and the bodies run op by op.
    """
    for body, numbers in uses:
        bodies.setdefault(body.digest, body)
        if settings is not None:
            compiled: Any = functions.setdefault(body.digest, CompiledBody(body, settings))
            compiled.code_for(numbers)


class Compilable(Protocol):
    """A function of one tile that `CompiledBody` can trace and compile."""

    @property
    def scalars(self) -> int: ...

    @property
    def operands(self) -> Sequence[Operand]: ...

    def __call__(self, values: list[Any]) -> list[torch.Tensor]:
        """Compute one tile's results from its row count, then the scalars, then the operands."""


@dataclass(eq=False)
class _BodyCode:
    """One compile of a body, with the check of the sizes that it is valid for."""

    compiled: Any
    guards_pass: Callable[[Numbers], bool]


class CompiledBody:
    """A loop body that Inductor compiles with a symbolic number of rows.

    The code may assume things about the sizes, such as that an index fits in 32 bits. The body is
    compiled again for sizes that fail those guards.
    """

    def __init__(self, body: Compilable, settings: Mapping[str, Any]) -> None:
        self._body, self._settings = body, {**settings, **_SETTINGS}
        self._codes: list[_BodyCode] = []
        self._chosen: dict[Numbers, _BodyCode] = {}

    def __call__(self, values: list[Any]) -> Sequence[torch.Tensor]:
        return self.code_for(values).compiled(values)

    def code_for(self, values: Sequence[Any]) -> _BodyCode:
        """Return code that is valid for the sizes at the front of `values`, compiling if needed."""
        numbers = tuple(values[: 1 + self._body.scalars])
        if numbers not in self._chosen:
            if not any(code.guards_pass(numbers) for code in self._codes):
                self._codes.append(self._compile_for(numbers))
            self._chosen[numbers] = next(code for code in self._codes if code.guards_pass(numbers))
        return self._chosen[numbers]

    def _compile_for(self, numbers: Numbers) -> _BodyCode:
        shapes = ShapeEnv()
        mode = FakeTensorMode(shape_env=shapes)
        sizes = [_dynamic_size(shapes, f"size_{index}", x) for index, x in enumerate(numbers)]
        with (
            real_tensors(),
            tracing(TracingContext(mode)),
            V.set_fake_mode(mode),
            inductor_config.patch(self._settings),
            without_known_faults(),
        ):
            with mode, enable_python_dispatcher():
                inputs = [*sizes, *(x.blank(sizes[0]) for x in self._body.operands)]
                module = make_fx(lambda *values: self._body([*values]), select_decomp_table())(
                    *inputs
                )
            module.graph.eliminate_dead_code()
            module.recompile()
            # In inference mode, Triton's autotuning copies buffers only if that raises no peak.
            code = compile_fx_inner(module, inputs, is_inference=True)
        guards = shapes.produce_guards_expression(sizes) or "True"
        return _BodyCode(code, lambda given: bool(shapes.evaluate_guards_expression(guards, given)))


def _dynamic_size(shapes: ShapeEnv, name: str, hint: int) -> Any:
    source = ConstantSource(name)
    symbol = shapes.create_symbol(hint, source, DimDynamic.DYNAMIC, positive=hint >= 0 or None)
    return shapes.create_symintnode(symbol, hint=hint, source=source)
