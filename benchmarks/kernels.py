"""Spend less time in the C++ compiler, in a process with one compile thread.

A plan that loses never runs, so its kernels need no build. And most of a kernel's build goes on
torch's headers, which the kernels of one graph can share.
"""

import functools
from array import array
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._inductor.async_compile import AsyncCompile
from torch._inductor.codecache import CppPythonBindingsCodeCache

_build = AsyncCompile.cpp_pybinding
_HEADER = "#include <torch/csrc/inductor/cpp_prefix.h>"
# A large file would otherwise get less inlining than each of its kernels gets alone.
_FLAGS = ("--param=large-unit-insns=100000000",)
_built: dict[str, Callable[[int], None]] = {}  # by source. Each takes the address of its arguments.


def _alone(compiler: Any, *source: Any) -> Any:
    kernel = functools.cache(lambda: _build(compiler, *source))
    return lambda *args: kernel()(*args)


def _with_its_graph(compiler: Any, types: Sequence[str], source: str) -> Any:
    if not all(each.endswith(("*", "int64_t")) for each in types):
        return _alone(compiler, types, source)
    waiting = vars(compiler).setdefault("waiting", {})  # Each graph has a compiler of its own.
    waiting[source] = types

    def run(*args: Any) -> None:
        if source not in _built:
            _build_together({key: each for key, each in waiting.items() if key not in _built})
        words = array("q", [x.data_ptr() if isinstance(x, torch.Tensor) else x for x in args])
        _built[source](words.buffer_info()[0])

    return run


def _build_together(kernels: dict[str, Sequence[str]]) -> None:
    parts, cases = [_HEADER], []
    for number, (source, types) in enumerate(kernels.items()):
        parts.append(source.replace(_HEADER, "").replace(" kernel(", f" kernel_{number}(", 1))
        arguments = ", ".join(f"({each})words[{place}]" for place, each in enumerate(types))
        cases.append(f"case {number}: return kernel_{number}({arguments});")
    parts.append(
        'extern "C" void kernel(int64_t number, int64_t address) {'
        f"auto words = (const int64_t*)address; switch (number) {{ {' '.join(cases)} }} }}"
    )
    library = CppPythonBindingsCodeCache.load_pybinding(
        ["int64_t", "int64_t"], "\n".join(parts), extra_flags=_FLAGS
    )
    _built.update({x: functools.partial(library, number) for number, x in enumerate(kernels)})


def build_on_first_call(by_graph: bool = False) -> None:
    AsyncCompile.cpp_pybinding = _with_its_graph if by_graph else _alone
