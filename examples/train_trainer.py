"""Fine-tune with Hugging Face's Trainer and LoRA. The script never mentions `torch.compile`.

python examples/train_trainer.py
"""

from tempfile import TemporaryDirectory

from peft import LoraConfig, get_peft_model
from small_job import MODEL, QUIET, passages, print_losses
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    Trainer,
    TrainingArguments,
    set_seed,
)

import compile_budget


def main() -> None:
    compile_budget.enable(device_memory="auto")  # the one added line

    set_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokenizer.pad_token = tokenizer.eos_token
    lora = LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(MODEL), lora)
    data = [tokenizer(text) for text in passages(8)]
    with TemporaryDirectory() as output_dir:
        arguments = TrainingArguments(
            output_dir,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            max_steps=12,
            learning_rate=3e-3,
            eval_strategy="steps",
            eval_steps=12,
            **QUIET,
        )
        collator = DataCollatorForLanguageModeling(tokenizer, mlm=False)
        trainer = Trainer(model, arguments, collator, train_dataset=data, eval_dataset=data)
        trainer.train()
    print_losses(trainer)


if __name__ == "__main__":
    main()
