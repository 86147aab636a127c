"""`compile-budget estimate`. tests/cuda/test_estimate.py holds its answers against training."""

import json
import shlex
from pathlib import Path

import pytest
import transformers as hf
from hypothesis import given, strategies as st
from support import ROOT, command

import compile_budget
from compile_budget.config.options import OWN_KNAPSACKS, PEAK
from compile_budget.log.reader import Log
from compile_budget.state import state
from compile_budget.step.forecasts import Gpu, Outline
from compile_budget.tools.estimate.fit import _largest
from compile_budget.tools.estimate.gpus import GPUS, gpu_named
from compile_budget.tools.estimate.job import job_of
from compile_budget.tools.estimate.question import question_of

pytestmark = pytest.mark.slow
WIDTH, LAYERS, WORDS = 2048, 4, 32000
IN_BLOCKS = LAYERS * (4 * WIDTH**2 + 3 * WIDTH * 8192)
WEIGHTS = IN_BLOCKS + (2 * WORDS + 2 * LAYERS + 1) * WIDTH
OWN = """
import torch
from torch import nn

class Block(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)

class Model(nn.Module):
    def __init__(self, length):
        super().__init__()
        self.words, self.places = nn.Embedding(99, 512), nn.Parameter(torch.zeros(length, 512))
        parts = lambda: (nn.Linear(512, 2048), nn.GELU(), nn.Linear(2048, 512))
        self.blocks = nn.Sequential(*(Block(*parts()) for _ in range(4)))

    def forward(self, ids):
        return self.blocks(self.words(ids) + self.places).sum()

def build(length=64):
    model = Model(length)
    return model, torch.zeros(2, length).long(), None, torch.optim.SGD(model.parameters())

def with_a_table(length=64):
    model = Model(500)
    model.forward = lambda ids: model.blocks(model.words(ids) + model.places[: ids.shape[1]]).sum()
    return model, torch.zeros(2, length).long()

def with_values():
    return Model(int(torch.ones(()))), torch.zeros(1)

def without_blocks():
    return nn.Linear(2, 2), torch.zeros(2)
"""


@pytest.fixture(autouse=True)
def files(fresh_start):
    sizes = {"hidden_size": WIDTH, "intermediate_size": 8192, "num_hidden_layers": LAYERS}
    hf.LlamaConfig(**sizes).save_pretrained("a model")
    Path("own.py").write_text(OWN)


def estimate(flags):
    status, output = command("estimate", *shlex.split(flags))
    assert status == 0, output
    return json.loads(output[output.index("{\n") :]) if "--json" in flags else output


def test_a_config_alone_gives_the_memory_and_what_fits():
    found = estimate("'hf:a model' --lora 8 --quantize nf4 --card t4 --length 512 --json")
    ours, checkpointing, plain = found["setups"].values()
    adapters = 4 * 8 * LAYERS * (8 * WIDTH + 3 * (WIDTH + 8192))
    assert (found["dtype"], found["trained_parameters"]) == ("float16", adapters // 4)
    assert ours["memory"]["weights"] == 2 * (WEIGHTS - IN_BLOCKS) + IN_BLOCKS * 9 // 16 + adapters
    assert ours["memory"]["optimizer"] == 2 * adapters
    assert found["max_length"] > 2 * checkpointing["max_length"] > 2 * plain["max_length"] > 0
    assert found["max_batch_size"] * 512 == pytest.approx(found["max_length"], rel=0.05)
    shares = [each["recomputed_share"] for each in ours["lengths"]]
    assert shares[0] == plain["recomputed_share"] == 0 < checkpointing["recomputed_share"]
    assert shares[-1] > 0.2
    speeds = [each["estimated_tokens_per_second"] for each in (ours, plain, checkpointing)]
    assert speeds == sorted(speeds, reverse=True)

    (row,) = Log(Path("compile_budget_logs")).rows("outlines")
    outline, gpu = Outline.of(row), Gpu(gpu_named("T4").limit, gpu_named("T4").rates)
    assert outline.solvers == ["peak", *OWN_KNAPSACKS]
    for solver, setup in ((PEAK, ours), ("checkpoint", checkpointing), ("eager", plain)):
        assert outline.longest(gpu, solver, 1) == pytest.approx(setup["max_length"], rel=0.07)
    for each in ours["lengths"][:-1]:
        speed = outline.forecast(gpu, PEAK, 1, each["length"]).tokens_per_second
        assert speed == pytest.approx(each["estimated_tokens_per_second"], rel=0.2)


def test_when_nothing_fits_it_names_what_would_and_ends_with_a_line_that_runs():
    output = estimate("'hf:a model' --device-memory 2.6GiB --host-memory 1GiB --length 256")
    remedies, _, paste = output.partition("Nothing fits.")[2].partition(
        "Once it fits, add this to your script:"
    )
    assert [line.strip() for line in remedies.splitlines()[2:]] == [
        "--optimizer adamw-8bit",
        "--lora 16",
        "--lora 16 --quantize nf4",
    ]
    exec("\n".join(line.strip() for line in paste.splitlines()), {})
    options = state.enabled.settings.options
    compile_budget.disable()
    assert (options.device_memory, options.host_memory) == (int(2.6 * 2**30), 2**30)


def test_a_workload_of_ones_own_whose_weights_follow_the_length():
    found = estimate("own.py:build --device-memory 2GiB --json")
    longest = found["setups"]["one_line"]["lengths"][-1]
    assert (found["optimizer"], found["max_batch_size"]) == ("SGD", None)
    assert longest["memory"]["optimizer"] == 0
    assert longest["memory"]["weights"] > 4 * 512 * found["max_length"] > 1 << 26


def test_the_longest_sequence_is_one_that_the_model_takes():
    assert estimate("own.py:with_a_table --card T4 --json")["max_length"] == 496
    few = {"num_hidden_layers": 2}
    vision = few | {"model_type": "clip_vision_model"}
    for config, name, most in (
        (hf.RobertaConfig(**few, max_position_embeddings=514), "RobertaForMaskedLM", 512),
        (
            hf.LlavaConfig(vision_config=vision, text_config=few),
            "LlavaForConditionalGeneration",
            None,
        ),
    ):
        config.architectures = [name]
        config.save_pretrained(name)
        question = question_of(f"hf:{name}", None, "T4", *[None] * 7, 1)
        assert job_of(question).most_positions == most


@pytest.mark.parametrize(
    ("flags", "remedy"),
    [
        ("'hf:a model'", "--device-memory 24GiB"),
        ("'hf:a model' --device-memory auto", "--card H100"),
        ("'hf:a model' --card A100", "A100-40GB, "),
        ("'hf:a model' --card T4 --dtype bfloat16", "--dtype float16"),
        ("'hf:a model' --card T4 --quantize nf4", "Add --lora"),
        ("'hf:a model' --card T4 --quantize int8 --lora 1", "nf4"),
        ("'hf:a model' --card T4 --optimizer lion", "adamw-8bit"),
        ("'hf:a model' --card T4 --device-memory 80GiB", "a larger --card"),
        ("hf:. --card T4", "save_pretrained"),
        ("own.py:with_values --card T4", "from a config"),
        ("own.py:without_blocks --card T4", "compile-budget tune"),
    ],
)
def test_bad_input_names_the_remedy(flags, remedy):
    status, output = command("estimate", *shlex.split(flags))
    assert status == 2
    assert remedy in output


def test_each_gpu_is_found_as_people_write_it_and_is_documented():
    assert gpu_named("NVIDIA GeForce RTX 4090") is gpu_named("4090")
    assert gpu_named("a100 80gb").mib == 81920
    manual = (ROOT / "docs" / "estimate.md").read_text()
    for name, mib, *rates, pcie, source, _ in GPUS:
        assert (
            f"| `{name}` | {mib:,} | {' | '.join(map(str, rates))} | {pcie} | {source} |" in manual
        )


@given(st.integers(0, 10**6), st.integers(4, 10**5), st.integers(4, 10**6))
def test_the_search_ends_just_under_the_largest(largest, first, most):
    found, wanted = _largest(lambda x: x <= largest, first, 4, most), min(largest, most)
    assert wanted / 1.015 - 1 <= found <= wanted if wanted >= 4 else found == 0
