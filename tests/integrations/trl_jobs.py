"""TRL's DPOTrainer and GRPOTrainer with their defaults, on a small random Llama and a CPU.

They select rows by their values, so the null driver cannot run them.
"""

import tempfile
from typing import Any
from unittest import mock

import datasets
import torch
import transformers as hf
import trl
from tokenizers import Tokenizer, models, pre_tokenizers

WORDS, STEPS = 1024, 3
_SIZES = {"hidden_size": 64, "intermediate_size": 512, "num_hidden_layers": 3}
_QUIET = {"save_strategy": "no", "report_to": "none", "disable_tqdm": True, "logging_steps": 1}


def _model_and_tokenizer() -> tuple[Any, Any]:
    words = Tokenizer(
        models.WordLevel({"pad": 0, "end": 1} | {str(x): x for x in range(2, WORDS)}, "pad")
    )
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="pad", eos_token="end")
    torch.manual_seed(0)
    config = hf.LlamaConfig(**_SIZES, vocab_size=WORDS, num_attention_heads=2, eos_token_id=1)
    return hf.LlamaForCausalLM(config), tokenizer


def _text(length: int) -> str:
    return " ".join(map(str, torch.randint(2, WORDS, (length,)).tolist()))


def _trained(trainer: Any) -> list[float]:
    trainer.remove_callback(hf.PrinterCallback)
    # TRL's buffer for the logits is made for a real vocabulary, and would dwarf this model.
    with mock.patch.object(trl.trainer.utils, "_CHUNKED_LOGPROB_CHUNK_SIZE", WORDS // 4):
        trainer.train()
    return [entry["grad_norm"] for entry in trainer.state.log_history if "grad_norm" in entry]


def _settings(folder: str) -> dict[str, Any]:
    return _QUIET | {"output_dir": folder, "max_steps": STEPS, "use_cpu": True, "bf16": False}


def dpo(length: int) -> list[float]:
    """Return each step's gradient norm."""
    model, tokenizer = _model_and_tokenizer()
    rows = [
        {"prompt": "5 6 ", "chosen": _text(length - 3), "rejected": _text(length - 9)}
        for _ in range(4)
    ]
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        settings = trl.DPOConfig(
            **_settings(folder), per_device_train_batch_size=2, max_length=None
        )
        data = datasets.Dataset.from_list(rows)
        return _trained(
            trl.DPOTrainer(folder, args=settings, train_dataset=data, processing_class=tokenizer)
        )


def grpo(length: int) -> list[float]:
    """Return each step's gradient norm. A sixteenth of the length is generated."""

    def reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
        return [sum(ids) / WORDS for ids in completion_ids]

    (model, tokenizer), generated = _model_and_tokenizer(), length // 16
    data = datasets.Dataset.from_dict({"prompt": [_text(length - generated) for _ in range(4)]})
    with tempfile.TemporaryDirectory() as folder:
        settings = trl.GRPOConfig(
            **_settings(folder),
            per_device_train_batch_size=4,
            num_generations=4,
            max_completion_length=generated,
        )
        return _trained(trl.GRPOTrainer(model, reward, settings, data, processing_class=tokenizer))
