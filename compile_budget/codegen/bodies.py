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

# The graph around the loop is what a CUDA graph captures, and only Python can be counted.
_SETTINGS: dict[str, Any] = {"cpp_wrapper": False, "fx_wrapper": False, "triton.cudagraphs": False}
# A reused buffer stays allocated between its two lives.
_SETTINGS |= {"allow_buffer_reuse": False}
# Inductor would split a loss's gradient for its many reads, and then not write it over the logits.
_SETTINGS |= {"realize_acc_reads_threshold": 32}
Numbers = tuple[int, ...]  # a tile's rows, and the body's scalars


class BodyUse(NamedTuple):
    """It is cached with the code that has the loop, which holds only the digest."""

    body: Body
    numbers: Numbers


def uses_in(graphs: Sequence[fx.Graph]) -> list[BodyUse]:
    uses = []
    for loop in loops_in(graphs):
        args: Any = fx.map_arg(loop.args, lambda node: node.meta["val"])
        body = bodies[args[0]]
        for start, stop in bounds_of(concrete(body.rows_in(args[2])), args[1]):
            uses.append(BodyUse(body, (stop - start, *map(concrete, args[3]))))
    distinct = {(use.body.digest, use.numbers): use for use in uses}
    return sorted(distinct.values(), key=lambda use: use.numbers, reverse=True)


def prepare(uses: Sequence[BodyUse], settings: Mapping[str, Any] | None) -> None:
    """Without Inductor's `settings`, the bodies run op by op."""
    for body, numbers in uses:
        bodies.setdefault(body.digest, body)
        if settings is not None:
            compiled: Any = functions.setdefault(body.digest, CompiledBody(body, settings))
            compiled.code_for(numbers)


class Compilable(Protocol):
    @property
    def scalars(self) -> int: ...

    @property
    def operands(self) -> Sequence[Operand]: ...

    def __call__(self, values: list[Any]) -> list[torch.Tensor]:
        """It gets the tile's rows, the scalars and the operands."""


@dataclass(eq=False)
class _BodyCode:
    compiled: Any
    suits: Callable[[Numbers], bool]


class CompiledBody:
    """Inductor's code may assume things of the sizes, such as that an index fits 32 bits."""

    def __init__(self, body: Compilable, settings: Mapping[str, Any]) -> None:
        self._body, self._settings = body, {**settings, **_SETTINGS}
        self._codes: list[_BodyCode] = []
        self._chosen: dict[Numbers, _BodyCode] = {}

    def __call__(self, values: list[Any]) -> Sequence[torch.Tensor]:
        return self.code_for(values).compiled(values)

    def code_for(self, values: Sequence[Any]) -> _BodyCode:
        numbers = tuple(values[: 1 + self._body.scalars])
        if numbers not in self._chosen:
            if not any(code.suits(numbers) for code in self._codes):
                self._codes.append(self._compiled(numbers))
            self._chosen[numbers] = next(code for code in self._codes if code.suits(numbers))
        return self._chosen[numbers]

    def _compiled(self, numbers: Numbers) -> _BodyCode:
        shapes = ShapeEnv()
        mode = FakeTensorMode(shape_env=shapes)
        sizes = [_symbol(shapes, f"size_{index}", x) for index, x in enumerate(numbers)]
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
            # Triton is then tuned on copies of its buffers only as far as those raise no peak.
            code = compile_fx_inner(module, inputs, is_inference=True)
        guards = shapes.produce_guards_expression(sizes) or "True"
        return _BodyCode(code, lambda given: bool(shapes.evaluate_guards_expression(guards, given)))


def _symbol(shapes: ShapeEnv, name: str, hint: int) -> Any:
    source = ConstantSource(name)
    symbol = shapes.create_symbol(hint, source, DimDynamic.DYNAMIC, positive=hint >= 0 or None)
    return shapes.create_symintnode(symbol, hint=hint, source=source)
