"""Run an adopted model: its own code runs in eager, and only its blocks and head are planned."""

from __future__ import annotations

import functools
import logging
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import fx, nn

from compile_budget.compat.autograd import (
    are_saved_tensors_hooked,
    is_in_a_checkpoint,
    without_function_mode,
)
from compile_budget.compat.dynamo import has_dispatch_modes
from compile_budget.compat.modules import has_forward_hooks
from compile_budget.compat.private import tree_leaves
from compile_budget.config.options import Options
from compile_budget.device import device_at
from compile_budget.diagnostics import messages
from compile_budget.diagnostics.reporting import is_first_report
from compile_budget.integrations import label_smoothing, transformers
from compile_budget.integrations.blocks import kind_of
from compile_budget.integrations.caches import Rerun
from compile_budget.integrations.head import HeadFinder, RunHead, is_a_projection
from compile_budget.integrations.head_loss import MOST_HEADS, Losses
from compile_budget.integrations.head_program import HeadProgram
from compile_budget.integrations.kinds import BlockCall, BlockKind
from compile_budget.ir.sizes import device_of
from compile_budget.passes.rules import matches
from compile_budget.state import ADOPTION, state
from compile_budget.step import profile
from compile_budget.step.controller import controller_of
from compile_budget.step.micro_batch import MicroBatch
from compile_budget.step.plan_table import HEAD
from compile_budget.step.starting import Start

logger = logging.getLogger(__name__)
# An eager loss holds about three float32 tensors of the logits' size, or 12 bytes for each logit.
# If that is less than `_SMALL_LOGITS` of the step's memory, lazy logits gain too little to be used.
_LOSS_BYTES_PER_LOGIT, _SMALL_LOGITS = 12, 1 / 16
# A script that computes its own loss may do anything with the logits, so it gets real ones while an
# eager loss takes at most this share of the step's memory. More would leave the blocks too little.
_MAX_EAGER_LOSS_SHARE = 1 / 2
# A frozen block is not traced if this many times its input fits. The ratio is generous, so that no
# block's forward is likely to exceed it. A higher one would only cause needless traces.
_MAX_PEAK_TO_INPUT_RATIO = 64


def affordable_logits(room: int) -> int:
    """Return how many logits may be computed whole when the step has `room` bytes to use."""
    return int(_MAX_EAGER_LOSS_SHARE * room / _LOSS_BYTES_PER_LOGIT)


class _AdoptedBlock(NamedTuple):
    """One block of an adopted model."""

    name: str
    kind: BlockKind
    alike: Sequence[str]  # the names of the later blocks of its kind
    module: weakref.ref[nn.Module]


class AdoptedModel:
    """What is known about a model that runs block by block: its blocks, kinds, heads and options.

    It holds no strong reference to the model's modules, so that the model can be freed.
    """

    def __init__(self, model: nn.Module, blocks: Mapping[str, nn.Module], options: Options) -> None:
        self.options, self.name = options, options.name or type(model).__name__
        self.device = device_of(model.parameters())
        self.is_frozen = is_frozen(model)
        keys = {
            name: (kind_of(block), _patterns_in(name, block, options))
            for name, block in blocks.items()
        }
        counts, kinds = Counter(keys.values()), dict[Hashable, BlockKind]()
        self.blocks: dict[int, _AdoptedBlock] = {}
        for place, (name, block) in enumerate(blocks.items()):
            if (key := keys[name]) not in kinds:
                device = device_of(block.parameters())
                kinds[key] = BlockKind(
                    self.name, type(block).__name__, counts[key], options, device, any(key[1])
                )
            later = [other for other in [*blocks][place + 1 :] if keys[other] == key]
            self.blocks[id(block)] = _AdoptedBlock(name, kinds[key], later, weakref.ref(block))
        inside = {id(x) for block in blocks.values() for x in block.parameters()}
        others = (x for x in model.parameters() if id(x) not in inside)
        self.may_have_a_head = options.lazy_outputs and any(map(is_a_projection, others))
        self.heads: dict[Hashable, tuple[fx.GraphModule, BlockKind]] = {}
        self.losses = Losses(self.name, options)
        self.head_names: dict[Hashable, str] = {}  # of lazy heads, by weight shape and device
        # The grad modes in which the model returns logits without a loss. Once logits are lazy
        # they stay so, because the plans assume that.
        self.returns_its_logits, self.has_large_logits = set[bool](), False
        self.entry_module_ids, self.needs_its_cache = {*transformers.entry_module_ids(model)}, False
        self.calls = self.idle_calls = 0  # In an idle call, none of its blocks was called.
        for warning in _unused_option_warnings(model, self):
            logger.warning("%s: %s", self.name, warning)


def is_frozen(model: nn.Module) -> bool:
    """Return whether no parameter of the module requires a gradient."""
    return not any(parameter.requires_grad for parameter in model.parameters())


def _patterns_in(name: str, block: nn.Module, options: Options) -> tuple[tuple[str, ...], ...]:
    """Return the names of the block's submodules that `save` matches, and that `recompute` does."""
    parts = {part: f"{name}.{part}".rstrip(".") for part, _ in block.named_modules()}
    return tuple(
        tuple(part for part, path in parts.items() if any(matches(path, each) for each in patterns))
        for patterns in (options.save, options.recompute)
    )


def _unused_option_warnings(model: nn.Module, adopted: AdoptedModel) -> list[str]:
    """Return a warning for each option that can have no effect on this model."""
    options, names = adopted.options, [block.name for block in adopted.blocks.values()]
    paths = [x for x, _ in model.named_modules() if any(f"{x}.".startswith(f"{y}.") for y in names)]
    found = [
        messages.pattern_matches_no_block(option, pattern, names[0])
        for option, patterns in (("save", options.save), ("recompute", options.recompute))
        for pattern in patterns
        if not any(matches(path, pattern) for path in paths)
    ]
    if options.host_memory and not adopted.device.link:
        found.append(messages.no_link(str(adopted.device.place)))
    return found


@dataclass(eq=False)
class ModelCall:
    """One call of an adopted model."""

    model: nn.Module
    adopted: AdoptedModel
    held: Any  # the blocks whose saved tensors were hidden from a checkpoint in their last forward
    trains: bool = field(default_factory=torch.is_grad_enabled)
    blocks_called: int = 0
    is_in_a_block: bool = False
    asks_for_a_cache: bool = False  # A wrapper has passed `use_cache` to the model inside it.
    _caches: dict[int, Any] = field(default_factory=dict)  # withheld from the blocks, by id
    _finder: HeadFinder | None = None
    _batch: MicroBatch | None = None
    _start: Any = None

    def run(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Run the model under the device's controller, and return its output."""
        shapes = shapes_among(args, kwargs)
        self._start = functools.partial(
            _start_of, weakref.ref(self.model), self.adopted, shapes, self.trains
        )
        rerun = Rerun(self.model, args, kwargs, self.adopted.device)
        with ExitStack() as stack:
            self._batch = stack.enter_context(
                controller_of(self.adopted.device).running(self._start)
            )
            if self.adopted.may_have_a_head:
                self._finder = stack.enter_context(HeadFinder(self._head_runner))
            stack.callback(vars(self).update, _finder=None)
            result = self.model._call_impl(*args, **kwargs)
            for family in self._finder.leave_the_model() if self._finder else ():
                if not self.adopted.has_large_logits:
                    self.adopted.returns_its_logits.add(self.trains)
                    family.fill()
        for cache in self._caches.values():
            controller, adopted = controller_of(self.adopted.device), self.adopted
            rerun.fills(
                cache,
                functools.partial(controller.beside, adopted.name, adopted.options, self._start),
            )
        return result

    def run_part(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        """Run a submodule that is not planned as a block, and return its output."""
        if kwargs.get("use_cache") and id(module) in self.adopted.entry_module_ids:
            self.asks_for_a_cache = True
        # Under any function mode it would leave its fast path, which pads with other values.
        if isinstance(module, nn.TransformerEncoder):
            with without_function_mode(self._finder):
                return module._call_impl(*args, **kwargs)
        return module._call_impl(*args, **kwargs)

    def run_block(self, module: nn.Module, block: _AdoptedBlock, args: Any, kwargs: Any) -> Any:
        """Run a block with its `forward` replaced by the planned one, and return its output.

        The block's own hooks, such as FSDP's, stay outside the planned part and run once.
        """
        self.blocks_called += 1
        hides_from_checkpoint = is_in_a_checkpoint() and not has_dispatch_modes()
        (self.held.add if hides_from_checkpoint else self.held.discard)(module)
        if are_saved_tensors_hooked() and not hides_from_checkpoint and self.trains:
            if is_first_report([self.model], "hooked"):
                logger.warning("%s: %s", self.adopted.name, messages.SAVED_BY_ANOTHER)
            return module._call_impl(*args, **kwargs)
        has_hooks = has_forward_hooks(module)
        attributes, own_forward = vars(module), vars(module).get("forward")

        def restore_forward() -> None:
            attributes.pop("forward", None)
            attributes.update({"forward": own_forward} if own_forward else {})

        def forward(*args: Any, **kwargs: Any) -> Any:
            restore_forward()
            with without_function_mode(self._finder):
                return self._run_planned(
                    module, block, has_hooks, hides_from_checkpoint, args, kwargs
                )

        attributes["forward"], self.is_in_a_block = forward, True
        try:
            return module._call_impl(*args, **kwargs)
        finally:
            self.is_in_a_block = False
            restore_forward()

    def _run_planned(
        self,
        module: nn.Module,
        block: _AdoptedBlock,
        has_hooks: bool,
        hides_from_checkpoint: bool,
        args: Any,
        kwargs: Any,
    ) -> Any:
        """Run a block's forward through its kind, or unplanned if it must use a key-value cache."""
        tensors = [x for x in (*args, *kwargs.values()) if type(x) is torch.Tensor]
        is_frozen_now = self.adopted.is_frozen and is_frozen(module)
        needs_grad = self.trains and (not is_frozen_now or any(x.requires_grad for x in tensors))
        for cache in transformers.caches_among(args, kwargs):
            is_unused = id(cache) in self._caches or transformers.is_empty(cache)
            if not (needs_grad and is_unused) or self.asks_for_a_cache:
                self.adopted.needs_its_cache |= needs_grad
                self.held.discard(module)
                return module.forward(*args, **kwargs)
            self._caches[id(cache)] = cache
            args, kwargs = transformers.without(cache, args, kwargs)
        is_checkpointed = hides_from_checkpoint or (
            module.training and transformers.is_checkpointed(module)
        )
        if is_checkpointed and self.trains and is_first_report([self.model], "checkpoints"):
            logger.info("%s", messages.OWN_CHECKPOINTS)
        assert self._batch is not None
        input_bytes = sum(x.nbytes for x in tensors if x.layout is torch.strided)
        call = BlockCall(
            self.model,
            module,
            module.forward,
            block.name,
            self._start,
            block.alike,
            self._batch.has_a_length,
            may_be_chained=not has_hooks,
            is_checkpointed=is_checkpointed,
            is_in_a_checkpoint=hides_from_checkpoint,
            skips_tracing=is_frozen_now
            and not needs_grad
            and _MAX_PEAK_TO_INPUT_RATIO * input_bytes < self._batch.room.usable,
        )
        with transformers.without_its_checkpoint(module):
            return block.kind.call(call, args, kwargs)

    def _head_runner(self, weight: torch.Tensor, elements: int) -> RunHead | None:
        """Return the function that runs this projection's head, or None for real logits."""
        adopted, key = self.adopted, (weight.shape, weight.device)
        # Inside an autograd function or a checkpoint, the user's own chunking handles the head.
        is_ours = torch.is_grad_enabled() == self.trains and not are_saved_tensors_hooked()
        if not (self.blocks_called and is_ours and self._batch) or self.is_in_a_block:
            return None
        share = _LOSS_BYTES_PER_LOGIT * elements / max(self._batch.room.usable, 1)
        adopted.has_large_logits |= share > _MAX_EAGER_LOSS_SHARE
        if self.trains in adopted.returns_its_logits and not adopted.has_large_logits:
            return None
        if key not in adopted.head_names:
            if share < _SMALL_LOGITS:
                return None
            owners = (
                x for x, y in self.model.named_parameters(remove_duplicate=False) if y is weight
            )
            adopted.head_names[key] = ["", *owners][-1].rpartition(".")[0]
            label_smoothing.prepare()
        model, has_a_length = weakref.ref(self.model), self._batch.has_a_length
        return functools.partial(_run_head, model, adopted, key, self._start, has_a_length)


def shapes_among(args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[torch.Tensor]:
    """Return a meta tensor for each ordinary tensor among a call's arguments."""
    tensors = (x for x in tree_leaves((args, kwargs)) if type(x) is torch.Tensor)
    return [torch.empty(x.shape, dtype=x.dtype, device="meta") for x in tensors if not x.is_nested]


def _start_of(
    reference: weakref.ref[nn.Module],
    adopted: AdoptedModel,
    inputs: Sequence[Any],
    trains: bool,
    part: str = "",
) -> Start:
    """Describe the micro-batch that a call begins, with any limit from `plan_step`."""
    model, options, step_id, whole_step = reference(), adopted.options, None, profile.current.get()
    if whole_step and whole_step.peak_memory:
        options, step_id = options.limited_to(whole_step.peak_memory), whole_step.step_id
    elif model in state.planned_steps:
        step = state.planned_steps[model][1]
        options, step_id = options.limited_to(step.peak_memory), step.step_id
    return Start(model, (trains, part), adopted.name, options, step_id, inputs, trains)


def _run_head(
    reference: weakref.ref[nn.Module],
    adopted: AdoptedModel,
    weight: tuple[torch.Size, torch.device],
    start: Callable[..., Start],
    has_a_length: bool,
    program: HeadProgram,
    source: str,
    operands: Sequence[Any],
) -> Any:
    """Run a head's recorded ops, as a tiled cross-entropy or else as a traced block.

    Return None if the logits must be computed whole.
    """
    key, name, model = (weight, program.key), adopted.head_names[weight], reference()
    is_adopted = any(
        x is adopted for x in getattr(state.running.get(ADOPTION), "models", {}).values()
    )
    if model is None or not is_adopted:
        return None
    start, device = functools.partial(start, part=program.key), device_at(weight[1])
    if (loss := adopted.losses.call(program.last, model, name, start)) is not None:
        return loss
    if key not in adopted.heads and len(adopted.heads) >= MOST_HEADS:
        return None
    if key not in adopted.heads:
        kind = BlockKind(adopted.name, HEAD, 1, adopted.options, device)
        adopted.heads[key] = program.module(), kind
    module, kind = adopted.heads[key]
    call = BlockCall(model, module, module.forward, name, start, (), has_a_length, source=source)
    return kind.call(call, operands, {})
