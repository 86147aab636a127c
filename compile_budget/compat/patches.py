"""The differences between the supported versions of torch, and each name that we replace.

A patch's comment says why we need it, what upstream change would retire it, and where that is
discussed. A link marked "Related" concerns the same gap, but does not ask for that change.
"""

from __future__ import annotations

import pkgutil
from contextlib import AbstractContextManager
from typing import Any, NamedTuple
from unittest import mock

import torch

from compile_budget.errors import UnsupportedTorchError

_RELEASE = tuple(map(int, torch.__version__.split(".")[:2]))

# Before 2.13, autograd holds the incoming gradients until the backward returns. See
# https://github.com/pytorch/pytorch/pull/177837
FREES_TANGENTS = _RELEASE >= (2, 13)

# Before 2.13, Inductor's layout optimization hands a convolution's backward mixed layouts, and the
# kernel makes copies that no graph shows. The mixed layouts are reported, for XPU, in
# https://github.com/pytorch/pytorch/pull/175969
MAY_CHANGE_LAYOUTS = _RELEASE >= (2, 13)

# Shared kernels depend on many of Inductor's internals, and were only tested from 2.13 on.
SHARES_KERNELS = _RELEASE >= (2, 13)

# Before 2.14, a CPU loop that Inductor resizes for fusion loses its dependencies on the writes that
# it must wait for. See
# https://github.com/pytorch/pytorch/pull/185873
RESIZING_KEEPS_ORDER = _RELEASE >= (2, 14)

# From 2.12 on, the partitioner saves opaque objects for the backward in a separate list. See
# https://github.com/pytorch/pytorch/pull/178112
SAVES_OPAQUE_APART = _RELEASE >= (2, 12)


def unsupported(what: str) -> UnsupportedTorchError:
    """Return the error which says that the installed torch lacks `what`."""
    return UnsupportedTorchError(
        f"compile_budget needs {what}, which torch {torch.__version__} lacks. "
        "Install torch 2.11 to 2.14."
    )


class Patch(NamedTuple):
    """An attribute that we replace: the dotted path of its module or class, and its name."""

    owner: str
    name: str

    def current(self) -> Any:
        """Return the attribute's present value, which may already be a replacement."""
        return pkgutil.resolve_name(f"{self.owner}.{self.name}")

    def replaced_by(self, stand_in: Any) -> AbstractContextManager[Any]:
        """Return a context manager inside which the attribute is `stand_in`, in every thread."""
        return mock.patch.object(pkgutil.resolve_name(self.owner), self.name, stand_in)

    def replace_for_good(self, stand_in: Any) -> None:
        """Set the attribute to `stand_in`. Nothing restores it afterwards."""
        setattr(pkgutil.resolve_name(self.owner), self.name, stand_in)

    def never_called(self) -> UnsupportedTorchError:
        """Return the error to raise when torch did not call our replacement."""
        return unsupported(f"a call of {self.owner}.{self.name}")


# We stop the partitioner where it would choose what to save, and take the graph that it has
# prepared. An entry point for the steps before that choice would retire this patch.
# No upstream issue is known.
CHOOSE_SAVED = Patch("torch._functorch.partitioners", "choose_saved_values_set")

# Common subexpression elimination merges equal calls of any op that is not in this list, so we add
# the graph's random and custom ops. A pass that goes by the ops' tags would retire this patch.
# No upstream issue is known.
RANDOM_OPS = Patch("torch._functorch.compile_utils", "rand_ops")

# We run the partitioner's minimum cut on SciPy, which finds the same cut sooner than NetworkX. An
# equally fast solver in the partitioner would retire this patch.
# https://github.com/pytorch/pytorch/pull/197724
MINIMUM_CUT = Patch("networkx", "minimum_cut")

# A hit in AOTAutograd's cache skips our planner, so we extend the key and store our notes beside
# the entry. A way for a backend to add to the key and to store notes would retire this patch. A
# custom key function, which would allow both, is proposed in
# https://github.com/pytorch/pytorch/pull/177072
CACHE_KEY = Patch("torch._functorch._aot_autograd.autograd_cache", "autograd_cache_key")

# Inductor times a matmul on real tensors to decide whether to pad it, so we shrink those that would
# not fit. A limit on the memory that this timing takes would retire this patch.
# No upstream issue is known.
SHOULD_PAD = Patch("torch._inductor.fx_passes.pad_mm", "should_pad")

# Inductor runs `index_put` in place even when it reads its own target, which gives wrong values. We
# add an alias check. The same check in Inductor would retire this patch.
# https://github.com/pytorch/pytorch/pull/185450
WRITTEN_IN_PLACE = Patch("torch._inductor.fx_passes.reinplace", "inplaceable_ops")

# We restore the dependencies that a resized loop loses (see `RESIZING_KEEPS_ORDER`). Torch 2.14
# keeps them, so dropping support for older versions would retire this patch.
# https://github.com/pytorch/pytorch/pull/185873
RESIZE_LOOP = Patch("torch._inductor.scheduler.SchedulerNode", "recompute_size_and_body")

# A CUDA graph allocates nothing in a replay but holds its whole pool, so we note the pools of the
# graphs that are replayed. A list of the pools that CUDA graphs are using would retire this patch.
# No upstream issue is known.
CUDA_GRAPH_REPLAY = Patch("torch.cuda.CUDAGraph", "replay")

# `enable` takes over the compiles that would go to Inductor. Inductor's config would be the public
# way, but an override holds in one thread only. Overrides for all threads would retire this patch.
# Related: https://github.com/pytorch/pytorch/issues/186537
INDUCTOR_BACKEND = Patch("torch._TorchCompileInductorWrapper", "__call__")

# We measure at the start and end of each backward, in the thread that calls it. A hook for the end
# of a backward that runs in the caller's own thread state would retire this patch.
# No upstream issue is known.
RUN_BACKWARD = Patch("torch.autograd", "_engine_run_backward")

# We measure memory with a profiler, which must stop before the user's starts. Profilers that can
# share a thread would retire these patches.
# Related: https://github.com/pytorch/pytorch/issues/155146
PROFILER_STARTS = (
    Patch("torch.autograd.profiler", "_prepare_profiler"),
    Patch("torch.autograd.profiler", "_enable_profiler"),
    Patch("torch.autograd.profiler_legacy", "_enable_profiler_legacy"),
)

# A frame that Dynamo gives up on escapes the limit, so we watch each frame's result and the error
# behind it. A hook that tells a backend of such frames would retire these two patches.
# Related: https://github.com/pytorch/pytorch/issues/132923
CONVERT_FRAME = Patch("torch._dynamo.convert_frame.CatchErrorsWrapper", "__call__")
COMPILE_FRAME = Patch("torch._dynamo.convert_frame", "_compile")

# A frame past the recompile limit runs uncompiled and may run out of memory, so we allow more
# compiles. A limit that the backend can set, and not only the caller, would retire this patch.
# No upstream issue is known.
RECOMPILE_LIMIT = Patch("torch._dynamo.convert_frame", "exceeds_recompile_limit")

# We reach the models that a script does not compile through the slot that `Module.compile` fills. A
# global hook that can replace a module's call would retire this patch.
# No upstream issue is known.
MODULE_CALL = Patch("torch.nn.Module", "_compiled_call_impl")

# An optimizer allocates its state in its first step, and we must know the optimizer earlier to
# leave room. A hook for the construction of an optimizer would retire this patch.
# Related: https://github.com/pytorch/pytorch/issues/61343
ADD_PARAMETERS = Patch("torch.optim.Optimizer", "add_param_group")

# A reentrant checkpoint turns gradients off, so a block inside one cannot be planned, and we run it
# as a non-reentrant one. A hook that can replace a reentrant checkpoint would retire this patch.
# No upstream issue is known.
REENTRANT_CHECKPOINT = Patch("torch.utils.checkpoint.CheckpointFunction", "apply")

# `to_dlpack` takes a tensor's memory without telling its subclass, so we fill a lazy tensor first.
# A `__torch_function__` call in `to_dlpack` would retire these patches.
# No upstream issue is known.
TO_DLPACK = (Patch("torch.utils.dlpack", "to_dlpack"), Patch("torch", "to_dlpack"))

# This package holds the classes with which Dynamo traces each kind of Python value.
_VARIABLES = "torch._dynamo.variables"

# We trace the user's checkpoint as a plain call, so that the plan decides what is recomputed. A way
# for a backend to say how checkpoints are traced would retire this patch.
# No upstream issue is known.
TRACE_CHECKPOINT = Patch(
    f"{_VARIABLES}.higher_order_ops.CheckpointHigherOrderVariable", "_call_function"
)

# Dynamo would unroll an autograd function's loop over chunks, so we leave that function uncompiled.
# A way for a backend to say how autograd functions are traced would retire this patch.
# Related: https://github.com/pytorch/pytorch/issues/111441
TRACE_FUNCTION = Patch(f"{_VARIABLES}.misc.AutogradFunctionVariable", "call_apply")

# Hugging Face's `warning_once` breaks the graph, which can expose the logits, so we log it while
# tracing. A way to trace a logger's methods without a graph break would retire this patch.
# https://github.com/pytorch/pytorch/pull/190840
TRACE_LOGGER = Patch(f"{_VARIABLES}.misc.LoggingLoggerVariable", "call_method")

# `estimate` runs on the meta device, where attention would hold all the scores, so we call the
# fused kernels ourselves. A meta device that picks a GPU's kernels would retire this patch.
# Related: https://github.com/pytorch/pytorch/issues/115362
ATTENTION = Patch("torch.nn.functional", "scaled_dot_product_attention")

# bitsandbytes' 8-bit layer keeps its input where no checkpoint can free it, so it gets a forward of
# ours. A traceable layer that keeps no input would retire this patch.
# Related: https://github.com/bitsandbytes-foundation/bitsandbytes/issues/2034 (for 4-bit layers)
INT8_FORWARD = Patch("bitsandbytes.nn.Linear8bitLt", "forward")

# Autocast applies inside the 4-bit op, where a trace cannot see it, so we cast the inputs first. An
# op that is traced with the dtype that it has under autocast would retire this patch.
# No upstream issue is known.
MATMUL_4BIT = Patch("bitsandbytes", "matmul_4bit")

# Trainer's smoothed loss reads the logits twice, so we compute it as one cross-entropy. A Trainer
# that passes its label smoothing to `cross_entropy` would retire this patch.
# No upstream issue is known.
SMOOTHED_LOSS = Patch("transformers.trainer_pt_utils.LabelSmoother", "__call__")

# These are checked on import. The patches of bitsandbytes and transformers are left out, as those
# packages are optional.
PATCHES = (
    *(
        CHOOSE_SAVED,
        RANDOM_OPS,
        MINIMUM_CUT,
        CACHE_KEY,
        SHOULD_PAD,
        CUDA_GRAPH_REPLAY,
        INDUCTOR_BACKEND,
    ),
    *(RUN_BACKWARD, *PROFILER_STARTS, CONVERT_FRAME, COMPILE_FRAME, RECOMPILE_LIMIT),
    ATTENTION,
    *(WRITTEN_IN_PLACE, RESIZE_LOOP, MODULE_CALL, TRACE_CHECKPOINT, TRACE_FUNCTION, TRACE_LOGGER),
    *(REENTRANT_CHECKPOINT, ADD_PARAMETERS, *TO_DLPACK),
)
