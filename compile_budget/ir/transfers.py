"""Define the ops that offload a flat tensor to the host and fetch it back.

In the tensor's place autograd saves a handle: one byte on the device, whose storage refers to the
host copy. So the host's memory is freed exactly when a saved tensor's would be.
"""

from __future__ import annotations

import logging
from typing import Any

import torch

from compile_budget.device import device_at
from compile_budget.device.host import Wait
from compile_budget.errors import UsageError
from compile_budget.state import state
from compile_budget.units import format_bytes

logger = logging.getLogger(__name__)


class _PendingCopy:
    """A copy in flight. Dropping this object makes the device wait for the copy.

    The device's memory may be reused once it is freed, so the wait must happen even on an error.
    """

    def __init__(self, wait: Wait, source: torch.Tensor | None = None) -> None:
        self._wait, self._source = wait, source

    def __del__(self) -> None:
        self._wait()


class HostCopy:
    """A flat tensor's copy on the host. Creating one starts the transfer.

    All host copies together may take `most` bytes. Beyond that, the copy stays on the device.
    """

    def __init__(self, flat: torch.Tensor, most: int) -> None:
        link = device_at(flat.device).link
        assert link is not None
        self._link, self._like = link, (flat.shape, flat.dtype, flat.device)
        self._fetched: torch.Tensor | None = None
        self._extents = self._link.take(flat.nbytes, most)
        self.sending: _PendingCopy | None = None
        if self._extents is None:
            self._kept = flat.clone()
            _warn_host_memory_full(most)
        elif self._extents:
            self.sending = _PendingCopy(
                self._link.start(self._link.pairs(self._extents, flat)), flat
            )

    def fetch_into(self, flat: Any) -> None:
        """Start copying the values back into `flat`, which must not be read before `ARRIVE`."""
        if self._extents is None:
            flat.copy_(self._kept)
        elif self._extents:
            copies = [pair[::-1] for pair in self._link.pairs(self._extents, flat)]
            flat.untyped_storage().arriving = _PendingCopy(self._link.start(copies))

    def start_fetching(self) -> torch.Tensor:
        """Start the copy back into a new tensor, unless it has started, and return that tensor."""
        if self._fetched is None:
            shape, dtype, device = self._like
            self.sending, self._fetched = None, torch.empty(shape, dtype=dtype, device=device)
            self.fetch_into(self._fetched)
        return self._fetched

    def arrived(self) -> torch.UntypedStorage:
        """Fetch the values, make the device wait for them, and return their storage."""
        return _arrived(self.start_fetching()).untyped_storage()

    def __del__(self) -> None:
        self._link.give_back(getattr(self, "_extents", None) or ())


def _warn_host_memory_full(most: int) -> None:
    if most not in state.full_hosts:
        state.full_hosts.add(most)
        logger.warning(
            "host_memory %s is full, so saved values stay on the device and the limit may not "
            "hold. Each waiting call of each graph is planned for all of it. Raise host_memory.",
            format_bytes(most),
        )


def _handle(like: torch.Tensor, host_copy: HostCopy | None = None) -> torch.Tensor:
    handle = torch.empty(1, dtype=torch.uint8, device=like.device)
    if host_copy:
        handle.untyped_storage().host_copy = host_copy  # type: ignore[attr-defined]
    return handle


def _host_copy(handle: torch.Tensor) -> HostCopy:
    if (host_copy := getattr(handle.untyped_storage(), "host_copy", None)) is None:
        raise UsageError(
            "host_memory cannot be used under saved-tensor hooks that copy what is saved, such as "
            "save_on_cpu. Use one or the other."
        )
    return host_copy  # type: ignore[no-any-return]


def _send(flat: torch.Tensor, most: int) -> torch.Tensor:
    return _handle(flat, HostCopy(flat.contiguous(), most))


def _sent(handle: torch.Tensor, _: torch.Tensor) -> torch.Tensor:
    """Wait for the copy to the host. Taking the tensor keeps it from being overwritten sooner."""
    host_copy = _host_copy(handle)
    host_copy.sending = None
    return _handle(handle, host_copy)


def _empty_flat(handle: torch.Tensor, elements: Any, dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(elements, dtype=dtype, device=handle.device)


def _fetch(handle: torch.Tensor, elements: int, dtype: torch.dtype) -> torch.Tensor:
    _host_copy(handle).fetch_into(flat := _empty_flat(handle, elements, dtype))
    return flat


def _arrive(flat: Any) -> None:
    flat.untyped_storage().arriving = None


def _arrived(flat: torch.Tensor) -> torch.Tensor:
    _arrive(flat)
    return flat


_library = torch.library.Library("compile_budget", "FRAGMENT")


def _define_op(schema: str, real: Any, fake: Any) -> Any:
    name = _library.define(schema)
    _library.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"compile_budget::{name}", fake, lib=_library)
    return getattr(torch.ops.compile_budget, name).default


# SEND and FETCH start a copy. SENT and ARRIVED wait for it.
SEND = _define_op("send(Tensor flat, int most) -> Tensor", _send, lambda x, _: _handle(x))
SENT = _define_op("sent(Tensor handle, Tensor flat) -> Tensor", _sent, lambda x, _: _handle(x))
FETCH = _define_op(
    "fetch(Tensor handle, SymInt size, ScalarType dtype) -> Tensor", _fetch, _empty_flat
)
# ARRIVED returns its argument. `codegen` lowers it to ARRIVE, so that Inductor knows of the alias.
ARRIVED = _define_op("arrived(Tensor flat) -> Tensor", _arrived, torch.empty_like)
ARRIVE = _define_op("arrive(Tensor(a!) flat) -> ()", _arrive, lambda _: None)
