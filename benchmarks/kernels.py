"""Spare the C++ compiler the kernels of a plan that loses, and so never runs."""

import functools
from typing import Any

from torch._inductor.async_compile import AsyncCompile

_build = AsyncCompile.cpp_pybinding


def _built_on_first_call(compiler: Any, *source: Any) -> Any:
    kernel = functools.cache(lambda: _build(compiler, *source))
    return lambda *args: kernel()(*args)


def build_on_first_call() -> None:
    """Only for a process with one compile thread, where Inductor waits for each build."""
    AsyncCompile.cpp_pybinding = _built_on_first_call
