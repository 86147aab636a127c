"""A diffusers training loop, with a frozen autoencoder and an average of the weights.

python examples/train_diffusers.py
"""

import torch
from diffusers import AutoencoderKL, DDPMScheduler, UNet2DModel
from diffusers.training_utils import EMAModel

import compile_budget


def main() -> None:
    compile_budget.enable(device_memory="auto")  # the one added line

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    autoencoder = AutoencoderKL(block_out_channels=(8,), norm_num_groups=4).requires_grad_(False)
    unet = UNet2DModel(
        in_channels=4,
        out_channels=4,
        block_out_channels=(16,),
        down_block_types=("DownBlock2D",),
        up_block_types=("UpBlock2D",),
        layers_per_block=1,
        norm_num_groups=4,
    )
    autoencoder, unet = autoencoder.to(device), unet.to(device)
    scheduler, average = DDPMScheduler(), EMAModel(unet.parameters())
    optimizer = torch.optim.AdamW(unet.parameters(), lr=3e-3)
    for step in range(21):
        latents = 0.2 * autoencoder.encode(torch.rand(8, 3, 16, 16).to(device)).latent_dist.sample()
        noise, times = torch.randn_like(latents), torch.randint(1000, (8,), device=device)
        predicted = unet(scheduler.add_noise(latents, noise, times), times).sample
        loss = torch.nn.functional.mse_loss(predicted, noise)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(unet.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        average.step(unet.parameters())
        if step % 10 == 0:
            print(f"step {step:2}  loss {loss.item():.3f}")


if __name__ == "__main__":
    main()
