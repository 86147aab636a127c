"""The models on which the solvers are compared, by their names in the example log."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import transformers as hf

from benchmarks.real_size import LLAMA_3B, LLAMA_8B, Job, built
from compile_budget.tools.bench import models
from compile_budget.tools.bench.workloads import Sizing, Workload, find

IMAGES = {"num_labels": 10, "problem_type": "single_label_classification"}


def with_images(model: Any, batch_size: int, side: int) -> tuple[Any, dict[str, torch.Tensor]]:
    images, labels = torch.randn(batch_size, 3, side, side), torch.randint(10, (batch_size,))
    return model, {"pixel_values": images, "labels": labels}


def convnext() -> Any:
    sizes = {"hidden_sizes": [32, 64, 128, 256], "depths": [2, 2, 6, 2], "drop_path_rate": 0.1}
    config = hf.ConvNextConfig(**sizes | IMAGES)
    return with_images(hf.ConvNextForImageClassification(config), 16, 160)


def _vit() -> Any:
    sizes = {"hidden_size": 192, "intermediate_size": 768, "num_attention_heads": 3}
    config = hf.ViTConfig(num_hidden_layers=6, **sizes | IMAGES)
    return with_images(hf.ViTForImageClassification(config), 8, 224)


class LossOnly(torch.nn.Module):
    """As a trainer uses it. Logits that are returned would be most of any plan's peak."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, **batch: torch.Tensor) -> torch.Tensor:
        return self.model(**batch).loss


def _real_size(job: Job) -> Any:
    model, batch = built(job)
    return LossOnly(model), batch


# The slowest to compile come first, so that the workers end together.
ON_A_CPU: dict[str, tuple[str | Callable[[], Any], Sizing]] = {
    "distilgpt2, pretrained": ("hf:distilbert/distilgpt2", Sizing(2, 256)),
    "T5, 3 + 3 layers": (partial(models.t5, 4, 128, layers=3), Sizing()),
    "ConvNeXt": (convnext, Sizing()),
    "ResNet-18, pretrained": ("hf:microsoft/resnet-18", Sizing(8, 224)),
    "MiniLM, pretrained": ("hf:sentence-transformers/all-MiniLM-L6-v2", Sizing(4, 256)),
    "Llama, 8 layers": (partial(models.llama, 4, 256, layers=8), Sizing()),
    "U-Net": ("unet", Sizing()),
    "ViT, 6 layers": (_vit, Sizing()),
}
AT_REAL_SIZE = {
    "Llama 3.1 8B, LoRA": (partial(_real_size, Job(LLAMA_8B, (1, 16384), has_lora=True)), Sizing()),
    "Llama 3.2 3B": (partial(_real_size, Job(LLAMA_3B, (2, 4096))), Sizing()),
}


def load(name: str) -> Workload:
    return replace(find(*(ON_A_CPU | AT_REAL_SIZE)[name])(), name=name)
