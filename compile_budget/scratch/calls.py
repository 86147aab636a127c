"""Describe a call of a library kernel, with layouts in place of its tensors."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from compile_budget.compat.private import OpOverload
from compile_budget.device import main_device
from compile_budget.device.layout import Layout
from compile_budget.device.protocol import Device
from compile_budget.ir.sizes import tensors_in


@dataclass(frozen=True)
class KernelCall:
    """One call of a library kernel, without any tensor data.

    It is normalized, so the traced graph and the generated code give equal calls for the same work.
    """

    op: OpOverload
    arguments: Mapping[str, Any]  # by name, without those that have their default
    results: Sequence[Layout]  # the tensors that it allocates

    @property
    def name(self) -> str:
        return self.op._opname

    @property
    def operands(self) -> list[Layout]:
        return tensors_in([*self.arguments.values()])

    @property
    def device(self) -> Device:
        return main_device(layout.device for layout in (*self.operands, *self.results))

    @property
    def result_bytes(self) -> int:
        return sum(x.bytes for x in self.results if x.device == self.device.place)

    @property
    def written(self) -> set[str]:
        """The names of the arguments that the kernel mutates."""
        declared = self.op._schema.arguments
        return {each.name for each in declared if each.alias_info and each.alias_info.is_write}


def call_of(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], results: Any) -> KernelCall:
    """Return the `KernelCall` for arguments and results that have layouts in place of tensors.

    An `out=` overload becomes the default one, and arguments at their defaults are left out.
    """
    if op._overloadname == "out" and "out" in kwargs and hasattr(op.overloadpacket, "default"):
        op, results = op.overloadpacket.default, kwargs["out"]
    arguments = {}
    for position, declared in enumerate(op._schema.arguments):
        default = _frozen(declared.default_value)
        given = _frozen(
            args[position] if position < len(args) else kwargs.get(declared.name, default)
        )
        if not (declared.has_default_value() and given == default):
            arguments[declared.name] = given
    return KernelCall(op, arguments, tensors_in(results))


def _frozen(value: Any) -> Any:
    is_sequence = isinstance(value, (list, tuple)) and not isinstance(value, Layout)
    return tuple(map(_frozen, value)) if is_sequence else value


def with_operands(value: Any, change: Callable[[Layout], Any]) -> Any:
    """Return the argument `value` with `change` applied to each layout in it."""
    if isinstance(value, Layout):
        return change(value)
    return tuple(with_operands(part, change) for part in value) if type(value) is tuple else value
