"""Turn a compiled backward into a generator that yields each gradient as early as is safe.

The kernels and their order stay as they are. A gradient is yielded after the last statement that
names its memory or its parameter's, so a hook that changes either cannot affect the rest.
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

# A backward as a generator. It empties its list of inputs, like any boxed function. Each dict that
# it yields maps input positions to gradients, and the last one has all that remain. The generator
# keeps no other reference to them.
Pausing = Callable[[list[Any]], Iterator[dict[int, Any]]]
_YIELDED_NAME = "handed_over"
# Shared kernels are named with this in generated code. They return only new tensors.
SHARED_KERNEL_PREFIX = "shared_kernel_"
_KERNELS = ("torch.ops.", SHARED_KERNEL_PREFIX)
# These ops return aliases of their input, although their schemas do not say so.
_UNDECLARED_VIEWS = ("_unsafe_view", "unsafe_split", "unsafe_chunk", "wait_tensor", "lift")
Place = tuple[list[ast.stmt], ast.stmt]  # a block, and one of its statements


def pausing(function: Any, source: str, gradient_map: GradientMap) -> Pausing:
    """Return a generator version of `function`, the backward's entry point that `source` defines.

    Raise `LookupError` if the source does not have the expected inputs or return statement.
    """
    definitions = _definitions(ast.parse(source).body)
    (definition,) = (node for node in definitions if node.name == function.__name__)
    _add_yields([*_pause_points(definition.body)], gradient_map)
    module = ast.fix_missing_locations(ast.Module([definition], []))
    names: dict[str, FunctionType] = {}
    exec(compile(module, function.__code__.co_filename, "exec"), function.__globals__, names)
    generator = names[definition.name]
    owner = [function.__self__] if isinstance(function, MethodType) else []

    def run(inputs: list[Any]) -> Iterator[dict[int, Any]]:
        yield (yield from generator(*owner, inputs))

    return run


def _definitions(block: Sequence[ast.stmt]) -> Iterator[ast.FunctionDef]:
    for statement in block:
        if isinstance(statement, ast.FunctionDef):
            yield statement
        elif isinstance(statement, ast.ClassDef):
            yield from _definitions(statement.body)


def _pause_points(block: list[ast.stmt]) -> Iterator[Place]:
    """Yield the statements after which a yield may go.

    Only device guards are entered, so the backward never pauses in any other compound statement.
    """
    for statement in block:
        if isinstance(statement, ast.With) and "DeviceGuard" in ast.unparse(statement.items[0]):
            yield from _pause_points(statement.body)
        else:
            yield block, statement


def _add_yields(points: Sequence[Place], gradient_map: GradientMap) -> None:
    """Edit the statements in place, to yield each gradient after its last use.

    A gradient is identified by the position of the input that it is the gradient of.
    """
    *points, (top, ending) = points
    if not (isinstance(ending, ast.Return) and isinstance(ending.value, (ast.Tuple, ast.List))):
        raise LookupError("The backward's code does not end by returning its gradients.")
    results = {
        position: ending.value.elts[place]
        for place, position in gradient_map.input_of_result.items()
    }
    aliases = _AliasAnalysis()
    for index, (_, statement) in enumerate(points):
        aliases.follow(statement, index)

    at_end, due = len(points), {}
    for position, result in results.items():
        is_early = position in gradient_map.readers
        due[position] = (
            aliases.last_use(result, gradient_map.readers[position]) if is_early else at_end
        )
    # Autograd may keep a gradient and a hook may change it, so gradients that share a buffer are
    # yielded together.
    roots = {position: aliases.roots_of(result) for position, result in results.items()}
    for sharers in _groups_sharing_memory(roots):
        due |= dict.fromkeys(sharers, max(due[position] for position in sharers))

    after: dict[int, list[int]] = defaultdict(list)
    for position, index in due.items():
        while index + 1 < at_end and _only_drops_names(points[index + 1][1]):
            index += 1
        after[index if index + 1 < at_end else at_end].append(position)

    needed = {name for position in after[at_end] for name in _names(results[position])}
    last = _as_dict(after.pop(at_end), results)
    # The unreachable `yield` makes it a generator even if no gradient leaves early.
    top[top.index(ending) :] = _parsed(f"return {last}; yield", ending)
    for index, positions in sorted(after.items(), reverse=True):
        block, statement = points[index]
        names = aliases.names_for(set().union(*(roots[position] for position in positions)))
        # A size can be mistaken for a view of a buffer, and a later gradient may still need it.
        names -= needed
        needed |= {name for position in positions for name in _names(results[position])}
        place = block.index(statement) + 1
        drops = "".join(f"{name} = None; " for name in sorted(names))
        text = f"{_YIELDED_NAME} = {_as_dict(positions, results)}; {drops}yield {_YIELDED_NAME}"
        block[place:place] = _parsed(text, statement)


def _groups_sharing_memory(roots: dict[int, set[str]]) -> list[set[int]]:
    """Group the gradients that share memory, directly or through one another."""
    groups: dict[str, set[int]] = {}
    for position, own in roots.items():
        group = {position}.union(*(groups.get(root, ()) for root in own))
        groups |= {root: group for member in group for root in roots[member]}
    return list({id(group): group for group in groups.values()}.values())


def _as_dict(positions: Sequence[int], results: dict[int, ast.expr]) -> str:
    return (
        "{"
        + ", ".join(f"{position}: {ast.unparse(results[position])}" for position in positions)
        + "}"
    )


def _parsed(text: str, at: ast.stmt) -> list[ast.stmt]:
    return ast.increment_lineno(ast.parse(text), at.lineno - 1).body


def _only_drops_names(statement: ast.stmt) -> bool:
    match statement:
        case ast.Delete() | ast.Assign(value=ast.Constant(value=None)):
            return True
    return False


def _names(node: ast.AST, context: type = ast.Load) -> list[str]:
    return [x.id for x in ast.walk(node) if isinstance(x, ast.Name) and isinstance(x.ctx, context)]


class _AliasAnalysis:
    """An alias analysis of generated code: the buffers that each local name may refer to.

    A buffer is identified by its root, which is the name under which it first appeared.
    """

    def __init__(self) -> None:
        self._roots: dict[str, set[str]] = {}
        self._kernel_results: set[str] = set()  # the results of kernels, which may be tuples
        self._tuples: dict[str, str] = {}  # by root, the result that it was taken from
        self._last: dict[str, int] = {}  # by root, the last statement that names it
        self._bound: dict[str, int] = {}  # by name, the last statement that assigns it

    def follow(self, statement: ast.stmt, index: int) -> None:
        if _only_drops_names(statement):
            return
        used = {root for name in _names(statement) for root in self._roots.get(name, ())}
        value = statement.value if isinstance(statement, ast.Assign) else None
        aliased_roots = used if value is None else self.roots_of(value)
        whole = getattr(value.value, "id", "") if isinstance(value, ast.Subscript) else ""
        for name in _names(statement, ast.Store):
            roots = self._roots.setdefault(name, {name})
            if whole in self._kernel_results:
                roots.add(part := ast.unparse(statement).partition(" = ")[2])
                self._tuples[part] = whole
            elif aliased_roots:
                roots |= aliased_roots
            elif isinstance(value, ast.Call) and ast.unparse(value.func).startswith(_KERNELS):
                self._kernel_results.add(name)
            self._bound[name] = index
            used |= roots
        self._last |= dict.fromkeys(used, index)

    def roots_of(self, value: ast.expr) -> set[str]:
        operands = _aliased(value) if isinstance(value, ast.Call) else [value]
        return {root for x in operands for name in _names(x) for root in self._roots.get(name, ())}

    def last_use(self, result: ast.expr, inputs: frozenset[str]) -> int:
        """Return the index of the last statement that uses the memory of `result` or `inputs`."""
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
    """Return the parts of a call that its result may alias. In doubt, return the whole call."""
    name = ast.unparse(call.func)
    if name == "reinterpret_tensor":
        return call.args[:1]
    # FX's generated code takes each boxed input with `next`.
    if name.startswith(("empty_strided", SHARED_KERNEL_PREFIX)) or name == "next":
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
