"""The jobs of the race, at their full size and at one for a GPU of 16 GB without bfloat16."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import timm
import torch
from torch import nn
from torch.nn import functional

from benchmarks import real_size
from benchmarks.real_size import LLAMA_3, LLAMA_3B, LLAMA_8B

LLAMA_1B = LLAMA_3 | {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_attention_heads": 32,
    "tie_word_embeddings": True,
}


class Job(NamedTuple):
    model: nn.Module
    loss: Callable[[Any], torch.Tensor]  # of the model or of a twin
    autocast: torch.dtype | None
    ids: torch.Tensor | None = None  # for a language model


def _text(sizes: dict[str, Any], tokens: tuple[int, int], has_lora: bool) -> Job:
    model, batch = real_size.built(real_size.Job(sizes, tokens, has_lora))
    return Job(model, lambda model: model(**batch).loss, None, batch["input_ids"])


def _small_text(has_lora: bool) -> Job:
    job = _text(LLAMA_1B | {"num_hidden_layers": 4}, (2, 1024), has_lora)
    for parameter in job.model.parameters():
        parameter.data = parameter.data.to(torch.float if parameter.requires_grad else torch.half)
    return job._replace(autocast=torch.float16)


def _images(name: str, batch: int, autocast: torch.dtype, **sizes: Any) -> Job:
    model = timm.create_model(name, **sizes).cuda().to(memory_format=torch.channels_last)
    images = torch.randn(batch, 3, 224, 224, device="cuda").to(memory_format=torch.channels_last)
    labels = torch.randint(1000, (batch,), device="cuda")
    return Job(model, lambda model: functional.cross_entropy(model(images), labels), autocast)


FULL: dict[str, Callable[[], Job]] = {
    "full": partial(_text, LLAMA_3B, (2, 4096), has_lora=False),
    "lora": partial(_text, LLAMA_8B, (1, 16384), has_lora=True),
    "vit": partial(_images, "vit_large_patch16_224", 128, torch.bfloat16),
    "resnet": partial(_images, "resnet50", 256, torch.bfloat16),
}
SMALL: dict[str, Callable[[], Job]] = {
    "full": partial(_small_text, has_lora=False),
    "lora": partial(_small_text, has_lora=True),
    "vit": partial(_images, "vit_base_patch16_224", 128, torch.float16, depth=4),
    "resnet": partial(_images, "resnet18", 256, torch.float16),
}
