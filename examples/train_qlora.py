"""QLoRA under Trainer: 4-bit weights from bitsandbytes, with LoRA on all linear layers.

python examples/train_qlora.py
"""

from tempfile import TemporaryDirectory

import torch
from peft import LoraConfig, get_peft_model, prepare_model_for_kbit_training
from small_job import QUIET, passages, print_losses
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    BitsAndBytesConfig,
    DataCollatorForLanguageModeling,
    Trainer,
    TrainingArguments,
    set_seed,
)

import compile_budget

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def main() -> None:
    compile_budget.enable(device_memory="auto")  # the one added line

    set_seed(0)
    has_a_gpu = torch.cuda.is_available()
    quantization = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=torch.bfloat16 if has_a_gpu else torch.float32,
    )
    model = AutoModelForCausalLM.from_pretrained(MODEL, quantization_config=quantization)
    lora = LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")
    model = get_peft_model(prepare_model_for_kbit_training(model), lora)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    with TemporaryDirectory() as output_dir:
        arguments = TrainingArguments(
            output_dir,
            per_device_train_batch_size=2,
            max_steps=12,
            learning_rate=2e-3,
            bf16=has_a_gpu,
            optim="paged_adamw_8bit" if has_a_gpu else "adamw_torch",
            **QUIET,
        )
        collator = DataCollatorForLanguageModeling(tokenizer, mlm=False)
        trainer = Trainer(model, arguments, collator, [tokenizer(text) for text in passages(8)])
        trainer.train()
    print_losses(trainer)


if __name__ == "__main__":
    main()
