"""Small models of many kinds from transformers and diffusers, each with a way to get a loss."""

import torch
import transformers as hf
from torch.nn.functional import mse_loss

CLASSES = 1000
ENCODER = {
    "hidden_size": 32,
    "intermediate_size": 128,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
}
DECODER = ENCODER | {"vocab_size": CLASSES, "num_key_value_heads": 2}


def text(model, step):
    ids = torch.randint(CLASSES, (2, (96, 128, 80, 128)[step % 4]), device=model.device)
    return model(input_ids=ids, labels=ids).loss


def padded(model, step):
    ids = torch.randint(CLASSES, (2, (96, 128, 80, 128)[step % 4]), device=model.device)
    return model(input_ids=ids, attention_mask=torch.ones_like(ids).tril(70), labels=ids).loss


def images(model, _):
    return model(torch.randn(8, 3, 64, 64), labels=torch.randint(2, (8,))).loss


def denoising(model, _):
    noise = torch.randn(4, 4, 32, 32)
    return mse_loss(model(noise.sin(), torch.randint(1000, (4,))).sample, noise)


def unet():
    from diffusers import UNet2DModel

    return UNet2DModel(
        **{"in_channels": 4, "out_channels": 4, "block_out_channels": (16, 16)},
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("UpBlock2D", "UpBlock2D"),
        **{"layers_per_block": 1, "norm_num_groups": 4, "add_attention": False},
    )


def decoder(family, **more):
    config = getattr(hf, f"{family}Config")(**DECODER | more)
    return getattr(hf, f"{family}ForCausalLM")(config)


# For each: how it is built, its loss, and the classes of its blocks.
ARCHITECTURES = {
    "decoder": (lambda: decoder("Llama"), text, {"LlamaDecoderLayer", "LlamaRMSNorm"}),
    "decoder with dropout": (
        lambda: hf.GPT2LMHeadModel(
            hf.GPT2Config(vocab_size=CLASSES, n_embd=32, n_layer=4, n_head=2)
        ),
        padded,
        {"GPT2Block"},
    ),
    "encoder-decoder": (
        lambda: hf.T5ForConditionalGeneration(
            hf.T5Config(
                vocab_size=CLASSES,
                d_model=32,
                d_kv=8,
                d_ff=128,
                num_layers=3,
                num_heads=2,
                decoder_start_token_id=0,
            )
        ),
        padded,
        {"T5Block", "T5LayerNorm"},
    ),
    "layers skipped at random": (
        lambda: hf.OPTForCausalLM(
            hf.OPTConfig(
                **ENCODER | {"num_hidden_layers": 8},
                vocab_size=CLASSES,
                ffn_dim=128,
                layerdrop=0.3,
                dropout=0.0,
            )
        ),
        text,
        {"OPTDecoderLayer"},
    ),
    "experts": (
        lambda: decoder("Mixtral", num_local_experts=4, experts_implementation="eager"),
        text,
        {"MixtralDecoderLayer", "MixtralRMSNorm"},
    ),
    "hybrid": (
        lambda: decoder("Lfm2", layer_types=["conv", "full_attention"] * 2),
        text,
        {"Lfm2DecoderLayer", "Lfm2RMSNorm"},
    ),
    "ViT": (
        lambda: hf.ViTForImageClassification(hf.ViTConfig(**ENCODER, image_size=64, patch_size=8)),
        images,
        {"ViTLayer"},
    ),
    "ResNet": (
        lambda: hf.ResNetForImageClassification(
            hf.ResNetConfig(embedding_size=8, hidden_sizes=[64, 128], depths=[3, 2])
        ),
        images,
        {"ResNetBottleNeckLayer"},
    ),
    "ConvNeXt": (
        lambda: hf.ConvNextForImageClassification(
            hf.ConvNextConfig(num_stages=2, hidden_sizes=[16, 32], depths=[3, 2])
        ),
        images,
        {"ConvNextLayer"},
    ),
    "U-Net": (unet, denoising, {"ResnetBlock2D", "Attention", "Downsample2D", "Upsample2D"}),
}
