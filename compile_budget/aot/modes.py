"""Step outside tracing for a moment."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch._dispatch.python import no_python_dispatcher
from torch.utils._python_dispatch import _disable_current_modes


@contextmanager
def real_tensors() -> Iterator[None]:
    with (
        _disable_current_modes(),
        no_python_dispatcher(),
        torch.no_grad(),
        torch._C._DisableAutocast(),
    ):
        yield
