"""Simulate a GPU on the meta device: call its attention kernels, and count memory and time."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from compile_budget.compat.patches import ATTENTION
from compile_budget.compat.private import TorchDispatchMode, tree_leaves
from compile_budget.device import device_at
from compile_budget.ir.kinds import flop_formula, with_all_heads
from compile_budget.tools.estimate.job import META

aten = torch.ops.aten
_MAX_FLASH_HEAD_DIM = 256  # the largest head dimension that PyTorch's flash attention supports


@contextmanager
def fused_attention() -> Iterator[None]:
    """Route `scaled_dot_product_attention` to the fused kernel that a GPU would pick.

    The meta device would otherwise materialise the whole matrix of scores.
    """
    with ATTENTION.replaced_by(_attention):
        yield


def _attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    suits_flash = (
        query.dtype.itemsize == 2 and value.shape[-1] == query.shape[-1] <= _MAX_FLASH_HEAD_DIM
    )
    if attn_mask is None and suits_flash:
        flash = aten._scaled_dot_product_flash_attention.default
        return flash(query, key, value, dropout_p, is_causal, scale=scale)[0]
    if enable_gqa:
        key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    if attn_mask is not None:
        if attn_mask.dtype is torch.bool:
            attn_mask = torch.where(attn_mask, query.new_zeros(()), -torch.inf)
        attn_mask = attn_mask.expand(*query.shape[:-1], key.shape[-2])
    efficient = aten._scaled_dot_product_efficient_attention.default
    return efficient(query, key, value, attn_mask, True, dropout_p, is_causal, scale=scale)[0]


class Allocator(TorchDispatchMode):
    """A dispatch mode that counts the memory, FLOPs and estimated time of ops on meta tensors.

    `level` is the bytes that are allocated now. Code that reads a tensor's value gets the answer
    for a batch without padding: all of a mask is true, and no check fails.
    """

    def __init__(self) -> None:
        super().__init__()
        self.level = self.peak = self.flops = self.attention_flops = 0
        self.seconds = 0.0
        self._device, self._live_storages, self._true_storages = (
            device_at(META),
            set[int](),
            set[int](),
        )

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = _storages((args, kwargs))
        if given and op is aten._local_scalar_dense.default:
            return given[0]._cdata in self._true_storages if args[0].dtype is torch.bool else 0
        if given and op is aten.equal.default:
            return True
        result = op(*args, **kwargs or {})
        self._count(op, args, kwargs or {}, result)
        old = self._live_storages | {x._cdata for x in given}
        for key, storage in {x._cdata: x for x in _storages(result) if x._cdata not in old}.items():
            size = self._device.rounded(storage.nbytes())
            self._live_storages.add(key)
            self._true_storages.update([key] if op.overloadpacket is aten.all else [])
            self.level += size
            weakref.finalize(storage, self._free, key, size).atexit = False
        self.peak = max(self.peak, self.level)
        return result

    def _count(self, op: Any, args: Any, kwargs: Any, result: Any) -> None:
        if op.is_view or op._opname.startswith("empty"):
            return
        tensors = [x for x in tree_leaves((args, result)) if torch.is_tensor(x)]
        formula, is_attention = flop_formula(op), "attention" in op._opname
        args = with_all_heads(args) if is_attention else args
        flops = int(formula(*args, **kwargs, out_val=result)) if formula else 0
        self.flops += flops
        self.attention_flops += flops * is_attention
        speedup = self._device.speedup(op._opname, tensors[0].dtype) if flops else 1.0
        moved = sum(x.numel() * x.element_size() for x in tensors)
        self.seconds += self._device.rates.kernel_seconds(flops, moved, speedup)

    def _free(self, key: int, size: int) -> None:
        self.level -= size
        self._live_storages.discard(key)
        self._true_storages.discard(key)


def _storages(values: Any) -> list[torch.UntypedStorage]:
    return [x.untyped_storage() for x in tree_leaves(values) if torch.is_tensor(x) and x.is_meta]
