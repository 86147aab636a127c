"""Which module and which line of the user's code a node came from."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import fx

_FRAME = re.compile(r'File "(?P<file>.*)", line (?P<line>\d+), in .*\n(?P<code>.*)')
_WORD = re.compile(r"\['([^']*)'\]|\[(\d+)\]|[.](\w+)")
_PLUMBING = ("_modules", "_orig_mod", "_parameters", "_buffers")
_TORCH_FOLDER = str(Path(torch.__file__).parent) + "/"


@dataclass(frozen=True)
class ModuleNames:
    """Spells Dynamo's source expressions the way `named_modules` does."""

    # The variable that holds the traced module, and that module's own name in the model.
    root_variable: str = "self"
    root_path: str = ""
    inputs: Sequence[str] = ()  # the source expression of each of the Dynamo graph's inputs

    def of(self, node: fx.Node) -> str:
        if node.op == "placeholder":
            index = getattr(node.meta.get("desc"), "idx", len(self.inputs))
            source = self.inputs[index] if index < len(self.inputs) else ""
            is_state = "._parameters[" in source or "._buffers[" in source
            return self._dotted(source).rpartition(".")[0] if is_state else ""
        stack = node.meta.get("nn_module_stack")
        return self._dotted(next(reversed(stack.values()))[0]) if stack else self.root_path

    def _dotted(self, source: str) -> str:
        words = _words(source)
        if words[:1] == (self.root_variable,):
            words = (self.root_path, *words[1:])
        return ".".join(filter(None, words))


@functools.lru_cache(maxsize=4096)
def _words(source: str) -> tuple[str, ...]:
    if not source.startswith(("L[", "G[")):
        source = f".{source}"
    words = ("".join(groups) for groups in _WORD.findall(source))
    return tuple(word for word in words if word not in _PLUMBING)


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
