"""Hold what one call saves for its backward, in a form that can be given up later.

This is gradient checkpointing that need not be decided in advance. The saved tensors can be dropped
and recomputed, or offloaded to the host, and the input can be dropped and recomputed by the call
before.
"""

from __future__ import annotations

import random
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.autograd.graph import saved_tensors_hooks
from torch.multiprocessing.reductions import StorageWeakRef

from compile_budget.compat.autograd import (
    autocast_now,
    is_in_a_backward,
    retains_the_graph,
    storage_from,
    storage_key,
    version_counter_of,
)
from compile_budget.compat.private import tree_leaves
from compile_budget.compat.subclasses import inner_tensors
from compile_budget.device.protocol import Device
from compile_budget.ir.transfers import HostCopy

# Two runs saved the same tensor if their difference is under this share of its norm. Atomic
# additions make runs differ by rounding, and other random numbers by far more.
_ROUNDING_SHARE = 0.02
# A tensor that differs in a trial replay is held for a second look only up to this size. Running
# statistics are smaller, and holding larger tensors would take much memory.
_LARGEST_STATISTIC_ELEMENTS = 1 << 16


class Replay(NamedTuple):
    """The rules for running a function a second time."""

    changing: Collection[int] = ()  # the arguments that it overwrites, or that later code may
    stops_early: bool = False  # An exception may end the replay once all tensors are saved again.
    # For Python code with state. It is called before the forward, and returns a function that gives
    # the context for each replay.
    snapshot: Callable[[], Callable[[], AbstractContextManager[Any]]] | None = None


class _AbsentStorage:
    """A storage that has left the device. It is restored on first use, and then stays."""

    def __init__(self, restore_storage: Callable[[], torch.UntypedStorage]) -> None:
        self._restore_storage: Any = restore_storage
        self._storage: torch.UntypedStorage | None = None

    def storage(self) -> torch.UntypedStorage:
        if self._storage is None:
            self._storage, self._restore_storage = self._restore_storage(), None
        return self._storage

    def set_storage(self, storage: torch.UntypedStorage) -> None:
        """Use a storage that is still on the device, so that nothing needs restoring."""
        self._storage, self._restore_storage = storage, None


class _InputOnDevice(NamedTuple):
    """An input that has a copy on the host, and is still on the device."""

    storage: torch.UntypedStorage
    absent: _AbsentStorage
    host_copy: HostCopy


class _HeldTensor:
    """One saved tensor or input, without its autograd history. Its memory can be released."""

    __slots__ = ("__weakref__", "absent", "counter", "layout", "owner", "tensor", "version")

    def __init__(self, tensor: torch.Tensor, owner: Saved | None = None) -> None:
        self.tensor: torch.Tensor | None = tensor.detach()
        self.absent: _AbsentStorage | None = None
        self.counter: torch.Tensor | None = None  # has its version, but not its memory
        self.layout = tensor.dtype, tensor.device, None if tensor.is_nested else tensor.shape
        self.version, self.owner = _version(tensor), owner

    @property
    def is_changed(self) -> bool:
        versioned = self.counter if self.tensor is None else self.tensor
        return versioned is not None and _version(versioned) != self.version

    def release(self, absent: _AbsentStorage | None) -> None:
        """Let the tensor go. `absent` restores its storage, or with None it is recomputed."""
        if absent and (tensor := self.tensor) is not None:
            self.layout += tensor.stride(), tensor.storage_offset()  # type: ignore[assignment]
            # The script may still hold this memory, and a write to it must not go unseen.
            self.counter = None if tensor.is_inference() else version_counter_of(tensor)
        self.tensor, self.absent = None, absent

    def get(self) -> torch.Tensor | None:
        """Return the tensor, restoring its storage if needed, or None if it must be recomputed."""
        if self.is_changed:
            raise _modified_error(self.layout[2])
        if self.absent is None:
            return self.tensor
        dtype, device, shape, stride, offset = self.layout  # type: ignore[misc]
        empty = torch.empty(0, dtype=dtype, device=device)
        return empty.set_(self.absent.storage(), offset, shape, stride)


def _version(tensor: torch.Tensor) -> int:
    return -1 if tensor.is_inference() else tensor._version


def _modified_error(shape: Any) -> RuntimeError:
    return RuntimeError(
        f"A tensor of shape {tuple(shape or ())} that the backward needs has been modified by an "
        "inplace operation since the forward. Use the out-of-place form, or clone it first."
    )


class _AllSaved(Exception):
    """Ends a replay once the last missing tensor has been recomputed."""


class Saved:
    """The inputs, random state and saved tensors of one call, from which it can be replayed.

    Autograd holds it through the tensors that it saves, so it is freed after the call's backward.
    """

    def __init__(
        self, function: Callable[..., Any], args: Sequence[Any], replay: Replay, device: Device
    ) -> None:
        self._function, self._replay, self._device = function, replay, device
        self._args = [
            _HeldTensor(x.detach().clone() if place in replay.changing else x)
            if _is_input(x)
            else x
            for place, x in enumerate(args)
        ]
        self._needs_grad = [getattr(x, "requires_grad", False) for x in args]
        self._versions = [(x, x._version) for x in args if isinstance(x, torch.nn.Parameter)]
        self._input_keys = {0, *(storage_key(x) for given in args for x in inner_tensors(given))}
        self._changing = {storage_key(args[place]) for place in replay.changing} - {0}
        self._autocast = autocast_now(device.place.type, cache_enabled=False)
        self._random = random_state(device, replay.snapshot is not None)
        self._snapshot = replay.snapshot() if replay.snapshot else nullcontext
        self._saved: list[weakref.ref[_HeldTensor]] = []
        self._host_copies: list[HostCopy] = []
        self._returned: set[int] = set()
        self._input_on_device: _InputOnDevice | None = None
        self.is_dropped = False

    def run(self, forward: Callable[[], Any]) -> Any:
        """Run the forward under saved-tensor hooks that collect what it saves."""
        # Autocast's cache would keep its copies of the weights after the saved tensors have gone.
        with torch.autocast(**self._autocast), saved_tensors_hooks(self._pack, _unpack):
            outputs = forward()
        self._returned = {*map(storage_key, tree_leaves(outputs))}
        return outputs

    def _pack(self, tensor: torch.Tensor) -> _HeldTensor:
        # A later call's plan marks a running statistic as modified, where eager would not.
        is_statistic = not tensor.requires_grad and storage_key(tensor) in self._changing
        tensor = tensor.clone() if is_statistic else tensor
        self._saved.append(weakref.ref(held := _HeldTensor(tensor, self)))
        return held

    def _live(self) -> list[_HeldTensor]:
        return [held for reference in self._saved if (held := reference())]

    def _inputs(self) -> list[_HeldTensor]:
        return [x for x in self._args if isinstance(x, _HeldTensor)]

    def _intermediates(self) -> list[_HeldTensor]:
        """Return the saved tensors that are not views of what the call was given."""
        here = (x for x in self._live() if x.tensor is not None)
        is_plain = [(x, storage_key(x.tensor)) for x in here]
        return [held for held, key in is_plain if not key or key not in self._input_keys]

    @property
    def intermediate_bytes(self) -> int:
        """Return the bytes of the saved tensors that the call allocated and that are still held."""
        plain = (
            x.tensor
            for x in self._intermediates()
            if x.tensor is not None and storage_key(x.tensor)
        )
        return sum({storage_key(x): x.untyped_storage().nbytes() for x in plain}.values())

    @property
    def can_replay(self) -> bool:
        """Return whether its inputs, weights and saved tensors are still as in the forward."""
        is_changed = any(x.is_changed for x in (*self._inputs(), *self._live()))
        return not is_changed and all(x._version == version for x, version in self._versions)

    def drop(self) -> None:
        """Give up the saved tensors. The backward recomputes them."""
        for held in self._intermediates():
            held.release(None)
        self.is_dropped = True

    def offload(self, main_input: int | None, host_bytes: int, source: Saved | None) -> None:
        """Start to copy the saved tensors, and the input at position `main_input`, to the host.

        `host_bytes` bounds all host copies together. `source` is the call before, which may have
        saved that input as its own output. The device's memory is freed by `free_offloaded`.
        """
        # An output stays, or leaves as the next call's input.
        intermediates = (
            x for x in self._intermediates() if storage_key(x.tensor) not in self._returned
        )
        main = [] if main_input is None else [self._args[main_input]]
        leaving = {storage_key(x.tensor): x.tensor for x in (*intermediates, *main)}
        given = {storage_key(x.tensor) for x in main}
        for key, tensor in leaving.items():
            if key and tensor is not None and tensor.device == self._device.place:
                flat = tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
                self._host_copies.append(host_copy := HostCopy(flat, host_bytes))
                self._release_storage(key, absent := _AbsentStorage(host_copy.arrived))
                if key in given:
                    self._input_on_device = _InputOnDevice(
                        flat.untyped_storage(), absent, host_copy
                    )
                    if source and key not in source._input_keys:
                        source._release_storage(key, absent)

    def free_offloaded(self) -> bool:
        """Wait for the copies and free their sources. Return False if others still hold the input.

        The input is then held here too, so that its release is not measured as the script's.
        """
        for host_copy in self._host_copies:
            host_copy.sending = None
        if self._input_on_device:
            memory, rest = StorageWeakRef(self._input_on_device.storage), self._input_on_device[1:]
            self._input_on_device = None
            if not memory.expired():
                self._input_on_device = _InputOnDevice(storage_from(memory), *rest)
        return self._input_on_device is None

    def prefetch(self) -> None:
        """Start to copy the offloaded tensors back to the device."""
        # An input that is still on the device is reused, as fetching would make a second copy.
        if not self.free_offloaded() and self._input_on_device:
            self._input_on_device.absent.set_storage(self._input_on_device.storage)
            self._host_copies.remove(self._input_on_device.host_copy)
            self._input_on_device = None
        while self._host_copies:
            self._host_copies.pop().start_fetching()

    def drop_input(self, position: int, source: Saved, output: int) -> bool:
        """Give up an input that `source` returned at `output`, and return whether that frees it."""
        tensor = self._args[position].tensor
        if tensor is None or not (self.can_replay and source.can_replay):
            return False
        key, memory = storage_key(tensor), StorageWeakRef(tensor.untyped_storage())
        del tensor
        self._release_storage(key, absent := _AbsentStorage(lambda: source._output(output)))
        if not memory.expired():
            absent.set_storage(storage_from(memory))
        return memory.expired()

    def _release_storage(self, key: int, absent: _AbsentStorage) -> None:
        for held in (*self._inputs(), *self._live()):
            if held.tensor is not None and storage_key(held.tensor) == key:
                held.release(absent)

    def restore_inputs(self) -> None:
        """Bring back the inputs that were offloaded or dropped, and prefetch the saved tensors."""
        self.prefetch()
        for held in self._inputs():
            if held.absent:
                held.absent.storage()

    def _output(self, position: int) -> torch.UntypedStorage:
        """Recompute the call, and return the storage of its output at this position."""
        output: torch.Tensor = tree_leaves(self._replay_forward(lambda _: None))[position]
        return output.untyped_storage()

    def _replay_forward(self, pack: Callable[[torch.Tensor], None]) -> Any:
        def detached(_: int, value: torch.Tensor) -> torch.Tensor:
            return value if _is_a_weight(value) else value.detach().requires_grad_()

        with saved_tensors_hooks(pack, lambda _: torch.empty(0)):
            return self.run_as(self._function, detached)

    def run_as(
        self,
        function: Callable[..., Any],
        differentiable: Callable[[int, torch.Tensor], torch.Tensor],
    ) -> Any:
        """Run `function` on the call's inputs, with the forward's random state and autocast mode.

        Each input that needs a gradient is replaced by `differentiable(position, input)`.
        """
        for parameter, version in self._versions:
            if parameter._version != version:
                raise _modified_error(parameter.shape)
        args: list[Any] = [x.get() if isinstance(x, _HeldTensor) else x for x in self._args]
        with (
            torch.enable_grad(),
            torch.autocast(**self._autocast),
            self._snapshot(),
            _with_requires_grad(self._args, self._needs_grad),
            random_as(self._random, self._device),
        ):
            for place, given in enumerate(self._args):
                args[place] = (
                    differentiable(place, args[place]) if self._needs_grad[place] else args[place]
                )
                if isinstance(given, _HeldTensor) and place in self._replay.changing:
                    args[place] = args[place].clone()
            return function(*args)

    def undo(self, args: Sequence[Any]) -> None:
        """Restore the random state and the overwritten arguments after a forward has failed."""
        _restore(self._device, *self._random)
        with torch.no_grad():
            for place in self._replay.changing:
                args[place].copy_(self._args[place].get())

    def recompute(self) -> None:
        """Recompute the saved tensors that were dropped and that autograd still needs."""
        missing = [(held := x()) and held.tensor is None and not held.absent for x in self._saved]
        last = max(place for place, is_missing in enumerate(missing) if is_missing)
        places = iter(range(len(missing) + 1))

        def pack(tensor: torch.Tensor) -> None:
            place = next(places, len(missing))
            if place < len(missing) and missing[place] and (held := self._saved[place]()):
                fresh = _HeldTensor(tensor)
                if fresh.layout != held.layout:
                    raise _mismatch_error()
                held.tensor, held.version = fresh.tensor, fresh.version
            if place == last and self._replay.stops_early:
                raise _AllSaved

        try:
            self._replay_forward(pack)
        except _AllSaved:
            return
        if next(places, None) != len(missing):
            raise _mismatch_error()

    def repeats_itself(self) -> bool:
        """Replay the call before anything is dropped, and return whether it saves the same."""
        originals, suspects = iter(self._saved), list[tuple[Any, Any]]()

        def pack(tensor: torch.Tensor) -> None:
            held: Any = next(originals, lambda: False)()
            if held is not None and (not held or _tensors_differ(held.tensor, tensor.detach())):
                is_small = held and tensor.numel() <= _LARGEST_STATISTIC_ELEMENTS
                suspects.append((held.tensor, tensor.detach()) if is_small else (None, None))

        self._replay_forward(pack)
        # A running statistic is saved before it is updated, so it agrees only now.
        is_same = all(x is not None and not _tensors_differ(x, y) for x, y in suspects)
        return is_same and next(originals, None) is None


def _is_input(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and not _is_a_weight(value)


@contextmanager
def _with_requires_grad(args: Sequence[Any], needs_grad: Sequence[bool]) -> Iterator[None]:
    """Set the weights' `requires_grad` as in the forward, for which a script may freeze them."""
    pairs = zip(args, needs_grad, strict=True)
    toggled = [x for x, needs in pairs if _is_a_weight(x) and x.requires_grad != needs]
    with ExitStack() as stack:
        for weight in {id(x): x for x in toggled}.values():
            stack.callback(weight.requires_grad_, weight.requires_grad)
            weight.requires_grad_(not weight.requires_grad)
        yield


def _is_a_weight(value: Any) -> bool:
    return isinstance(value, torch.nn.Parameter)


def _unpack(held: _HeldTensor) -> torch.Tensor:
    assert held.owner is not None
    if (tensor := held.get()) is None:
        held.owner.recompute()
        tensor = held.get()
    assert tensor is not None
    is_recomputed = held.owner.is_dropped and storage_key(tensor) not in held.owner._input_keys
    if is_recomputed and not held.absent and is_in_a_backward() and retains_the_graph():
        held.tensor = None  # Otherwise the whole step's tensors would pile up.
    return tensor


def _mismatch_error() -> RuntimeError:
    return RuntimeError(
        "A block saved other tensors when it was recomputed than in its forward, so its gradients "
        "would be wrong. Do not change the model between a forward and its backward, or name the "
        "block in the option `save`, so that it is never recomputed."
    )


def _tensors_differ(first: torch.Tensor, second: torch.Tensor) -> bool:
    if first.shape != second.shape or first.dtype != second.dtype:
        return True
    if not storage_key(first) or first.is_set_to(second) or first.numel() < 2:
        return False
    # A sample is enough to see other random numbers, and takes no memory to speak of.
    sample = tuple(slice(None, None, max(size // 16, 1)) for size in first.shape)
    wide = torch.complex64 if first.is_complex() else torch.float64
    first, second = first[sample].to(wide), second[sample].to(wide)
    return bool(
        (first - second).nan_to_num().norm() > _ROUNDING_SHARE * first.nan_to_num(0, 0, 0).norm()
    )


def random_state(device: Device, of_python_too: bool = False) -> tuple[Any, ...]:
    """Return the states of torch's generators, and if asked of Python's and NumPy's.

    Torch's are copied to arrays, so that they take nothing from the allocator under the limit.
    """
    of_python = (random.getstate(), np.random.get_state()) if of_python_too else ()
    return [state.numpy().copy() for state in device.generator_states()], *of_python


def _restore(device: Device, states: Any, *of_python: Any) -> None:
    device.set_generator_states([*map(torch.from_numpy, states)])
    if of_python:
        random.setstate(of_python[0])
        np.random.set_state(of_python[1])


@contextmanager
def random_as(wanted: tuple[Any, ...], device: Device) -> Iterator[None]:
    """Run the body from a state that `random_state` returned, then restore the present one."""
    now = random_state(device, len(wanted) > 1)
    _restore(device, *wanted)
    try:
        yield
    finally:
        _restore(device, *now)
