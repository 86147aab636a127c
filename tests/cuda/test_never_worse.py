"""Whatever fits with gradient checkpointing fits with the one line, and repeats no more FLOPs."""

import logging

import bitsandbytes as bnb
import diffusers
import pytest
import torch
import transformers as hf
from cuda.test_device_memory import no_limit_afterwards  # noqa: F401
from liger_kernel.transformers import liger_rotary_pos_emb
from step.test_device_memory import Net, calls, steps
from support import THOROUGH, some_of, table, warnings_in

import compile_budget
from benchmarks.architectures import ARCHITECTURES
from benchmarks.never_worse import figures_of
from benchmarks.quantized import KINDS
from compile_budget.units import GIB, MIB

LOGGED = {"log_dir": "compile_budget_logs"}
IN_CI = [("ResNet-50", True, "inductor"), ("GPT-2", False, "eager")]
ALL = [(name, is_on, "inductor") for name in ARCHITECTURES for is_on in (True, False)]


@pytest.mark.parametrize(("name", "has_checkpoints", "compiler"), ALL if THOROUGH else IN_CI)
def test_at_checkpointings_peak(name, has_checkpoints, compiler):
    theirs = figures_of(ARCHITECTURES[name], has_checkpoints=True)
    # Checkpointing itself runs out on EfficientNet with 15% more than it allocates.
    limit = int(theirs.allocated * (1.15 if name == "EfficientNet" else 1))
    ours = figures_of(ARCHITECTURES[name], has_checkpoints, limit, compiler=compiler)
    assert ours.reserved <= limit
    if ours.flops > theirs.flops:  # Checkpointing itself does not run without room for its gaps.
        ours = figures_of(ARCHITECTURES[name], has_checkpoints, theirs.reserved, compiler=compiler)
    assert ours.flops <= theirs.flops


@pytest.mark.parametrize("kind", some_of(KINDS, 1, 2))
def test_quantized_weights_need_far_less_than_with_checkpointing(kind, caplog):
    architecture = ARCHITECTURES[f"Llama, {kind}"]
    before, model = torch.cuda.memory_allocated(), architecture.build()
    weights = torch.cuda.memory_allocated()
    del model
    theirs = figures_of(architecture, has_checkpoints=True)
    limit = weights + int(0.7 * (theirs.allocated - weights))
    compiler = "inductor" if THOROUGH or kind == "nf4, double" else "eager"
    assert figures_of(architecture, True, limit, compiler=compiler, **LOGGED).reserved <= limit
    assert weights - before < GIB
    decisions = table("decisions").query("reason == 'it is a dequantized weight'")
    assert len(decisions) >= 3 or kind == "int8"  # whose forward dequantizes nothing
    assert "saved" not in {*decisions["decision"]}
    assert len(table("tiles"))
    assert not warnings_in(caplog)


@pytest.mark.parametrize("is_traced", [True, False])
def test_spare_memory_spares_ligers_layers_their_recomputation(is_traced, caplog, monkeypatch):
    if not is_traced:  # Liger keeps Dynamo out of this kernel.
        monkeypatch.setattr(
            hf.models.llama.modeling_llama, "apply_rotary_pos_emb", liger_rotary_pos_emb
        )
    caplog.set_level(logging.INFO, "compile_budget")
    theirs = figures_of(liger := ARCHITECTURES["Llama, Liger"], has_checkpoints=True)
    limit = theirs.allocated + 6 * GIB
    ours = figures_of(liger, True, limit, compiler="eager", **LOGGED)
    assert ours.reserved <= limit
    assert ours.flops < 0.96 * theirs.flops
    assert {*calls().query("block == 'LlamaDecoderLayer'")["row"].iloc[-4:]} > {"eager"}
    assert ("LlamaDecoderLayer runs as it was written" in caplog.text) != is_traced
    assert ("for LlamaDecoderLayer (not traced): " in caplog.text) != is_traced


@pytest.mark.parametrize("kind", ["AdamW8bit", "PagedAdamW8bit", "Lion8bit", "PagedAdamW32bit"])
def test_the_state_of_bitsandbytes_optimizers_is_foreseen(kind):
    model = Net(4, 512).cuda()
    optimizer = getattr(bnb.optim, kind)(model.parameters())
    manager = bnb.optim.GlobalOptimManager.get_instance()
    manager.register_module_override(model.blocks[0][0], "weight", {"optim_bits": 32})
    with compile_budget.enable(device_memory="auto", compiler="eager"):
        model(torch.empty(2, 8, 512, device="cuda")).backward()
        before = torch.cuda.memory_allocated()
        optimizer.step()
    made = torch.cuda.memory_allocated() - before
    assert steps()["state_bytes"].iloc[0] == pytest.approx(made, abs=4096)
    assert (made < MIB) == ("Paged" in kind)


def test_many_short_forwards_before_one_backward():
    def loss(model):
        ids = torch.zeros(1, 256, dtype=torch.long, device="cuda")
        return sum(model(input_ids=ids, labels=ids).loss for _ in range(8))

    architecture = ARCHITECTURES["Qwen3"]._replace(loss=loss)
    theirs = figures_of(architecture, has_checkpoints=True)
    ours = figures_of(architecture, True, theirs.reserved, compiler="eager")
    assert ours.reserved <= theirs.reserved
    assert ours.flops <= theirs.flops


def test_auto_gives_up_its_reserve_for_a_step_that_needs_it(monkeypatch):
    model = Net(8, 2048).cuda()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    size = torch.cuda.memory_reserved() + 3 * sum(x.nbytes for x in model.parameters()) + 300 * MIB
    total = torch.cuda.mem_get_info()[1]
    monkeypatch.setattr(
        torch.cuda, "mem_get_info", lambda _: (size - torch.cuda.memory_reserved(), total)
    )
    with compile_budget.enable(device_memory="auto", compiler="eager"):
        for _ in range(2):
            model(torch.empty(2, 64, 2048, device="cuda")).backward()
            optimizer.step()
            optimizer.zero_grad()
    assert steps()["device_memory"].max() == size


def diffusion(size):
    """Return the peaks, allocated and reserved, of Stable Diffusion with few levels."""
    with torch.device("cuda"):
        blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "block_out_channels": [32] * 4}
        vae = diffusers.AutoencoderKL(**blocks, up_block_types=["UpDecoderBlock2D"] * 4)
        text = hf.CLIPTextModel(hf.CLIPTextConfig(num_hidden_layers=2))
        unet = diffusers.UNet2DConditionModel(
            down_block_types=["CrossAttnDownBlock2D"],
            up_block_types=["CrossAttnUpBlock2D"],
            **{"block_out_channels": [320], "cross_attention_dim": 512},
        )
    vae.requires_grad_(False), text.requires_grad_(False)
    optimizer, ids = torch.optim.AdamW(unet.parameters()), torch.zeros(4, 77).long().cuda()
    torch.cuda.reset_peak_memory_stats()
    for _ in range(3):
        latents = vae.encode(torch.empty(4, 3, size, size, device="cuda")).latent_dist.sample()
        unet(latents, ids[:, 0], text(ids)[0]).sample.square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()


def test_diffusers_trains_a_larger_image_beside_its_frozen_models(caplog):
    limit, _ = diffusion(512)
    torch.cuda.empty_cache()
    with compile_budget.enable(device_memory=limit, compiler="eager"):
        assert diffusion(768)[1] <= limit
    assert {"UNet2DConditionModel", "Encoder", "CLIPTextModel"} <= {*steps()["model"]}
    assert not warnings_in(caplog)
