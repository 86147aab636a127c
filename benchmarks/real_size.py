"""Llama 3.2 3B and Llama 3.1 8B at their real sizes, with random weights, for the null driver."""

from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

import torch
import transformers as hf
from torch import nn

from benchmarks.breadth import peaks

LLAMA_3 = {"vocab_size": 128256, "num_key_value_heads": 8, "max_position_embeddings": 1 << 17}
LLAMA_3B = LLAMA_3 | {
    "hidden_size": 3072,
    "intermediate_size": 8192,
    "num_hidden_layers": 28,
    "num_attention_heads": 24,
    "tie_word_embeddings": True,
}
LLAMA_8B = LLAMA_3 | {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
}
RANK = 16


class Job(NamedTuple):
    sizes: dict[str, Any]
    tokens: tuple[int, int]
    has_lora: bool = False
    is_masked: bool = False


JOBS = {
    "3B, all weights, 2 x 4,096": Job(LLAMA_3B, (2, 4096)),
    "8B, LoRA, 1 x 65,536": Job(LLAMA_8B, (1, 65536), has_lora=True),
    "8B, LoRA, 1 x 65,536, masked": Job(LLAMA_8B, (1, 65536), has_lora=True, is_masked=True),
}


class Lora(nn.Module):
    def __init__(self, base: nn.Linear) -> None:
        super().__init__()
        self.base = base
        self.down = nn.Linear(base.in_features, RANK, bias=False, dtype=base.weight.dtype)
        self.up = nn.Linear(RANK, base.out_features, bias=False, dtype=base.weight.dtype)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.base(x) + self.up(self.down(x))


def built(job: Job, layers: int | None = None) -> tuple[Any, dict[str, torch.Tensor]]:
    sizes = job.sizes | ({"num_hidden_layers": layers} if layers else {})
    with torch.device("cuda"):
        config = hf.LlamaConfig(use_cache=False, **sizes)
        model = hf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()
        model.requires_grad_(not job.has_lora)
        for layer in model.model.layers if job.has_lora else ():
            attention = layer.self_attn
            attention.q_proj, attention.v_proj = Lora(attention.q_proj), Lora(attention.v_proj)
        ids = torch.randint(config.vocab_size, job.tokens)
    mask = {"attention_mask": torch.ones_like(ids)} if job.is_masked else {}
    return model, {"input_ids": ids, "labels": ids, **mask}


def step_of(job: Job, loss: Callable[[], torch.Tensor]) -> Callable[[], None]:
    def step() -> None:
        loss().backward()

    return step if job.is_masked else without_a_mask()(step)


def without_a_mask() -> Any:
    """Eager drops the mask of unpadded text by its values, which the null driver lacks."""
    return mock.patch.object(hf.models.llama.modeling_llama, "create_causal_mask", _no_mask)


def _no_mask(*_: Any, **__: Any) -> None:
    return None


def peaks_of(job: Job, layers: int | None = None, **arguments: Any) -> tuple[int, int]:
    """Of the step that compiles, and of a later one."""
    model, batch = built(job, layers)
    return peaks(model, step_of(job, torch.compile(lambda: model(**batch).loss, **arguments)))
