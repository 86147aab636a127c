"""Trainer on a pretrained model, with the allocator watched from outside."""

import ctypes
import json
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT, THOROUGH, run, table

pytestmark = pytest.mark.slow

STEPS, LAYERS = (30, 6) if THOROUGH else (12, 1)
LIMIT = (218 + 27 * LAYERS) << 20


def train(is_limited):
    import peft
    import transformers as hf
    from small_job import MODEL, QUIET, passages

    import compile_budget

    peak, peaks = ctypes.CDLL(None).peak_since_last_asked, []
    peak.restype = ctypes.c_size_t

    class Watching(hf.TrainerCallback):
        def on_train_begin(self, *_, **__):
            peak()

        def on_step_end(self, *_, **__):
            peaks.append(peak())

        on_evaluate = on_step_end

    hf.set_seed(0)
    tokenizer = hf.AutoTokenizer.from_pretrained(MODEL)
    tokenizer.pad_token = tokenizer.eos_token
    # Compiled code draws other random numbers than eager.
    no_dropout = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0)
    model = hf.AutoModelForCausalLM.from_pretrained(MODEL, n_layer=LAYERS, **no_dropout)
    for parameter in model.parameters():
        parameter.data = parameter.data.clone()  # out of the mapped file, into the allocator
    lora = peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True)
    data = [tokenizer(text) for text in passages(24, most_words=80)]
    arguments = hf.TrainingArguments(
        "output",
        per_device_train_batch_size=2,
        per_device_eval_batch_size=4,
        max_steps=STEPS,
        learning_rate=1e-3,
        eval_strategy="steps",
        eval_steps=STEPS,
        use_cpu=True,
        **QUIET | {"logging_steps": 1},
    )
    collator = hf.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    model = peft.get_peft_model(model, lora)
    trainer = hf.Trainer(model, arguments, collator, data, data[:4], callbacks=[Watching])
    if is_limited:
        compile_budget.enable(device_memory=LIMIT, compiler="inductor" if THOROUGH else "eager")
    trainer.train()
    losses = [x.get("loss", x.get("eval_loss")) for x in trainer.state.log_history[:-1]]
    return {"losses": losses, "peaks": peaks}


@pytest.mark.timeout(1200)
@pytest.mark.skipif(sys.platform != "linux", reason="it replaces glibc's allocator")
def test_it_follows_the_unbudgeted_losses_with_every_step_within_the_limit():
    pytest.importorskip("peft")
    library = Path("counting.so").absolute()
    source = Path(__file__).with_name("counting.c")
    subprocess.run(["gcc", "-O2", "-shared", "-fPIC", "-o", library, source], check=True)
    result = run([sys.executable, __file__], timeout=1100, LD_PRELOAD=str(library))
    assert result.returncode == 0, result.stderr
    eager, ours = json.loads(result.stdout.splitlines()[-1])
    assert len(ours["losses"]) == len(ours["peaks"]) == STEPS + 1
    assert ours["losses"] == pytest.approx(eager["losses"], rel=1e-3)
    assert 0.8 * LIMIT < max(ours["peaks"]) <= LIMIT < 0.85 * max(eager["peaks"])
    assert table("device_steps")["peak_bytes"].max() == pytest.approx(max(ours["peaks"]), rel=0.03)
    assert len(table("graphs")) <= 6
    assert "warning" not in result.stderr.partition("[compile_budget]")[2].replace("Warning", "")


if __name__ == "__main__":
    import conftest  # noqa: F401

    sys.path.insert(0, str(ROOT / "examples"))
    print(json.dumps([train(is_limited=False), train(is_limited=True)]))
