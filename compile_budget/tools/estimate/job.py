"""Build a job's model and batches on the meta device, where they take no memory."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from compile_budget.compat.private import tree_map
from compile_budget.errors import UsageError
from compile_budget.integrations.blocks import blocks_of
from compile_budget.tools.bench import models
from compile_budget.tools.bench.workloads import (
    DefaultLoss,
    Sizing,
    Workload,
    default_sizes,
    find,
    function_of,
)
from compile_budget.tools.estimate.question import Question

META = torch.device("meta")
# The defaults for `hf:` models: the smallest batch, at a length that is common in fine-tuning.
_DEFAULT_BATCH_SIZE, _DEFAULT_LENGTH = 1, 2048


@dataclass(frozen=True)
class Job:
    """A workload on the meta device, with its sizes and a way to build it at other sizes."""

    workload: Workload  # at the size that was asked for
    dtype: str  # of the weights
    batch_size: int | None  # None if it cannot be changed
    length: int | None
    resized: Callable[[int | None, int | None], Workload]  # takes a batch size and a length
    most_positions: int | None = None  # the longest length, if the model learns its positions
    context: int | None = None  # the length that the model was published for
    is_text: bool = False


class Lora(nn.Module):
    """A stand-in for peft's LoRA layer that holds the same memory under autocast.

    Its weights are float32, and are cast for each use.
    """

    def __init__(self, base_layer: nn.Module, inputs: int, outputs: int, rank: int) -> None:
        super().__init__()
        self.base_layer = base_layer
        self.down = nn.Parameter(torch.empty(rank, inputs, dtype=torch.float32, device=META))
        self.up = nn.Parameter(torch.empty(outputs, rank, dtype=torch.float32, device=META))

    @property
    def weight(self) -> Any:
        return self.base_layer.weight

    def forward(self, x: torch.Tensor) -> Any:
        narrow = functional.linear(x, self.down.to(x.dtype))
        return self.base_layer(x) + functional.linear(narrow, self.up.to(x.dtype)) * 2


def job_of(question: Question) -> Job:
    """Build the job that `question` describes, with LoRA layers if it asks for them."""
    return (
        _from_a_config(question)
        if question.workload.startswith("hf:")
        else _from_a_function(question)
    )


def _prepare(model: nn.Module, question: Question) -> None:
    """Require the model to have blocks, and freeze it and add LoRA if that was asked for."""
    if not (blocks := blocks_of(model)):
        raise UsageError(
            f"{question.workload} repeats no block, so only a GPU can tell. "
            "Run `compile-budget tune --max-batch` on one."
        )
    if question.lora:
        model.requires_grad_(False)
        adapted = [_add_lora(block, question.lora) for block in blocks.values()]
        if not any(adapted):
            raise UsageError("--lora found no linear layer in the model's blocks. Leave it out.")


def linear_layers(block: nn.Module) -> dict[str, Any]:
    """Return the block's linear layers by name, including GPT-2's `Conv1D`."""
    layers = block.named_modules()
    return {x: y for x, y in layers if isinstance(y, nn.Linear) or type(y).__name__ == "Conv1D"}


def _add_lora(block: nn.Module, rank: int) -> bool:
    for name, layer in (layers := linear_layers(block)).items():
        outputs, inputs = layer.weight.shape[:: 1 if isinstance(layer, nn.Linear) else -1]
        block.set_submodule(name, Lora(layer, inputs, outputs, rank))
    return bool(layers)


def _from_a_function(question: Question) -> Job:
    """Return the job of a built-in model or of a workload's own function."""
    name, builtin = question.workload, models.BUILTINS.get(question.workload)
    source: Any = name if builtin else function_of(name)
    defaults = vars(builtin) if builtin else default_sizes(source)

    def workload_at(batch_size: int | None, length: int | None) -> Workload:
        build = find(source, Sizing(batch_size, length, dtype=question.dtype))
        try:
            with META:
                workload = _on_meta(build())
        except UsageError:
            raise
        except Exception as error:
            raise UsageError(
                f"Cannot build {name} without values: {type(error).__name__}: {error}\n"
                "Let its function make the model from a config, and leave the device to us."
            ) from error
        _prepare(workload.model, question)
        return workload

    batch_size = question.batch_size or defaults.get("batch_size")
    length = question.length or defaults.get("length")
    workload = workload_at(batch_size, length)
    is_text = any(x.ndim == 2 and not x.is_floating_point() for x in workload.tensors)
    dtype = str(max(workload.model.parameters(), key=torch.numel).dtype).removeprefix("torch.")
    return Job(workload, dtype, batch_size, length, workload_at, is_text=is_text)


def _on_meta(workload: Workload) -> Workload:
    def moved(value: Any) -> Any:
        return value.to(META) if isinstance(value, torch.Tensor) else value

    args, kwargs = tree_map(moved, (workload.args, workload.kwargs))
    return replace(workload, model=workload.model.to(META), args=args, kwargs=kwargs)


def _most_positions(model: nn.Module, context: int | None) -> int | None:
    """Return the longest text that a learned position embedding allows, or None without one."""
    for name, table in model.named_modules():
        is_positional = ("pos" in name or name.endswith("wpe")) and "vis" not in name
        if context and is_positional and isinstance(table, nn.Embedding):
            # RoBERTa's positions start after the padding index.
            return context - (0 if table.padding_idx is None else table.padding_idx + 1)
    return None


def _from_a_config(question: Question) -> Job:
    """Return the job of an `hf:` model, of which only the config is read."""
    name = question.workload
    half = "bfloat16" if question.card.has_bfloat16 else "float16"
    dtype_name = question.dtype or half
    # Both take the same memory and time, and some ops lack a meta kernel for float16.
    dtype = torch.float32 if dtype_name == "float32" else torch.bfloat16
    with META:
        model: Any = models.from_a_config(name.removeprefix("hf:"), dtype)
    _prepare(model, question)
    config = model.config.get_text_config()
    is_text = model.main_input_name == "input_ids"
    context = getattr(config, "max_position_embeddings", None)
    most = _most_positions(model, context)
    length = question.length or min(_DEFAULT_LENGTH, most or context or _DEFAULT_LENGTH)
    if not is_text:
        most = side = getattr(config, "image_size", None) or 224
        length = question.length or side
    elif most and length > most:
        raise UsageError(f"This model takes a --length of at most {most}, got {length}.")

    def resized(batch_size: int | None, length: int | None) -> Workload:
        with META:
            batch = models.batch_for(model, batch_size, length)
        batch = {x: y.to(dtype) if y.is_floating_point() else y for x, y in batch.items()}
        return Workload(name, model, (), batch, DefaultLoss())

    batch_size = question.batch_size or _DEFAULT_BATCH_SIZE
    workload = resized(batch_size, length)
    return Job(workload, dtype_name, batch_size, length, resized, most, context, is_text)
