"""Build the built-in models and load Hugging Face checkpoints, each with a random batch."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import pairwise
from typing import Any

import torch
from torch import nn

from compile_budget.errors import UsageError

Batch = dict[str, Any]
# The built-in models are small, so that they compile and train quickly on a CPU.
VOCABULARY = 1024
CLASSES = 10
_DEFAULT_HF_LENGTH = 256  # tokens; short, so that a real checkpoint can be measured on a CPU too
UNET_WIDTHS = (16, 32, 64, 128)


@dataclass(frozen=True)
class Builtin:
    """A built-in model's builder, with its default sizes.

    `length` is tokens for text, and the side in pixels for images.
    """

    build: Callable[[int, int], tuple[nn.Module, Batch]]
    batch_size: int
    length: int


def _transformers() -> Any:
    if find_spec("transformers") is None:
        raise UsageError(
            "This workload needs transformers. In the project's folder run: pip install '.[models]'"
        )
    import transformers

    return transformers


def _token_batch(batch_size: int, length: int, vocabulary: int = VOCABULARY) -> Batch:
    tokens = torch.randint(vocabulary, (batch_size, length))
    return {"input_ids": tokens, "labels": tokens.clone()}


def _image_batch(batch_size: int, side: int, classes: int = CLASSES, channels: int = 3) -> Batch:
    return {
        "pixel_values": torch.randn(batch_size, channels, side, side),
        "labels": torch.randint(classes, (batch_size,)),
    }


def llama(batch_size: int, length: int, layers: int = 16) -> tuple[nn.Module, Batch]:
    hf = _transformers()
    config = hf.LlamaConfig(
        num_hidden_layers=layers,
        hidden_size=192,
        intermediate_size=512,
        num_attention_heads=6,
        vocab_size=VOCABULARY,
        max_position_embeddings=length,
        use_cache=False,
    )
    return hf.LlamaForCausalLM(config), _token_batch(batch_size, length)


def gpt2(batch_size: int, length: int) -> tuple[nn.Module, Batch]:
    hf = _transformers()
    config = hf.GPT2Config(
        n_layer=8,
        n_embd=192,
        n_head=6,
        vocab_size=VOCABULARY,
        n_positions=max(length, 1024),
        bos_token_id=0,
        eos_token_id=0,
        use_cache=False,
    )
    model = hf.GPT2LMHeadModel(config)
    # Left unset, the loss logs a warning from inside forward, which breaks the graph.
    model.loss_type = "ForCausalLM"
    return model, _token_batch(batch_size, length)


def bert(batch_size: int, length: int) -> tuple[nn.Module, Batch]:
    hf = _transformers()
    config = hf.BertConfig(
        num_hidden_layers=8,
        hidden_size=192,
        intermediate_size=768,
        num_attention_heads=6,
        vocab_size=VOCABULARY,
        max_position_embeddings=max(length, 512),
        problem_type="single_label_classification",
    )
    batch = _token_batch(batch_size, length) | {"labels": torch.randint(2, (batch_size,))}
    return hf.BertForSequenceClassification(config), batch


def vit(batch_size: int, side: int) -> tuple[nn.Module, Batch]:
    hf = _transformers()
    config = hf.ViTConfig(
        num_hidden_layers=12,
        hidden_size=192,
        intermediate_size=768,
        num_attention_heads=3,
        image_size=side,
        num_labels=CLASSES,
        problem_type="single_label_classification",
    )
    return hf.ViTForImageClassification(config), _image_batch(batch_size, side)


def resnet(batch_size: int, side: int) -> tuple[nn.Module, Batch]:
    hf = _transformers()
    config = hf.ResNetConfig(
        depths=[3, 4, 6, 3],
        embedding_size=32,
        hidden_sizes=[64, 128, 256, 512],
        num_labels=CLASSES,
        problem_type="single_label_classification",
    )
    return hf.ResNetForImageClassification(config), _image_batch(batch_size, side)


def t5(batch_size: int, length: int, layers: int = 4) -> tuple[nn.Module, Batch]:
    hf = _transformers()
    config = hf.T5Config(
        num_layers=layers,
        d_model=192,
        d_kv=32,
        d_ff=768,
        num_heads=6,
        vocab_size=VOCABULARY,
        decoder_start_token_id=0,
        use_cache=False,
    )
    return hf.T5ForConditionalGeneration(config), _token_batch(batch_size, length)


def unet(batch_size: int, side: int) -> tuple[nn.Module, Batch]:
    stride = 2 ** (len(UNET_WIDTHS) - 1)
    if side % stride:
        raise UsageError(f"unet needs a --length that is a multiple of {stride}, got {side}.")
    batch = {
        "images": torch.randn(batch_size, 3, side, side),
        "labels": torch.randint(4, (batch_size, side, side)),
    }
    return UNet(UNET_WIDTHS, classes=4), batch


BUILTINS = {
    "llama": Builtin(llama, 4, 256),
    "gpt2": Builtin(gpt2, 4, 256),
    "bert": Builtin(bert, 8, 128),
    "vit": Builtin(vit, 6, 224),
    "resnet": Builtin(resnet, 16, 160),
    "t5": Builtin(t5, 8, 128),
    "unet": Builtin(unet, 4, 128),
}


def pretrained(source: str, batch_size: int | None, length: int | None) -> tuple[nn.Module, Batch]:
    """Load a checkpoint with the head that it was published with, and create a batch for it."""
    model = _build_hf_model(
        source, lambda kind, _: kind.from_pretrained(source, dtype=torch.float32)
    )
    longest = getattr(model.config, "max_position_embeddings", None)
    if model.main_input_name == "input_ids" and (length or _DEFAULT_HF_LENGTH) > (
        longest or math.inf
    ):
        raise UsageError(
            f"This model takes a --length of at most {longest}, got {length or _DEFAULT_HF_LENGTH}."
        )
    return model, batch_for(model, batch_size, length)


def from_a_config(source: str, dtype: torch.dtype) -> nn.Module:
    """Build a checkpoint's model on the default device, and read none of its weights."""

    def build(kind: Any, config: Any) -> Any:
        vars(config).pop("quantization_config", None)
        return (getattr(kind, "_from_config", None) or kind.from_config)(config, dtype=dtype)

    return _build_hf_model(source, build).train()  # type: ignore[no-any-return]


def _build_hf_model(source: str, build: Callable[[Any, Any], Any]) -> Any:
    """Return the model that `build` creates from the checkpoint's class and its config."""
    hf = _transformers()
    try:
        config = hf.AutoConfig.from_pretrained(source, trust_remote_code=False)
        named = [name for name in config.architectures or [] if hasattr(hf, name)]
        model = build(getattr(hf, named[0]) if named else _class_for(hf, config), config)
    except (OSError, ValueError) as error:
        raise UsageError(
            f"Cannot load hf:{source}. Give a Hugging Face model id or a folder written by "
            "save_pretrained. For a gated model, accept its terms and run `hf auth login`. "
            f"transformers said: {error}"
        ) from error
    model.config.use_cache = model.config.get_text_config().use_cache = False
    head = type(model).__name__
    if head.endswith(("LMHeadModel", "ForCausalLM")):
        model.loss_type = "ForCausalLM"
    if head.endswith("Classification"):
        model.config.problem_type = "single_label_classification"
    return model


def _class_for(hf: Any, config: Any) -> Any:
    """Return the auto class for a config that names no architecture.

    A decoder gets its head, without which it would look far smaller.
    """
    is_a_decoder = type(config) in hf.MODEL_FOR_CAUSAL_LM_MAPPING
    is_a_decoder &= type(config) not in hf.MODEL_FOR_MASKED_LM_MAPPING
    return hf.AutoModelForCausalLM if is_a_decoder else hf.AutoModel


def batch_for(model: Any, batch_size: int | None, length: int | None) -> Batch:
    """Return random keyword inputs for a Hugging Face model, with labels if it has a head."""
    config, head = model.config, type(model).__name__
    if head.endswith("ForImageClassification"):
        side = length or getattr(config, "image_size", 224)
        return _image_batch(batch_size or 8, side, config.num_labels, config.num_channels)
    if model.main_input_name == "input_ids":
        batch_size, length = batch_size or 2, length or _DEFAULT_HF_LENGTH
        batch = _token_batch(batch_size, length, config.get_text_config().vocab_size)
        if head.endswith(("LMHeadModel", "LM", "ForConditionalGeneration")):
            return batch
        if head.endswith("ForSequenceClassification"):
            return batch | {"labels": torch.randint(config.num_labels, (batch_size,))}
        if head.endswith("ForTokenClassification"):
            return batch | {"labels": torch.randint(config.num_labels, (batch_size, length))}
        if not config.is_encoder_decoder:
            return {"input_ids": batch["input_ids"]}
    raise UsageError(
        f"hf: makes batches for text models and image classifiers, not for {head}. "
        "Write a function that returns (model, inputs) and pass it as file.py:function."
    )


def _double_conv(in_channels: int, out_channels: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(in_channels, out_channels, 3, padding=1),
        nn.GroupNorm(8, out_channels),
        nn.SiLU(),
        nn.Conv2d(out_channels, out_channels, 3, padding=1),
        nn.GroupNorm(8, out_channels),
        nn.SiLU(),
    )


class UpBlock(nn.Module):
    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.upsample = nn.ConvTranspose2d(in_channels, out_channels, 2, stride=2)
        self.convs = _double_conv(2 * out_channels, out_channels)

    def forward(self, x: torch.Tensor, skip: torch.Tensor) -> torch.Tensor:
        return self.convs(torch.cat([self.upsample(x), skip], dim=1))


class UNet(nn.Module):
    def __init__(self, widths: Sequence[int], classes: int) -> None:
        super().__init__()
        self.down = nn.ModuleList(_double_conv(*pair) for pair in pairwise([3, *widths]))
        self.up = nn.ModuleList(UpBlock(*pair) for pair in pairwise(reversed(widths)))
        self.head = nn.Conv2d(widths[0], classes, 1)

    def forward(self, images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        x, skips = images, []
        for depth, block in enumerate(self.down):
            if depth:
                skips.append(x)
                x = nn.functional.max_pool2d(x, 2)
            x = block(x)
        for block in self.up:
            x = block(x, skips.pop())
        return nn.functional.cross_entropy(self.head(x), labels)
