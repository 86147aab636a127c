"""Which module and which line of the user's code a node came from."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import fx

_FRAME = re.compile(r'File "(?P<file>.*)", line (?P<line>\d+), in .*\n(?P<code>.*)')
_WORD = re.compile(r"\['([^']*)'\]|\[(\d+)\]|[.](\w+)")
_PLUMBING = ("_modules", "_orig_mod", "_parameters", "_buffers")
_TORCH_FOLDER = str(Path(torch.__file__).parent) + "/"


@dataclass(frozen=True)
class ModuleNames:
    """Names a node's module the way `named_modules` does."""

    by_id: Mapping[str, str] = field(default_factory=dict)  # Dynamo keys its stacks by `id`
    root_path: str = ""  # of the module whose forward is being traced
    owners: Sequence[str] = ()  # of each of the Dynamo graph's inputs

    def of(self, node: fx.Node) -> str:
        if node.op == "placeholder":
            index = getattr(node.meta.get("desc"), "idx", len(self.owners))
            return self.owners[index] if index < len(self.owners) else ""
        stack = node.meta.get("nn_module_stack")
        if not stack:
            return self.root_path
        # A helper module that is not part of the model belongs to the layer that calls it.
        paths = (self.by_id.get(key.partition("@")[0]) for key in reversed(stack))
        path = next((path for path in paths if path is not None), None)
        return dotted(next(reversed(stack.values()))[0]) if path is None else path


@functools.lru_cache(maxsize=4096)
def dotted(source: str) -> str:
    """For a module outside any model, the variable through which the code reached it."""
    if not source.startswith(("L[", "G[")):
        source = f".{source}"
    words = ("".join(groups) for groups in _WORD.findall(source))
    return ".".join(word for word in words if word not in _PLUMBING)


def source_line(node: fx.Node) -> str:
    return _innermost(node.meta.get("stack_trace") or "")


@functools.lru_cache(maxsize=4096)
def _innermost(stack_trace: str) -> str:
    """The deepest frame outside torch, or else the deepest of all."""
    frames = list(_FRAME.finditer(stack_trace))
    frames = [frame for frame in frames if not frame["file"].startswith(_TORCH_FOLDER)] or frames
    if not frames:
        return ""
    return f"{frames[-1]['file']}:{frames[-1]['line']}: {frames[-1]['code'].strip()}"
