"""What the Hugging Face examples share: a model that a CPU can train, and a little text."""

import random
from pathlib import Path
from typing import Any

MODEL = "distilbert/distilgpt2"
QUIET = {
    "logging_steps": 4,
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
    "dataloader_pin_memory": False,
}


def passages(count: int, most_words: int = 24) -> list[str]:
    """Stretches of this project's licence, of random length."""
    words, draw = (Path(__file__).parent.parent / "LICENSE").read_text().split(), random.Random(0)
    starts = (draw.randrange(len(words) - most_words) for _ in range(count))
    return [" ".join(words[start : start + draw.randint(6, most_words)]) for start in starts]


def print_losses(trainer: Any) -> None:
    for entry in trainer.state.log_history:
        if "loss" in entry:
            print(f"step {entry['step']:2}  loss {entry['loss']:.3f}")
