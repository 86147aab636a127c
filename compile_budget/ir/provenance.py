"""Find the module and the line of the user's code that a node came from."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import fx

from compile_budget.ir.nodes import is_backward, op_name

_FRAME = re.compile(r'File "(?P<file>.*)", line (?P<line>\d+), in .*\n(?P<code>.*)')
_WORD = re.compile(r"\['([^']*)'\]|\[(\d+)\]|[.](\w+)")
_HIDDEN_ATTRIBUTES = ("_modules", "_orig_mod", "_parameters", "_buffers")
_MODULE_STACK_KEYS = ("nn_module_stack", "fwd_nn_module_stack")
# The search for a neighbour with a source line stops here. Without a bound, a graph that has no
# lines would be walked once for each node. With a lower one, more nodes would have no line.
_MAX_NODES_SEARCHED = 500
_TORCH_FOLDER = str(Path(torch.__file__).parent) + "/"


@dataclass(frozen=True)
class ModuleNames:
    """A lookup from nodes to module paths, spelled as in `named_modules`."""

    by_id: Mapping[str, str] = field(default_factory=dict)  # Dynamo keys its stacks by `id`
    root_path: str = ""  # the path of the module whose forward is being traced
    owners: Sequence[str] = ()  # the path of the module that owns each input of the Dynamo graph

    def of(self, node: fx.Node) -> str:
        """Return the path of the module that runs this node, or that owns it if it is an input."""
        if node.op == "placeholder":
            index = getattr(node.meta.get("desc"), "idx", len(self.owners))
            return self.owners[index] if index < len(self.owners) else ""
        return self._innermost(node.meta.get("nn_module_stack"))

    def place_of(self, node: fx.Node) -> dict[str, str]:
        """Return the node's `module` and `source` columns for the log.

        A node of the backward is attributed to the forward op that it belongs to.
        """
        origin = _nearest_with_a_line(node)
        # A sum of gradients has the line of its last term, and not that term's module.
        is_a_sum = is_backward(origin) and op_name(origin) == "add"
        terms = origin.all_input_nodes if is_a_sum else ()
        alike = (x for x in (origin, *terms) if source_line(x) == source_line(origin))
        stack = next(
            filter(None, (x.meta.get(key) for x in alike for key in _MODULE_STACK_KEYS)), None
        )
        owner = self.of(node) if node.op == "placeholder" else ""
        return {"module": owner or self._innermost(stack), "source": source_line(origin)}

    def _innermost(self, stack: dict[str, Any] | None) -> str:
        if not stack:
            return self.root_path
        # A helper module that is not part of the model belongs to the layer that calls it.
        paths = (self.by_id.get(key.partition("@")[0]) for key in reversed(stack))
        path = next((path for path in paths if path is not None), None)
        return dotted(next(reversed(stack.values()))[0]) if path is None else path


def _nearest_with_a_line(node: fx.Node) -> fx.Node:
    """Return the nearest node that has a source line, or else the node itself.

    Inputs, sums of gradients and some of the compiler's rewrites have none of their own.
    """
    queue, seen = [node], {node}
    for each in queue:
        if each.op != "placeholder" and source_line(each):
            return each
        neighbours = [x for x in (*each.all_input_nodes, *each.users) if x not in seen]
        queue += [x for x in neighbours if x.op != "output"]
        seen.update(neighbours)
        if len(seen) > _MAX_NODES_SEARCHED:
            break
    return node


@functools.lru_cache(maxsize=4096)
def dotted(source: str) -> str:
    """Turn a Dynamo source, such as `L['self']._modules['fc']`, into a path like `self.fc`.

    For a module outside any model, this names the variable through which the code reached it.
    """
    if not source.startswith(("L[", "G[")):
        source = f".{source}"
    words = ("".join(groups) for groups in _WORD.findall(source))
    return ".".join(word for word in words if word not in _HIDDEN_ATTRIBUTES)


def source_line(node: fx.Node) -> str:
    """Return the node's origin as "file:line: code", or "" if it has no stack trace."""
    return _innermost_frame(node.meta.get("stack_trace") or "")


@functools.lru_cache(maxsize=4096)
def _innermost_frame(stack_trace: str) -> str:
    """Format the deepest frame outside torch, or else the deepest of all."""
    frames = list(_FRAME.finditer(stack_trace))
    frames = [frame for frame in frames if not frame["file"].startswith(_TORCH_FOLDER)] or frames
    if not frames:
        return ""
    return f"{frames[-1]['file']}:{frames[-1]['line']}: {frames[-1]['code'].strip()}"
