"""A vision-language model learns to name the colour of images whose size and number change.

python examples/train_vlm.py
"""

import random

import torch
from peft import LoraConfig, get_peft_model
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

import compile_budget

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
COLOURS = ("red", "green", "blue")


def main() -> None:
    compile_budget.enable(device_memory="auto")  # the one added line

    torch.manual_seed(0)
    device, draw = "cuda" if torch.cuda.is_available() else "cpu", random.Random(0)
    # Small tiles keep it quick on a CPU. A larger image is cut into more of them.
    sizes = {"size": {"longest_edge": 256}, "max_image_size": {"longest_edge": 128}}
    processor = AutoProcessor.from_pretrained(MODEL, image_seq_len=4, **sizes)
    model = AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32)
    model = get_peft_model(model, LoraConfig(target_modules=["q_proj", "v_proj"]))
    model.to(device).train()
    optimizer = torch.optim.AdamW([x for x in model.parameters() if x.requires_grad], lr=2e-3)
    for step in range(13):
        colour = draw.choice(COLOURS)
        image = Image.new("RGB", (256, draw.randint(64, 256)), colour)
        batch = processor(text=f"<image>It is {colour}.", images=image, return_tensors="pt")
        labels = batch["input_ids"].clone()
        labels[:, :-4] = -100
        loss = model(**batch.to(device), labels=labels.to(device)).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 4 == 0:
            print(f"step {step:2}  loss {loss.item():.3f}")


if __name__ == "__main__":
    main()
