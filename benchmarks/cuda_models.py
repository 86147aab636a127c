"""Models of many kinds at the widths that people train, a few layers deep, on a GPU."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers as hf
import triton
import triton.language as tl
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.testing._internal.distributed.fake_pg import FakeStore

Batch = dict[str, Any]
Built = tuple[nn.Module, Batch]
DECODER = {
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "vocab_size": 32000,
    "use_cache": False,
}
BATCH, LENGTH, HEAD = 4, 2048, 64


def text(is_masked: bool, batch: int = BATCH, length: int = LENGTH) -> Batch:
    ids = torch.randint(30000, (batch, length))
    # Padding, because a mask of ones is dropped.
    mask = {"attention_mask": torch.ones_like(ids).tril(length - batch)} if is_masked else {}
    return {"input_ids": ids, "labels": ids, **mask}


def grouped_query(layers: int, is_masked: bool) -> Built:
    return hf.LlamaForCausalLM(hf.LlamaConfig(num_hidden_layers=layers, **DECODER)), text(is_masked)


def sliding_window(layers: int, is_masked: bool) -> Built:
    config = hf.MistralConfig(num_hidden_layers=layers, sliding_window=512, **DECODER)
    return hf.MistralForCausalLM(config), text(is_masked, length=LENGTH - 3)


def experts(layers: int, is_masked: bool) -> Built:
    config = hf.MixtralConfig(
        num_hidden_layers=layers,
        experts_implementation="grouped_mm",
        **DECODER | {"intermediate_size": 1408},
    )
    return hf.MixtralForCausalLM(config), text(is_masked)


def encoder(layers: int, is_masked: bool) -> Built:
    return hf.BertForMaskedLM(hf.BertConfig(num_hidden_layers=layers)), text(is_masked, 32, 512)


def encoder_decoder(layers: int, is_masked: bool) -> Built:
    sizes = {"d_model": 768, "d_ff": 3072, "num_heads": 12, "num_layers": layers // 2}
    config = hf.T5Config(decoder_start_token_id=0, use_cache=False, **sizes)
    return hf.T5ForConditionalGeneration(config), text(is_masked, 16, 512)


def vision(layers: int, is_masked: bool) -> Built:
    head = {"num_labels": 1000, "problem_type": "single_label_classification"}
    model = hf.ViTForImageClassification(hf.ViTConfig(num_hidden_layers=layers, **head))
    return model, {"pixel_values": torch.randn(96, 3, 224, 224), "labels": torch.randint(9, (96,))}


@triton.jit
def _gate(gates, values, results, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(gates + at, at < count).to(tl.float32)
    tl.store(results + at, gate * tl.sigmoid(gate) * tl.load(values + at, at < count), at < count)


class TritonGate(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, gates: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        context.save_for_backward(gates, values)
        results, count = torch.empty_like(gates), gates.numel()
        _gate[(triton.cdiv(count, 1024),)](gates, values, results, count, BLOCK=1024)
        return results

    @staticmethod
    def backward(context: Any, incoming: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        gates, values = context.saved_tensors
        opening = gates.sigmoid()
        slope = opening * (1 + gates * (1 - opening))
        return incoming * values * slope, incoming * gates * opening


def _dense(query: Any, key: Any, value: Any, mask: Any) -> torch.Tensor:
    return F.scaled_dot_product_attention(query, key, value, mask)


def _capped(score: Any, batch: Any, head: Any, query: Any, key: Any) -> Any:
    return 20 * (score / 20).tanh()


def _is_causal(batch: Any, head: Any, query: Any, key: Any) -> Any:
    return query >= key


def _flex(query: Any, key: Any, value: Any, mask: Any) -> Any:
    return flex_attention(query, key, value, _capped, mask)


class Block(nn.Module):
    """Its norms are shifted, scaled and gated by a condition, as in a diffusion transformer."""

    def __init__(self, width: int, attend: Callable[..., Any], gate: Callable[..., Any]) -> None:
        super().__init__()
        self.attend, self.gate, self.modulation = attend, gate, nn.Linear(width, 6 * width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.gates, self.up = nn.Linear(width, 3 * width), nn.Linear(width, 3 * width)
        self.down = nn.Linear(3 * width, width)

    def forward(self, x: torch.Tensor, condition: torch.Tensor, mask: Any) -> torch.Tensor:
        shifts, scales, gates = self.modulation(condition).unflatten(1, (3, 2, 1, -1)).movedim(0, 2)
        normed = F.layer_norm(x, x.shape[-1:]) * (1 + scales[0]) + shifts[0]
        heads = self.qkv(normed).unflatten(-1, (3, -1, HEAD)).permute(2, 0, 3, 1, 4)
        x = x + gates[0] * self.out(self.attend(*heads, mask).transpose(1, 2).flatten(2))
        normed = F.layer_norm(x, x.shape[-1:]) * (1 + scales[1]) + shifts[1]
        return x + gates[1] * self.down(self.gate(self.gates(normed), self.up(normed)))


class Denoiser(nn.Module):
    def __init__(self, layers: int, width: int, attend: Any, gate: Any) -> None:
        super().__init__()
        self.patches, self.steps = nn.Linear(16, width), nn.Embedding(1000, width)
        self.layers = nn.ModuleList(Block(width, attend, gate) for _ in range(layers))
        self.noise = nn.Linear(width, 16)

    def forward(self, latents: Any, noise: Any, steps: Any, mask: Any = None) -> Batch:
        x, condition = self.patches(latents + noise), F.silu(self.steps(steps))
        for layer in self.layers:
            x = layer(x, condition, mask)
        return {"loss": F.mse_loss(self.noise(x).float(), noise.float())}


def denoiser(
    layers: int,
    is_masked: bool,
    attend: Any = _dense,
    gate: Any = lambda gates, values: F.silu(gates) * values,
    size: tuple[int, int, int] = (16, 1024, 1152),
) -> Built:
    (batch, length, width), mask = size, None
    if is_masked and attend is _flex:
        mask = create_block_mask(_is_causal, None, None, length, length, "cuda")
    elif is_masked:
        mask = torch.ones(batch, length, dtype=torch.bool).tril(length - batch)[:, None, None]
    latents, noise = torch.randn(2, batch, length, 16).unbind()
    steps = torch.randint(1000, (batch,))
    inputs = {"latents": latents.clone(), "noise": noise.clone(), "steps": steps, "mask": mask}
    return Denoiser(layers, width, attend, gate), inputs


def sharded(model: Any) -> list[nn.Module]:
    """One rank of eight. Its collectives move nothing."""
    if not dist.is_initialized():
        dist.init_process_group("fake", rank=0, world_size=8, store=FakeStore())
    mesh = dist.init_device_mesh("cuda", (8,))
    for part in (*model.model.layers, model):
        fully_shard(part, mesh=mesh)
    return list(model.model.layers)


@dataclass(frozen=True)
class Kind:
    build: Callable[..., Built]
    takes_a_mask: bool = True
    options: dict[str, Any] = field(default_factory=dict)  # Inductor's
    # Wraps the model, and gives the blocks to compile one by one.
    blocks: Callable[[Any], list[nn.Module]] | None = None


KINDS = {
    "grouped-query decoder": Kind(grouped_query),
    "sliding-window decoder": Kind(sliding_window),
    "mixture of experts": Kind(experts),
    "encoder": Kind(encoder),
    "encoder-decoder": Kind(encoder_decoder),
    "ViT": Kind(vision, takes_a_mask=False),
    "diffusion transformer": Kind(denoiser),
    "flex_attention": Kind(partial(denoiser, attend=_flex)),
    # Dynamo in torch 2.11 cannot follow an `apply` that is kept as an attribute.
    "Triton kernel": Kind(partial(denoiser, gate=lambda *inputs: TritonGate.apply(*inputs))),
    "FSDP2": Kind(grouped_query, blocks=sharded),
    # With ATen on offer, the null driver's equal times would always choose it.
    "max-autotune": Kind(
        denoiser, options={"max_autotune": True, "max_autotune_gemm_backends": "TRITON"}
    ),
    "reduce-overhead": Kind(grouped_query, options={"triton.cudagraphs": True}),
}
