"""Fine-tune a pretrained model with Hugging Face Trainer, which only knows "inductor".

python examples/train_trainer.py
"""

from pathlib import Path
from tempfile import TemporaryDirectory

from transformers import (
    AutoModelForSequenceClassification,
    AutoTokenizer,
    Trainer,
    TrainingArguments,
    set_seed,
)

import compile_budget

MODEL = "sentence-transformers/all-MiniLM-L6-v2"


def main() -> None:
    compile_budget.enable(activation_memory_budget=0.5)  # the one added line

    set_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForSequenceClassification.from_pretrained(
        MODEL, num_labels=2, problem_type="single_label_classification"
    )
    # Does a line of this file have a bracket?
    lines = [line for line in Path(__file__).read_text().splitlines() if line][:32]
    data = [
        {
            **tokenizer(line, padding="max_length", truncation=True, max_length=48),
            "label": int("(" in line),
        }
        for line in lines
    ]
    with TemporaryDirectory() as output_dir:
        arguments = TrainingArguments(
            output_dir,
            torch_compile=True,
            per_device_train_batch_size=16,
            max_steps=12,
            learning_rate=1e-4,
            logging_steps=4,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            dataloader_pin_memory=False,
        )
        trainer = Trainer(model, arguments, train_dataset=data)
        trainer.train()
    for entry in trainer.state.log_history[:-1]:
        print(f"step {entry['step']:2}  loss {entry['loss']:.3f}")


if __name__ == "__main__":
    main()
