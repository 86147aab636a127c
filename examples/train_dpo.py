"""TRL's DPOTrainer with its defaults. Its reference model counts against the limit too.

python examples/train_dpo.py
"""

from tempfile import TemporaryDirectory

import torch
from datasets import Dataset
from small_job import MODEL, QUIET, passages, print_losses
from trl import DPOConfig, DPOTrainer

import compile_budget


def main() -> None:
    compile_budget.enable(device_memory="auto")  # the one added line

    data = Dataset.from_list(
        [
            {"prompt": "It says:", "chosen": f" {text}", "rejected": f" {text.upper()}"}
            for text in passages(4, most_words=12)
        ]
    )
    with TemporaryDirectory() as output_dir:
        arguments = DPOConfig(
            output_dir,
            per_device_train_batch_size=2,
            max_steps=12,
            learning_rate=1e-5,
            bf16=torch.cuda.is_available(),
            **QUIET,
        )
        trainer = DPOTrainer(MODEL, args=arguments, train_dataset=data)
        trainer.train()
    print_losses(trainer)


if __name__ == "__main__":
    main()
