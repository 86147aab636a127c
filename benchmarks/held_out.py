"""Architectures that no part of the solver was developed or tuned on. Keep it so."""

from typing import Any

import torch
import transformers as hf

from benchmarks.solver_models import IMAGES, with_images

VOCABULARY = 1024


def _swin() -> Any:
    config = hf.SwinConfig(embed_dim=48, depths=[2, 2, 2, 2], **IMAGES)
    return with_images(hf.SwinForImageClassification(config), 4, 224)


def _mobilenet() -> Any:
    return with_images(hf.MobileNetV2ForImageClassification(hf.MobileNetV2Config(**IMAGES)), 8, 160)


def _segformer() -> Any:
    model = hf.SegformerForSemanticSegmentation(hf.SegformerConfig(num_labels=10))
    images, labels = torch.randn(2, 3, 256, 256), torch.randint(10, (2, 256, 256))
    return model, {"pixel_values": images, "labels": labels}


def _deberta() -> Any:
    config = hf.DebertaV2Config(
        num_hidden_layers=4,
        hidden_size=192,
        intermediate_size=768,
        num_attention_heads=6,
        vocab_size=VOCABULARY,
        relative_attention=True,
        position_buckets=64,
        pos_att_type=["p2c", "c2p"],
    )
    tokens = torch.randint(VOCABULARY, (4, 192))
    return hf.DebertaV2ForMaskedLM(config), {"input_ids": tokens, "labels": tokens.clone()}


def _whisper() -> Any:
    sizes = {"layers": 3, "attention_heads": 6, "ffn_dim": 768}
    config = hf.WhisperConfig(
        d_model=192,
        vocab_size=VOCABULARY,
        max_source_positions=500,
        use_cache=False,
        **{f"{part}_{key}": size for part in ("encoder", "decoder") for key, size in sizes.items()},
        **{f"{token}_token_id": 0 for token in ("pad", "bos", "eos", "decoder_start")},
    )
    batch = {
        "input_features": torch.randn(2, 80, 1000),
        "labels": torch.randint(VOCABULARY, (2, 128)),
    }
    return hf.WhisperForConditionalGeneration(config), batch


MODELS = {
    "swin": _swin,
    "mobilenet": _mobilenet,
    "segformer": _segformer,
    "deberta": _deberta,
    "whisper": _whisper,
}
