"""TRL's SFTTrainer with its defaults, which include checkpointing and a loss in chunks.

python examples/train_sft.py
"""

from tempfile import TemporaryDirectory

import torch
from datasets import Dataset
from small_job import MODEL, QUIET, passages, print_losses
from trl import SFTConfig, SFTTrainer

import compile_budget


def main() -> None:
    compile_budget.enable(device_memory="auto")  # the one added line

    data = Dataset.from_dict({"text": passages(4)})
    with TemporaryDirectory() as output_dir:
        arguments = SFTConfig(
            output_dir,
            per_device_train_batch_size=2,
            max_steps=12,
            learning_rate=1e-4,
            bf16=torch.cuda.is_available(),
            **QUIET,
        )
        trainer = SFTTrainer(MODEL, arguments, train_dataset=data)
        trainer.train()
    print_losses(trainer)


if __name__ == "__main__":
    main()
