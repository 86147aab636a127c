"""Read the Python module that Inductor generates around its kernels."""

from __future__ import annotations

import ast
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from compile_budget.aot.drystep import Boxed
from compile_budget.aot.ledger import Ledger

_KERNEL_MAKERS = ("async_compile", "triton")


class _Inert:
    """Stands for generated kernels, which allocate nothing. It holds on to no argument."""

    def __getattr__(self, _: str) -> _Inert:
        return self

    def __call__(self, *_: Any, **__: Any) -> _Inert:
        return self


class _WithoutChecks(ast.NodeTransformer):
    def visit_Raise(self, node: ast.stmt) -> ast.stmt:
        return ast.copy_location(ast.Pass(), node)

    visit_Assert = visit_Raise


def without_kernels(source: str, constants: Mapping[str, Any], ledger: Ledger) -> Boxed:
    """The entry point of a module that Inductor generated. Its kernels are not even built."""

    def stand_in(name: str) -> Any:
        if name in _KERNEL_MAKERS or name.startswith("assert_"):
            return _Inert()
        if name.startswith("empty_strided_"):
            kind = name.split("_")[2]
            return lambda *sizes: torch.empty_strided(*sizes[:2], dtype=sizes[2], device=kind)
        if name.startswith("copy_") and "misaligned" in name:
            return lambda tensor: tensor
        return ledger.reinterpreted if name == "reinterpret_tensor" else None

    names: dict[str, Any] = {"__name__": "dry_run"}
    for statement in _WithoutChecks().visit(ast.parse(source)).body:
        before = len(names)
        exec(compile(ast.Module([statement], []), "<generated code>", "exec"), names)
        names |= {name: new for name in [*names][before:] if (new := stand_in(name))}
    names |= constants
    return names["call"]


def written_over(source: str, inputs: Sequence[str]) -> set[str]:
    """The inputs that the code gives a second name, as it does to reuse their memory."""
    return set(re.findall(r"= (?:reinterpret_tensor\()?(\w+)", source)).intersection(inputs)
