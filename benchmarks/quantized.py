"""Llama with quantized weights and LoRA on all linear layers. Its values are random."""

from typing import Any

import bitsandbytes as bnb
import peft
import torch
import transformers as hf
from torch import nn

from benchmarks.real_size import RANK

KINDS = ("nf4", "nf4, double", "int8", "torchao nf4", "torchao float8")
_THRESHOLD = 6.0  # transformers' default for outliers


def quantized(layer: nn.Linear, kind: str) -> nn.Module:
    weight, shape = layer.weight.data, (layer.in_features, layer.out_features, False)
    if kind == "torchao nf4":
        from torchao.quantization.quantize_.workflows.nf4.nf4_tensor import to_nf4

        layer.weight = nn.Parameter(to_nf4(weight, 64, 16), requires_grad=False)
        return layer
    if kind == "torchao float8":
        from torchao.quantization import Float8Tensor

        layer.weight = nn.Parameter(Float8Tensor.from_hp(weight), requires_grad=False)
        return layer
    if kind == "int8":
        new: Any = bnb.nn.Linear8bitLt(*shape, False, _THRESHOLD, device="meta")
        new.weight = bnb.nn.Int8Params(weight, False)._quantize(weight.device)
    else:
        settings: Any = {"quant_type": "nf4", "compress_statistics": kind == "nf4, double"}
        new = bnb.nn.Linear4bit(*shape, weight.dtype, device="meta", **settings)
        new.weight = bnb.nn.Params4bit(weight, False, module=new, **settings).to(weight.device)
    new.bias = layer.bias
    return new


def qlora(kind: str, sizes: dict[str, Any], device: str, dtype: torch.dtype) -> Any:
    """One layer at a time is whole, so that a small GPU can hold it."""
    config = hf.LlamaConfig(**sizes, use_cache=False)
    with torch.device(device if device == "cpu" else "meta"):
        model = hf.AutoModelForCausalLM.from_config(config, dtype=dtype)
    for name in [name for name, module in model.named_modules() if not [*module.children()]]:
        module = model.get_submodule(name)
        if device != "cpu":
            module.to_empty(device=device)
        if isinstance(module, nn.Linear) and module is not model.lm_head:
            model.set_submodule(name, quantized(module, kind))
    model.is_loaded_in_4bit, model.is_loaded_in_8bit = kind.startswith("nf4"), kind == "int8"
    settings = peft.LoraConfig(r=RANK, target_modules="all-linear", init_lora_weights=False)
    return peft.get_peft_model(model, settings).train()
