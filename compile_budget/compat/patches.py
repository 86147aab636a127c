"""Where the supported versions of torch differ, and each name that we replace."""

from __future__ import annotations

import pkgutil
from contextlib import AbstractContextManager
from typing import Any, NamedTuple
from unittest import mock

import torch

from compile_budget.errors import UnsupportedTorchError

_RELEASE = tuple(map(int, torch.__version__.split(".")[:2]))
# Before 2.13, autograd holds the incoming gradients until the backward returns.
FREES_TANGENTS = _RELEASE >= (2, 13)
# Before 2.13, Inductor hands a convolution's backward mixed layouts, which it copies unseen.
MAY_CHANGE_LAYOUTS = _RELEASE >= (2, 13)
# Routines rest on much of Inductor's inside, and were tried from 2.13 on.
SHARES_KERNELS = _RELEASE >= (2, 13)
# Before 2.14, a CPU loop that is resized to be fused forgets the writes that it must wait for.
RESIZING_KEEPS_ORDER = _RELEASE >= (2, 14)
# From 2.12 on, opaque objects travel to the backward in a list of their own.
SAVES_OPAQUE_APART = _RELEASE >= (2, 12)


def unsupported(what: str) -> UnsupportedTorchError:
    return UnsupportedTorchError(
        f"compile_budget needs {what}, which torch {torch.__version__} lacks. "
        "Install torch 2.11 to 2.14."
    )


class Patch(NamedTuple):
    owner: str
    name: str

    def current(self) -> Any:
        return pkgutil.resolve_name(f"{self.owner}.{self.name}")

    def replaced_by(self, stand_in: Any) -> AbstractContextManager[Any]:
        return mock.patch.object(pkgutil.resolve_name(self.owner), self.name, stand_in)

    def replace_for_good(self, stand_in: Any) -> None:
        setattr(pkgutil.resolve_name(self.owner), self.name, stand_in)

    def never_called(self) -> UnsupportedTorchError:
        return unsupported(f"a call of {self.owner}.{self.name}")


# Each one's comment says what would retire it.
# An entry point for the partitioner's steps before it chooses what to save.
CHOOSE_SAVED = Patch("torch._functorch.partitioners", "choose_saved_values_set")
# A search for repeated ops that goes by their tags.
RANDOM_OPS = Patch("torch._functorch.compile_utils", "rand_ops")
# A partitioner whose minimum cut is as fast as SciPy's.
MINIMUM_CUT = Patch("networkx", "minimum_cut")
# A way for a backend to add to AOTAutograd's key, and to store notes with the entry.
CACHE_KEY = Patch("torch._functorch._aot_autograd.autograd_cache", "autograd_cache_key")
# A limit on the memory that Inductor takes to time a padded matmul.
SHOULD_PAD = Patch("torch._inductor.fx_passes.pad_mm", "should_pad")
# A check that a put is not done in place when it reads its own target.
WRITTEN_IN_PLACE = Patch("torch._inductor.fx_passes.reinplace", "inplaceable_ops")
# See `RESIZING_KEEPS_ORDER`.
RESIZE_LOOP = Patch("torch._inductor.scheduler.SchedulerNode", "recompute_size_and_body")
# A list of the memory pools that CUDA graphs are using.
REPLAY = Patch("torch.cuda.CUDAGraph", "replay")
# Overrides of Inductor's config that hold in every thread.
INDUCTOR_BACKEND = Patch("torch._TorchCompileInductorWrapper", "__call__")
# A hook for the end of a backward that runs in the caller's own thread state.
RUN_BACKWARD = Patch("torch.autograd", "_engine_run_backward")
# Profilers that can share a thread.
PROFILER_STARTS = (
    Patch("torch.autograd.profiler", "_prepare_profiler"),
    Patch("torch.autograd.profiler", "_enable_profiler"),
    Patch("torch.autograd.profiler_legacy", "_enable_profiler_legacy"),
)
# A hook that tells a backend of the frames that Dynamo gives up on.
CONVERT_FRAME = Patch("torch._dynamo.convert_frame.CatchErrorsWrapper", "__call__")
COMPILE_FRAME = Patch("torch._dynamo.convert_frame", "_compile")
# A recompile limit that a backend can set.
RECOMPILE_LIMIT = Patch("torch._dynamo.convert_frame", "exceeds_recompile_limit")
# A hook that can replace any module's call.
MODULE_CALL = Patch("torch.nn.Module", "_compiled_call_impl")
# A hook for the making of an optimizer.
ADD_PARAMETERS = Patch("torch.optim.Optimizer", "add_param_group")
# A hook that can replace a reentrant checkpoint.
REENTRANT_CHECKPOINT = Patch("torch.utils.checkpoint.CheckpointFunction", "apply")
# A `__torch_function__` call in `to_dlpack`.
TO_DLPACK = (Patch("torch.utils.dlpack", "to_dlpack"), Patch("torch", "to_dlpack"))
# A way for a backend to say how checkpoints, autograd functions and loggers are traced.
_VARIABLES = "torch._dynamo.variables"
TRACE_CHECKPOINT = Patch(
    f"{_VARIABLES}.higher_order_ops.CheckpointHigherOrderVariable", "_call_function"
)
TRACE_FUNCTION = Patch(f"{_VARIABLES}.misc.AutogradFunctionVariable", "call_apply")
TRACE_LOGGER = Patch(f"{_VARIABLES}.misc.LoggingLoggerVariable", "call_method")
# A meta device that can pose as a GPU.
ATTENTION = Patch("torch.nn.functional", "scaled_dot_product_attention")
# A traceable 8-bit layer that keeps no input. These three are not among torch's `PATCHES`.
INT8_FORWARD = Patch("bitsandbytes.nn.Linear8bitLt", "forward")
# A 4-bit matmul that is traced with the dtype that it has under autocast.
MATMUL_4BIT = Patch("bitsandbytes", "matmul_4bit")
# A Trainer that passes its label smoothing to `cross_entropy`.
SMOOTHED_LOSS = Patch("transformers.trainer_pt_utils.LabelSmoother", "__call__")
PATCHES = (
    *(CHOOSE_SAVED, RANDOM_OPS, MINIMUM_CUT, CACHE_KEY, SHOULD_PAD, REPLAY, INDUCTOR_BACKEND),
    *(RUN_BACKWARD, *PROFILER_STARTS, CONVERT_FRAME, COMPILE_FRAME, RECOMPILE_LIMIT),
    ATTENTION,
    *(WRITTEN_IN_PLACE, RESIZE_LOOP, MODULE_CALL, TRACE_CHECKPOINT, TRACE_FUNCTION, TRACE_LOGGER),
    *(REENTRANT_CHECKPOINT, ADD_PARAMETERS, *TO_DLPACK),
)
