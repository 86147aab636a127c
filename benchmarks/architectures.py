"""Models from transformers, diffusers and timm at their real widths, with few layers.

Each is built on the current default device. Most sizes are their configs' defaults.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import diffusers
import timm
import torch
import transformers as hf
from torch.nn import functional

from benchmarks.quantized import KINDS, qlora
from benchmarks.real_size import LLAMA_8B

LAYERS = 4
_FEW = {"num_hidden_layers": LAYERS}


class Architecture(NamedTuple):
    build: Callable[[], Any]
    loss: Callable[[Any], torch.Tensor]
    # With any other, or None for the weights as they are built, it runs under autocast.
    dtype: torch.dtype | None = torch.bfloat16


def set_checkpoints(model: Any) -> None:
    """Turn on its library's own gradient checkpointing."""
    if hasattr(model, "gradient_checkpointing_enable"):
        model.gradient_checkpointing_enable()
    elif isinstance(model, diffusers.ModelMixin):
        model.enable_gradient_checkpointing()
    else:
        model.set_grad_checkpointing()


def _ids(*shape: int) -> torch.Tensor:
    return torch.zeros(shape, dtype=torch.long, device="cuda")


def _values(model: Any, *shape: int) -> torch.Tensor:
    return torch.empty(shape, dtype=next(model.parameters()).dtype, device="cuda")


def _text(batch: int, length: int) -> Callable[[Any], torch.Tensor]:
    return lambda model: model(input_ids=(ids := _ids(batch, length)), labels=ids).loss


def _decoder(family: str, batch: int = 2, length: int = 4096, **sizes: Any) -> Architecture:
    config = partial(hf.AutoConfig.for_model, family, **_FEW | {"use_cache": False} | sizes)
    return Architecture(lambda: hf.AutoModelForCausalLM.from_config(config()), _text(batch, length))


def _qlora(kind: str) -> Architecture:
    build = partial(qlora, kind, LLAMA_8B | _FEW | {"vocab_size": 1024}, "cuda", torch.bfloat16)
    # With few words, no share of the gain comes from the loss.
    return Architecture(build, _text(1, 16384), None)


def _with_liger() -> Any:
    from liger_kernel.transformers import monkey_patch

    model = ARCHITECTURES["Llama"].build().requires_grad_(False)
    for layer in model.model.layers:
        layer.self_attn.requires_grad_(True)
    modeling = hf.models.llama.modeling_llama
    with mock.patch.dict(vars(modeling)):  # It would change every later Llama too.
        monkey_patch.apply_liger_kernel_to_llama(rope=False, model=model)
    return model


def _timm(name: str, batch: int, **sizes: Any) -> Architecture:
    def loss(model: Any) -> torch.Tensor:
        return functional.cross_entropy(model(_values(model, batch, 3, 224, 224)), _ids(batch))

    return Architecture(partial(timm.create_model, name, **sizes), loss, torch.float32)


def _denoised(result: Any) -> torch.Tensor:
    return result.sample.float().square().mean()


def _unet(model: Any) -> torch.Tensor:
    return _denoised(model(_values(model, 16, 4, 64, 64), _ids(16), _values(model, 16, 77, 768)))


def _sd3(model: Any) -> torch.Tensor:
    shapes = (8, 16, 128, 128), (8, 154, 4096), (8, 2048)
    return _denoised(model(*(_values(model, *shape) for shape in shapes), _ids(8)))


def _flux(model: Any) -> torch.Tensor:
    shapes = (2, 4096, 64), (2, 512, 4096), (2, 768), (2,), (4096, 3), (512, 3)
    return _denoised(model(*(_values(model, *shape) for shape in shapes)))


ARCHITECTURES = {
    "Llama": _decoder("llama", **LLAMA_8B | _FEW),
    "Mistral": _decoder("mistral", 4),
    "Qwen3": _decoder("qwen3", intermediate_size=12288, num_key_value_heads=8),
    "Gemma 2": _decoder("gemma2"),
    "Phi-3": _decoder("phi3", 4),
    "Mixtral": _decoder("mixtral", 8, num_hidden_layers=2),
    "GPT-2": _decoder("gpt2", 16, 1024)._replace(dtype=torch.float32),
    "Falcon": _decoder("falcon", 8, 2048),
    "BERT": Architecture(
        lambda: hf.BertForSequenceClassification(hf.BertConfig(**_FEW)),
        lambda model: model(input_ids=_ids(128, 512), labels=_ids(128)).loss,
        torch.float32,
    ),
    "T5": Architecture(
        lambda: hf.T5ForConditionalGeneration(
            hf.T5Config(num_layers=LAYERS, decoder_start_token_id=0, use_cache=False)
        ),
        _text(32, 512),
        torch.float32,
    ),
    "Whisper": Architecture(
        lambda: hf.WhisperForConditionalGeneration(hf.WhisperConfig(use_cache=False)),
        lambda model: model(_values(model, 32, 80, 3000), labels=_ids(32, 128)).loss,
        torch.float32,
    ),
    "ViT": Architecture(
        lambda: hf.ViTForImageClassification(hf.ViTConfig(**_FEW)),
        lambda model: model(_values(model, 256, 3, 224, 224), labels=_ids(256)).loss,
        torch.float32,
    ),
    "CLIP": Architecture(
        lambda: hf.CLIPModel(hf.CLIPConfig(text_config=_FEW, vision_config=_FEW)),
        lambda model: model(_ids(512, 77), _values(model, 512, 3, 224, 224), return_loss=True).loss,
        torch.float32,
    ),
    **{f"Llama, {kind}": _qlora(kind) for kind in KINDS},
    "Llama, Liger": Architecture(_with_liger, _text(2, 8192)),
    "U-Net": Architecture(
        partial(diffusers.UNet2DConditionModel, layers_per_block=1, cross_attention_dim=768), _unet
    ),
    "DiT": Architecture(
        partial(diffusers.DiTTransformer2DModel, num_layers=LAYERS),
        lambda model: _denoised(model(_values(model, 128, 4, 32, 32), _ids(128), _ids(128))),
    ),
    "SD3": Architecture(partial(diffusers.SD3Transformer2DModel, num_layers=LAYERS), _sd3),
    "Flux": Architecture(
        partial(diffusers.FluxTransformer2DModel, num_layers=1, num_single_layers=3), _flux
    ),
    "ResNet-50": _timm("resnet50", 256),
    "ConvNeXt": _timm("convnext_tiny", 128, depths=(2, 2, 3, 2)),
    "Swin": _timm("swin_tiny_patch4_window7_224", 128, depths=(2, 2, 2, 2)),
    "EfficientNet": _timm("efficientnet_b0", 128),
    "MLP-Mixer": _timm("mixer_s16_224", 1024),
}
