"""Turn a compiled backward into a generator that yields each gradient as soon as it may leave.

The kernels and their order stay as they are. A gradient is yielded after the last statement that
names its memory or its parameter's, so what a hook does to either cannot reach the rest.
"""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter
from types import FunctionType, MethodType
from typing import Any

import torch

from compile_budget.compat.private import OpOverload
from compile_budget.emit.gradient_map import GradientMap

# It empties the list of inputs. Each dict has gradients by the position of their input, and the
# last has all that were left. The generator holds no other reference to them.
Pausing = Callable[[list[Any]], Iterator[dict[int, Any]]]
_HANDED = "handed_over"
SHARED_KERNEL_PREFIX = (
    "shared_kernel_"  # of the functions in generated code that return only new tensors
)
_KERNELS = ("torch.ops.", SHARED_KERNEL_PREFIX)
_UNDECLARED_VIEWS = ("_unsafe_view", "unsafe_split", "unsafe_chunk", "wait_tensor", "lift")
Place = tuple[list[ast.stmt], ast.stmt]  # a statement, in its block


def pausing(function: Any, source: str, gradient_map: GradientMap) -> Pausing:
    """`function` is the entry point that `source` defines."""
    definitions = _definitions(ast.parse(source).body)
    (definition,) = (node for node in definitions if node.name == function.__name__)
    _add_yields([*_places(definition.body)], gradient_map)
    module = ast.fix_missing_locations(ast.Module([definition], []))
    names: dict[str, FunctionType] = {}
    exec(compile(module, function.__code__.co_filename, "exec"), function.__globals__, names)
    made = names[definition.name]
    owner = [function.__self__] if isinstance(function, MethodType) else []

    def run(inputs: list[Any]) -> Iterator[dict[int, Any]]:
        yield (yield from made(*owner, inputs))

    return run


def _definitions(block: Sequence[ast.stmt]) -> Iterator[ast.FunctionDef]:
    for statement in block:
        if isinstance(statement, ast.FunctionDef):
            yield statement
        elif isinstance(statement, ast.ClassDef):
            yield from _definitions(statement.body)


def _places(block: list[ast.stmt]) -> Iterator[Place]:
    """Any other compound statement is not entered, and so never paused in."""
    for statement in block:
        if isinstance(statement, ast.With) and "DeviceGuard" in ast.unparse(statement.items[0]):
            yield from _places(statement.body)
        else:
            yield block, statement


def _add_yields(places: Sequence[Place], gradient_map: GradientMap) -> None:
    *places, (top, ending) = places
    if not (isinstance(ending, ast.Return) and isinstance(ending.value, (ast.Tuple, ast.List))):
        raise LookupError("The backward's code does not end by returning its gradients.")
    results = {taker: ending.value.elts[place] for place, taker in gradient_map.takers.items()}
    memory = _Memory()
    for index, (_, statement) in enumerate(places):
        memory.follow(statement, index)

    at_end, due = len(places), {}
    for taker, result in results.items():
        is_early = taker in gradient_map.readers
        due[taker] = memory.last_use(result, gradient_map.readers[taker]) if is_early else at_end
    # Autograd may keep a gradient and a hook may change it, so those of one buffer leave together.
    roots = {taker: memory.roots_of(result) for taker, result in results.items()}
    for sharers in _sharing(roots):
        due |= dict.fromkeys(sharers, max(due[taker] for taker in sharers))

    after: dict[int, list[int]] = defaultdict(list)
    for taker, index in due.items():
        while index + 1 < at_end and _only_forgets(places[index + 1][1]):
            index += 1
        after[index if index + 1 < at_end else at_end].append(taker)

    needed = {name for taker in after[at_end] for name in _names(results[taker])}
    last = _as_dict(after.pop(at_end), results)
    # Without a yield anywhere it would be no generator.
    top[top.index(ending) :] = _parsed(f"return {last}; yield", ending)
    for index, takers in sorted(after.items(), reverse=True):
        block, statement = places[index]
        names = memory.names_for(set().union(*(roots[taker] for taker in takers)))
        # A size may pass for a view of a buffer, and still be needed to describe another.
        names -= needed
        needed |= {name for taker in takers for name in _names(results[taker])}
        place = block.index(statement) + 1
        forgetting = "".join(f"{name} = None; " for name in sorted(names))
        text = f"{_HANDED} = {_as_dict(takers, results)}; {forgetting}yield {_HANDED}"
        block[place:place] = _parsed(text, statement)


def _sharing(roots: dict[int, set[str]]) -> list[set[int]]:
    groups: dict[str, set[int]] = {}
    for taker, own in roots.items():
        group = {taker}.union(*(groups.get(root, ()) for root in own))
        groups |= {root: group for member in group for root in roots[member]}
    return list({id(group): group for group in groups.values()}.values())


def _as_dict(takers: Sequence[int], results: dict[int, ast.expr]) -> str:
    return "{" + ", ".join(f"{taker}: {ast.unparse(results[taker])}" for taker in takers) + "}"


def _parsed(text: str, at: ast.stmt) -> list[ast.stmt]:
    return ast.increment_lineno(ast.parse(text), at.lineno - 1).body


def _only_forgets(statement: ast.stmt) -> bool:
    match statement:
        case ast.Delete() | ast.Assign(value=ast.Constant(value=None)):
            return True
    return False


def _names(node: ast.AST, context: type = ast.Load) -> list[str]:
    return [x.id for x in ast.walk(node) if isinstance(x, ast.Name) and isinstance(x.ctx, context)]


class _Memory:
    """What each local name may show. A root is the name under which a buffer first appeared."""

    def __init__(self) -> None:
        self._roots: dict[str, set[str]] = {}
        self._made_new: set[str] = set()  # the results of kernels, which may be tuples
        self._tuples: dict[str, str] = {}  # by root, the result that it was taken from
        self._last: dict[str, int] = {}  # by root, the last statement that names it
        self._bound: dict[str, int] = {}

    def follow(self, statement: ast.stmt, index: int) -> None:
        if _only_forgets(statement):
            return
        used = {root for name in _names(statement) for root in self._roots.get(name, ())}
        value = statement.value if isinstance(statement, ast.Assign) else None
        shown = used if value is None else self.roots_of(value)
        whole = getattr(value.value, "id", "") if isinstance(value, ast.Subscript) else ""
        for name in _names(statement, ast.Store):
            roots = self._roots.setdefault(name, {name})
            if whole in self._made_new:
                roots.add(part := ast.unparse(statement).partition(" = ")[2])
                self._tuples[part] = whole
            elif shown:
                roots |= shown
            elif isinstance(value, ast.Call) and ast.unparse(value.func).startswith(_KERNELS):
                self._made_new.add(name)
            self._bound[name] = index
            used |= roots
        self._last |= dict.fromkeys(used, index)

    def roots_of(self, value: ast.expr) -> set[str]:
        operands = _aliased(value) if isinstance(value, ast.Call) else [value]
        return {root for x in operands for name in _names(x) for root in self._roots.get(name, ())}

    def last_use(self, result: ast.expr, inputs: frozenset[str]) -> int:
        if missing := inputs - self._bound.keys():
            raise LookupError(f"The backward's code has no input {min(missing)}.")
        roots = self.roots_of(result)
        roots |= {self._tuples[root] for root in roots if root in self._tuples}
        bound = (self._bound.get(name, 0) for name in _names(result))
        return max([0, *bound, *(self._last[root] for root in roots | inputs)])

    def names_for(self, roots: set[str]) -> set[str]:
        tuples = {self._tuples[root] for root in roots if root in self._tuples}
        return tuples | {name for name, own in self._roots.items() if own & roots}


def _aliased(call: ast.Call) -> Sequence[ast.AST]:
    """The part of a call whose memory its result may share. In doubt, all of it."""
    name = ast.unparse(call.func)
    if name == "reinterpret_tensor":
        return call.args[:1]
    if (
        name.startswith(("empty_strided", SHARED_KERNEL_PREFIX)) or name == "next"
    ):  # as FX takes inputs
        return []
    if name.startswith("extern_kernels."):
        return [keyword for keyword in call.keywords if keyword.arg == "out"]
    is_op = name.startswith("torch.ops.") and "(" not in name
    op = attrgetter(name.removeprefix("torch."))(torch) if is_op else None
    if not isinstance(op, OpOverload) or op._schema.is_mutable:
        return [call]
    is_view = any(result.alias_info for result in op._schema.returns)
    if op.is_view or op._opname.startswith(_UNDECLARED_VIEWS):
        return call.args[:1] or [call]
    return [call] if is_view or torch.Tag.maybe_aliasing_or_mutating in op.tags else []
