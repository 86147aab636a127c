"""Fine-tune all of a pretrained distilgpt2 under Trainer, on real text of changing length.

python examples/finetune_gpt2.py                # with gradient checkpointing
python examples/finetune_gpt2.py 1.5GiB         # with the one line, and this device_memory

Dropout is off. Both print the same losses.
"""

import pydoc_data.topics
import random
import sys
import time
from tempfile import TemporaryDirectory
from typing import Any

import transformers as hf
from small_job import MODEL, QUIET, print_losses

import compile_budget

STEPS, BATCH, LONGEST = 8, 4, 512


class Stopwatch(hf.TrainerCallback):
    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.times = [time.monotonic()]

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.times.append(time.monotonic())
        print(f"step {len(self.times) - 1} ended after {self.times[-1] - self.times[0]:.0f} s")


def trainer_of(output_dir: str, is_checkpointed: bool) -> hf.Trainer:
    """The text is Python's language reference, which comes with Python."""
    tokenizer, draw = hf.AutoTokenizer.from_pretrained(MODEL), random.Random(0)
    tokenizer.pad_token = tokenizer.eos_token
    texts = [" ".join(text.split()) for _, text in sorted(pydoc_data.topics.topics.items())]
    data = [tokenizer(x, truncation=True, max_length=draw.randint(32, LONGEST)) for x in texts]
    no_dropout = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0)
    model = hf.AutoModelForCausalLM.from_pretrained(MODEL, **no_dropout)
    arguments = hf.TrainingArguments(
        output_dir,
        per_device_train_batch_size=BATCH,
        max_steps=STEPS,
        gradient_checkpointing=is_checkpointed,
        **QUIET | {"logging_steps": 1},
    )
    collator = hf.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    return hf.Trainer(model, arguments, collator, data, callbacks=[Stopwatch()])


def main(device_memory: str | None = None) -> None:
    if device_memory:
        compile_budget.enable(device_memory=device_memory)  # the one added line

    with TemporaryDirectory() as output_dir:
        trainer = trainer_of(output_dir, is_checkpointed=not device_memory)
        trainer.train()
    print_losses(trainer)


if __name__ == "__main__":
    main(*sys.argv[1:])
